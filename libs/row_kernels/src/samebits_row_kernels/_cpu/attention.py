"""Causal paged attention, with the same arithmetic for prefill and decode.

The KV sequence is cut into *splits* of 256 tokens at fixed absolute positions. Each split gives a *partial* result: its
maximum score, the sum of its softmax weights, and its weighted sum of values. Partials are merged in ascending order,
as in online softmax. Queries and weights are rounded to bfloat16, and a masked key has exactly the weight 0.

A task takes one *query block*: consecutive rows of one sequence, for the query heads that share one KV head. When a
batch has too few query blocks to occupy the threads, as in decode, the splits are divided among tasks too (split-KV, or
flash-decoding). A second pass then merges their partials in the same order, and so to the same bits.
"""

import math

import torch

from .._shared import PAGE_TOKENS
from .pages import MAX_HEAD_SIZE, PagedBatch, batch_arguments, check_cache
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit, team_of, workspace
from .simd.elementary import exp, round_to_bf16, sigmoid
from .simd.gemm import (
    BF16_OPERAND_BLOCK,
    BLOCK_BYTES,
    PANEL,
    STRIPS,
    TILE_ROWS,
    gemm_tile,
    store_bf16_operand,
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
    load,
    row,
    store,
)
from .simd.varlen import valid_starts
from .simd.vector import LANES, extract_lane, first_lanes, fma, inline, lane_max, lane_sum, maximum, splat, where, zeros

_SPLIT_TOKENS = 256
_SPLIT_PAGES = _SPLIT_TOKENS // PAGE_TOKENS
_BLOCK_QUERIES = 144
_MAX_GROUP = 48
_MAX_SPLIT_KV_QUERIES = 256  # Rows times heads. Larger batches do not use split-KV.
_TASKS_PER_THREAD = 4
_LOWEST = -3e38

# A partial is [maximum score, sum of weights, padding, weighted values from _VALUES on].
_VALUES = LANES
_PARTIAL = _VALUES + MAX_HEAD_SIZE

# Offsets into a thread's scratch memory, in floats.
_MERGED = 0
_QUERIES = _MERGED + _BLOCK_QUERIES * _PARTIAL
_PARTIALS = _QUERIES + _BLOCK_QUERIES * MAX_HEAD_SIZE
_SCORES = _PARTIALS + TILE_ROWS * _PARTIAL
_WEIGHTS = _SCORES + TILE_ROWS * _SPLIT_TOKENS
_LAST_PAGE = _WEIGHTS + TILE_ROWS * _SPLIT_TOKENS
_TABLES = _LAST_PAGE + PAGE_TOKENS * MAX_HEAD_SIZE
_KEY_PAGES, _VALUE_PAGES, _BLOCKS = 0, _SPLIT_PAGES, 2 * _SPLIT_PAGES  # Offsets into _TABLES.

