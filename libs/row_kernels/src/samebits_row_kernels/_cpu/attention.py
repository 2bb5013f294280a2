"""Causal paged attention, with the same arithmetic for prefill and decode.

The KV sequence is cut into splits at fixed absolute positions. `attention_splits` has their arithmetic.

A task takes one *query block*: consecutive rows of one sequence, for the query heads that share one KV head. When a
batch has too few query blocks to occupy the threads, as in decode, the splits are divided among tasks too (split-KV, or
flash-decoding). A second pass then merges their partials in the same order, and so to the same bits.
"""

import torch

from .._shared import PAGE_TOKENS
from .attention_splits import (
    BLOCK_QUERIES,
    KEY_PAGES,
    LAST_PAGE,
    MERGE_PASS,
    MERGED,
    PARTIAL,
    PARTIALS,
    SPLIT_PAGES,
    SPLIT_PASS,
    SPLIT_TOKENS,
    TABLES,
    VALUE_PAGES,
    VALUES,
    check_queries,
    find_query_block,
    merge,
    normalize,
    pack_queries,
    plan_passes,
    tile_partials,
)
from .pages import PagedBatch, batch_arguments
from .runtime.checks import output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.gemm import (
    TILE_ROWS,
)
from .simd.memory import (
    Bf16Rows,
    Bf16s,
    FloatRows,
    Floats,
    IntRows,
    Ints,
    address,
    as_ints,
    as_longs,
    copy,
    row,
)
from .simd.varlen import valid_starts
from .simd.vector import LANES, inline


def attend(
    q: torch.Tensor,
    cache: torch.Tensor,
    batch: PagedBatch,
    *,
    scale: float | None = None,
    gate: torch.Tensor | None = None,
    skip_first: bool = False,
    out: torch.Tensor | None = None,
    on: Runner = None,
) -> torch.Tensor:
    """Causal attention of q [rows, heads, size] over the KV cache. Call `store_kv` for these rows first.

    `scale` is the softmax scale, by default 1 / sqrt(size). The result is multiplied by sigmoid(gate) if `gate` is
    given. With `skip_first`, token 0 is masked for every query but its own.
    """
    scale = check_queries(q, cache, gate, scale)
    (rows, heads, size), (_, kv_heads, num_pages, _) = q.shape, cache.shape
    out = output(out, *q.shape)
    group, (sequences, max_pages) = heads // kv_heads, batch.pages.shape
    query_blocks = kv_heads * (sequences + max(0, rows - sequences) // (BLOCK_QUERIES // group))
    passes, partials = plan_passes(q, query_blocks, -(-max_pages // SPLIT_PAGES), on)
    gating = (False, q) if gate is None else (True, gate)
    keys = skip_first, cache[0], cache[1], num_pages, *batch_arguments(batch)
    arguments = q, rows, kv_heads, group, size, scale, *keys, *gating, out
    submit(on, *(_attend.launch(query_blocks * tasks, mode, tasks, partials, *arguments) for mode, tasks in passes))
    return out


@Kernel
def _attend(
    task: int,
    scratch: Floats,
    mode: int,
    parts: int,
    partials: Floats,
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
    starts: Ints,
    positions: Ints,
    pages: IntRows,
    sequences: int,
    max_pages: int,
    gated: int,
    gate: FloatRows,
    out: FloatRows,
) -> int:
    """Each query block and KV head has `parts` tasks, which divide its splits. Only SPLIT_PASS has more than one."""
    task, part = divmod(task, parts)
    query_block, head = divmod(task, kv_heads)
    if not valid_starts(starts, sequences, rows):
        return 1
    sequence, first, count = find_query_block(query_block, starts, sequences, BLOCK_QUERIES // group)
    if not count:
        return 0
    position = positions[sequence] + first - starts[sequence]
    end, queries, column = position + count, count * group, head * group * size
    if positions[sequence] < 0 or end > max_pages * PAGE_TOKENS:
        return 1
    splits, partial_size = -(-end // SPLIT_TOKENS), VALUES + size
    own_partials = partials + (first * kv_heads + head * count) * group * -(-max_pages // SPLIT_PAGES) * partial_size
    first_split, end_split = part * splits // parts, (part + 1) * splits // parts
    if first_split == end_split:
        return 0

    if mode != MERGE_PASS:
        pack_queries(scratch, 0, (row(q, first) + column, q[1]), queries, group, size)
    for split in range(first_split, end_split):
        start = split * SPLIT_TOKENS
        if mode != MERGE_PASS:
            table = row(pages, sequence) + split * SPLIT_PAGES
            tokens = min(SPLIT_TOKENS, end - start)
            if not resolve_pages(scratch, table, tokens, row(keys, head), row(values, head), num_pages, size):
                return 1
        for tile in range(0, queries, TILE_ROWS):
            tile_rows, seen = min(TILE_ROWS, queries - tile), position + 1 - start
            if mode != MERGE_PASS:
                tile_partials(scratch, tile, tile_rows, group, seen, size, scale, skip_first != 0 and split == 0)
            for r in range(tile_rows):
                if seen + (tile + r) // group <= 0:
                    continue
                partial = scratch + PARTIALS + r * PARTIAL
                stored = own_partials + (split * queries + tile + r) * partial_size
                if mode == SPLIT_PASS:
                    copy(stored, partial, partial_size)
                else:
                    merged = scratch + MERGED + (tile + r) * partial_size
                    merge(merged, stored if mode == MERGE_PASS else partial, size, split == 0)
    if mode != SPLIT_PASS:
        for query in range(queries):
            r, place = first + query // group, column + query % group * size
            normalize(scratch + MERGED + query * partial_size, size, gated, row(gate, r) + place, row(out, r) + place)
    return 0


@inline
def resolve_pages(
    scratch: Floats, table: Ints, tokens: int, keys: Bf16s, values: Bf16s, num_pages: int, size: int
) -> bool:
    """Tabulate the addresses of a split's pages. Returns False if a page number is out of range."""
    tables, last = as_longs(scratch + TABLES), (tokens - 1) // PAGE_TOKENS
    for index in range(SPLIT_PAGES):
        page = table[min(index, last)]
        if not 0 <= page < num_pages:
            return False
        tables[KEY_PAGES + index] = address(keys + page * PAGE_TOKENS * size)
        tables[VALUE_PAGES + index] = address(values + page * PAGE_TOKENS * size)
    if tokens % PAGE_TOKENS:
        # Unwritten tokens may hold NaN, and 0 * NaN is NaN, so the last page is read from a copy that zeroes them.
        source, clean = as_ints(values + table[last] * PAGE_TOKENS * size), as_ints(scratch + LAST_PAGE)
        for line in range(size // 2):
            written = tokens % PAGE_TOKENS - 2 * (line % (PAGE_TOKENS // 2))
            mask = -1 if written > 1 else 0xFFFF if written == 1 else 0
            for i in range(line * LANES, (line + 1) * LANES):
                clean[i] = source[i] & mask
        tables[VALUE_PAGES + last] = address(clean)
    return True
