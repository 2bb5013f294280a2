"""The grouped GEMM of a mixture of experts. Each product has the bits that `linear` gives with that expert's matrix.

A kernel sorts the (row, expert) pairs by expert into tiles. The launches therefore depend on the number of rows alone,
and a graph can replay them for any routing. The weights of an expert that no row chose are never read.
"""

import attrs
import torch

from .._quantized import QuantFormat
from .._shared import MAX_EXPERTS
from .linear import (
    STORE,
    SWIGLU,
    apply_epilogue,
    gemm_tile_int8,
    guided_schedule,
    operand_words,
    quantize_row,
    round_row,
)
from .quantized.activations import prepare_row
from .quantized.panel import MOST_ROWS, multiply, multiply_panel
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit, team_of, workspace
from .simd.gemm import BLOCK_BYTES, DEPTH_WORDS, PANEL, STRIPS, TILE_ROWS, gemm_tile
from .simd.memory import Bytes, FloatRows, Floats, IntRows, Ints, Longs, address, as_longs, prefetch, row
from .simd.vector import LANES, inline
from .tile_plan import (
    COUNT,
    ENTRY_WORDS,
    EXPERT,
    EXPERT_FIRST_TILE,
    EXPERT_TILES,
    RANKS,
    ROWS,
    make_plan,
    most_tiles,
    plan_entry,
)
from .weight import Matrix, Weight, column_of, weight_arguments


