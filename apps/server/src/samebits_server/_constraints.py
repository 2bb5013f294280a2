"""Grammars as the engine's token masks, through llguidance."""

import threading
from collections.abc import Callable, Set

import llguidance
import numpy as np
from numpy.typing import NDArray

from samebits_chat_templates import Tokenizer
from samebits_engine import Constraint

from ._errors import ApiError


class Constraints:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = sorted(end_tokens)
        self._lock = threading.Lock()
        self._index: llguidance.LLTokenizer | None = None

    def compile(self, grammar: str) -> Callable[[], Constraint]:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._token_index(), grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise ApiError(f"the schema cannot be enforced: {_cause(matcher)}")
        return lambda: _Matching(matcher.deep_copy())

    def _token_index(self) -> llguidance.LLTokenizer:
        """Built on first use: for a large vocabulary it takes seconds, and most servers never need it."""
        with self._lock:
            if self._index is None:
                size = max(self._vocabulary, self._tokenizer.size)
                self._index = llguidance.LLTokenizer(self._tokenizer.json, n_vocab=size, eos_token=self._end_tokens)
            return self._index


class _Matching:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self) -> NDArray[np.int32]:
        mask = self._matcher.compute_bitmask()
        # A matcher in error allows only the end of the turn, which would pass a broken answer off as a whole one.
        if self._matcher.is_error():
            raise RuntimeError(f"the schema could not be followed: {_cause(self._matcher)}")
        return np.frombuffer(bytearray(mask), np.int32)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def rollback(self, tokens: int) -> None:
        self._matcher.rollback(tokens)


def _cause(matcher: llguidance.LLMatcher) -> str:
    """The lines after the first quote the grammar, which the client has never seen."""
    return matcher.get_error().partition("\n")[0]
