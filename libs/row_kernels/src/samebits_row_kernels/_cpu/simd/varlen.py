"""Batches of variable-length sequences: sequence s owns the rows starts[s]:starts[s + 1], as with `cu_seqlens`."""

from .memory import Ints
from .vector import inline


@inline
def sequence_of(row: int, starts: Ints, sequences: int) -> int:
    """The sequence that owns a row, by binary search, or -1 if none does."""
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
    """Whether `starts` begins at 0, never decreases and ends at `rows`."""
    rising = starts[0] == 0 and starts[sequences] == rows
    for sequence in range(sequences):
        rising &= starts[sequence] <= starts[sequence + 1]
    return bool(rising)
