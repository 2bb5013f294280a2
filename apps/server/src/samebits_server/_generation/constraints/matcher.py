"""llguidance compiles a grammar into the token masks that the engine samples under."""

from collections.abc import Iterable

import llguidance
import numpy as np

from samebits_chat_templates import ChatError
from samebits_engine import RequestError

from .lark import LIMITS, cause
from .masks import Mask, Vocabulary

_BYTES_PER_CHARACTER, _LARGEST_BYTES = 400, 2**26


class CompiledGrammar:
    """It is never advanced itself, so threads and requests may share it. `field` is named in errors."""

    def __init__(self, grammar: str, vocabulary: Vocabulary, field: str) -> None:
        self._matcher = llguidance.LLMatcher(vocabulary.index.llguidance, grammar, log_level=0, limits=LIMITS)
        if self._matcher.is_error():
            raise ChatError(f"cannot be enforced: {cause(self._matcher.get_error())}", field)
        self._vocabulary = vocabulary
        self._field = field
        self.size = min(len(grammar) * _BYTES_PER_CHARACTER, _LARGEST_BYTES)
        """A generous estimate of its memory, which llguidance does not report."""

    def start(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._vocabulary, self._field)


class GrammarMatcher:
    """A constraint that follows a grammar, and allows the end tokens only where that is complete."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: Vocabulary, field: str) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._field = field
        self._end_tokens = vocabulary.only(vocabulary.end_tokens)
        self._not_ending = ~(self._end_tokens | vocabulary.only([vocabulary.index.end]))

    @property
    def complete(self) -> bool:
        return self._matcher.is_accepting()

    def allowed(self) -> Mask:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        # A failed matcher allows only the end, which would make a broken answer look complete.
        if self._matcher.is_error():
            raise RequestError(f"{self._field}: the schema could not be followed: {self._cause()}")
        mask = np.zeros_like(self._end_tokens)
        mask[: len(words)] = words[: len(mask)]
        mask &= self._not_ending
        word, bit = divmod(self._vocabulary.index.end, 32)
        return mask | self._end_tokens if words[word] >> bit & 1 else mask

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def accept(self, token: int) -> None:
        self._matcher.consume_token(self._vocabulary.index.end if token in self._vocabulary.end_tokens else token)

    def accept_all(self, tokens: Iterable[int]) -> None:
        self._matcher.consume_tokens(list(tokens))

    def rollback(self, tokens: int) -> None:
        if not self._matcher.rollback(tokens):
            raise RuntimeError(f"the schema could not be followed back: {self._cause()}")

    def _cause(self) -> str:
        problem = cause(self._matcher.get_error())
        return "no text can continue the output" if problem.startswith("NoExtension") else problem
