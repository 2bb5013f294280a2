"""Packed batches: sequence s owns the rows starts[s]:starts[s + 1]."""

from .memory import Ints
from .vector import inline


@inline
def sequence_of(row: int, starts: Ints, sequences: int) -> int:
    """The sequence that owns a row, or -1 if `starts` gives it none."""
    low, high = 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        if starts[middle] <= row:
            low = middle
        else:
            high = middle
    return low if sequences and 0 <= starts[low] <= row < starts[low + 1] else -1


@inline
def valid_starts(starts: Ints, sequences: int, rows: int) -> bool:
    """Whether `starts` rises from 0 to `rows`."""
    rising = starts[0] == 0 and starts[sequences] == rows
    for sequence in range(sequences):
        rising &= starts[sequence] <= starts[sequence + 1]
    return bool(rising)
