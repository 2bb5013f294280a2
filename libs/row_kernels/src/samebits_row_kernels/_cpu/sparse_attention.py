"""Attention over the tokens that each row has chosen. No other key or value is read.

The cache has the shape of dense attention's, but a page holds its tokens one after another, so that a token's key fills
whole cache lines. A row's chosen tokens are gathered into the pages of a split, 256 at a time, and from there on the
arithmetic is that of `attention_splits`. So the result has the bits of dense attention over those tokens alone.

A task takes a few consecutive rows and one KV head. It goes through the rows for each split, since neighbours choose
much the same tokens: these are then in the processor's cache, and a page that is the same is not gathered again.
"""

import torch

from .._shared import PAGE_TOKENS
from .._sparse import MAX_SPARSE_HEAD, check_sparse_head
from .attention_splits import (
    BLOCK_QUERIES,
    KEY_PAGES,
    MERGE_PASS,
    MERGED,
    PARTIAL,
    PARTIALS,
    SCRATCH_END,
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
from .pages import PagedBatch, batch_arguments, cache_place, store_with
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.elementary import round_to_bf16
from .simd.gather import gather_columns, gather_depth
from .simd.gemm import TILE_ROWS
from .simd.memory import (
    Bf16Rows,
    Bf16s,
    FloatRows,
    Floats,
    IntRows,
    Ints,
    address,
    as_longs,
    copy,
    load,
    row,
    store_bf16,
)
from .simd.varlen import valid_starts
from .simd.vector import LANES, inline

# Offsets into a thread's scratch memory, in floats. The first two are tables of tokens' 64-bit offsets in the cache.
_WANTED = SCRATCH_END
_GATHERED = _WANTED + 2 * (SPLIT_TOKENS + PAGE_TOKENS)
_KEYS = _GATHERED + 2 * SPLIT_TOKENS
_VALUES = _KEYS + SPLIT_TOKENS * MAX_SPARSE_HEAD // 2


def store_token_kv(
    k: torch.Tensor, v: torch.Tensor, cache: torch.Tensor, batch: PagedBatch, *, on: Runner = None
) -> None:
    """`store_kv` for a cache that `attend_chosen` reads. `attend` cannot read it."""
    store_with(_store_token_kv, k, v, cache, batch, on)


def attend_chosen(
    q: torch.Tensor,
    cache: torch.Tensor,
    batch: PagedBatch,
    chosen: torch.Tensor,
    *,
    scale: float | None = None,
    gate: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    on: Runner = None,
) -> torch.Tensor:
    """Attention of q [rows, heads, size] over each row's `chosen` tokens. Call `store_token_kv` for these rows first.

    `chosen` is int32 of [rows, any width]: at least one position in the row's sequence, none after its own, and then -1
    to the end. Sums run in that order. `scale` and `gate` are those of `attend`.
    """
    scale = check_queries(q, cache, gate, scale)
    (rows, heads, size), (_, kv_heads, num_pages, _) = q.shape, cache.shape
    check_sparse_head(size)
    check("chosen", chosen, rows, None, dtype=torch.int32)
    out = output(out, *q.shape)
    group, sequences, width = heads // kv_heads, len(batch.positions), chosen.shape[1]
    block_rows = BLOCK_QUERIES // (group + -group % TILE_ROWS)
    query_blocks = kv_heads * (sequences + max(0, rows - sequences) // block_rows)
    passes, partials = plan_passes(q, query_blocks, -(-width // SPLIT_TOKENS), on)
    gating = (False, q) if gate is None else (True, gate)
    keys = chosen, width, cache[0], cache[1], num_pages, *batch_arguments(batch)
    arguments = partials, q, rows, kv_heads, group, size, scale, *keys, *gating, out
    submit(on, *(_attend_chosen.launch(query_blocks * parts, mode, parts, *arguments) for mode, parts in passes))
    return out


@Kernel
def _store_token_kv(
    task: int,
    scratch: Floats,
    k: FloatRows,
    v: FloatRows,
    rows: int,
    heads: int,
    size: int,
    keys: Bf16Rows,
    values: Bf16Rows,
    num_pages: int,
    starts: Ints,
    positions: Ints,
    pages: IntRows,
    sequences: int,
    max_pages: int,
) -> int:
    for r in range(task * PAGE_TOKENS, min(rows, (task + 1) * PAGE_TOKENS)):
        place = cache_place(r, num_pages, starts, positions, pages, sequences, max_pages)
        if place < 0:
            return 1
        for head in range(heads):
            for i in range(0, size, LANES):
                store_bf16(row(keys, head) + place * size + i, round_to_bf16(load(row(k, r) + head * size + i)))
                store_bf16(row(values, head) + place * size + i, round_to_bf16(load(row(v, r) + head * size + i)))
    return 0


@Kernel
def _attend_chosen(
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
    chosen: IntRows,
    width: int,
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
    """The modes and `parts` are those of `attend`. Each row's queries start a tile, since it has keys of its own."""
    task, part = divmod(task, parts)
    query_block, head = divmod(task, kv_heads)
    if not (width and valid_starts(starts, sequences, rows)):
        return 1
    padded = -(-group // TILE_ROWS) * TILE_ROWS
    sequence, first, count = find_query_block(query_block, starts, sequences, BLOCK_QUERIES // padded)
    if not count:
        return 0
    position, column = positions[sequence] + first - starts[sequence], head * group * size
    if position + count > max_pages * PAGE_TOKENS:
        return 1
    splits, partial_size = -(-width // SPLIT_TOKENS), VALUES + size

    _forget_gathered(scratch, size)
    for r in range(count):
        if row(chosen, first + r)[0] < 0:
            return 1
        pack_queries(scratch, r * padded, (row(q, first + r) + column, q[1]), group, group, size)
    for split in range(part * splits // parts, (part + 1) * splits // parts):
        for r in range(count):
            listed = row(chosen, first + r) + split * SPLIT_TOKENS
            tokens = _count_listed(listed, min(SPLIT_TOKENS, width - split * SPLIT_TOKENS))
            if not tokens:
                continue
            if mode != MERGE_PASS:
                if not _locate(scratch, listed, tokens, position + r, row(pages, sequence), num_pages, size):
                    return 1
                _gather(scratch, tokens, row(keys, head), row(values, head), size)
            own_partials = partials + (((first + r) * kv_heads + head) * splits + split) * group * partial_size
            for tile in range(0, group, TILE_ROWS):
                tile_rows = min(TILE_ROWS, group - tile)
                if mode != MERGE_PASS:  # As one group, so that every query sees all the tokens.
                    tile_partials(scratch, r * padded + tile, tile_rows, BLOCK_QUERIES, tokens, size, scale, False)
                for i in range(tile_rows):
                    partial, stored = scratch + PARTIALS + i * PARTIAL, own_partials + (tile + i) * partial_size
                    if mode == SPLIT_PASS:
                        copy(stored, partial, partial_size)
                    else:
                        merged = scratch + MERGED + (r * group + tile + i) * partial_size
                        merge(merged, stored if mode == MERGE_PASS else partial, size, split == 0)
    if mode != SPLIT_PASS:
        for query in range(count * group):
            r, place = first + query // group, column + query % group * size
            normalize(scratch + MERGED + query * partial_size, size, gated, row(gate, r) + place, row(out, r) + place)
    return 0


@inline
def _count_listed(listed: Ints, most: int) -> int:
    while most and listed[most - 1] < 0:
        most = most - 1 if listed[0] >= 0 else 0
    return most


@inline
def _forget_gathered(scratch: Floats, size: int) -> None:
    """Also tabulates the addresses of the pages into which tokens are gathered."""
    tables, gathered = as_longs(scratch + TABLES), as_longs(scratch + _GATHERED)
    for page in range(SPLIT_PAGES):
        tables[KEY_PAGES + page] = address(scratch + _KEYS + page * PAGE_TOKENS * size // 2)
        tables[VALUE_PAGES + page] = address(scratch + _VALUES + page * PAGE_TOKENS * size // 2)
        gathered[page * PAGE_TOKENS] = -1


@inline
def _locate(scratch: Floats, listed: Ints, tokens: int, position: int, table: Ints, num_pages: int, size: int) -> bool:
    """Tabulate the tokens' offsets in the cache. Returns False if one is out of range.

    The last token fills up its page, where it is masked, and the next, which is only prefetched.
    """
    wanted = as_longs(scratch + _WANTED)
    for i in range(tokens):
        token = listed[i]
        if not (0 <= token <= position and 0 <= table[token // PAGE_TOKENS] < num_pages):
            return False
        wanted[i] = (table[token // PAGE_TOKENS] * PAGE_TOKENS + token % PAGE_TOKENS) * size
    for i in range(tokens, tokens + -tokens % PAGE_TOKENS + PAGE_TOKENS):
        wanted[i] = wanted[tokens - 1]
    return True


@inline
def _gather(scratch: Floats, tokens: int, keys: Bf16s, values: Bf16s, size: int) -> None:
    wanted, gathered = as_longs(scratch + _WANTED), as_longs(scratch + _GATHERED)
    for first in range(0, tokens, PAGE_TOKENS):
        changed = False
        for i in range(first, first + PAGE_TOKENS):
            changed |= gathered[i] != wanted[i]
            gathered[i] = wanted[i]
        if changed:
            gather_columns(scratch + _KEYS + first * size // 2, keys, wanted + first, size)
            gather_depth(scratch + _VALUES + first * size // 2, values, wanted + first, size)
