"""LoRA for a batch whose rows have different adapters: Punica's shrink (by A) and expand (by B).

Each row gets the bits of `linear(linear(x, A), B, out=out, add=True)` with its own adapter. A kernel sorts the rows by
adapter and expert into tiles, so the launches depend on the number of rows alone.
"""

from collections.abc import Sequence

import numpy as np
import torch

from .._lora import (
    A_ROW,
    ADDRESS,
    B_START,
    EXPERT_VALUES,
    PROJECTION_WORDS,
    PROJECTIONS,
    RANK,
    STACKED_RANK,
    LoraTable,
    padded,
)
from .linear import guided_schedule, round_row
from .runtime.arena import allocate_weight
from .runtime.checks import check
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit, team_of, workspace
from .simd.elementary import round_to_bf16, silu
from .simd.gemm import (
    BF16_OPERAND_BLOCK,
    BLOCK_BYTES,
    PANEL,
    STRIPS,
    TILE_ROWS,
    gemm_strip,
    gemm_tile,
    store_bf16_operand,
)
from .simd.memory import (
    FloatRows,
    Floats,
    IntRows,
    Ints,
    LongRows,
    Longs,
    as_longs,
    load,
    load_masked,
    prefetch,
    row,
    store_masked,
)
from .simd.vector import LANES, inline
from .tile_plan import COUNT, ENTRY_WORDS, EXPERT, EXPERT_TILES, RANKS, ROWS, make_plan, most_tiles, plan_entry

_MOST_INPUTS, _MOST_RANK = 1 << 17, 1 << 17
_SMALLEST_KEPT = (127 - 56) << 7
"""The bits of 2**-56 in bfloat16, below which `round_to_bf16` gives zero."""
_SHARES = 4
"""Up to this many threads share the strips of A for one tile, so that a lone row does not leave them idle."""
_TASKS_PER_THREAD = 4
_SUMS = TILE_ROWS * PANEL
_COLUMNS_AHEAD = 2 * PANEL


