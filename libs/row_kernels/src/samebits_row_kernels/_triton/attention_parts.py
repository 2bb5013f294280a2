"""The two halves of `attend`, for keys that are not all in one place. `_partials` describes their tables.

They run the device functions of `online_softmax` on `attend`'s splits, blocks and tiles, and so have its bits. The host
plans the work, so there is no queue: each program takes one tile, and one that has no rows ends at once.
"""

import torch
import triton.language as tl

from .. import _partials
from .._shared import PAGE_TOKENS
from .attention import base_two_scale, group_size, tile_for
from .attention_plan import split_of, split_start
from .checks import FP32, INT32, aligned, aligned_bf16, check, strided
from .language import AlignedPointer, AnyPointer, Kernel, block_size, cdiv, row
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
from .pages import cache_arguments

# A kernel can read only those globals that are `tl.constexpr`.
_PAGE, _HEADER = tl.constexpr(PAGE_TOKENS), tl.constexpr(_partials.PARTIAL_HEADER)
_FIRST_ROW, _ROWS, _POSITION = map(tl.constexpr, (_partials.FIRST_ROW, _partials.ROWS, _partials.POSITION))
_START, _STOP, _FIRST_PAGE = map(tl.constexpr, (_partials.START, _partials.STOP, _partials.FIRST_PAGE))
_FIRST_SLOT, _CONTINUES = map(tl.constexpr, (_partials.FIRST_SLOT, _partials.CONTINUES))


