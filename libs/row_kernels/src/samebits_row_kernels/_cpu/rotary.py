"""Rotary position embedding (RoPE). Sines come from a Taylor series in FP64, so they do not depend on libm."""

import math

import torch

from .._shared import check_rotary_scale
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.memory import FloatRows, Floats, IntRows, load_masked, row, store_masked
from .simd.vector import LANES, inline

_ROWS_PER_TASK = 8
_SINE_TERMS = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7, -1, -1))


def rotary_angles(
    positions: torch.Tensor,
    frequencies: torch.Tensor,
    *,
    scale: float = 1.0,
    mrope_section: tuple[int, int, int] | None = None,
    out: torch.Tensor | None = None,
    on: Runner = None,
) -> torch.Tensor:
    """[rows, 2, pairs]: the cosines and sines of int32 positions times frequencies. All layers can share them.

    Both are then multiplied by `scale` in FP32, which is how YaRN applies its attention factor.
    With `mrope_section`, `positions` is [3, rows], for time, height and width. The pairs take those in turn, as in
    Qwen's interleaved m-RoPE, until the height and the width have had their section's number. The rest take the time.
    """
    check_rotary_scale(scale)
    check("positions", positions, *((3, None) if mrope_section else (None,)), dtype=torch.int32)
    check("frequencies", frequencies, None)
    axes, (_, heights, widths) = torch.atleast_2d(positions), mrope_section or (0, 0, 0)
    rows, pairs = axes.shape[1], len(frequencies)
    out = output(out, rows, 2, pairs)
    tasks = -(-rows // _ROWS_PER_TASK)
    scaling = [] if scale == 1 else [_scale_angles.launch(tasks, out, rows, 2 * pairs, scale)]
    submit(on, _rotary_angles.launch(tasks, axes, rows, frequencies, pairs, heights, widths, out), *scaling)
    return out


def rotate(x: torch.Tensor, angles: torch.Tensor, *, on: Runner = None) -> None:
    """Apply RoPE in place to the first 2 * pairs columns of x [rows, heads, size], pairing i with i + pairs."""
    check("x", x, None, None, None)
    rows, heads, size = x.shape
    check("angles", angles, rows, 2, None)
    pairs = angles.shape[2]
    if 2 * pairs > size:
        raise ValueError(f"{pairs} rotary pairs do not fit a head of {size}")
    submit(on, _rotate.launch(-(-rows // _ROWS_PER_TASK), x, rows, heads, size, angles, pairs))


@inline
def _sine_of_turns(turns: float) -> float:
    """sin(2 * pi * turns)."""
    halves = math.floor(2 * turns + 0.5)
    angle = (2 * turns - halves) * math.pi
    series = 0.0
    for term in _SINE_TERMS:
        series = series * angle * angle + term
    return -angle * series if halves & 1 else angle * series


@Kernel
def _rotary_angles(
    task: int,
    scratch: Floats,
    axes: IntRows,
    rows: int,
    frequencies: Floats,
    pairs: int,
    heights: int,
    widths: int,
    out: FloatRows,
) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for i in range(pairs):
            axis = i % 3 if i // 3 < (heights if i % 3 == 1 else widths) else 0
            scratch[0] = row(axes, axis)[r] * frequencies[i]  # Models are trained on angles that are rounded to FP32.
            turns = scratch[0] / math.tau
            row(out, r)[i] = _sine_of_turns(turns + 0.25)
            row(out, r)[pairs + i] = _sine_of_turns(turns)
    return 0


@Kernel
def _scale_angles(task: int, scratch: Floats, angles: FloatRows, rows: int, width: int, scale: float) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for i in range(width):
            row(angles, r)[i] *= scale
    return 0


@Kernel
def _rotate(
    task: int, scratch: Floats, x: FloatRows, rows: int, heads: int, size: int, angles: FloatRows, pairs: int
) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for i in range(0, pairs, LANES):
            count = pairs - i
            cosine = load_masked(row(angles, r) + i, count, 0.0)
            sine = load_masked(row(angles, r) + pairs + i, count, 0.0)
            for head in range(heads):
                place = row(x, r) + head * size + i
                low, high = load_masked(place, count, 0.0), load_masked(place + pairs, count, 0.0)
                store_masked(place, low * cosine - high * sine, count)
                store_masked(place + pairs, high * cosine + low * sine, count)
    return 0
