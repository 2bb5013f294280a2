"""Linear layers. Inputs are rounded to bfloat16, and the batch size picks only the tile, which changes no bit."""

import math

import attrs
import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from .checks import aligned, aligned_bf16, check, output
from .gemm import Tile, multiply, multiply_packed, new_accumulator, pipelined, register_limit, widening, write_tile
from .hardware import has_warpgroups, sms, typical_sms
from .language import AlignedPointer, Block, Kernel, block_size, cdiv, dot, inline, row
from .packing import PackedMatrices
from .reorder import reorder
from .tiles import TileTable
from .weight import Weight, widen_rows

_GROUP_M = tl.constexpr(8)  # Neighbouring programs cover this many row tiles, and so share weights in L2.
_DECODE_ROWS = 64
_LARGEST_CLASS = 8192
_WIDENING_ROWS = 88  # On an H100, widening a weight takes as long as multiplying it by this many rows.
_PANEL = 256  # The widest tile.

MOST_PACKED_ROWS = 1024
"""With more rows, a quantised weight is first widened into scratch memory. That changes no bit either."""
SCRATCH_BYTES = 128 << 20


def _default_tile(architecture: int, rows: int, columns: int, inputs: int) -> Tile:
    count, warpgroups = typical_sms(architecture), has_warpgroups(architecture)
    if rows <= _DECODE_ROWS:  # Bound by the weights: the widest tile that gives nearly every SM some to read.
        width = next((each for each in (128, 64, 32) if cdiv(columns, each) >= 0.9 * count), 16)
        shares_sm = warpgroups and cdiv(columns, width) > count
        return pipelined(architecture, _DECODE_ROWS if warpgroups else rows, width, 2 if shares_sm else 1)

    def programs(shape: tuple[int, int]) -> int:
        return cdiv(rows, shape[0]) * cdiv(columns, shape[1])

    # Bound by what the busiest SM loads from L2.
    shapes = [(128, 256)] * warpgroups + [(128, 128), (64, 128), (64, 64), (64, 32)]
    shape = min(shapes, key=lambda shape: cdiv(programs(shape), count) * sum(shape))
    tile = pipelined(architecture, *shape, 1)
    if architecture == 90 and programs(shape) > count:  # The stores need room beside the next tile's loads.
        return attrs.evolve(tile, stages=min(tile.stages, 4), tma=True)
    return tile


TILES = TileTable("linear", _default_tile)
"""By rows, the weight's rows, and inputs."""


def _default_packed_tile(architecture: int, rows: int, columns: int, inputs: int, bits: int) -> Tile:
    """Bound by the instructions of the busiest SM, which widens each weight of a tile and multiplies it by each row."""
    count, warpgroups = typical_sms(architecture), has_warpgroups(architecture)

    def per_sm(shape: tuple[int, int]) -> int:
        return cdiv(cdiv(rows, shape[0]) * cdiv(columns, shape[1]), count)

    shapes = [(min(rows, 32), 64)] + [(16, 32)] * (not warpgroups)  # In 32 x 32, two warps would widen each weight.
    shapes = [shape for shape in ((128, 128), (64, 128), (64, 64)) if shape[0] <= rows] + shapes
    shapes = [shape for shape in shapes if widening(architecture, *shape, bits, 1).stages > 2] or shapes
    height, width = shape = min(shapes, key=lambda shape: per_sm(shape) * shape[1] * (_WIDENING_ROWS + shape[0]))
    most_per_sm = 1 if width == 128 else 3 if warpgroups and height <= 32 else 2
    return widening(architecture, height, width, bits, min(per_sm(shape), most_per_sm))


PACKED_TILES = TileTable("quantized_linear", _default_packed_tile)
"""By rows, the weight's rows, inputs, and the bits of a weight."""


def linear(x: torch.Tensor, weight: Weight, *, out: torch.Tensor | None = None, add: bool = False) -> torch.Tensor:
    """x @ weight.T for x of [rows, inputs], cast to bfloat16 first. With `add`, the product is added to `out`."""
    matrix, (x, _) = weight._matrix, aligned_bf16("x", x, None, weight.inputs)
    if add and (out is None or weight._gated):
        raise ValueError("add needs an `out` to add to, and a weight that is not gated")
    out = output(out, x, len(x), weight.outputs)
    check("out", out, len(x), weight.outputs)
    if isinstance(matrix, PackedMatrices) and matrix.orders is not None:
        x = reorder(x, matrix.orders)
    if isinstance(matrix, PackedMatrices) and len(x) > MOST_PACKED_ROWS:
        _through_scratch(x, matrix, out, weight._gated, add)
    else:
        _launch(x, matrix, out, weight._gated, add)
    return out


