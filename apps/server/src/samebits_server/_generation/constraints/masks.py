"""Token masks over a model's vocabulary, and the intersection of two constraints."""

from collections.abc import Collection, Iterable

import attrs
import numpy as np
from numpy.typing import NDArray

from samebits_engine import Constraint, RequestError

from .token_index import TokenIndex

Mask = NDArray[np.int32]


@attrs.frozen
class Vocabulary:
    """A model's vocabulary, which is often padded beyond its tokenizer's."""

    index: TokenIndex
    size: int
    end_tokens: frozenset[int]

    def only(self, tokens: Iterable[int]) -> Mask:
        mask = np.zeros(-(-self.size // 32), np.int32)
        ids = np.fromiter(tokens, np.int64)
        ids = ids[ids < self.size]
        np.bitwise_or.at(mask.view(np.uint32), ids // 32, (1 << ids % 32).astype(np.uint32))
        return mask

    def all_but(self, tokens: Collection[int]) -> Mask | None:
        if not tokens:
            return None
        mask = ~self.only(tokens)
        mask.view(np.uint32)[-1] &= 0xFFFFFFFF >> -self.size % 32
        return mask


@attrs.frozen
class Intersection:
    """Allows what both constraints allow. If that is nothing, it raises `conflict`, or without one obeys the first."""

    _first: Constraint
    _second: Constraint
    _conflict: str | None = None

    def allowed(self) -> Mask | None:
        first, second = self._first.allowed(), self._second.allowed()
        if first is None or second is None:
            return second if first is None else first
        if (both := first & second).any():
            return both
        if self._conflict is not None:
            raise RequestError(self._conflict)
        return first

    def accept(self, token: int) -> None:
        self._first.accept(token)
        self._second.accept(token)

    def rollback(self, tokens: int) -> None:
        self._first.rollback(tokens)
        self._second.rollback(tokens)
