"""The state of a causal convolution: the last `reach` rows of its input, in FP32."""

from samebits_row_kernels.cpu_primitives import FloatRows, Floats, Ints, Kernel, copy, inline, row

from .batch import indices_in_range

CHANNELS_PER_TASK = 1024


@inline
def input_row(x: FloatRows, r: int, start: int, state: Floats, reach: int, channels: int) -> Floats:
    """Input row r of the sequence that starts at row `start`. Earlier rows come from its state."""
    return row(x, r) if r >= start else state + (reach + r - start) * channels


@Kernel
def keep_inputs(
    task: int,
    scratch: Floats,
    x: FloatRows,
    channels: int,
    reach: int,
    states: FloatRows,
    num_slots: int,
    starts: Ints,
    slots: Ints,
    snapshots: Ints,
    sequences: int,
    rows: int,
) -> int:
    """The running state comes last, and its oldest row first, so that no row is overwritten before it is read."""
    sequence, block = divmod(task, -(-channels // CHANNELS_PER_TASK))
    if not indices_in_range(sequence, num_slots, starts, slots, snapshots, sequences, rows):
        return 1
    start, end, first = starts[sequence], starts[sequence + 1], block * CHANNELS_PER_TASK
    for r in range(start, end + 1):
        slot, oldest = (snapshots[r], r + 1 - reach) if r < end else (slots[sequence], r - reach)
        for kept in range(reach if slot >= 0 else 0):
            source = input_row(x, oldest + kept, start, row(states, slots[sequence]), reach, channels)
            copy(row(states, slot) + kept * channels + first, source + first, min(CHANNELS_PER_TASK, channels - first))
    return 0
