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
    fma,
    load_masked,
    output,
    row,
    sequence_of,
    silu,
    splat,
    store_masked,
    submit,
)

from .batch import StateBatch, batch_arguments
from .conv_state import CHANNELS_PER_TASK, input_row, keep_inputs

_ROWS_PER_TASK = 32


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
    blocks, arguments = -(-channels // CHANNELS_PER_TASK), (x, channels, reach, *batch_arguments(batch, rows, states))
    submit(
        on,
        _convolve_dilated.launch(-(-rows // _ROWS_PER_TASK) * blocks, weight, dilation, out, *arguments),
        keep_inputs.launch(len(batch.slots) * blocks, *arguments),
    )
    return out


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
    row_block, block = divmod(task, -(-channels // CHANNELS_PER_TASK))
    taps = reach // dilation + 1
    for r in range(row_block * _ROWS_PER_TASK, min(rows, (row_block + 1) * _ROWS_PER_TASK)):
        sequence = sequence_of(r, starts, sequences)
        if sequence < 0 or not 0 <= slots[sequence] < num_slots:
            return 1
        start, state = starts[sequence], row(states, slots[sequence])
        for i in range(block * CHANNELS_PER_TASK, min(channels, (block + 1) * CHANNELS_PER_TASK), LANES):
            total, count = splat(0.0), channels - i
            for tap in range(taps):
                source = input_row(x, r - reach + tap * dilation, start, state, reach, channels)
                total = fma(load_masked(source + i, count, 0.0), load_masked(row(weight, tap) + i, count, 0.0), total)
            store_masked(row(out, r) + i, silu(total), count)
    return 0
