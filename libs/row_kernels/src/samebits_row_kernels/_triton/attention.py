"""Causal paged attention, with one kernel for prefill and decode.

The KV sequence is cut into splits, and those into blocks, at fixed absolute positions. Each split gives a partial
result (see `online_softmax`), and partials are merged in ascending order.

Persistent programs take the items of `attention_plan` from a queue. One that goes through all splits merges as it goes;
otherwise `_merge_splits` does. Either way the merge is the same element-wise operations, and merging an empty partial
changes nothing, so the bits are the same.
"""

import math

import attrs
import torch
import triton.language as tl

from .._shared import PAGE_TOKENS
from .attention_plan import (
    FIRST_SLOTS,
    PLAN_ROWS,
    SPREAD_ITEMS,
    SPREAD_ROWS,
    WHOLE_ITEMS,
    find_sequence,
    most_splits,
    plan_attention,
    split_of,
    split_start,
)
from .checks import aligned, aligned_bf16, output
from .hardware import has_warpgroups, sms
from .language import AlignedPointer, AnyPointer, Kernel, block_size, cdiv, max_tiles, row
from .online_softmax import (
    MERGE_LOADS,
    MERGE_TILE,
    attend_split,
    block_keys,
    end_split,
    finish,
    load_query,
    load_statistics,
    merge_into_statistics,
    merge_statistics,
    merge_values,
    no_statistics,
)
from .pages import PagedBatch, paged_arguments
from .tiles import TileTable, power_of_two

_SLOT_BYTES = 256 << 20  # For all slots together.
_MERGE_PROGRAMS_PER_SM = 8
_LARGEST_CLASS = 2048


@attrs.frozen
class Tile:
    queries: int = attrs.field(validator=power_of_two(16))
    """Rows times the query heads that share one KV head."""
    piece: int = attrs.field(validator=power_of_two(16))
    """The columns of a head in one product. Narrow pieces need fewer registers, and wide ones fewer barriers."""
    warps: int = attrs.field(validator=power_of_two(1))
    stages: int
    """Page numbers and the keys in those pages share them: 3 stages load keys one block ahead, and 5 two."""
    programs_per_sm: int = 1


def _default_tile(architecture: int, rows: int, heads: int, kv_heads: int, size: int) -> Tile:
    if not has_warpgroups(architecture):
        return Tile(16, 64, 4, 3, 2) if rows <= 128 else Tile(64, 64, 4, 3)
    if architecture != 90:
        return Tile(64, 128, 8, 3)  # On Blackwell, more queries or fewer warps spill.
    if rows < _LARGEST_CLASS and rows * heads <= 128 * 128:  # Too few tall tiles to keep every SM busy.
        return Tile(64, 128, 4, 5)
    return Tile(128, 256, 8, 3 if size > 128 else 5)


TILES = TileTable("attend", _default_tile)
"""By rows, heads, KV heads and a head's size."""


def tile_for(rows: int, heads: int, kv_heads: int, size: int) -> Tile:
    return TILES(min(block_size(rows), _LARGEST_CLASS), heads, kv_heads, size)


def group_size(heads: int, kv_heads: int) -> int:
    """The query heads that share one KV head."""
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"{heads} query heads do not form equal groups on {kv_heads} KV heads")
    return heads // kv_heads


def base_two_scale(scale: float | None, size: int) -> float:
    """The softmax scale, for `exp2` in place of `exp`."""
    return (size**-0.5 if scale is None else scale) * math.log2(math.e)


