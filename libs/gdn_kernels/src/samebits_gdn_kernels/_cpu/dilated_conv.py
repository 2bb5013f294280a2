"""Depthwise causal conv1d with gaps between its taps, then SiLU. Taps are added oldest first.

The state is all the inputs that the oldest tap reaches back over, in FP32.
"""

import torch

from samebits_row_kernels import Graph, Team
from samebits_row_kernels.cpu_primitives import (
    LANES,
    FloatRows,
    Floats,
    Ints,
    Kernel,
    check,
    copy,
    fma,
    inline,
    load_masked,
    output,
    row,
    sequence_of,
    silu,
    splat,
    store_masked,
    submit,
)

from .batch import StateBatch, batch_arguments, indices_in_range

_ROWS_PER_TASK = 32
_CHANNELS_PER_TASK = 1024


def dilated_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    states: torch.Tensor,
    batch: StateBatch,
    *,
    dilation: int,
    out: torch.Tensor | None = None,
    on: Team | Graph | None = None,
) -> torch.Tensor:
    """Convolve x [rows, channels] with weight [taps, channels], whose taps are `dilation` rows apart.

    `states` is [slots, (taps - 1) * dilation, channels]; `out` may not be `x`.
    """
    check("x", x, None, None)
    rows, channels = x.shape
    check("weight", weight, None, channels)
    if dilation < 1 or len(weight) < 2:
        raise ValueError(f"the dilation must be positive and the taps several, not {dilation} and {len(weight)}")
    reach, out = (len(weight) - 1) * dilation, output(out, rows, channels)
    check("states", states, None, reach, channels)
    if rows and out.data_ptr() == x.data_ptr():
        raise ValueError("the convolution cannot run in place")
    blocks, arguments = -(-channels // _CHANNELS_PER_TASK), (x, channels, reach, *batch_arguments(batch, rows, states))
    submit(
        on,
        _convolve_dilated.launch(-(-rows // _ROWS_PER_TASK) * blocks, weight, dilation, out, *arguments),
        _keep_inputs.launch(len(batch.slots) * blocks, *arguments),
    )
    return out


@inline
def _input(x: FloatRows, r: int, start: int, state: Floats, reach: int, channels: int) -> Floats:
    """Input row r of the sequence that starts at row `start`. Earlier rows come from its state."""
    return row(x, r) if r >= start else state + (reach + r - start) * channels


@Kernel
def _convolve_dilated(
    task: int,
    scratch: Floats,
    weight: FloatRows,
    dilation: int,
    out: FloatRows,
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
    row_block, block = divmod(task, -(-channels // _CHANNELS_PER_TASK))
    taps = reach // dilation + 1
    for r in range(row_block * _ROWS_PER_TASK, min(rows, (row_block + 1) * _ROWS_PER_TASK)):
        sequence = sequence_of(r, starts, sequences)
        if sequence < 0 or not 0 <= slots[sequence] < num_slots:
            return 1
        start, state = starts[sequence], row(states, slots[sequence])
        for i in range(block * _CHANNELS_PER_TASK, min(channels, (block + 1) * _CHANNELS_PER_TASK), LANES):
            total, count = splat(0.0), channels - i
            for tap in range(taps):
                source = _input(x, r - reach + tap * dilation, start, state, reach, channels)
                total = fma(load_masked(source + i, count, 0.0), load_masked(row(weight, tap) + i, count, 0.0), total)
            store_masked(row(out, r) + i, silu(total), count)
    return 0


@Kernel
def _keep_inputs(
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
    sequence, block = divmod(task, -(-channels // _CHANNELS_PER_TASK))
    if not indices_in_range(sequence, num_slots, starts, slots, snapshots, sequences, rows):
        return 1
    start, end, first = starts[sequence], starts[sequence + 1], block * _CHANNELS_PER_TASK
    for r in range(start, end + 1):
        slot, oldest = (snapshots[r], r + 1 - reach) if r < end else (slots[sequence], r - reach)
        for kept in range(reach if slot >= 0 else 0):
            source = _input(x, oldest + kept, start, row(states, slots[sequence]), reach, channels)
            copy(row(states, slot) + kept * channels + first, source + first, min(_CHANNELS_PER_TASK, channels - first))
    return 0
