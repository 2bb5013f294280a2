"""Structured output: llguidance compiles a grammar into the token masks that the engine samples under."""

import re
import threading
from collections.abc import Callable, Sequence, Set

import llguidance
import numpy as np
from numpy.typing import NDArray

from samebits_chat_templates import Tokenizer
from samebits_engine import Constraint, RequestError

from .._errors import ApiError
from .._heap import release_freed_memory

# An optimisation: llguidance allows all tokens that match this slice at once, without testing each.
_INSIDE_A_STRING = r'[^"\\\x00-\x1F\x7F]+'


class GrammarCompiler:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = sorted(end_tokens)
        self._lock = threading.Lock()
        self._index: llguidance.LLTokenizer | None = None

    def compile(self, grammar: str) -> Callable[[], Constraint]:
        if not self._end_tokens:
            raise ApiError("a schema or a forced call cannot be enforced: the model names no end token")
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._token_index(), grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise ApiError(f"the schema cannot be enforced: {_cause(matcher)}")
        return lambda: _GrammarMatcher(matcher.deep_copy())

    def _token_index(self) -> llguidance.LLTokenizer:
        """Built on first use: for a large vocabulary it takes a second, and most servers never need it."""
        with self._lock:
            if self._index is None:
                spellings = llguidance.TokenizerWrapper(
                    _TokenizerAdapter(self._tokenizer, self._vocabulary, self._end_tokens)
                )
                self._index = llguidance.LLTokenizer(spellings, eos_token=self._end_tokens, slices=[_INSIDE_A_STRING])
                del spellings
                release_freed_memory()
            return self._index


class _TokenizerAdapter:
    """A vocabulary as llguidance reads it. Given `tokenizer.json` instead, it would build a second tokenizer."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocabulary)]
        self.special_token_ids = [token for token in tokenizer.added_tokens.values() if token < vocabulary]
        self.bos_token_id = None
        self.eos_token_id = end_tokens[0]
        self._tokenizer = tokenizer
        self._added = frozenset(tokenizer.added_tokens.values())
        self._byte_tokens = {spelling[0]: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for text that a grammar forces. Text that does not round-trip is encoded byte by byte."""
        tokens = self._tokenizer.encode(text.decode(), add_special_tokens=False)
        is_plain = self._added.isdisjoint(tokens) and b"".join(map(self._tokenizer.token_bytes, tokens)) == text
        return tokens if is_plain else [self._byte_tokens[byte] for byte in text]


class _GrammarMatcher:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self) -> NDArray[np.int32]:
        mask = self._matcher.compute_bitmask()
        # A failed matcher allows only the end token, which would make a broken answer look complete.
        if self._matcher.is_error():
            raise RequestError(f"the schema could not be followed: {_cause(self._matcher)}")
        return np.frombuffer(bytearray(mask), np.int32)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def rollback(self, tokens: int) -> None:
        if not self._matcher.rollback(tokens):
            raise RuntimeError(f"the schema could not be followed back: {_cause(self._matcher)}")


def _cause(matcher: llguidance.LLMatcher) -> str:
    """The matcher's error without its position in the grammar or quotes from it, which the client has never seen."""
    return re.sub(r"^at \S+: ", "", matcher.get_error().partition("\n")[0])