def attend(
    q: torch.Tensor,
    cache: torch.Tensor,
    batch: PagedBatch,
    *,
    scale: float | None = None,
    gate: torch.Tensor | None = None,
    skip_first: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention of q [rows, heads, size] over the KV cache. Call `store_kv` for these rows first.

    `scale` is the softmax scale, by default 1 / sqrt(size). The result is multiplied by sigmoid(gate) if `gate` is
    given. With `skip_first`, token 0 is masked for every query but its own. `q` is copied to bfloat16 if it has another
    type.
    """
    queries = aligned_bf16("q", q, None, None, None)
    rows, heads, size = q.shape
    paged, kv_heads = paged_arguments(cache, None, size, batch), cache.shape[1]
    sequences, block, group = len(batch), block_size(size), group_size(heads, kv_heads)
    out = output(out, q, rows, heads, size)
    gate_and_out = *(queries if gate is None else aligned("gate", gate, *q.shape)), *aligned("out", out, *q.shape)
    if not (rows and heads and sequences):
        return out

    tile = tile_for(rows, heads, kv_heads, size)
    splits = most_splits(batch.pages.shape[1] * PAGE_TOKENS)
    slots = min(rows * splits, _SLOT_BYTES // (4 * heads * size)) if splits > 1 else 0
    most_items = max_tiles(rows * group, sequences, tile.queries) * kv_heads * splits
    programs = min(most_items, tile.programs_per_sm * sms(q.device))
    count = slots * heads + programs * tile.queries  # After the slots, each program has room for one tile's partials.
    partials = q.new_empty((count, 2), dtype=torch.float32), q.new_empty((count, size), dtype=torch.float32)
    plan = batch.starts.new_empty(PLAN_ROWS.value * sequences + 1)
    model = heads, size, gate is not None

    plan_attention[1](plan, batch.starts, batch.positions, sequences, slots, heads, group, tile.queries, num_warps=1)
    _attend[programs](
        *queries,
        *gate_and_out,
        *paged,
        plan,
        *partials,
        slots,
        base_two_scale(scale, size),
        *model,
        min(block, tile.piece),
        group,
        skip_first,
        block_keys(block),
        tile.queries,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    merge_heads = MERGE_TILE // block
    _merge_splits[min(min(rows, slots) * cdiv(heads, merge_heads), _MERGE_PROGRAMS_PER_SM * sms(q.device))](
        *gate_and_out, batch.starts, batch.positions, sequences, plan, *partials, *model, block, merge_heads
    )
    return out


@Kernel
def _attend(
    q: AlignedPointer,
    q_stride: tl.int64,
    gate: AlignedPointer,
    gate_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    keys: AlignedPointer,
    values: AlignedPointer,
    head_stride: tl.int64,
    starts: AnyPointer,
    positions: AnyPointer,
    sequences: tl.int32,
    pages: AnyPointer,
    pages_stride: tl.int64,
    plan: AnyPointer,
    statistics: AnyPointer,
    accumulators: AlignedPointer,
    slots: tl.int32,
    softmax_scale: tl.float32,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    GATED: tl.constexpr,
    PIECE: tl.constexpr,
    GROUP: tl.constexpr,
    SKIP_FIRST: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Long items come first, so that the programs end together: whole ones, and in a sequence the later ones."""
    KV_HEADS: tl.constexpr = HEADS // GROUP
    queue = plan + PLAN_ROWS * sequences
    whole_items = tl.load(plan + (WHOLE_ITEMS + 1) * sequences - 1)
    items = whole_items + tl.load(plan + (SPREAD_ITEMS + 1) * sequences - 1)
    item = tl.atomic_add(queue, 1, sem="relaxed")
    while item < items:
        spread = item >= whole_items
        totals = plan + tl.where(spread, SPREAD_ITEMS, WHOLE_ITEMS) * sequences
        sequence, within = find_sequence(totals, sequences, tl.where(spread, item - whole_items, item))
        start, position = tl.load(starts + sequence), tl.load(positions + sequence)
        rows, first_slot = tl.load(starts + sequence + 1) - start, tl.load(plan + FIRST_SLOTS * sequences + sequence)
        tiles = (rows * GROUP + QUERIES - 1) // QUERIES
        kv_head, first_query = within % KV_HEADS, (tiles - 1 - within // KV_HEADS % tiles) * QUERIES
        end = position + tl.minimum(rows, (first_query + QUERIES + GROUP - 1) // GROUP)
        last_split = tl.where(spread, split_of(position + rows - 1) - within // KV_HEADS // tiles, split_of(end - 1))
        first_split = tl.where(spread, last_split, 0)

        each = tl.arange(0, QUERIES)
        r, head = (first_query + each) // GROUP, kv_head * GROUP + (first_query + each) % GROUP
        present = r < rows
        query = load_query(row(q, q_stride, start + r) + head * SIZE, present, SIZE, PIECE)
        cache = row(keys, head_stride, kv_head), row(values, head_stride, kv_head), pages + sequence * pages_stride
        # Registers cannot hold a second accumulator, so the merged partial waits in the program's own scratch, in L2.
        own = slots * HEADS + tl.program_id(0) * QUERIES + each
        index = tl.where(spread, (first_slot + last_split * rows + r) * HEADS + head, own)

        for split in tl.range(first_split, last_split + 1, disable_licm=True):
            latest, weighted = attend_split(
                query,
                position + r,
                position + first_query // GROUP,
                cache,
                split_start(split),
                tl.minimum(split_start(split + 1), end),
                softmax_scale,
                SIZE,
                SKIP_FIRST,
                KEYS,
            )
            merges, finishes = split > first_split, (split == last_split) & (item < whole_items)
            factors = merge_into_statistics(statistics + 2 * index, latest, present, merges)
            gates, outs = row(gate, gate_stride, start + r) + head * SIZE, row(out, out_stride, start + r) + head * SIZE
            targets = accumulators + index * SIZE, gates, outs
            for piece in tl.static_range(len(weighted)):
                end_split(weighted[piece], factors, targets, present, merges, finishes, piece * PIECE, SIZE, GATED)
        item = tl.atomic_add(queue, 1, sem="relaxed")


@Kernel
def _merge_splits(
    gate: AlignedPointer,
    gate_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    starts: AnyPointer,
    positions: AnyPointer,
    sequences: tl.int32,
    plan: AnyPointer,
    statistics: AnyPointer,
    accumulators: AlignedPointer,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    """An item is some heads of one row of a spread sequence."""
    PER_ROW: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    totals, i = plan + SPREAD_ROWS * sequences, tl.arange(0, BLOCK)[None, :]
    for item in range(tl.program_id(0), tl.load(totals + sequences - 1) * PER_ROW, tl.num_programs(0)):
        sequence, r = find_sequence(totals, sequences, item // PER_ROW)
        start, head = tl.load(starts + sequence), item % PER_ROW * TILE_HEADS + tl.arange(0, TILE_HEADS)
        rows, splits = tl.load(starts + sequence + 1) - start, split_of(tl.load(positions + sequence) + r) + 1
        index = (tl.load(plan + FIRST_SLOTS * sequences + sequence) + r) * HEADS + head
        merged, values = no_statistics(TILE_HEADS), tl.full((TILE_HEADS, BLOCK), 0, tl.float32)
        for first in range(0, splits, MERGE_LOADS):
            for ahead in tl.static_range(MERGE_LOADS):
                place, present = index + (first + ahead) * rows * HEADS, (head < HEADS) & (first + ahead < splits)
                later = tl.load(accumulators + place[:, None] * SIZE + i, present[:, None] & (i < SIZE), 0.0)
                merged, rescales = merge_statistics(merged, load_statistics(statistics + 2 * place, present))
                values = merge_values(values, later, rescales)
        column, inside = head[:, None] * SIZE + i, (head < HEADS)[:, None] & (i < SIZE)
        gates, outs = row(gate, gate_stride, start + r) + column, row(out, out_stride, start + r) + column
        finish(values, merged[1], gates, outs, inside, GATED)