def _through_scratch(x: torch.Tensor, matrix: PackedMatrices, out: torch.Tensor, gated: bool, add: bool) -> None:
    """Widen each weight once, and not once for every tile of rows. A large matrix goes in slabs of about equal size."""
    (columns, inputs), parts = matrix.shape, 2 if gated else 1
    most_panels = max(1, SCRATCH_BYTES // (2 * inputs * _PANEL))
    slab = cdiv(columns, cdiv(columns, most_panels * _PANEL) * _PANEL) * _PANEL
    scratch = x.new_empty(min(slab, columns), inputs)
    for first in range(0, columns, slab):
        widen_rows(matrix, first, widened := scratch[: columns - first])
        _launch(x, widened, out[:, first // parts : (first + slab) // parts], gated, add)


def _launch(x: torch.Tensor, matrix: torch.Tensor | PackedMatrices, out: torch.Tensor, gated: bool, add: bool) -> None:
    rows, (columns, inputs) = len(x), matrix.shape
    shape_class = min(block_size(rows), _LARGEST_CLASS), columns, inputs
    if isinstance(matrix, PackedMatrices):
        data, layout, tile = matrix.words, matrix.layout, PACKED_TILES(*shape_class, matrix.layout.bits)
    else:
        data, layout, tile = matrix, None, TILES(*shape_class)
    unit = math.gcd(out.stride(0), 8)  # `out` may have any alignment, which affects the stores but no sum.
    common = rows, out, out.stride(0) // unit, unit, columns, inputs, gated, add, tile.rows, tile.columns, tile.depth
    programs = cdiv(rows, tile.rows) * cdiv(columns, tile.columns)
    if tile.tma and layout is None and rows > 1 and x.stride(0) >= inputs:  # A descriptor needs a true stride.
        _linear_tma[min(programs, sms(x.device))](
            TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
            TensorDescriptor.from_tensor(data, [tile.columns, tile.depth]),
            *common,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    else:
        _linear[programs](
            *aligned("x", x, *x.shape),
            data,
            *common,
            tile.swapped,
            layout,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=register_limit(tile) if layout else None,
        )


@inline
def _tile_origin(
    tile: Block, rows: Block, WEIGHT_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[Block, Block]:
    """A tile's first row of x and first row of the weight."""
    PER_GROUP: tl.constexpr = _GROUP_M * ((WEIGHT_ROWS + COLUMNS - 1) // COLUMNS)
    group = tile // PER_GROUP
    within = tile - group * PER_GROUP
    group_tiles = tl.minimum((rows + ROWS - 1) // ROWS - group * _GROUP_M, _GROUP_M)
    return (group * _GROUP_M + within % group_tiles) * ROWS, within // group_tiles * COLUMNS


@Kernel
def _linear(
    x: AlignedPointer,
    x_stride: tl.int64,
    matrix: AlignedPointer,
    rows: tl.int32,
    out: AlignedPointer,
    out_stride: tl.int64,
    OUT_UNIT: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SWAPPED: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    top, first = _tile_origin(tl.program_id(0), rows, WEIGHT_ROWS, ROWS, COLUMNS)
    r = top + tl.arange(0, ROWS)
    if LAYOUT is not None and ROWS > 64:  # No registers are left for masks, so the last row fills the tile.
        x_rows, present = row(x, x_stride, tl.minimum(r, rows - 1)), tl.full((ROWS,), True, tl.int1)
    else:
        x_rows, present = row(x, x_stride, r), r < rows
    if LAYOUT is None:
        weight_row = tl.minimum(first + tl.arange(0, COLUMNS), WEIGHT_ROWS - 1)
        product = multiply(x_rows, present, matrix + weight_row.to(tl.int64) * INPUTS, INPUTS, DEPTH, SWAPPED)
    else:
        product = multiply_packed(x_rows, present, matrix, first, LAYOUT, INPUTS, COLUMNS, DEPTH, SWAPPED)
    write_tile(product, out + r.to(tl.int64) * out_stride * OUT_UNIT, r < rows, first, WEIGHT_ROWS, GATED, ADD)


@Kernel
def _linear_tma(
    x: tl.tensor_descriptor,
    matrix: tl.tensor_descriptor,
    rows: tl.int32,
    out: AlignedPointer,
    out_stride: tl.int64,
    OUT_UNIT: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The two loops are pipelined as one, so the next tile's loads overlap this one's stores. TMA pads with zeros."""
    tiles = (rows + ROWS - 1) // ROWS * ((WEIGHT_ROWS + COLUMNS - 1) // COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        top, first = _tile_origin(tile, rows, WEIGHT_ROWS, ROWS, COLUMNS)
        product = new_accumulator(ROWS, COLUMNS)
        for k in range(0, INPUTS, DEPTH):
            product = dot(x.load([top, k]), tl.trans(matrix.load([first, k])), product)
        r = top + tl.arange(0, ROWS)
        write_tile(product, out + r.to(tl.int64) * out_stride * OUT_UNIT, r < rows, first, WEIGHT_ROWS, GATED, ADD)
