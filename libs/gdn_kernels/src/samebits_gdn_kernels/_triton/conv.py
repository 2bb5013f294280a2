"""Depthwise causal conv1d, then SiLU. Taps are added oldest first. The state is the last three inputs, in FP32.

No sum crosses threads, so the tile shape may depend on the batch. A tile has at least three rows, so only a
sequence's first tile reads its state, and that tile also updates it.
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
    max_tiles,
    output,
    row,
    sigmoid,
    store,
)

from .batch import StateBatch, state_arguments

_STATE_ROWS = tl.constexpr(3)
_DECODE_TILE, _PREFILL_TILE = (4, 256), (16, 128)


def causal_conv(
    x: torch.Tensor, weight: torch.Tensor, states: torch.Tensor, batch: StateBatch, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Convolve x [rows, channels] with weight [4, channels]. `states` is [slots, 3, channels]; `out` may not be `x`."""
    source = aligned("x", x, None, None)
    rows, channels = x.shape
    taps, state_args = aligned("weight", weight, 4, channels), state_arguments(batch, rows, states, 3, channels)
    out = output(out, x, rows, channels)
    if out.data_ptr() == x.data_ptr() != 0:
        raise ValueError("the convolution cannot run in place")
    height, width = _DECODE_TILE if rows <= _DECODE_TILE[0] * len(batch) else _PREFILL_TILE
    _convolve[max_tiles(rows, len(batch), height), cdiv(channels, width)](
        *source, *taps, *aligned("out", out, rows, channels), *state_args, len(batch), channels, height, width
    )
    return out


@inline
def _input(x: Block, x_stride: Block, r: Block, start: Block, state: Block, inside: Block, CHANNELS: Block) -> Block:
    """Input row r of the sequence at row `start`; earlier rows come from its state. Pointers include the column."""
    new = tl.load(row(x, x_stride, r), inside & (r >= start), 0.0).to(tl.float32)
    return tl.where(r >= start, new, tl.load(state + (_STATE_ROWS + r - start) * CHANNELS, inside & (r < start), 0.0))


@Kernel
def _convolve(
    x: AlignedPointer,
    x_stride: tl.int64,
    weight: AlignedPointer,
    weight_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    states: AlignedPointer,
    states_stride: tl.int64,
    starts: AnyPointer,
    slots: AnyPointer,
    snapshots: AnyPointer,
    sequences: tl.int32,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, tile = locate_tile(starts, sequences, 1, ROWS)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start + tile * ROWS >= end:
        return
    r = start + tile * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, snapshot = (r < end) & (column < CHANNELS), tl.load(snapshots + r, r < end, -1)
    state = row(states, states_stride, tl.load(slots + sequence)) + column
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for tap in tl.static_range(_STATE_ROWS + 1):
        value = _input(x + column, x_stride, r - _STATE_ROWS + tap, start, state, inside, CHANNELS)
        factor = tl.load(row(weight, weight_stride, tl.full((), tap, tl.int32)) + column, column < CHANNELS, 0.0)
        total = tl.fma(value, tl.broadcast_to(factor.to(tl.float32), (ROWS, COLUMNS)), total)
        if tap > 0:
            pointers = row(states, states_stride, snapshot) + (tap - 1) * CHANNELS + column
            tl.store(pointers, value, inside & (snapshot >= 0))
    store(row(out, out_stride, r) + column, total * sigmoid(total), inside)
    if tile == 0:
        age = tl.arange(0, _STATE_ROWS + 1)[:, None]
        kept = (age < _STATE_ROWS) & (column < CHANNELS)
        latest = _input(x + column, x_stride, end - _STATE_ROWS + age, start, state, kept, CHANNELS)
        tl.debug_barrier()  # One thread may overwrite what another reads.
        tl.store(state + age * CHANNELS, latest, kept)
