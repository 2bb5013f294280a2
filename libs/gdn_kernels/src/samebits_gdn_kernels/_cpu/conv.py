"""Depthwise causal conv1d, then SiLU. Taps are added oldest first. The state is the last three inputs, in FP32."""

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
    prefetch,
    row,
    sequence_of,
    silu,
    store_masked,
    submit,
)

from .batch import StateBatch, batch_arguments, indices_in_range

_TAPS = 4
_STATE_ROWS = _TAPS - 1
_ROWS_PER_TASK = 32
_CHANNELS_PER_TASK = 1024


def causal_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    states: torch.Tensor,
    batch: StateBatch,
    *,
    out: torch.Tensor | None = None,
    on: Team | Graph | None = None,
) -> torch.Tensor:
    """Convolve x [rows, channels] with weight [4, channels]. `states` is [slots, 3, channels]; `out` may not be `x`."""
    check("x", x, None, None)
    rows, channels = x.shape
    check("weight", weight, _TAPS, channels)
    check("states", states, None, _STATE_ROWS, channels)
    out = output(out, rows, channels)
    if rows and out.data_ptr() == x.data_ptr():
        raise ValueError("the convolution cannot run in place")
    channel_blocks, arguments = -(-channels // _CHANNELS_PER_TASK), batch_arguments(batch, rows, states)
    submit(
        on,
        _convolve.launch(-(-rows // _ROWS_PER_TASK) * channel_blocks, x, channels, weight, out, *arguments),
        _update_conv_state.launch(len(batch.slots) * channel_blocks, x, channels, *arguments),
    )
    return out


@inline
def _input(x: FloatRows, r: int, start: int, state: Floats, channels: int) -> Floats:
    """Input row r of the sequence that starts at row `start`. Earlier rows come from its state."""
    return row(x, r) if r >= start else state + (_STATE_ROWS + r - start) * channels


@Kernel
def _convolve(
    task: int,
    scratch: Floats,
    x: FloatRows,
    channels: int,
    weight: FloatRows,
    out: FloatRows,
    states: FloatRows,
    num_slots: int,
    starts: Ints,
    slots: Ints,
    snapshots: Ints,
    sequences: int,
    rows: int,
) -> int:
    row_block, channel_block = divmod(task, -(-channels // _CHANNELS_PER_TASK))
    for r in range(row_block * _ROWS_PER_TASK, min(rows, (row_block + 1) * _ROWS_PER_TASK)):
        sequence = sequence_of(r, starts, sequences)
        if sequence < 0 or not 0 <= slots[sequence] < num_slots:
            return 1
        start, state = starts[sequence], row(states, slots[sequence])
        oldest, older = _input(x, r - 3, start, state, channels), _input(x, r - 2, start, state, channels)
        old, new = _input(x, r - 1, start, state, channels), row(x, r)
        for i in range(
            channel_block * _CHANNELS_PER_TASK, min(channels, (channel_block + 1) * _CHANNELS_PER_TASK), LANES
        ):
            count = channels - i
            prefetch(row(x, r + 1) + i)
            prefetch(row(out, r + 1) + i)
            total = load_masked(oldest + i, count, 0.0) * load_masked(row(weight, 0) + i, count, 0.0)
            total = fma(load_masked(older + i, count, 0.0), load_masked(row(weight, 1) + i, count, 0.0), total)
            total = fma(load_masked(old + i, count, 0.0), load_masked(row(weight, 2) + i, count, 0.0), total)
            total = fma(load_masked(new + i, count, 0.0), load_masked(row(weight, 3) + i, count, 0.0), total)
            store_masked(row(out, r) + i, silu(total), count)
    return 0


@Kernel
def _update_conv_state(
    task: int,
    scratch: Floats,
    x: FloatRows,
    channels: int,
    states: FloatRows,
    num_slots: int,
    starts: Ints,
    slots: Ints,
    snapshots: Ints,
    sequences: int,
    rows: int,
) -> int:
    """Write the snapshots before the running state, because they may need its old rows."""
    sequence, channel_block = divmod(task, -(-channels // _CHANNELS_PER_TASK))
    if not indices_in_range(sequence, num_slots, starts, slots, snapshots, sequences, rows):
        return 1
    start, end, state = starts[sequence], starts[sequence + 1], row(states, slots[sequence])
    first = channel_block * _CHANNELS_PER_TASK
    count = min(_CHANNELS_PER_TASK, channels - first)
    for r in range(start, end + 1):
        slot, after = (snapshots[r], r + 1) if r < end else (slots[sequence], r)
        if slot >= 0:
            for tap in range(_STATE_ROWS):
                source = _input(x, after - _STATE_ROWS + tap, start, state, channels)
                copy(row(states, slot) + tap * channels + first, source + first, count)
    return 0