_SINGLE_PASS, _SPLIT_PASS, _MERGE_PASS = range(3)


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
    check("q", q, None, None, None)
    rows, heads, size = q.shape
    check_cache(cache, size)
    _, kv_heads, num_pages, _ = cache.shape
    if not 0 < heads <= _MAX_GROUP * kv_heads or heads % kv_heads:
        raise ValueError(f"{heads} query heads do not form equal groups of up to {_MAX_GROUP} on {kv_heads} KV heads")
    if gate is not None:
        check("gate", gate, *q.shape)
    scale = 1 / math.sqrt(size) if scale is None else scale
    if not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    out = output(out, *q.shape)
    group, (sequences, max_pages) = heads // kv_heads, batch.pages.shape
    query_blocks = kv_heads * (sequences + max(0, rows - sequences) // (_BLOCK_QUERIES // group))
    splits = -(-max_pages // _SPLIT_PAGES)
    parts = min(splits, _TASKS_PER_THREAD * team_of(on).threads // max(1, query_blocks))
    split_kv = parts > 1 and rows * heads <= _MAX_SPLIT_KV_QUERIES
    partials = workspace(on, split_kv * rows * heads * splits * (_VALUES + size))
    gating = (False, q) if gate is None else (True, gate)
    keys = skip_first, cache[0], cache[1], num_pages, *batch_arguments(batch)
    arguments = q, rows, kv_heads, group, size, scale, *keys, *gating, out
    passes = [(_SPLIT_PASS, parts), (_MERGE_PASS, 1)] if split_kv else [(_SINGLE_PASS, 1)]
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
    """Each query block and KV head has `parts` tasks, which divide its splits. Only _SPLIT_PASS has more than one."""
    task, part = divmod(task, parts)
    query_block, head = divmod(task, kv_heads)
    if not valid_starts(starts, sequences, rows):
        return 1
    sequence, first, count = _find_query_block(query_block, starts, sequences, _BLOCK_QUERIES // group)
    if not count:
        return 0
    position = positions[sequence] + first - starts[sequence]
    end, queries, column = position + count, count * group, head * group * size
    if positions[sequence] < 0 or end > max_pages * PAGE_TOKENS:
        return 1
    splits, partial_size = -(-end // _SPLIT_TOKENS), _VALUES + size
    own_partials = partials + (first * kv_heads + head * count) * group * -(-max_pages // _SPLIT_PAGES) * partial_size
    first_split, end_split = part * splits // parts, (part + 1) * splits // parts
    if first_split == end_split:
        return 0

    if mode != _MERGE_PASS:
        _pack_queries(scratch, (row(q, first) + column, q[1]), queries, group, size)
    for split in range(first_split, end_split):
        start = split * _SPLIT_TOKENS
        if mode != _MERGE_PASS:
            table = row(pages, sequence) + split * _SPLIT_PAGES
            tokens = min(_SPLIT_TOKENS, end - start)
            if not _resolve_pages(scratch, table, tokens, row(keys, head), row(values, head), num_pages, size):
                return 1
        for tile in range(0, queries, TILE_ROWS):
            tile_rows, seen = min(TILE_ROWS, queries - tile), position + 1 - start
            if mode != _MERGE_PASS:
                _tile_partials(scratch, tile, tile_rows, group, seen, size, scale, skip_first != 0 and split == 0)
            for r in range(tile_rows):
                if seen + (tile + r) // group <= 0:
                    continue
                partial = scratch + _PARTIALS + r * _PARTIAL
                stored = own_partials + (split * queries + tile + r) * partial_size
                if mode == _SPLIT_PASS:
                    copy(stored, partial, partial_size)
                else:
                    merged = scratch + _MERGED + (tile + r) * partial_size
                    _merge(merged, stored if mode == _MERGE_PASS else partial, size, split == 0)
    if mode != _SPLIT_PASS:
        for query in range(queries):
            r, place = first + query // group, column + query % group * size
            _normalize(scratch + _MERGED + query * partial_size, size, gated, row(gate, r) + place, row(out, r) + place)
    return 0


@inline
def _find_query_block(query_block: int, starts: Ints, sequences: int, max_rows: int) -> tuple[int, int, int]:
    """(sequence, first row, rows), with 0 rows past the last. A sequence's later blocks cost more, so come first."""
    for sequence in range(sequences):
        rows = starts[sequence + 1] - starts[sequence]
        query_blocks = -(-rows // max_rows)
        if query_block < query_blocks:
            skipped = (query_blocks - 1 - query_block) * max_rows
            return sequence, starts[sequence] + skipped, min(max_rows, rows - skipped)
        query_block -= query_blocks
    return 0, 0, 0


@inline
def _query_tile(scratch: Floats, query: int, size: int) -> Floats:
    return scratch + _QUERIES + query // TILE_ROWS * (size // LANES) * BF16_OPERAND_BLOCK


@inline
def _pack_queries(scratch: Floats, q: FloatRows, queries: int, group: int, size: int) -> None:
    """Pack the queries as bfloat16 GEMM operands, and tabulate the offsets of the GEMM blocks within a page."""
    blocks, tables = size // LANES, as_longs(scratch + _TABLES)
    for query in range(queries):
        source, tile = row(q, query // group) + query % group * size, _query_tile(scratch, query, size)
        for block in range(blocks):
            store_bf16_operand(tile, query % TILE_ROWS, block, round_to_bf16(load(source + block * LANES)))
    for block in range(-(-blocks // STRIPS) * STRIPS):
        tables[_BLOCKS + block] = min(block, blocks - 1) * BLOCK_BYTES


@inline
def _resolve_pages(
    scratch: Floats, table: Ints, tokens: int, keys: Bf16s, values: Bf16s, num_pages: int, size: int
) -> bool:
    """Tabulate the addresses of a split's pages. Returns False if a page number is out of range."""
    tables, last = as_longs(scratch + _TABLES), (tokens - 1) // PAGE_TOKENS
    for index in range(_SPLIT_PAGES):
        page = table[min(index, last)]
        if not 0 <= page < num_pages:
            return False
        tables[_KEY_PAGES + index] = address(keys + page * PAGE_TOKENS * size)
        tables[_VALUE_PAGES + index] = address(values + page * PAGE_TOKENS * size)
    if tokens % PAGE_TOKENS:
        # Unwritten tokens may hold NaN, and 0 * NaN is NaN, so the last page is read from a copy that zeroes them.
        source, clean = as_ints(values + table[last] * PAGE_TOKENS * size), as_ints(scratch + _LAST_PAGE)
        for line in range(size // 2):
            written = tokens % PAGE_TOKENS - 2 * (line % (PAGE_TOKENS // 2))
            mask = -1 if written > 1 else 0xFFFF if written == 1 else 0
            for i in range(line * LANES, (line + 1) * LANES):
                clean[i] = source[i] & mask
        tables[_VALUE_PAGES + last] = address(clean)
    return True


@inline
def _tile_partials(
    scratch: Floats, tile: int, tile_rows: int, group: int, seen: int, size: int, scale: float, skip_first: bool
) -> None:
    """Compute one split's partials for the queries from `tile` on. The block's first row sees `seen` of its keys."""
    tables, weights = as_longs(scratch + _TABLES), scratch + _WEIGHTS
    used = -(-min(_SPLIT_TOKENS, seen + (tile + tile_rows - 1) // group) // PAGE_TOKENS)
    if used <= 0:
        return
    queries = _query_tile(scratch, tile, size)
    for page in range(0, used, STRIPS):
        scores = scratch + _SCORES + page * PAGE_TOKENS
        key_pages = tables + _KEY_PAGES + page
        gemm_tile(tile_rows, scores, _SPLIT_TOKENS, queries, key_pages, tables + _BLOCKS, size // LANES)
    for r in range(tile_rows):
        partial, visible = scratch + _PARTIALS + r * _PARTIAL, seen + (tile + r) // group
        if skip_first and visible > 1:
            scratch[_SCORES + r * _SPLIT_TOKENS] = -math.inf
        partial[0], partial[1] = _softmax_weights(
            scratch + _SCORES + r * _SPLIT_TOKENS, used, visible, scale, weights, r
        )
    for column in range(0, size, PANEL):
        sums = scratch + _PARTIALS + _VALUES + column
        gemm_tile(tile_rows, sums, _PARTIAL, weights, tables + _BLOCKS + column // LANES, tables + _VALUE_PAGES, used)


@inline
def _softmax_weights(
    scores: Floats, pages: int, visible: int, scale: float, weights: Floats, r: int
) -> tuple[float, float]:
    """Mask a row of scores and pack exp(score - max) as row r. Returns the scaled maximum and the weights' sum."""
    for page in range(max(0, visible // PAGE_TOKENS), pages):
        place = scores + page * PAGE_TOKENS
        store(place, where(first_lanes(visible - page * PAGE_TOKENS), load(place), -math.inf))
    maxima, sums = splat(_LOWEST), zeros()
    for page in range(pages):
        maxima = maximum(load(scores + page * PAGE_TOKENS), maxima)
    max_score = lane_max(maxima)
    for page in range(pages):
        weight = round_to_bf16(exp((load(scores + page * PAGE_TOKENS) - max_score) * scale))
        store_bf16_operand(weights, r, page, weight)
        sums += weight
    return max_score * scale, lane_sum(sums)


@inline
def _merge(merged: Floats, partial: Floats, size: int, first: bool) -> None:
    """One step of online softmax: rescale both sides to the new running maximum, and add them."""
    if first:
        copy(merged, partial, _VALUES + size)
        return
    running_max = maximum(splat(partial[0]), merged[0])
    rescale, partial_rescale = exp(merged[0] - running_max), exp(partial[0] - running_max)
    merged[0] = extract_lane(running_max, 0)
    merged[1] = extract_lane(fma(partial_rescale, partial[1], rescale * merged[1]), 0)
    for i in range(_VALUES, _VALUES + size, LANES):
        store(merged + i, fma(partial_rescale, load(partial + i), rescale * load(merged + i)))


@inline
def _normalize(merged: Floats, size: int, gated: int, gate: Floats, out: Floats) -> None:
    inverse_sum = 1.0 / splat(merged[1])
    for i in range(0, size, LANES):
        value = load(merged + _VALUES + i) * inverse_sum
        store(out + i, value * sigmoid(load(gate + i)) if gated else value)
