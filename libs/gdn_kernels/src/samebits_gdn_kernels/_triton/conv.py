"""Depthwise causal conv1d, then SiLU. Taps are added oldest first. The state is the last three inputs, in FP32.

A program slides a window down some rows of a sequence, so no sum crosses threads. A tile has at least three rows. So
only a sequence's first tile reads its state, and that tile also updates it.
"""

import attrs
import torch
import triton.language as tl

from samebits_row_kernels.triton_primitives import (
    AlignedPointer,
    AnyPointer,
    Block,
    Kernel,
    TileTable,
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


@attrs.frozen
class Tile:
    rows: int = attrs.field(validator=attrs.validators.ge(_STATE_ROWS.value))
    columns: int
    warps: int


def _default_tile(architecture: int, channels: int) -> Tile:
    """Four columns for a thread, so that FP32 states and bfloat16 rows are spread over the threads alike."""
    return Tile(16, 512, 4)


TILES = TileTable("convolve", _default_tile)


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
    tile = TILES(channels)
    _convolve[max_tiles(rows, len(batch), tile.rows) if len(batch) else 0, cdiv(channels, tile.columns)](
        *(*source, *taps, *aligned("out", out, rows, channels), *state_args),
        *(len(batch), channels, tile.rows, tile.columns),
        num_warps=tile.warps,
    )
    return out


@inline
def _input(x: Block, x_stride: Block, r: Block, start: Block, state: Block, inside: Block, CHANNELS: Block) -> Block:
    """Input row r of the sequence at row `start`; earlier rows come from its state. Pointers include the column."""
    new = tl.load(row(x, x_stride, r), inside & (r >= start), 0.0).to(tl.float32)
    return tl.where(r >= start, new, tl.load(state + (_STATE_ROWS + r - start) * CHANNELS, inside & (r < start), 0.0))


@inline
def _window(
    x: Block, x_stride: Block, r: Block, start: Block, state: Block, inside: Block, CHANNELS: Block
) -> tuple[Block, Block, Block]:
    """The three inputs before row r."""
    oldest = _input(x, x_stride, r - 3, start, state, inside, CHANNELS)
    middle = _input(x, x_stride, r - 2, start, state, inside, CHANNELS)
    return oldest, middle, _input(x, x_stride, r - 1, start, state, inside, CHANNELS)


@inline
def _store_window(state: Block, oldest: Block, middle: Block, newest: Block, inside: Block, CHANNELS: Block) -> None:
    tl.store(state, oldest, inside)
    tl.store(state + CHANNELS, middle, inside)
    tl.store(state + 2 * CHANNELS, newest, inside)


@inline
def _tap(weight: Block, weight_stride: Block, tap: tl.constexpr, inside: Block) -> Block:
    return tl.load(row(weight, weight_stride, tl.full((), tap, tl.int32)), inside, 0.0).to(tl.float32)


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
    first, running = start + tile * ROWS, tl.load(slots + sequence)
    if first >= end:
        return
    column, last = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.minimum(first + ROWS, end)
    inside, state = column < CHANNELS, row(states, states_stride, running) + column
    w0, w1 = _tap(weight + column, weight_stride, 0, inside), _tap(weight + column, weight_stride, 1, inside)
    w2, w3 = _tap(weight + column, weight_stride, 2, inside), _tap(weight + column, weight_stride, 3, inside)
    x0, x1, x2 = _window(x + column, x_stride, first, start, state, inside, CHANNELS)
    for step in range(last - first):
        r = first + step
        x3 = tl.load(row(x, x_stride, r) + column, inside, 0.0).to(tl.float32)
        snapshot, total = tl.load(snapshots + r), tl.fma(x3, w3, tl.fma(x2, w2, tl.fma(x1, w1, x0 * w0)))
        store(row(out, out_stride, r) + column, total * sigmoid(total), inside)
        x0, x1, x2 = x1, x2, x3
        if snapshot >= 0:
            _store_window(row(states, states_stride, snapshot) + column, x0, x1, x2, inside, CHANNELS)
    if tile == 0:
        if last < end:
            x0, x1, x2 = _window(x + column, x_stride, end, start, state, inside, CHANNELS)
        tl.debug_barrier()  # One thread may overwrite what another has read.
        _store_window(state, x0, x1, x2, inside, CHANNELS)
