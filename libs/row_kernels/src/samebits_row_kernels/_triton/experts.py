"""The grouped GEMM of a mixture of experts. Each product has the bits that `linear` gives with that expert's matrix.

The (row, expert) pairs are sorted by expert on the GPU, and the grid covers the most tiles that they could fill, so one
CUDA graph serves any routing. The weights of an expert that no row chose are never read.
"""

import attrs
import torch
import triton.language as tl

from .._shared import MAX_EXPERTS
from .checks import BF16, INT32, aligned, check, output, strided
from .language import AlignedPointer, AnyPointer, Block, Kernel, block_size, cdiv, inline, row, store
from .linear import Tile, gemm_tile
from .weight import Weight

_SCAN_BLOCK = tl.constexpr(1024)
_NARROW, _MIDDLE, _SQUARE = Tile(64, 32, 4, 6), Tile(64, 128, 4, 3), Tile(128, 128, 8, 3)
_FEW_PAIRS = 32


@attrs.frozen(eq=False)
class ExpertWeights:
    """A bfloat16 matrix of [outputs, inputs] for each expert. Made by `empty` and `fill`."""

    experts: int
    outputs: int
    inputs: int
    _matrices: torch.Tensor = attrs.field(repr=False)
    """[experts, outputs, 2 if gated else 1, inputs]"""

    @classmethod
    def empty(
        cls, experts: int, outputs: int, inputs: int, *, gated: bool = False, device: torch.device | str = "cuda"
    ) -> "ExpertWeights":
        """Zeros. A gated expert has two matrices, and gives silu(x @ gate.T) * (x @ up.T)."""
        if not 0 < experts <= MAX_EXPERTS:
            raise ValueError(f"there must be 1 to {MAX_EXPERTS} experts, not {experts}")
        stack = Weight.empty(experts * outputs * (2 if gated else 1), inputs, device=device)
        return cls(experts, outputs, inputs, stack._matrix.view(experts, outputs, -1, inputs))

    def fill(self, expert: int, *matrices: torch.Tensor) -> None:
        """Write one expert's matrix, or its gate and up matrices, from any device. Values are rounded to bfloat16."""
        shapes = [list(matrix.shape) for matrix in matrices]
        if not 0 <= expert < self.experts or shapes != [[self.outputs, self.inputs]] * self._matrices.shape[2]:
            raise ValueError(f"matrices of {shapes} do not fit expert {expert} of {self}")
        for number, matrix in enumerate(matrices):
            self._matrices[expert, :, number] = matrix


def choose_tile(pairs: int, experts: int) -> Tile:
    """Narrow tiles spread a few experts over all SMs. Tall ones pay off once the average expert fills them."""
    if pairs <= _FEW_PAIRS:
        return _NARROW
    return _SQUARE if pairs >= experts * _SQUARE.rows else _MIDDLE


def expert_linear(
    x: torch.Tensor, weights: ExpertWeights, chosen: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Multiply each row by its experts, the int32 `chosen` of [rows, top]. Returns [rows, top, outputs].

    `x` is [rows, inputs], or [rows, top, inputs] with a separate input for each chosen expert. It is copied to bfloat16
    if it has another type. Nothing is written for an expert number that is out of range.
    """
    choices = strided("chosen", chosen, None, None, dtypes=INT32)
    (rows, top), (experts, outputs, parts, inputs) = chosen.shape, weights._matrices.shape
    shape = (rows, top, inputs) if x.ndim == 3 else (rows, inputs)
    check("x", x, *shape)
    out, pairs = output(out, x, rows, top, outputs), rows * top

    sorted_pairs, offsets = chosen.new_empty(pairs), chosen.new_empty(experts + 1)
    _group_by_expert[experts + 1 if pairs else 0](*choices, pairs, sorted_pairs, offsets, top, experts)
    tile = choose_tile(pairs, experts)
    _expert_linear[min(pairs, pairs // tile.rows + experts) * cdiv(parts * outputs, tile.columns)](
        *aligned("x", x.to(torch.bfloat16), *shape, dtypes=BF16),
        sorted_pairs,
        offsets,
        weights._matrices,
        *aligned("out", out, rows, top, outputs),
        top,
        inputs if x.ndim == 3 else 0,
        *weights._matrices.shape,
        block_size(experts),
        tile.rows,
        tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@Kernel
def _group_by_expert(
    chosen: AnyPointer,
    chosen_stride: tl.int64,
    pairs: tl.int32,
    sorted_pairs: AnyPointer,
    offsets: AnyPointer,
    TOP: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """Program e lists its expert's pairs in ascending order from offsets[e] on. One more writes the last offset."""
    expert, index = tl.program_id(0), 0
    for first in range(0, pairs, _SCAN_BLOCK):
        pair = first + tl.arange(0, _SCAN_BLOCK)
        pair_expert = tl.load(chosen + pair // TOP * chosen_stride + pair % TOP, pair < pairs, EXPERTS)
        index += tl.sum((pair_expert < expert).to(tl.int32))
    tl.store(offsets + expert, index)
    for first in range(0, pairs, _SCAN_BLOCK):
        pair = first + tl.arange(0, _SCAN_BLOCK)
        owned = tl.load(chosen + pair // TOP * chosen_stride + pair % TOP, pair < pairs, -1) == expert
        tl.store(sorted_pairs + index + tl.cumsum(owned.to(tl.int32), 0) - 1, pair, owned)
        index += tl.sum(owned.to(tl.int32))


@inline
def _expert_of_tile(
    offsets: Block, tile: Block, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Block, Block]:
    """A tile's expert, which is at least EXPERTS past the last tile, and its number among that expert's tiles."""
    each = tl.arange(0, BLOCK)
    pairs = tl.load(offsets + each + 1, each < EXPERTS, 0) - tl.load(offsets + each, each < EXPERTS, 0)
    tiles = (pairs + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    return tl.sum(earlier.to(tl.int32)), tile - tl.sum(tl.where(earlier, tiles, 0))


@Kernel
def _expert_linear(
    x: AlignedPointer,
    x_stride: tl.int64,
    sorted_pairs: AnyPointer,
    offsets: AnyPointer,
    matrices: AlignedPointer,
    out: AlignedPointer,
    out_stride: tl.int64,
    TOP: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    WEIGHT_ROWS: tl.constexpr = PARTS * OUTPUTS
    PANELS: tl.constexpr = (WEIGHT_ROWS + COLUMNS - 1) // COLUMNS
    expert, tile = _expert_of_tile(offsets, tl.program_id(0) // PANELS, EXPERTS, BLOCK, ROWS)
    if expert < EXPERTS:
        index = tl.load(offsets + expert) + tile * ROWS + tl.arange(0, ROWS)[:, None]
        present, panel = index < tl.load(offsets + expert + 1), tl.program_id(0) % PANELS
        pair = tl.load(sorted_pairs + index, present, 0)
        r, rank = pair // TOP, pair % TOP
        weight_row = expert * WEIGHT_ROWS + tl.minimum(panel * COLUMNS + tl.arange(0, COLUMNS), WEIGHT_ROWS - 1)
        weight_rows = matrices + weight_row.to(tl.int64)[None, :] * INPUTS
        accumulator = gemm_tile(row(x, x_stride, r) + rank * RANK_STRIDE, present, weight_rows, INPUTS, PARTS == 2)
        column = panel * accumulator.shape[1] + tl.arange(0, accumulator.shape[1])[None, :]
        store(row(out, out_stride, r) + rank * OUTPUTS + column, accumulator, present & (column < OUTPUTS))
