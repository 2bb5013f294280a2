"""The grouped GEMM of a mixture of experts. Each product has the bits that `linear` gives with that expert's matrix.

The (row, expert) pairs are grouped by expert on the GPU, and persistent programs share the tiles that they fill, so one
CUDA graph serves any routing. The weights of an expert that no row chose are never read. Pairs that all fit one tile
need no grouping: each chosen expert takes that tile, with the other experts' pairs masked.
"""

import attrs
import torch
import triton.language as tl

from .._quantized import QuantFormat
from .._shared import MAX_EXPERTS
from .checks import INT32, aligned, aligned_bf16, output, strided
from .gemm import Tile, multiply, multiply_packed, pipelined, register_limit, widening, write_tile
from .hardware import has_warpgroups, sms
from .language import AlignedPointer, AnyPointer, Block, Kernel, block_size, cdiv, inline, row
from .packing import PackedMatrices
from .reorder import reorder
from .tiles import TileTable
from .weight import Matrix, empty_matrices, floats

_SCAN_BLOCK = tl.constexpr(4096)
_PROGRAMS_PER_SM = 2  # If both fit, one multiplies while the other stores or looks for its next tile.
_FEW_PAIRS = 64
_LARGEST_CLASS = 8192


@attrs.frozen(eq=False)
class ExpertWeights:
    """A bfloat16 or quantised matrix of [outputs, inputs] for each expert. Made by `empty` and `fill`."""

    experts: int
    outputs: int
    inputs: int
    _matrices: torch.Tensor | PackedMatrices = attrs.field(repr=False)
    """Each is laid out like a `Weight`'s. A tensor is [experts, outputs, parts, inputs]."""

    @classmethod
    def empty(
        cls,
        experts: int,
        outputs: int,
        inputs: int,
        dtype: torch.dtype | QuantFormat = torch.bfloat16,
        *,
        gated: bool = False,
        device: torch.device | str = "cuda",
    ) -> "ExpertWeights":
        """Zeros. A gated expert has two matrices, and gives silu(x @ gate.T) * (x @ up.T)."""
        if not 0 < experts <= MAX_EXPERTS:
            raise ValueError(f"there must be 1 to {MAX_EXPERTS} experts, not {experts}")
        matrices = empty_matrices(experts, outputs * (2 if gated else 1), inputs, dtype, device)
        if isinstance(matrices, torch.Tensor):
            matrices = matrices.view(experts, outputs, -1, inputs)
        return cls(experts, outputs, inputs, matrices)

    def unfused(self) -> "ExpertWeights":
        """Of gated experts, as `Weight.unfused`."""
        if self._parts != 2:
            raise ValueError("only gated experts can be unfused")
        matrices = self._matrices
        if isinstance(matrices, torch.Tensor):
            matrices = matrices.view(self.experts, -1, 1, self.inputs)
        return attrs.evolve(self, outputs=2 * self.outputs, matrices=matrices)

    @property
    def _parts(self) -> int:
        """2 if gated, and otherwise 1."""
        matrices = self._matrices
        return matrices.shape[0] // self.outputs if isinstance(matrices, PackedMatrices) else matrices.shape[2]

    def fill(self, expert: int, *matrices: Matrix) -> None:
        """Write one expert's matrix, or its gate and up matrices, from any device. Each expert has its own order."""
        shapes = [list(matrix.shape) for matrix in matrices]
        if not 0 <= expert < self.experts or shapes != [[self.outputs, self.inputs]] * self._parts:
            raise ValueError(f"matrices of {shapes} do not fit expert {expert} of {self}")
        if isinstance(self._matrices, PackedMatrices):
            self._matrices.fill(expert, *matrices)
        else:
            for number, matrix in enumerate([*map(floats, matrices)]):
                self._matrices[expert, :, number] = matrix


def _default_tile(architecture: int, rows: int, top: int, experts: int, columns: int, inputs: int) -> Tile:
    """Narrow tiles spread a few experts over all SMs. Tall ones pay off once the average expert fills them."""
    per_sm, pairs = _PROGRAMS_PER_SM if has_warpgroups(architecture) else 1, rows * top
    if pairs <= _FEW_PAIRS:  # A lone row's experts should still give about 256 tiles.
        return pipelined(architecture, _FEW_PAIRS, 32 if top * columns <= 256 * 32 else 64, per_sm)
    if pairs < 128 * experts:
        return pipelined(architecture, 64, 128, per_sm)
    return pipelined(architecture, 128, 256 if has_warpgroups(architecture) else 128, 1)


