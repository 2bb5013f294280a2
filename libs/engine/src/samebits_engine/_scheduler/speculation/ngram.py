"""Prompt lookup: draft the tokens that followed the longest, and then latest, earlier match of the text's end.

An index lists where each pair of tokens occurs, so a lookup visits only the occurrences of the last pair, and the few
tokens that are newer than the index.
"""

import itertools
from array import array
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

_SHORTEST_MATCH = 2
_LONGEST_MATCH = 16
_MOST_UNINDEXED = 512
_LATEST = 256
"""This many candidates are tried first. In a text that repeats itself they hold a full match, which ends the search."""
_POSITION_BITS = 32

_Tokens = TypeVar("_Tokens", int, NDArray[np.int64])


class PromptLookup:
    """For one text, which only grows."""

    def __init__(self) -> None:
        self._tokens = array("I")
        self._index = np.empty(0, np.int64)
        """Sorted. Each entry is the hash of a pair of tokens, above the position of the second."""

    def __len__(self) -> int:
        return len(self._tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        self._tokens.extend(tokens)

    def propose(self, count: int) -> list[int]:
        """`count` tokens, or none if the end of the text has not occurred before."""
        if len(self._tokens) <= _SHORTEST_MATCH:
            return []
        tokens = np.frombuffer(self._tokens, np.uint32)
        if len(tokens) - len(self._index) > _MOST_UNINDEXED:
            self._update_index(tokens[:-1])
        key, unindexed = _key(*self._tokens[-2:]), len(self._index) + 1
        first, stop = self._index.searchsorted([key, key + (1 << _POSITION_BITS) - 1]).tolist()
        newest = unindexed + np.flatnonzero(tokens[unindexed:-1] == tokens[-1])
        for start in dict.fromkeys([max(first, stop - _LATEST), first]):
            matched, end = _longest_match(tokens, np.concatenate([self._index[start:stop] - key, newest]))
            if matched == _LONGEST_MATCH:
                break
        if matched < _SHORTEST_MATCH:
            return []
        # A match that runs into the end of the text is a repetition, and goes round again.
        return list(itertools.islice(itertools.cycle(self._tokens[end + 1 : end + 1 + count]), count))

    def _update_index(self, tokens: NDArray[np.uint32]) -> None:
        """A stable sort finds the two sorted runs, and merges them."""
        first = len(self._index)
        new = tokens[first:].astype(np.int64)
        entries = np.sort(_key(new[:-1], new[1:]) + np.arange(first + 1, len(tokens)))
        self._index = np.sort(np.concatenate([self._index, entries]), kind="stable")


def _key(first: _Tokens, second: _Tokens) -> _Tokens:
    """Pairs may share a key, since every candidate is compared with the text."""
    return (first * 1_000_003 + second) % (1 << 31) << _POSITION_BITS


def _longest_match(tokens: NDArray[np.uint32], ends: NDArray[np.int64]) -> tuple[int, int]:
    """The length and the last position of the best match that ends at one of `ends`, which ascend.

    Once a single candidate is left and is long enough, the length may be too low.
    """
    matched = 0
    while matched < min(_LONGEST_MATCH, len(tokens)) and (len(ends) > 1 or matched < _SHORTEST_MATCH):
        within = ends[1:] if len(ends) and ends[0] < matched else ends  # That one has reached the start of the text.
        longer = within[tokens.take(within - matched) == tokens[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    return matched, int(ends[-1]) if matched else 0