class LoraWeights(LoraTable):
    """Slots for the adapters of one layer, whose outputs are those of projections of these `widths`, side by side."""

    def __init__(
        self, slots: int, widths: Sequence[int], inputs: int, rank: int, *, experts: int | None = None
    ) -> None:
        """`rank` is the largest that an adapter may have. The slots are empty, and take no memory yet."""
        if inputs > _MOST_INPUTS or rank > _MOST_RANK:
            raise ValueError(f"adapters may have up to {_MOST_INPUTS} inputs, and a rank of up to {_MOST_RANK}")
        super().__init__(slots, widths, inputs, rank, experts, "cpu")
        self._widths = torch.tensor(widths, dtype=torch.int32, device="cpu")

    def _joined(self, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        """Each 16 rows become a strip, as `simd.gemm` reads them."""
        experts, first = len(matrices[0]), 0
        memory = allocate_weight((experts, sum(matrix[0].numel() for matrix in matrices)), torch.bfloat16)
        for matrix in matrices:
            bits = matrix.view(torch.int16).numpy()
            words = np.where(bits & 0x7FFF < _SMALLEST_KEPT, np.int16(0), bits).view(np.int32)
            strips = words.reshape(experts, -1, LANES, words.shape[2]).swapaxes(2, 3).reshape(experts, -1)
            memory.view(torch.int32).numpy()[:, first : first + strips.shape[1]] = strips
            first += strips.shape[1]
        return memory


def add_lora(
    x: torch.Tensor,
    weights: LoraWeights,
    adapters: torch.Tensor,
    out: torch.Tensor,
    *,
    chosen: torch.Tensor | None = None,
    swiglu: torch.Tensor | None = None,
    on: Runner = None,
) -> None:
    """Add to each row of `out` the product of x with the adapter in its slot, the int32 `adapters` of [rows].

    A row whose slot is -1, and a projection that its adapter leaves out, are not touched. For experts, `x`, `chosen`
    and `out` are as in `expert_linear`.

    `swiglu` is the product of x with an `unfused` weight. The adapters' products are then added to its gate and up, and
    `out` is overwritten with silu(gate) * up. A row without an adapter gets the bits of the fused weight.
    """
    check("adapters", adapters, None, dtype=torch.int32)
    rows, outputs, experts = len(adapters), weights._outputs(chosen, swiglu), weights.experts or 1
    if chosen is not None:
        check("chosen", chosen, rows, None, dtype=torch.int32)
    leading, top = ((rows,), 1) if chosen is None else (tuple(chosen.shape), chosen.shape[1])
    check("x", x, *(leading if x.ndim == 3 else (rows,)), weights.inputs)
    check("out", out, *leading, outputs)
    if swiglu is not None:
        check("swiglu", swiglu, *leading, 2 * padded(outputs))
    if not rows * top:
        return

    groups, threads = (1 + weights.slots) * experts, team_of(on).threads
    tiles = most_tiles(rows * top, groups)
    tasks = min(tiles * _SHARES, threads * _TASKS_PER_THREAD if threads > 1 else 1)
    x_words, low_words = (size // LANES * BF16_OPERAND_BLOCK for size in (weights.inputs, weights._most_stacked))
    sizes = [tasks * x_words, tiles * low_words, 2 * (1 + tiles * ENTRY_WORDS), 4 * groups, rows * top]
    rounded, low, plan, counts, keys = workspace(on, sum(sizes))[: sum(sizes)].split(sizes)

    routing = adapters if chosen is None else chosen, chosen is not None, top, experts
    source = x, weights.inputs if x.ndim == 3 else 0, weights.inputs, rounded, x_words
    panels = sum(-(-width // PANEL) for width in weights.widths) if swiglu is None else -(-outputs // PANEL)
    schedule = guided_schedule(tiles * panels, threads)
    shared = plan, weights._table, experts, low, low_words
    work = len(schedule) - 1, schedule, tiles, panels, *shared, out, outputs
    submit(
        on,
        _group_by_adapter.launch(1, adapters, rows, weights.slots, *routing, keys, counts, plan),
        _shrink.launch(tasks, tasks, *shared, *source),
        _expand.launch(*work, weights._widths) if swiglu is None else _expand_swiglu.launch(*work, swiglu),
    )


@Kernel
def _group_by_adapter(
    task: int,
    scratch: Floats,
    adapters: Ints,
    rows: int,
    slots: int,
    chosen: IntRows,
    routed: int,
    top: int,
    experts: int,
    keys: Ints,
    counts: Longs,
    plan: Longs,
) -> int:
    """A pair's group is its row of the table times `experts`, plus its expert. Those without an adapter are group 0."""
    for r in range(rows):
        for rank in range(top):
            expert = row(chosen, r)[rank] if routed else 0
            if not (-1 <= adapters[r] < slots and 0 <= expert < experts):
                return 1
            keys[r * top + rank] = (1 + adapters[r]) * experts + expert if adapters[r] >= 0 else 0
    return make_plan((keys, top), rows, top, (1 + slots) * experts, plan, counts)


@inline
def _tiles_without_adapter(plan: Longs) -> int:
    first = plan_entry(plan, 0)
    return int(first[EXPERT_TILES] if first[EXPERT] == 0 else 0)


@inline
def _adapter_of(entry: Longs, table: LongRows, experts: int) -> tuple[Longs, int]:
    """A tile's row of the table, and the address of its expert's matrices."""
    slot, expert = divmod(entry[EXPERT], experts)
    adapter = row(table, slot)
    return adapter, adapter[ADDRESS] + 2 * expert * adapter[EXPERT_VALUES]


@inline
def _pair(rows: FloatRows, width: int, entry: Longs, r: int) -> Floats:
    return row(rows, entry[ROWS + r]) + entry[RANKS + r] * width


@inline
def _strip_addresses(scratch: Floats, depth: int) -> Longs:
    """Room for a panel's addresses, followed by the offsets of the blocks of a strip of up to that depth."""
    addresses = as_longs(scratch + 2 * _SUMS)
    for block in range(depth // LANES):
        addresses[STRIPS + block] = block * BLOCK_BYTES
    return addresses


@Kernel
def _shrink(
    task: int,
    scratch: Floats,
    tasks: int,
    plan: Longs,
    table: LongRows,
    experts: int,
    low: Floats,
    low_words: int,
    x: FloatRows,
    rank_stride: int,
    inputs: int,
    rounded: Floats,
    x_words: int,
) -> int:
    """Writes each tile's product with A to `low`, as the operand for B. A work item is a share of a tile's strips."""
    skipped, addresses, operand = (
        _tiles_without_adapter(plan),
        _strip_addresses(scratch, inputs),
        rounded + task * x_words,
    )
    items, rounded_tile = (plan[0] - skipped) * _SHARES, -1
    for item in range(task * items // tasks, (task + 1) * items // tasks):
        tile, share = skipped + item // _SHARES, item % _SHARES
        entry = plan_entry(plan, tile)
        (adapter, start), count = _adapter_of(entry, table, experts), entry[COUNT]
        strips = adapter[STACKED_RANK] // LANES
        for strip in range(share * strips // _SHARES, (share + 1) * strips // _SHARES):
            for r in range(count if rounded_tile != tile else 0):
                round_row(operand, r, _pair(x, rank_stride, entry, r), inputs)
            addresses[0], rounded_tile = start + 2 * strip * LANES * inputs, tile
            gemm_strip(count, scratch, LANES, operand, addresses, addresses + STRIPS, inputs // LANES)
            for r in range(count):
                store_bf16_operand(low + tile * low_words, r, strip, round_to_bf16(load(scratch + r * LANES)))
    return 0


@inline
def _times_b(
    sums: Floats, count: int, low: Floats, projection: Longs, start: int, column: int, width: int, addresses: Longs
) -> None:
    """One panel of a projection's product, from `column` on. Past its `width`, the last strip is repeated."""
    rank = projection[RANK]
    for strip in range(STRIPS):
        first = min(column + strip * LANES, (width - 1) // LANES * LANES)
        addresses[strip] = start + 2 * (projection[B_START] + first * rank)
    left = low + projection[A_ROW] // LANES * BF16_OPERAND_BLOCK
    gemm_tile(count, sums, PANEL, left, addresses, addresses + STRIPS, rank // LANES)


@Kernel
def _expand(
    task: int,
    scratch: Floats,
    schedule: Ints,
    max_tiles: int,
    panels: int,
    plan: Longs,
    table: LongRows,
    experts: int,
    low: Floats,
    low_words: int,
    out: FloatRows,
    outputs: int,
    widths: Ints,
) -> int:
    """A work item is one tile times one panel of one projection. The schedule is scaled to the real number of tiles."""
    skipped = _tiles_without_adapter(plan)
    tiles, addresses = plan[0] - skipped, _strip_addresses(scratch, low_words // BF16_OPERAND_BLOCK * LANES)
    item, end = schedule[task] * tiles // max_tiles, schedule[task + 1] * tiles // max_tiles
    while item < end:
        tile, panel = skipped + item // panels, item % panels
        entry, part, offset = plan_entry(plan, tile), 0, 0
        while panel * PANEL >= widths[part]:
            panel, offset, part = panel - -(-widths[part] // PANEL), offset + widths[part], part + 1
        (adapter, start), count, width = _adapter_of(entry, table, experts), entry[COUNT], widths[part]
        projection, run = adapter + PROJECTIONS + part * PROJECTION_WORDS, min(end - item, -(-width // PANEL) - panel)
        for column in range(panel * PANEL, (panel + run) * PANEL if projection[RANK] else 0, PANEL):
            _times_b(scratch, count, low + tile * low_words, projection, start, column, width, addresses)
            for r in range(count):
                place, left = _pair(out, outputs, entry, r) + offset + column, width - column
                for i in range(0, PANEL, LANES):
                    prefetch(place + _COLUMNS_AHEAD + i)
                    total = load(scratch + r * PANEL + i) + load_masked(place + i, left - i, 0.0)
                    store_masked(place + i, total, left - i)
        item += run
    return 0


@Kernel
def _expand_swiglu(
    task: int,
    scratch: Floats,
    schedule: Ints,
    max_tiles: int,
    panels: int,
    plan: Longs,
    table: LongRows,
    experts: int,
    low: Floats,
    low_words: int,
    out: FloatRows,
    outputs: int,
    unfused: FloatRows,
) -> int:
    """A work item is one tile times one panel of both gate and up. In `unfused`, their strips alternate."""
    addresses = _strip_addresses(scratch, low_words // BF16_OPERAND_BLOCK * LANES)
    unfused_width = 2 * LANES * -(-outputs // LANES)
    for item in range(schedule[task] * plan[0] // max_tiles, schedule[task + 1] * plan[0] // max_tiles):
        tile, column = item // panels, item % panels * PANEL
        entry = plan_entry(plan, tile)
        (adapter, start), count = _adapter_of(entry, table, experts), entry[COUNT]
        for part in range(2):
            projection = adapter + PROJECTIONS + part * PROJECTION_WORDS
            if projection[RANK]:
                _times_b(
                    scratch + part * _SUMS, count, low + tile * low_words, projection, start, column, outputs, addresses
                )
        has_gate, has_up = adapter[PROJECTIONS + RANK], adapter[PROJECTIONS + PROJECTION_WORDS + RANK]
        for r in range(count):
            base, sums = _pair(unfused, unfused_width, entry, r) + 2 * column, scratch + r * PANEL
            place = _pair(out, outputs, entry, r) + column
            for i in range(0, min(PANEL, outputs - column), LANES):
                prefetch(base + 2 * (_COLUMNS_AHEAD + i))
                prefetch(base + 2 * (_COLUMNS_AHEAD + i) + LANES)
                prefetch(place + _COLUMNS_AHEAD + i)
                gate, up = load(base + 2 * i), load(base + 2 * i + LANES)
                if has_gate:
                    gate += load(sums + i)
                if has_up:
                    up += load(sums + _SUMS + i)
                store_masked(place + i, silu(gate) * up, outputs - column - i)
    return 0
