"""A vision tower's row-wise kernels, in FP32. A patch's *place* is its row and column among the image's patches."""

import math

import torch

from .._vision import check_contiguous
from .runtime.checks import check
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.elementary import absolute, exp, round_to_bf16, rsqrt, sigmoid, sum_of_squares
from .simd.memory import (
    Bf16Rows,
    ByteRows,
    FloatRows,
    Floats,
    Ints,
    load,
    load_masked,
    row,
    store_bf16,
    store_masked,
)
from .simd.vector import LANES, Vector, fma, inline, lane_sum, splat, where, zeros

_ROWS_PER_TASK = 16
_TANH_FACTOR = 2 * math.sqrt(2 / math.pi)
# Abramowitz and Stegun's formula 7.1.26 for erfc, which is accurate to 1.5e-7.
_ERFC_STEP = 0.3275911 / math.sqrt(2)
_ERFC_TERMS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


def cut_patches(
    pixels: torch.Tensor, levels: torch.Tensor, places: torch.Tensor, out: torch.Tensor, *, on: Runner = None
) -> None:
    """Write the patches of uint8 pixels [height, width, 3] at int32 places [rows, 2].

    `out` is [rows, 3, frames, side, side], with all frames alike. A channel's byte becomes levels[channel, byte].
    """
    check("pixels", pixels, None, None, 3, dtype=torch.uint8)
    check("levels", levels, 3, 256)
    check("out", out, None, 3, None, None, out.shape[-1])
    rows, _, frames, side, _ = out.shape
    check("out", out, rows, 3, frames, side, side)
    check("places", places, rows, 2, dtype=torch.int32)
    check_contiguous(levels=levels, places=places)
    submit(on, _cut_patches.launch(rows, pixels, *pixels.shape[:2], levels, places, frames, side, out))


def add_positions(
    x: torch.Tensor, table: torch.Tensor, places: torch.Tensor, grid: tuple[int, int], *, on: Runner = None
) -> None:
    """Add to x [rows, width] the square table [side, side, width], stretched over a grid of (rows, columns).

    The interpolation is bilinear, with aligned corners.
    """
    check("x", x, None, None)
    rows, width = x.shape
    check("table", table, len(table), len(table), width)
    check("places", places, rows, 2, dtype=torch.int32)
    check_contiguous(table=table, places=places)
    submit(on, _add_positions.launch(rows, x, width, table, len(table), places, *grid))