@attrs.frozen(eq=False)
class ExpertWeights:
    """A matrix of [outputs, inputs] for each expert, held as a `Weight` is. Made by `empty` and `fill`."""

    experts: int
    outputs: int
    inputs: int
    _stack: Weight = attrs.field(repr=False)
    """All the matrices, stacked. Each expert starts at a panel boundary."""

    @classmethod
    def empty(
        cls,
        experts: int,
        outputs: int,
        inputs: int,
        dtype: torch.dtype | QuantFormat = torch.bfloat16,
        *,
        gated: bool = False,
    ) -> "ExpertWeights":
        """Zeros. A gated expert has two matrices, and gives silu(x @ gate.T) * (x @ up.T)."""
        if not 0 < experts <= MAX_EXPERTS:
            raise ValueError(f"there must be 1 to {MAX_EXPERTS} experts, not {experts}")
        columns = -(-outputs * (2 if gated else 1) // PANEL) * PANEL
        stack = Weight._stack_of(experts, experts * columns, inputs, dtype)
        return cls(experts, outputs, inputs, attrs.evolve(stack, gated=gated))

    def fill(self, expert: int, *matrices: Matrix, on: Runner = None) -> None:
        """Write one expert's matrix, or its gate and up matrices. Floats are rounded to bfloat16 first."""
        shapes = [list(matrix.shape) for matrix in matrices]
        if not 0 <= expert < self.experts or shapes != [[self.outputs, self.inputs]] * (2 if self._stack._gated else 1):
            raise ValueError(f"matrices of {shapes} do not fit expert {expert} of {self}")
        if storage := self._stack._quantized:
            storage.orders[expert] = 0  # The new matrices may have another order.
        for number, matrix in enumerate(matrices):
            self._stack._write(matrix, expert * self._panels * PANEL + number * LANES, on, expert)

    def unfused(self) -> "ExpertWeights":
        """Of gated experts, as `Weight.unfused`."""
        if not self._stack._gated:
            raise ValueError("only gated experts can be unfused")
        outputs = 2 * LANES * -(-self.outputs // LANES)
        return attrs.evolve(self, outputs=outputs, stack=attrs.evolve(self._stack, gated=False))

    @property
    def _panels(self) -> int:
        return self._stack.outputs // self.experts // PANEL


def expert_linear(
    x: torch.Tensor, weights: ExpertWeights, chosen: torch.Tensor, *, out: torch.Tensor | None = None, on: Runner = None
) -> torch.Tensor:
    """Multiply each row by its experts, the int32 `chosen` of [rows, top]. Returns [rows, top, outputs].

    `x` is FP32: [rows, inputs], or [rows, top, inputs] with a separate input for each chosen expert.
    """
    check("chosen", chosen, None, None, dtype=torch.int32)
    (rows, top), stack = chosen.shape, weights._stack
    check("x", x, rows, *([top] if x.ndim == 3 else []), weights.inputs)
    out = output(out, rows, top, weights.outputs)

    pairs, tile_words = rows * top, operand_words(stack)
    tiles = most_tiles(pairs, weights.experts)
    operand = workspace(on, tiles * tile_words + 2 * (1 + tiles * ENTRY_WORDS))
    plan = operand[tiles * tile_words :].view(torch.int64)
    schedule = guided_schedule(tiles * weights._panels, team_of(on).threads)
    source = plan, operand, tile_words, x, weights.inputs if x.ndim == 3 else 0
    target = out, weights.outputs, SWIGLU if stack._gated else STORE
    work = schedule, tiles, weights._panels, plan, operand, tile_words, *target
    if storage := stack._quantized:
        prepare = _prepare_pairs.launch(tiles, *source, *storage.operand_arguments)
        product = _quantized_expert_linear.launch(len(schedule) - 1, *work, multiply(storage.form), *storage.arguments)
    else:
        prepare = _gather_pairs.launch(tiles, *source, weights.inputs, stack.dtype == torch.int8)
        product = _expert_linear.launch(len(schedule) - 1, *work, *weight_arguments(stack))
    submit(on, _group_by_expert.launch(1, chosen, rows, top, weights.experts, plan), prepare, product)
    return out


@Kernel
def _group_by_expert(
    task: int, scratch: Floats, chosen: IntRows, rows: int, top: int, experts: int, plan: Longs
) -> int:
    return make_plan(chosen, rows, top, experts, plan, as_longs(scratch))


@Kernel
def _gather_pairs(
    tile: int,
    scratch: Floats,
    plan: Longs,
    operand: Floats,
    tile_words: int,
    x: FloatRows,
    rank_stride: int,
    inputs: int,
    quantized: int,
) -> int:
    entry = plan_entry(plan, tile)
    for r in range(entry[COUNT] if tile < plan[0] else 0):
        source = row(x, entry[ROWS + r]) + entry[RANKS + r] * rank_stride
        if quantized:
            quantize_row(operand + tile * tile_words, r, source, inputs, scratch)
        else:
            round_row(operand + tile * tile_words, r, source, inputs)
    return 0


@Kernel
def _prepare_pairs(
    tile: int,
    scratch: Floats,
    plan: Longs,
    operand: Floats,
    tile_words: int,
    x: FloatRows,
    rank_stride: int,
    inputs: int,
    group: int,
    bias: int,
    orders: IntRows,
    reordered: int,
) -> int:
    entry = plan_entry(plan, tile)
    for r in range(entry[COUNT] if tile < plan[0] else 0):
        source, order = row(x, entry[ROWS + r]) + entry[RANKS + r] * rank_stride, row(orders, entry[EXPERT])
        prepare_row(operand + tile * tile_words, r, source, inputs, group, bias, order, reordered, scratch)
    return 0


@Kernel
def _expert_linear(
    task: int,
    scratch: Floats,
    schedule: Ints,
    max_tiles: int,
    panels: int,
    plan: Longs,
    operand: Floats,
    tile_words: int,
    out: FloatRows,
    outputs: int,
    epilogue: int,
    words: IntRows,
    depth: int,
    inputs: int,
    quantized: int,
    scales: Floats,
) -> int:
    """A work item is one tile times one panel. Items go by expert, then panel, so a panel is read from memory once.

    The schedule was made for `max_tiles`, before the routing was known, and is scaled to the real number of tiles.
    """
    blocks, width = depth // DEPTH_WORDS, PANEL // 2 if epilogue == SWIGLU else PANEL
    strip_addresses = as_longs(scratch + TILE_ROWS * PANEL)
    block_offsets = strip_addresses + STRIPS
    for block in range(blocks):
        block_offsets[block] = block * BLOCK_BYTES
    for item in range(schedule[task] * plan[0] // max_tiles, schedule[task + 1] * plan[0] // max_tiles):
        expert_entry = plan_entry(plan, item // panels)
        panel, nth_tile = divmod(item - expert_entry[EXPERT_FIRST_TILE] * panels, expert_entry[EXPERT_TILES])
        tile, first = expert_entry[EXPERT_FIRST_TILE] + nth_tile, (expert_entry[EXPERT] * panels + panel) * PANEL
        entry, left, column = plan_entry(plan, tile), operand + tile * tile_words, panel * width
        count = entry[COUNT]
        for strip in range(STRIPS):
            strip_addresses[strip] = address(column_of(words, depth, first + strip * LANES))
        for r in range(count):
            for i in range(0, width, LANES):
                prefetch(_product(out, outputs, entry, r) + column + i)
        if quantized:
            gemm_tile_int8(count, scratch, left, strip_addresses, block_offsets, blocks, scales + first)
        else:
            gemm_tile(count, scratch, PANEL, left, strip_addresses, block_offsets, blocks)
        for r in range(count):
            apply_epilogue(scratch + r * PANEL, _product(out, outputs, entry, r) + column, outputs - column, epilogue)
    return 0


@Kernel
def _quantized_expert_linear(
    task: int,
    scratch: Floats,
    schedule: Ints,
    max_tiles: int,
    panels: int,
    plan: Longs,
    operand: Floats,
    tile_words: int,
    out: FloatRows,
    outputs: int,
    epilogue: int,
    kernel: int,
    memory: Bytes,
    streams: Longs,
) -> int:
    """As `_expert_linear`, but the items of one panel are done together, so that it is unpacked only once."""
    width = PANEL // 2 if epilogue == SWIGLU else PANEL
    item, end = schedule[task] * plan[0] // max_tiles, schedule[task + 1] * plan[0] // max_tiles
    while item < end:
        expert_entry = plan_entry(plan, item // panels)
        panel, nth_tile = divmod(item - expert_entry[EXPERT_FIRST_TILE] * panels, expert_entry[EXPERT_TILES])
        tile, column = expert_entry[EXPERT_FIRST_TILE] + nth_tile, panel * width
        tiles = min(expert_entry[EXPERT_TILES] - nth_tile, end - item, MOST_ROWS // TILE_ROWS)
        rows = (tiles - 1) * TILE_ROWS + plan_entry(plan, tile + tiles - 1)[
            COUNT
        ]  # Only an expert's last tile is short.
        left, stacked_panel = operand + tile * tile_words, expert_entry[EXPERT] * panels + panel
        multiply_panel(rows, scratch, left, stacked_panel, kernel, memory, streams)
        for r in range(rows):
            product = _product(out, outputs, plan_entry(plan, tile + r // TILE_ROWS), r % TILE_ROWS)
            apply_epilogue(scratch + r * PANEL, product + column, outputs - column, epilogue)
        item += tiles
    return 0


@inline
def _product(out: FloatRows, outputs: int, entry: Longs, r: int) -> Floats:
    return row(out, entry[ROWS + r]) + entry[RANKS + r] * outputs
