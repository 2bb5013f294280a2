"""A vision tower's row-wise kernels, in FP32. `_cpu.vision` documents them. Tiles depend on a row's width alone."""

import math

import torch
import triton.language as tl

from .._vision import check_contiguous
from .checks import BF16, FP32, INT32, aligned, check, strided
from .language import AlignedPointer, AnyPointer, Block, Kernel, block_size, cdiv, inline, row, sigmoid, store

_TILE = 4096
_TANH_FACTOR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))


def _tiling(rows: int, width: int) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The grid and the last arguments of a kernel that sums nothing."""
    columns = min(block_size(width), 256)
    return (cdiv(rows, _TILE // columns), cdiv(width, columns)), (rows, width, _TILE // columns, columns)


def cut_patches(pixels: torch.Tensor, levels: torch.Tensor, places: torch.Tensor, out: torch.Tensor) -> None:
    image = strided("pixels", pixels, None, None, 3, dtypes=(torch.uint8,))
    check("levels", levels, 3, 256, dtypes=FP32)
    check("out", out, None, 3, None, None, out.shape[-1])
    rows, _, frames, side, _ = out.shape
    target = aligned("out", out, rows, 3, frames, side, side)
    check("places", places, rows, 2, dtypes=INT32)
    check_contiguous(levels=levels, places=places)
    grid, tiles = _tiling(rows, 3 * frames * side * side)
    _cut_patches[grid](*image, levels, places, *target, frames, side, *tiles)


def add_positions(x: torch.Tensor, table: torch.Tensor, places: torch.Tensor, grid: tuple[int, int]) -> None:
    target = aligned("x", x, None, None)
    rows, width = x.shape
    check("table", table, len(table), len(table), width, dtypes=FP32)
    check("places", places, rows, 2, dtypes=INT32)
    check_contiguous(table=table, places=places)
    programs, tiles = _tiling(rows, width)
    _add_positions[programs](*target, table, places, *grid, len(table), *tiles)


def layer_norm(x: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor, eps: float, out: torch.Tensor) -> None:
    source = aligned("x", x, None, None)
    rows, width = x.shape
    check("scale", scale, width)
    check("bias", bias, width)
    block = block_size(width)
    target, height = aligned("out", out, rows, width), max(1, _TILE // block)
    _layer_norm[cdiv(rows, height)](*source, *target, scale, bias, eps, rows, width, height, block)


def gelu(x: torch.Tensor, bias: torch.Tensor, *, tanh: bool) -> None:
    target = aligned("x", x, None, None)
    check("bias", bias, x.shape[1])
    grid, tiles = _tiling(*x.shape)
    _gelu[grid](*target, bias, tanh, *tiles)


def store_bfloat16(x: torch.Tensor, out: torch.Tensor) -> None:
    check("x", x, None, None)
    check("out", out, *x.shape, dtypes=BF16)
    out.copy_(x)


@inline
def _tile(rows: Block, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[Block, Block, Block]:
    """This program's rows and columns, and which of them exist."""
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    i = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return r, i, (r < rows) & (i < WIDTH)


@Kernel
def _cut_patches(
    pixels: AnyPointer,
    pixels_stride: tl.int64,
    levels: AnyPointer,
    places: AnyPointer,
    out: AlignedPointer,
    out_stride: tl.int64,
    FRAMES: tl.constexpr,
    SIDE: tl.constexpr,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r, i, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    y = tl.load(places + 2 * r, r < rows, 0) * SIDE + i // SIDE % SIDE
    x, channel = tl.load(places + 2 * r + 1, r < rows, 0) * SIDE + i % SIDE, i // (FRAMES * SIDE * SIDE)
    byte = tl.load(pixels + y.to(tl.int64) * pixels_stride + 3 * x + channel, inside, 0).to(tl.int32)
    store(row(out, out_stride, r) + i, tl.load(levels + 256 * channel + byte, inside, 0.0), inside)


@inline
def _neighbours(index: Block, count: Block, SIDE: tl.constexpr) -> tuple[Block, Block, Block]:
    steps, scaled = tl.maximum(count - 1, 1), index * (SIDE - 1)
    return scaled // steps, tl.minimum(scaled // steps + 1, SIDE - 1), (scaled % steps).to(tl.float32) / steps


@inline
def _between(first: Block, second: Block, share: Block, inside: Block) -> Block:
    start = tl.load(first, inside, 0.0)
    return start + (tl.load(second, inside, 0.0) - start) * share


@Kernel
def _add_positions(
    x: AlignedPointer,
    x_stride: tl.int64,
    table: AnyPointer,
    places: AnyPointer,
    grid_rows: tl.int32,
    grid_columns: tl.int32,
    SIDE: tl.constexpr,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r, i, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    above, below, down = _neighbours(tl.load(places + 2 * r, r < rows, 0), grid_rows, SIDE)
    left, right, across = _neighbours(tl.load(places + 2 * r + 1, r < rows, 0), grid_columns, SIDE)
    above, below = table + above * (SIDE * WIDTH) + i, table + below * (SIDE * WIDTH) + i
    upper = _between(above + left * WIDTH, above + right * WIDTH, across, inside)
    lower = _between(below + left * WIDTH, below + right * WIDTH, across, inside)
    pointers = row(x, x_stride, r) + i
    store(pointers, tl.load(pointers, inside, 0.0).to(tl.float32) + (upper + (lower - upper) * down), inside)


@Kernel
def _layer_norm(
    x: AlignedPointer,
    x_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    scale: AnyPointer,
    bias: AnyPointer,
    eps: tl.float32,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r, i, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    values = tl.load(row(x, x_stride, r) + i, inside, 0.0).to(tl.float32)
    scales, biases = tl.load(scale + i, i < WIDTH, 0.0).to(tl.float32), tl.load(bias + i, i < WIDTH, 0.0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + eps)
    store(row(out, out_stride, r) + i, centred * inverse * scales + biases, inside)


@Kernel
def _gelu(
    x: AlignedPointer,
    x_stride: tl.int64,
    bias: AnyPointer,
    TANH: tl.constexpr,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r, i, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    pointers = row(x, x_stride, r) + i
    values = tl.load(pointers, inside, 0.0).to(tl.float32) + tl.load(bias + i, i < WIDTH, 0.0).to(tl.float32)
    if TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u).
        share = sigmoid(tl.maximum(values * (values * values * 0.044715 + 1) * _TANH_FACTOR, -60.0))
    else:
        share = 0.5 + 0.5 * tl.erf(values * _SQRT_HALF)
    store(pointers, values * share, inside)
