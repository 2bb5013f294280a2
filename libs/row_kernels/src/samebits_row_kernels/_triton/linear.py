"""Linear layers. Inputs are rounded to bfloat16, and one accumulator sums an output's products in ascending order.

There is no split-K. The batch size picks only a tile's rows and columns, and every tile has at least 64 rows, so that
all of them use the same tensor-core instruction.
"""

import math

import attrs
import torch
import triton.language as tl

from .checks import BF16, aligned, check, output
from .language import AlignedPointer, Block, Kernel, block_size, cdiv, dot, inline, row, sigmoid, store
from .tiles import TileTable
from .weight import Weight

_BLOCK_K = tl.constexpr(64)
_GROUP_M = tl.constexpr(8)  # Neighbouring programs cover this many row tiles, and so share weights in L2.
_LARGE_SHARED_MEMORY = (90, 100)
_ENOUGH_PROGRAMS = 120


@attrs.frozen
class Tile:
    rows: int
    columns: int
    warps: int
    stages: int


_NARROW, _SQUARE, _WIDE = Tile(64, 32, 4, 8), Tile(128, 128, 8, 3), Tile(128, 256, 8, 3)


def _default_tile(architecture: int, rows: int, columns: int, inputs: int) -> Tile:
    """The largest tile that still gives nearly every SM a program."""
    for tile in (_WIDE, _SQUARE) if architecture in _LARGE_SHARED_MEMORY else (_SQUARE,):
        if rows > _NARROW.rows and cdiv(rows, tile.rows) * cdiv(columns, tile.columns) >= _ENOUGH_PROGRAMS:
            return tile
    return _NARROW


TILES = TileTable("linear", _default_tile)


def linear(x: torch.Tensor, weight: Weight, *, out: torch.Tensor | None = None, add: bool = False) -> torch.Tensor:
    """x @ weight.T for x of [rows, inputs], cast to bfloat16 first. With `add`, the product is added to `out`."""
    check("x", x, None, weight.inputs)
    if add and (out is None or weight._gated):
        raise ValueError("add needs an `out` to add to, and a weight that is not gated")
    rows, columns = len(x), len(weight._matrix)
    out, tile = output(out, x, rows, weight.outputs), TILES(block_size(rows), columns, weight.inputs)
    check("out", out, rows, weight.outputs)
    unit = math.gcd(out.stride(0), 8)  # `out` may have any alignment, which affects the stores but no sum.
    _linear[cdiv(rows, tile.rows) * cdiv(columns, tile.columns)](
        *aligned("x", x.to(torch.bfloat16), rows, weight.inputs, dtypes=BF16),
        rows,
        weight._matrix,
        out,
        out.stride(0) // unit,
        unit,
        *weight._matrix.shape,
        weight._gated,
        add,
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@inline
def gemm_tile(x_rows: Block, present: Block, weight_rows: Block, INPUTS: tl.constexpr, GATED: tl.constexpr) -> Block:
    """One tile of the product, from pointers to rows of x, [rows, 1], and to rows of the weight, [1, columns]."""
    k = tl.arange(0, _BLOCK_K)
    left, right = x_rows + k[None, :], weight_rows + k[:, None]
    accumulator = tl.full((x_rows.shape[0], weight_rows.shape[1]), 0, tl.float32)
    for first in range(0, INPUTS, _BLOCK_K):
        if INPUTS // _BLOCK_K * _BLOCK_K == INPUTS:
            accumulator = dot(tl.load(left, present, 0.0), tl.load(right), accumulator)
        else:
            inside = k < INPUTS - first
            accumulator = dot(
                tl.load(left, present & inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0), accumulator
            )
        left += _BLOCK_K
        right += _BLOCK_K
    if GATED:
        gate, up = tl.split(tl.reshape(accumulator, (x_rows.shape[0], weight_rows.shape[1] // 2, 2)))
        accumulator = gate * sigmoid(gate) * up
    return accumulator


@Kernel
def _linear(
    x: AlignedPointer,
    x_stride: tl.int64,
    rows: tl.int32,
    matrix: AlignedPointer,
    out: AlignedPointer,
    out_stride: tl.int64,
    OUT_UNIT: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    PER_GROUP: tl.constexpr = _GROUP_M * ((WEIGHT_ROWS + COLUMNS - 1) // COLUMNS)
    group, within = tl.program_id(0) // PER_GROUP, tl.program_id(0) % PER_GROUP
    group_tiles = tl.minimum((rows + ROWS - 1) // ROWS - group * _GROUP_M, _GROUP_M)
    r = (group * _GROUP_M + within % group_tiles) * ROWS + tl.arange(0, ROWS)[:, None]
    panel = within // group_tiles
    weight_row = tl.minimum(panel * COLUMNS + tl.arange(0, COLUMNS), WEIGHT_ROWS - 1).to(tl.int64)
    accumulator = gemm_tile(row(x, x_stride, r), r < rows, matrix + weight_row[None, :] * INPUTS, INPUTS, GATED)

    column = panel * accumulator.shape[1] + tl.arange(0, accumulator.shape[1])[None, :]
    pointers = out + r.to(tl.int64) * out_stride * OUT_UNIT + column
    inside = (r < rows) & (column < WEIGHT_ROWS // (2 if GATED else 1))
    if ADD:
        accumulator += tl.load(pointers, inside, 0.0).to(tl.float32)
    store(pointers, accumulator, inside)