def attend_splits(
    q: torch.Tensor,
    cache: torch.Tensor,
    work: torch.Tensor,
    pages: torch.Tensor,
    partials: torch.Tensor,
    *,
    most_rows: int,
    scale: float | None = None,
    skip_first: bool = False,
) -> None:
    """For each item of `work`, attend causally over its splits, and leave each row's merged partial in its slot.

    An item's token t is in the page pages[FIRST_PAGE + (t - START) // PAGE_TOKENS]. Items run at the same time, so no
    two may share a slot. None has more than `most_rows` rows, and each gets programs for that many: give long items a
    call of their own. The other arguments are as for `attend`.
    """
    queries = aligned_bf16("q", q, None, None, None)
    _, heads, size = q.shape
    keys_and_values, kv_heads = cache_arguments(cache, None, size), cache.shape[1]
    block, group = block_size(size), group_size(heads, kv_heads)
    items = strided("work", work, None, _partials.WORK_COLUMNS, dtypes=INT32)
    check("pages", pages, None, dtypes=INT32)
    slots = aligned("partials", partials, None, heads, _partials.PARTIAL_HEADER + size, dtypes=FP32)
    if not len(work):
        return
    if most_rows < 1:
        raise ValueError(f"most_rows must be at least 1, not {most_rows}")

    tile = tile_for(most_rows, heads, kv_heads, size)
    tiles = cdiv(most_rows * group, tile.queries)
    _attend_splits[len(work) * tiles * kv_heads](
        *queries,
        *keys_and_values,
        *items,
        pages,
        *slots,
        tiles,
        kv_heads,
        base_two_scale(scale, size),
        size,
        min(block, tile.piece),
        group,
        skip_first,
        block_keys(block),
        tile.queries,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def merge_partials(
    partials: torch.Tensor,
    starts: torch.Tensor,
    slots: torch.Tensor,
    *,
    gate: torch.Tensor | None = None,
    out: torch.Tensor,
) -> None:
    """Merge the slots slots[starts[r]:starts[r + 1]] in that order into row r of `out` [rows, heads, size].

    The result is multiplied by sigmoid(gate) if `gate` is given. A row with no slots is left as it is. The bits are
    those of `attend` if a row's slots are in ascending order, and all but the first hold one split each.
    """
    outs = aligned("out", out, None, None, None)
    rows, heads, size = out.shape
    if size % 16:
        raise ValueError(f"a head's size must be a multiple of 16, not {size}")
    gates = outs if gate is None else aligned("gate", gate, *out.shape)
    stored = aligned("partials", partials, None, heads, _partials.PARTIAL_HEADER + size, dtypes=FP32)
    check("starts", starts, rows + 1, dtypes=INT32)
    check("slots", slots, None, dtypes=INT32)
    block = block_size(size)
    tile_heads = cdiv(MERGE_TILE, block)
    _merge_partials[rows, cdiv(heads, tile_heads)](
        *gates, *outs, *stored, starts, slots, heads, size, gate is not None, block, tile_heads
    )


@Kernel
def _attend_splits(
    q: AlignedPointer,
    q_stride: tl.int64,
    keys: AlignedPointer,
    values: AlignedPointer,
    head_stride: tl.int64,
    work: AnyPointer,
    work_stride: tl.int64,
    pages: AnyPointer,
    partials: AlignedPointer,
    slot_stride: tl.int64,
    tiles: tl.int32,
    kv_heads: tl.int32,
    softmax_scale: tl.float32,
    SIZE: tl.constexpr,
    PIECE: tl.constexpr,
    GROUP: tl.constexpr,
    SKIP_FIRST: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """An item's later tiles see more keys, so they come first."""
    kv_head, tile = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads
    item, first_query = work + tile // tiles * work_stride, (tiles - 1 - tile % tiles) * QUERIES
    rows, position, start = tl.load(item + _ROWS), tl.load(item + _POSITION), tl.load(item + _START)
    end = tl.minimum(position + tl.minimum(rows, (first_query + QUERIES + GROUP - 1) // GROUP), tl.load(item + _STOP))
    if (first_query < rows * GROUP) & (start < end):
        each = first_query + tl.arange(0, QUERIES)
        r, head = each // GROUP, kv_head * GROUP + each % GROUP
        present = (r < rows) & (position + r >= start)
        query = load_query(row(q, q_stride, tl.load(item + _FIRST_ROW) + r) + head * SIZE, present, SIZE, PIECE)

        # The item is loaded anew for each split: held in registers, it makes the loop over keys spill.
        for split in tl.range(split_of(start), split_of(end - 1) + 1, disable_licm=True):
            position = tl.load(item + _POSITION)
            table = pages + (tl.load(item + _FIRST_PAGE) - tl.load(item + _START) // _PAGE)  # As if from token 0.
            cache = row(keys, head_stride, kv_head), row(values, head_stride, kv_head), table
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
            merges = (split_start(split) > tl.load(item + _START)) | (tl.load(item + _CONTINUES) != 0)
            stored = (r < tl.load(item + _ROWS)) & (tl.load(item + _POSITION) + r >= tl.load(item + _START))
            partial = row(partials, slot_stride, tl.load(item + _FIRST_SLOT) + r) + head * (_HEADER + SIZE)
            factors = merge_into_statistics(partial, latest, stored, merges)
            targets = partial + _HEADER, None, None
            for piece in tl.static_range(len(weighted)):
                end_split(weighted[piece], factors, targets, stored, merges, False, piece * PIECE, SIZE, False)


@Kernel
def _merge_partials(
    gate: AlignedPointer,
    gate_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    partials: AlignedPointer,
    slot_stride: tl.int64,
    starts: AnyPointer,
    slots: AnyPointer,
    heads: tl.int32,
    SIZE: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    """A program takes some heads of one row."""
    r, head = tl.program_id(0), tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    start, stop, i = tl.load(starts + r), tl.load(starts + r + 1), tl.arange(0, BLOCK)[None, :]
    merged, values = no_statistics(TILE_HEADS), tl.full((TILE_HEADS, BLOCK), 0, tl.float32)
    for first in range(start, stop, MERGE_LOADS):
        for ahead in tl.static_range(MERGE_LOADS):
            listed = first + ahead < stop
            slot, present = tl.load(slots + first + ahead, listed, 0), (head < heads) & listed
            partial = row(partials, slot_stride, slot) + head * (_HEADER + SIZE)
            later = tl.load(partial[:, None] + _HEADER + i, present[:, None] & (i < SIZE), 0.0)
            merged, rescales = merge_statistics(merged, load_statistics(partial, present))
            values = merge_values(values, later, rescales)
    if start < stop:
        column, inside = head[:, None] * SIZE + i, (head < heads)[:, None] & (i < SIZE)
        finish(values, merged[1], row(gate, gate_stride, r) + column, row(out, out_stride, r) + column, inside, GATED)
