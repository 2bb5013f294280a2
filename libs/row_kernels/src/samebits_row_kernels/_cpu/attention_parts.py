"""The two halves of `attend`, for keys that are not all in one place. `_partials` describes their tables."""

import torch

from .._partials import (
    CONTINUES,
    FIRST_PAGE,
    FIRST_ROW,
    FIRST_SLOT,
    PARTIAL_HEADER,
    POSITION,
    ROWS,
    START,
    STOP,
    WORK_COLUMNS,
)
from .._shared import PAGE_TOKENS
from .attention import resolve_pages
from .attention_splits import (
    BLOCK_QUERIES,
    MERGED,
    PARTIAL,
    PARTIALS,
    SPLIT_TOKENS,
    VALUES,
    check_queries,
    merge,
    normalize,
    pack_queries,
    tile_partials,
)
from .pages import check_head_size
from .runtime.checks import check
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.gemm import TILE_ROWS
from .simd.memory import Bf16Rows, FloatRows, Floats, IntRows, Ints, row
from .simd.vector import inline


def split_starts(tokens: int) -> list[int]:
    """The positions at which the splits of a sequence begin, and then the end of its last split."""
    return [*range(0, tokens + SPLIT_TOKENS, SPLIT_TOKENS)]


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
    on: Runner = None,
) -> None:
    """Write the partials of each item of `work`, which has at most `most_rows`. The rest is as for `attend`."""
    scale = check_queries(q, cache, None, scale)
    (rows, heads, size), (_, kv_heads, num_pages, _) = q.shape, cache.shape
    check("work", work, None, WORK_COLUMNS, dtype=torch.int32)
    check("pages", pages, None, dtype=torch.int32)
    check("partials", partials, None, heads, PARTIAL_HEADER + size)
    group = heads // kv_heads
    blocks = max(1, -(-most_rows // (BLOCK_QUERIES // group)))
    queries, keys = (q, rows, kv_heads, group, size, scale), (cache[0], cache[1], num_pages, pages, len(pages))
    arguments = work, blocks, *queries, skip_first, *keys, partials, len(partials)
    submit(on, _attend_splits.launch(len(work) * blocks * kv_heads, *arguments))


def merge_partials(
    partials: torch.Tensor,
    starts: torch.Tensor,
    slots: torch.Tensor,
    *,
    gate: torch.Tensor | None = None,
    out: torch.Tensor,
    on: Runner = None,
) -> None:
    """Row r of `out` becomes the attention of slots[starts[r]:starts[r + 1]], in that order. With none, it stays."""
    check("out", out, None, None, None)
    rows, heads, size = out.shape
    check_head_size(size)
    check("partials", partials, None, heads, PARTIAL_HEADER + size)
    check("starts", starts, rows + 1, dtype=torch.int32)
    check("slots", slots, None, dtype=torch.int32)
    if gate is not None:
        check("gate", gate, *out.shape)
    gating = (False, out) if gate is None else (True, gate)
    arguments = partials, len(partials), starts, slots, len(slots), heads, size, *gating, out
    submit(on, _merge_partials.launch(rows * heads, *arguments))


@Kernel
def _attend_splits(
    task: int,
    scratch: Floats,
    work: IntRows,
    blocks: int,
    q: FloatRows,
    rows: int,
    kv_heads: int,
    group: int,
    size: int,
    scale: float,
    skip_first: int,
    keys: Bf16Rows,
    values: Bf16Rows,
    num_pages: int,
    pages: Ints,
    listed_pages: int,
    partials: FloatRows,
    slots: int,
) -> int:
    """A task takes a query block of one item, as in `attend`. It merges in the slots themselves."""
    task, head = divmod(task, kv_heads)
    index, query_block = divmod(task, blocks)
    item, block_rows = row(work, index), BLOCK_QUERIES // group
    if item[ROWS] > blocks * block_rows or not _is_valid(item, rows, listed_pages, slots):
        return 1
    skipped = (blocks - 1 - query_block) * block_rows
    count = min(block_rows, item[ROWS] - skipped)
    if count <= 0:
        return 0
    position, queries, partial_size = item[POSITION] + skipped, count * group, VALUES + size
    end = min(item[STOP], position + count)

    pack_queries(scratch, 0, (row(q, item[FIRST_ROW] + skipped) + head * group * size, q[1]), queries, group, size)
    for start in range(item[START], end, SPLIT_TOKENS):
        table, tokens = pages + item[FIRST_PAGE] + (start - item[START]) // PAGE_TOKENS, min(SPLIT_TOKENS, end - start)
        if not resolve_pages(scratch, table, tokens, row(keys, head), row(values, head), num_pages, size):
            return 1
        seen, first = position + 1 - start, start == item[START] and not item[CONTINUES]
        for tile in range(0, queries, TILE_ROWS):
            tile_rows = min(TILE_ROWS, queries - tile)
            tile_partials(scratch, tile, tile_rows, group, seen, size, scale, skip_first != 0 and start == 0)
            for query in range(tile, tile + tile_rows):
                if seen + query // group > 0:
                    slot = row(partials, item[FIRST_SLOT] + skipped + query // group)
                    merged = slot + (head * group + query % group) * partial_size
                    merge(merged, scratch + PARTIALS + (query - tile) * PARTIAL, size, first)
    return 0


@inline
def _is_valid(item: Ints, rows: int, listed_pages: int, slots: int) -> bool:
    end = item[POSITION] + item[ROWS]
    for column in range(WORK_COLUMNS):
        if item[column] < 0:
            return False
    if item[START] % SPLIT_TOKENS != 0 or (item[STOP] % SPLIT_TOKENS != 0 and item[STOP] < end):
        return False
    if item[FIRST_ROW] + item[ROWS] > rows or item[FIRST_SLOT] + item[ROWS] > slots:
        return False
    return bool(min(item[STOP], end) - item[START] <= (listed_pages - item[FIRST_PAGE]) * PAGE_TOKENS)


@Kernel
def _merge_partials(
    task: int,
    scratch: Floats,
    partials: FloatRows,
    num_slots: int,
    starts: Ints,
    slots: Ints,
    listed_slots: int,
    heads: int,
    size: int,
    gated: int,
    gate: FloatRows,
    out: FloatRows,
) -> int:
    r, head = divmod(task, heads)
    if not 0 <= starts[r] <= starts[r + 1] <= listed_slots:
        return 1
    for index in range(starts[r], starts[r + 1]):
        if not 0 <= slots[index] < num_slots:
            return 1
        merge(scratch + MERGED, row(partials, slots[index]) + head * (VALUES + size), size, index == starts[r])
    if starts[r] < starts[r + 1]:
        normalize(scratch + MERGED, size, gated, row(gate, r) + head * size, row(out, r) + head * size)
    return 0
