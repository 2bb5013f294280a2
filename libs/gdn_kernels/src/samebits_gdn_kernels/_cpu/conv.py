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
    fma,
    load_masked,
    output,
    prefetch,
    row,
    sequence_of,
    silu,
    store_masked,
    submit,
)

from .batch import StateBatch, batch_arguments
from .conv_state import CHANNELS_PER_TASK, input_row, keep_inputs

_TAPS = 4
_STATE_ROWS = _TAPS - 1
_ROWS_PER_TASK = 32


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
    channel_blocks, arguments = -(-channels // CHANNELS_PER_TASK), batch_arguments(batch, rows, states)
    submit(
        on,
        _convolve.launch(-(-rows // _ROWS_PER_TASK) * channel_blocks, x, channels, weight, out, *arguments),
        keep_inputs.launch(len(batch.slots) * channel_blocks, x, channels, _STATE_ROWS, *arguments),
    )
    return out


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
    row_block, channel_block = divmod(task, -(-channels // CHANNELS_PER_TASK))
    for r in range(row_block * _ROWS_PER_TASK, min(rows, (row_block + 1) * _ROWS_PER_TASK)):
        sequence = sequence_of(r, starts, sequences)
        if sequence < 0 or not 0 <= slots[sequence] < num_slots:
            return 1
        start, state = starts[sequence], row(states, slots[sequence])
        oldest = input_row(x, r - 3, start, state, _STATE_ROWS, channels)
        older = input_row(x, r - 2, start, state, _STATE_ROWS, channels)
        old, new = input_row(x, r - 1, start, state, _STATE_ROWS, channels), row(x, r)
        for i in range(
            channel_block * CHANNELS_PER_TASK, min(channels, (channel_block + 1) * CHANNELS_PER_TASK), LANES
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
