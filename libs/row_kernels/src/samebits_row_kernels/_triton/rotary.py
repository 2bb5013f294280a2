"""Rotary position embedding. Angles are rounded to FP32, as in training."""

import torch
import triton.language as tl

from .._shared import check_rotary_scale
from .checks import FP32, INT32, aligned, check, output, strided
from .language import AlignedPointer, AnyPointer, Kernel, block_size, cdiv, row, store

_TILE = 1024


def rotary_angles(
    positions: torch.Tensor,
    frequencies: torch.Tensor,
    *,
    scale: float = 1.0,
    mrope_section: tuple[int, int, int] | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """[rows, 2, pairs]: the cosines and sines of int32 positions times frequencies. All layers can share them.

    Both are then multiplied by `scale` in FP32, which is how YaRN applies its attention factor.
    With `mrope_section`, `positions` is [3, rows], for time, height and width. The pairs take those in turn, as in
    Qwen's interleaved m-RoPE, until the height and the width have had their section's number. The rest take the time.
    """
    check_rotary_scale(scale)
    check("positions", positions, *((3, None) if mrope_section else (None,)), dtypes=INT32)
    check("frequencies", frequencies, None, dtypes=FP32)
    rows, pairs, (_, heights, widths) = positions.shape[-1], len(frequencies), mrope_section or (0, 0, 0)
    out = output(out, positions, rows, 2, pairs)
    target = strided("out", out, rows, 2, pairs, dtypes=FP32)
    _rotary_angles[cdiv(rows * pairs, _TILE)](
        positions, positions.stride(0), rows, frequencies, *target, pairs, heights, widths, float(scale), _TILE
    )
    return out


def rotate(x: torch.Tensor, angles: torch.Tensor) -> None:
    """Apply RoPE in place to the first 2 * pairs columns of x [rows, heads, size], pairing i with i + pairs."""
    source = aligned("x", x, None, None, None)
    rows, heads, size = x.shape
    table, pairs = strided("angles", angles, rows, 2, None, dtypes=FP32), angles.shape[2]
    if 2 * pairs > size:
        raise ValueError(f"{pairs} rotary pairs do not fit a head of {size}")
    block = block_size(pairs)
    tile_heads = max(1, _TILE // block)
    _rotate[cdiv(rows * heads, tile_heads)](*source, *table, rows, heads, size, pairs, tile_heads, block)


@Kernel
def _rotary_angles(
    positions: AnyPointer,
    axis_stride: tl.int64,
    rows: tl.int32,
    frequencies: AnyPointer,
    out: AnyPointer,
    out_stride: tl.int64,
    PAIRS: tl.constexpr,
    HEIGHTS: tl.constexpr,
    WIDTHS: tl.constexpr,
    SCALE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    item = tl.program_id(0) * TILE + tl.arange(0, TILE)
    r, pair = item // PAIRS, item % PAIRS
    axis = tl.where(pair // 3 < tl.where(pair % 3 == 1, HEIGHTS, WIDTHS), pair % 3, 0)
    angle = tl.load(positions + axis * axis_stride + r, r < rows, 0).to(tl.float32) * tl.load(frequencies + pair)
    tl.store(out + r * out_stride + pair, tl.cos(angle) * SCALE, r < rows)
    tl.store(out + r * out_stride + PAIRS + pair, tl.sin(angle) * SCALE, r < rows)


@Kernel
def _rotate(
    x: AlignedPointer,
    x_stride: tl.int64,
    angles: AnyPointer,
    angles_stride: tl.int64,
    rows: tl.int32,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, pair = tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    r = head // HEADS
    inside, pointers = (r < rows) & (pair < PAIRS), row(x, x_stride, r) + head % HEADS * SIZE + pair
    cosine = tl.load(angles + r * angles_stride + pair, inside, 0.0)
    sine = tl.load(angles + r * angles_stride + PAIRS + pair, inside, 0.0)
    low, high = tl.load(pointers, inside, 0.0).to(tl.float32), tl.load(pointers + PAIRS, inside, 0.0).to(tl.float32)
    store(pointers, low * cosine - high * sine, inside)
    store(pointers + PAIRS, high * cosine + low * sine, inside)