TILES = TileTable("expert_linear", _default_tile)
"""By rows, experts per row, experts, the rows of an expert's weight, and inputs."""


def _default_packed_tile(
    architecture: int, rows: int, top: int, experts: int, columns: int, inputs: int, bits: int
) -> Tile:
    """A tile has room for twice the average expert's pairs. Only with wgmma are empty rows cheaper than grouping."""
    pairs, warpgroups = rows * top, has_warpgroups(architecture)
    if pairs <= _FEW_PAIRS:
        return widening(architecture, *((_FEW_PAIRS, 64) if warpgroups else (16, 32)), bits, _PROGRAMS_PER_SM)
    height = min(block_size(2 * pairs // experts), 128 if warpgroups else 64)
    if height <= 32:
        return widening(architecture, height, 64, bits, _PROGRAMS_PER_SM)
    return widening(architecture, height, 128, bits, 1)


PACKED_TILES = TileTable("quantized_expert_linear", _default_packed_tile)
"""As `TILES`, and by the bits of a weight."""


def expert_linear(
    x: torch.Tensor, weights: ExpertWeights, chosen: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Multiply each row by its experts, the int32 `chosen` of [rows, top]. Returns [rows, top, outputs].

    `x` is [rows, inputs], or [rows, top, inputs] with a separate input for each chosen expert. It is copied to bfloat16
    if it has another type. Nothing is written for an expert number that is out of range.
    """
    choices = strided("chosen", chosen, None, None, dtypes=INT32)
    (rows, top), matrices, parts = chosen.shape, weights._matrices, weights._parts
    experts, outputs, inputs = weights.experts, weights.outputs, weights.inputs
    x, _ = aligned_bf16("x", x, *((rows, top, inputs) if x.ndim == 3 else (rows, inputs)))
    out, pairs = output(out, x, rows, top, outputs), rows * top
    target = aligned("out", out, rows, top, outputs)

    row_class = 8 if rows <= 8 else min(block_size(rows), _LARGEST_CLASS)
    shape_class, groups = (row_class, top, experts, parts * outputs, inputs), chosen
    if isinstance(matrices, PackedMatrices):
        data, layout, tile = matrices.words, matrices.layout, PACKED_TILES(*shape_class, matrices.layout.bits)
        if matrices.orders is not None:
            x = reorder(x, matrices.orders, chosen)
    else:
        data, layout, tile = matrices, None, TILES(*shape_class)
    if grouped := max(rows, row_class) * top > tile.rows:
        groups = group_by_expert(chosen, experts)
    most_tiles = min(pairs, pairs // tile.rows + experts) * cdiv(parts * outputs, tile.columns)
    _expert_linear[min(most_tiles, _PROGRAMS_PER_SM * sms(x.device))](
        *aligned("x", x, *x.shape),
        *choices,
        pairs,
        groups,
        data,
        *target,
        top,
        inputs if x.ndim == 3 else 0,
        experts,
        outputs,
        parts,
        inputs,
        grouped,
        block_size(experts),
        tile.rows,
        tile.columns,
        tile.depth,
        tile.swapped,
        layout,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=register_limit(tile) if layout else None,
    )
    return out


def group_by_expert(chosen: torch.Tensor, experts: int) -> torch.Tensor:
    """`experts + 1` offsets, and then the pairs' numbers, sorted by expert."""
    pairs, top = chosen.numel(), chosen.shape[1]
    groups = chosen.new_empty(experts + 1 + pairs)
    _group_by_expert[experts + 1 if pairs else 0](chosen, chosen.stride(0), pairs, groups, top, experts, num_warps=8)
    return groups


@inline
def _experts_of(chosen: Block, chosen_stride: Block, pair: Block, pairs: Block, TOP: tl.constexpr) -> Block:
    """Pairs that do not exist get a number above every expert's."""
    return tl.load(chosen + pair // TOP * chosen_stride + pair % TOP, pair < pairs, 2**31 - 1)


@Kernel
def _group_by_expert(
    chosen: AnyPointer,
    chosen_stride: tl.int64,
    pairs: tl.int32,
    groups: AnyPointer,
    TOP: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """`groups` gets EXPERTS + 1 offsets, and then a list of the pairs in which program e's start at offset e.

    Their order within a group affects no bit. So each lane counts its own pairs and then writes them side by side,
    and threads never communicate inside a loop.
    """
    expert, lane = tl.program_id(0), tl.arange(0, _SCAN_BLOCK)
    lower, own = tl.full((_SCAN_BLOCK,), 0, tl.int32), tl.full((_SCAN_BLOCK,), 0, tl.int32)
    for first in range(0, pairs, _SCAN_BLOCK):
        experts = _experts_of(chosen, chosen_stride, first + lane, pairs, TOP)
        lower += (experts < expert).to(tl.int32)
        own += (experts == expert).to(tl.int32)
    offset = tl.sum(lower)
    tl.store(groups + expert, offset)
    index = EXPERTS + 1 + offset + tl.cumsum(own, 0) - own
    for first in range(0, pairs, _SCAN_BLOCK):
        owned = _experts_of(chosen, chosen_stride, first + lane, pairs, TOP) == expert
        tl.store(groups + index, first + lane, owned)
        index += owned.to(tl.int32)


@Kernel
def _expert_linear(
    x: AlignedPointer,
    x_stride: tl.int64,
    chosen: AnyPointer,
    chosen_stride: tl.int64,
    pairs: tl.int32,
    groups: AnyPointer,
    matrices: AlignedPointer,
    out: AlignedPointer,
    out_stride: tl.int64,
    TOP: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUPED: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SWAPPED: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """A strip is up to ROWS pairs of one expert, and has a tile for each panel of that expert's weight."""
    WEIGHT_ROWS: tl.constexpr = PARTS * OUTPUTS
    PANELS: tl.constexpr = (WEIGHT_ROWS + COLUMNS - 1) // COLUMNS
    i, each = tl.arange(0, ROWS), tl.arange(0, BLOCK)
    if GROUPED:
        counts = tl.load(groups + each + 1, each < EXPERTS, 0) - tl.load(groups + each, each < EXPERTS, 0)
        strips = (counts + ROWS - 1) // ROWS
    else:  # The first pair that chose an expert has that expert's strip.
        experts = _experts_of(chosen, chosen_stride, i, pairs, TOP)
        first_pairs = tl.min(tl.where(experts[:, None] == experts[None, :], i[None, :], ROWS), 1)
        strips = ((first_pairs == i) & (experts >= 0) & (experts < EXPERTS)).to(tl.int32)
    strip_ends = tl.cumsum(strips, 0)

    for tile in range(tl.program_id(0), tl.sum(strips) * PANELS, tl.num_programs(0)):
        strip, first = tile // PANELS, tile % PANELS * COLUMNS
        owner = tl.sum((strip_ends <= strip).to(tl.int32))
        if GROUPED:
            expert, earlier = owner, tl.sum(tl.where(each < owner, strips, 0))
            index = tl.load(groups + expert) + (strip - earlier) * ROWS + i
            present = index < tl.load(groups + expert + 1)
            pair = tl.load(groups + EXPERTS + 1 + index, present, 0)
        else:
            expert = _experts_of(chosen, chosen_stride, owner, pairs, TOP)
            pair, present = i, experts == expert
        r, rank = pair // TOP, pair % TOP
        x_rows = row(x, x_stride, r) + rank * RANK_STRIDE
        # A tall tile has no registers for a mask. Its absent rows read pair 0, and their products are not stored.
        loaded = tl.full((ROWS,), 1, tl.int1) if GROUPED and ROWS >= 128 else present
        if LAYOUT is None:
            weight_row = expert.to(tl.int64) * WEIGHT_ROWS + tl.minimum(first + tl.arange(0, COLUMNS), WEIGHT_ROWS - 1)
            product = multiply(x_rows, loaded, matrices + weight_row * INPUTS, INPUTS, DEPTH, SWAPPED)
        else:
            words = matrices + expert.to(tl.int64) * LAYOUT.words
            product = multiply_packed(x_rows, loaded, words, first, LAYOUT, INPUTS, COLUMNS, DEPTH, SWAPPED)
        write_tile(product, row(out, out_stride, r) + rank * OUTPUTS, present, first, WEIGHT_ROWS, PARTS == 2, False)
