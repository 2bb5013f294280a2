"""Prefix matching: the common prefix of two sequences, and a partial marker at the end of streamed text."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

_BLOCK = 4096


def common_prefix_length(first: Sequence[T], second: Sequence[T]) -> int:
    """The length of the longest common prefix. Whole slices are compared, which is far quicker than a loop."""
    limit = min(len(first), len(second))
    start = 0
    while start + _BLOCK <= limit and first[start : start + _BLOCK] == second[start : start + _BLOCK]:
        start += _BLOCK
    ends = range(start + 1, min(start + _BLOCK, limit) + 1)
    return start + bisect_left(ends, True, key=lambda end: first[start:end] != second[start:end])


def partial_marker_start(text: str, markers: Iterable[str], start: int = 0) -> int:
    """The first offset at or after `start` from which the text is a prefix of a marker, or else its length."""
    first = len(text)
    for marker in markers:
        offset = text.find(marker[0], max(start, len(text) - len(marker) + 1), first)
        while offset >= 0 and not marker.startswith(text[offset:]):
            offset = text.find(marker[0], offset + 1, first)
        if offset >= 0:
            first = offset
    return first