def layer_norm(
    x: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor, eps: float, out: torch.Tensor, *, on: Runner = None
) -> None:
    """Of each row of x [rows, width]. The variance is that of the centred values."""
    check("x", x, None, None)
    rows, width = x.shape
    check("scale", scale, width)
    check("bias", bias, width)
    check("out", out, rows, width)
    submit(on, _layer_norm.launch(-(-rows // _ROWS_PER_TASK), x, rows, width, scale, bias, eps, out))


def gelu(x: torch.Tensor, bias: torch.Tensor, *, tanh: bool, on: Runner = None) -> None:
    """Overwrite x [rows, width] with GELU(x + bias), or with its approximation by `tanh`."""
    check("x", x, None, None)
    rows, width = x.shape
    check("bias", bias, width)
    submit(on, _gelu.launch(-(-rows // _ROWS_PER_TASK), x, rows, width, bias, tanh))


def store_bfloat16(x: torch.Tensor, out: torch.Tensor, *, on: Runner = None) -> None:
    """Round x [rows, width], whose width is a multiple of 16."""
    check("x", x, None, None)
    check("out", out, *x.shape, dtype=torch.bfloat16)
    if x.shape[1] % LANES:
        raise ValueError(f"the width of x must be a multiple of {LANES}, not {x.shape[1]}")
    submit(on, _store_bfloat16.launch(len(x), x, x.shape[1], out))


@Kernel
def _cut_patches(
    task: int,
    scratch: Floats,
    pixels: ByteRows,
    height: int,
    width: int,
    levels: Floats,
    places: Ints,
    frames: int,
    side: int,
    out: FloatRows,
) -> int:
    top, left = places[2 * task] * side, places[2 * task + 1] * side
    if not (0 <= top <= height - side and 0 <= left <= width - side):
        return 1
    for plane in range(3 * frames):
        channel = plane // frames
        for y in range(side):
            source, target = row(pixels, top + y) + 3 * left + channel, row(out, task) + (plane * side + y) * side
            for x in range(side):
                target[x] = levels[256 * channel + source[3 * x]]
    return 0


@Kernel
def _add_positions(
    task: int,
    scratch: Floats,
    x: FloatRows,
    width: int,
    table: Floats,
    side: int,
    places: Ints,
    rows: int,
    columns: int,
) -> int:
    if not (0 <= places[2 * task] < rows and 0 <= places[2 * task + 1] < columns and side):
        return 1
    above, below, down = _neighbours(places[2 * task], rows, side)
    left, right, across = _neighbours(places[2 * task + 1], columns, side)
    for i in range(0, width, LANES):
        place, count = row(x, task) + i, width - i
        upper = _between(table + above * side * width + i, left * width, right * width, across, count)
        lower = _between(table + below * side * width + i, left * width, right * width, across, count)
        store_masked(place, load_masked(place, count, 0.0) + fma(lower - upper, down, upper), count)
    return 0


@inline
def _neighbours(index: int, count: int, side: int) -> tuple[int, int, float]:
    """The table's two entries around one of `count` points, and the share of the second."""
    steps = max(count - 1, 1)
    first, rest = divmod(index * (side - 1), steps)
    return first, min(first + 1, side - 1), rest / steps


@inline
def _between(values: Floats, first: int, second: int, share: float, count: int) -> Vector:
    start = load_masked(values + first, count, 0.0)
    return fma(load_masked(values + second, count, 0.0) - start, share, start)


@Kernel
def _layer_norm(
    task: int,
    scratch: Floats,
    x: FloatRows,
    rows: int,
    width: int,
    scale: Floats,
    bias: Floats,
    eps: float,
    out: FloatRows,
) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        source, target, sums = row(x, r), row(out, r), zeros()
        for i in range(0, width, LANES):
            sums += load_masked(source + i, width - i, 0.0)
        mean = splat(lane_sum(sums) / width)
        for i in range(0, width, LANES):
            store_masked(target + i, load_masked(source + i, width - i, 0.0) - mean, width - i)
        inverse = splat(rsqrt(sum_of_squares(target, width) / width + eps))
        for i in range(0, width, LANES):
            count = width - i
            value, factor = load_masked(target + i, count, 0.0) * inverse, load_masked(scale + i, count, 0.0)
            store_masked(target + i, fma(value, factor, load_masked(bias + i, count, 0.0)), count)
    return 0


@Kernel
def _gelu(task: int, scratch: Floats, x: FloatRows, rows: int, width: int, bias: Floats, tanh: int) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for i in range(0, width, LANES):
            place, count = row(x, r) + i, width - i
            value = load_masked(place, count, 0.0) + load_masked(bias + i, count, 0.0)
            if tanh:  # (1 + tanh(u)) / 2 is sigmoid(2u). The limit keeps it clear of subnormals, which are slow.
                doubled = value * fma(value * value, 0.044715 * _TANH_FACTOR, _TANH_FACTOR)
                share = sigmoid(where(doubled < -60.0, -60.0, doubled))
            else:
                share = _normal_cdf(value)
            store_masked(place, value * share, count)
    return 0


@inline
def _normal_cdf(x: Vector) -> Vector:
    t, series = 1.0 / fma(absolute(x), _ERFC_STEP, 1.0), zeros()
    for term in _ERFC_TERMS:
        series = (series + term) * t
    tail = series * 0.5 * exp(x * x * -0.5)
    return where(x < 0.0, tail, 1.0 - tail)


@Kernel
def _store_bfloat16(task: int, scratch: Floats, x: FloatRows, width: int, out: Bf16Rows) -> int:
    for i in range(0, width, LANES):
        store_bf16(row(out, task) + i, round_to_bf16(load(row(x, task) + i)))
    return 0
