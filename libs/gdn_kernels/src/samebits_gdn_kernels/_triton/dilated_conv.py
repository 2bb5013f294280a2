"""Depthwise causal conv1d with gaps between its taps, then SiLU. Taps are added oldest first.

The state is all the inputs that the oldest tap reaches back over, in FP32. One launch computes each row and its
snapshot, and a second then advances the running states, which the first has read.
"""

import torch
import triton.language as tl

from samebits_row_kernels.triton_primitives import (
    AlignedPointer,
    AnyPointer,
    Block,
    Kernel,
    aligned,
    cdiv,
    inline,
    locate_tile,
    output,
    row,
    sigmoid,
    store,
    strided,
)

from .batch import StateBatch, state_arguments

_COLUMNS = 512


def dilated_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    states: torch.Tensor,
    batch: StateBatch,
    *,
    dilation: int,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Convolve x [rows, channels] with weight [taps, channels], whose taps are `dilation` rows apart.

    `states` is [slots, (taps - 1) * dilation, channels]; `out` may not be `x`.
    """
    source = aligned("x", x, None, None)
    (rows, channels), reach = x.shape, (len(weight) - 1) * dilation
    if dilation < 1 or len(weight) < 2:
        raise ValueError(f"the dilation must be positive and the taps several, not {dilation} and {len(weight)}")
    taps, pool = strided("weight", weight, None, channels), state_arguments(batch, rows, states, reach, channels)
    out, blocks = output(out, x, rows, channels), cdiv(channels, _COLUMNS)
    if out.data_ptr() == x.data_ptr() != 0:
        raise ValueError("the convolution cannot run in place")
    _convolve_dilated[rows if len(batch) else 0, blocks](
        *source, *pool, *taps, *aligned("out", out, rows, channels), len(batch), dilation, reach, channels, _COLUMNS
    )
    _keep_inputs[len(batch), blocks](*source, *pool[:-1], reach, channels, _COLUMNS)
    return out


@inline
def _input(x: Block, x_stride: Block, r: Block, start: Block, after: Block, inside: Block, CHANNELS: Block) -> Block:
    """Input row r of the sequence at row `start`. Earlier rows come from its state, which ends at `after`."""
    old = tl.load(after + (r - start) * CHANNELS, inside & (r < start), 0.0)
    return tl.where(r < start, old, tl.load(row(x, x_stride, r), inside & (r >= start), 0.0).to(tl.float32))


@Kernel
def _convolve_dilated(
    x: AlignedPointer,
    x_stride: tl.int64,
    states: AlignedPointer,
    states_stride: tl.int64,
    starts: AnyPointer,
    slots: AnyPointer,
    snapshots: AnyPointer,
    weight: AnyPointer,
    weight_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    sequences: tl.int32,
    DILATION: tl.constexpr,
    REACH: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r = tl.program_id(0)
    sequence, _ = locate_tile(starts, sequences, 1, 1, 0)
    if r >= tl.load(starts + sequence + 1):
        return
    column, start = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.load(starts + sequence)
    inside, after = column < CHANNELS, row(states, states_stride, tl.load(slots + sequence)) + REACH * CHANNELS + column
    total = tl.zeros((COLUMNS,), tl.float32)
    for tap in tl.static_range(REACH // DILATION + 1):
        values = _input(x + column, x_stride, r - REACH + tap * DILATION, start, after, inside, CHANNELS)
        total = tl.fma(values, tl.load(weight + tap * weight_stride + column, inside, 0.0).to(tl.float32), total)
    store(row(out, out_stride, r) + column, total * sigmoid(total), inside)
    snapshot = tl.load(snapshots + r)
    if snapshot >= 0:
        for kept in range(REACH):
            older = _input(x + column, x_stride, r + 1 - REACH + kept, start, after, inside, CHANNELS)
            tl.store(row(states, states_stride, snapshot) + kept * CHANNELS + column, older, inside)


@Kernel
def _keep_inputs(
    x: AlignedPointer,
    x_stride: tl.int64,
    states: AlignedPointer,
    states_stride: tl.int64,
    starts: AnyPointer,
    slots: AnyPointer,
    REACH: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start == end:
        return
    state, inside = row(states, states_stride, tl.load(slots + sequence)) + column, column < CHANNELS
    for kept in range(REACH):
        values = _input(x + column, x_stride, end - REACH + kept, start, state + REACH * CHANNELS, inside, CHANNELS)
        tl.debug_barrier()  # One thread may overwrite what another has read.
        tl.store(state + kept * CHANNELS, values, inside)
