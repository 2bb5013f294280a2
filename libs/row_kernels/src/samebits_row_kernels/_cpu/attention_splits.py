"""What dense and sparse attention share: the partial result of one split of keys, and how partials are merged.

A *split* is up to 256 keys and values, in 16 pages whose addresses are tabulated in a thread's scratch memory. It gives
each query a *partial*: its maximum score, the sum of its softmax weights, and its weighted sum of values. Partials are
merged in ascending order, as in online softmax. Queries and weights are rounded to bfloat16, and a masked key has
exactly the weight 0.
"""

import math

import torch

from .._partials import PARTIAL_HEADER
from .._shared import PAGE_TOKENS
from .pages import MAX_HEAD_SIZE, check_cache
from .runtime.checks import check
from .runtime.thread_pool import Runner, team_of, workspace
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
    FloatRows,
    Floats,
    Ints,
    as_longs,
    copy,
    load,
    row,
    store,
)
from .simd.vector import LANES, extract_lane, first_lanes, fma, inline, lane_max, lane_sum, maximum, splat, where, zeros

SPLIT_TOKENS = 256
SPLIT_PAGES = SPLIT_TOKENS // PAGE_TOKENS
BLOCK_QUERIES = 144
_MAX_GROUP = 48
_MAX_SPLIT_KV_QUERIES = 256  # Rows times heads. Larger batches do not use split-KV.
_TASKS_PER_THREAD = 4
_LOWEST = -3e38

# A partial is [maximum score, sum of weights, padding, weighted values from VALUES on].
VALUES = PARTIAL_HEADER
PARTIAL = VALUES + MAX_HEAD_SIZE

# Offsets into a thread's scratch memory, in floats.
MERGED = 0
_QUERIES = MERGED + BLOCK_QUERIES * PARTIAL
PARTIALS = _QUERIES + BLOCK_QUERIES * MAX_HEAD_SIZE
_SCORES = PARTIALS + TILE_ROWS * PARTIAL
_WEIGHTS = _SCORES + TILE_ROWS * SPLIT_TOKENS
LAST_PAGE = _WEIGHTS + TILE_ROWS * SPLIT_TOKENS
TABLES = LAST_PAGE + PAGE_TOKENS * MAX_HEAD_SIZE
KEY_PAGES, VALUE_PAGES, _BLOCKS = 0, SPLIT_PAGES, 2 * SPLIT_PAGES  # Offsets into TABLES.
SCRATCH_END = TABLES + 2 * (_BLOCKS + MAX_HEAD_SIZE // LANES)

SINGLE_PASS, SPLIT_PASS, MERGE_PASS = range(3)


def check_queries(q: torch.Tensor, cache: torch.Tensor, gate: torch.Tensor | None, scale: float | None) -> float:
    """Returns the softmax scale."""
    check("q", q, None, None, None)
    _, heads, size = q.shape
    check_cache(cache, size)
    kv_heads = cache.shape[1]
    if not 0 < heads <= _MAX_GROUP * kv_heads or heads % kv_heads:
        raise ValueError(f"{heads} query heads do not form equal groups of up to {_MAX_GROUP} on {kv_heads} KV heads")
    if gate is not None:
        check("gate", gate, *q.shape)
    scale = 1 / math.sqrt(size) if scale is None else scale
    if not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    return scale


def plan_passes(
    q: torch.Tensor, query_blocks: int, splits: int, on: Runner
) -> tuple[list[tuple[int, int]], torch.Tensor]:
    """(mode, tasks for each query block) for each pass, and memory for the partials that one leaves to the next."""
    rows, heads, size = q.shape
    parts = min(splits, _TASKS_PER_THREAD * team_of(on).threads // max(1, query_blocks))
    split_kv = parts > 1 and rows * heads <= _MAX_SPLIT_KV_QUERIES
    partials = workspace(on, split_kv * rows * heads * splits * (VALUES + size))
    return [(SPLIT_PASS, parts), (MERGE_PASS, 1)] if split_kv else [(SINGLE_PASS, 1)], partials


@inline
def find_query_block(query_block: int, starts: Ints, sequences: int, max_rows: int) -> tuple[int, int, int]:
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
def pack_queries(scratch: Floats, first: int, q: FloatRows, queries: int, group: int, size: int) -> None:
    """Pack queries as GEMM operands from `first`, which starts a tile. Tabulate the offsets of a page's blocks."""
    blocks, tables = size // LANES, as_longs(scratch + TABLES)
    for query in range(queries):
        source, tile = row(q, query // group) + query % group * size, _query_tile(scratch, first + query, size)
        for block in range(blocks):
            store_bf16_operand(tile, query % TILE_ROWS, block, round_to_bf16(load(source + block * LANES)))
    for block in range(-(-blocks // STRIPS) * STRIPS):
        tables[_BLOCKS + block] = min(block, blocks - 1) * BLOCK_BYTES


@inline
def tile_partials(
    scratch: Floats, tile: int, tile_rows: int, group: int, seen: int, size: int, scale: float, skip_first: bool
) -> None:
    """Compute one split's partials for the queries from `tile` on. The block's first row sees `seen` of its keys."""
    tables, weights = as_longs(scratch + TABLES), scratch + _WEIGHTS
    used = -(-min(SPLIT_TOKENS, seen + (tile + tile_rows - 1) // group) // PAGE_TOKENS)
    if used <= 0:
        return
    queries = _query_tile(scratch, tile, size)
    for page in range(0, used, STRIPS):
        scores = scratch + _SCORES + page * PAGE_TOKENS
        key_pages = tables + KEY_PAGES + page
        gemm_tile(tile_rows, scores, SPLIT_TOKENS, queries, key_pages, tables + _BLOCKS, size // LANES)
    for r in range(tile_rows):
        partial, visible = scratch + PARTIALS + r * PARTIAL, seen + (tile + r) // group
        if skip_first and visible > 1:
            scratch[_SCORES + r * SPLIT_TOKENS] = -math.inf
        partial[0], partial[1] = _softmax_weights(
            scratch + _SCORES + r * SPLIT_TOKENS, used, visible, scale, weights, r
        )
    for column in range(0, size, PANEL):
        sums = scratch + PARTIALS + VALUES + column
        gemm_tile(tile_rows, sums, PARTIAL, weights, tables + _BLOCKS + column // LANES, tables + VALUE_PAGES, used)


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
def merge(merged: Floats, partial: Floats, size: int, first: bool) -> None:
    """One step of online softmax: rescale both sides to the new running maximum, and add them."""
    if first:
        copy(merged, partial, VALUES + size)
        return
    running_max = maximum(splat(partial[0]), merged[0])
    rescale, partial_rescale = exp(merged[0] - running_max), exp(partial[0] - running_max)
    merged[0] = extract_lane(running_max, 0)
    merged[1] = extract_lane(fma(partial_rescale, partial[1], rescale * merged[1]), 0)
    for i in range(VALUES, VALUES + size, LANES):
        store(merged + i, fma(partial_rescale, load(partial + i), rescale * load(merged + i)))


@inline
def normalize(merged: Floats, size: int, gated: int, gate: Floats, out: Floats) -> None:
    inverse_sum = 1.0 / splat(merged[1])
    for i in range(0, size, LANES):
        value = load(merged + VALUES + i) * inverse_sum
        store(out + i, value * sigmoid(load(gate + i)) if gated else value)
