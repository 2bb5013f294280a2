"""The arithmetic that the attention kernels share, and that gives them the same bits.

Online softmax over a split's blocks of keys gives a *partial* result: its *statistics*, which are its maximum score and
the sum of its weights, and its weighted sum of values. Queries and weights are rounded to bfloat16, and a masked key
has exactly the weight 0. Merging two partials is element-wise, and merging an empty one changes nothing.
"""

import triton.language as tl

from .gemm import new_accumulator
from .hardware import current_architecture, has_warpgroups
from .language import LOWEST, Block, column_halves, dot, inline, sigmoid, store, to_bf16
from .pages import block_offsets

MERGE_TILE = 512
"""The values that a program merges at a time."""
MERGE_LOADS = tl.constexpr(8)
"""Partials whose loads are in flight together."""
_END_COLUMNS = tl.constexpr(64)


def block_keys(block: int) -> int:
    """This orders the sums, so it is fixed for each architecture and is no part of a tile."""
    return 64 if block <= 128 or has_warpgroups(current_architecture()) else 32


@inline
def no_statistics(QUERIES: tl.constexpr) -> tuple[Block, Block]:
    """The empty partial's maximum and sum."""
    return tl.full((QUERIES,), LOWEST, tl.float32), tl.full((QUERIES,), 0, tl.float32)


@inline
def merge_statistics(first: Block, second: Block) -> tuple[Block, Block]:
    """Of two partials' (maximum, sum), the merged pair, and the factors for `merge_values`."""
    new_max = tl.maximum(first[0], second[0])
    rescales = tl.exp2(first[0] - new_max), tl.exp2(second[0] - new_max)
    return (new_max, tl.fma(first[1], rescales[0], second[1] * rescales[1])), rescales


@inline
def merge_values(first: Block, second: Block, rescales: Block) -> Block:
    return tl.fma(first, rescales[0][:, None], second * rescales[1][:, None])


@inline
def load_statistics(pointers: Block, present: Block) -> tuple[Block, Block]:
    """Those of the empty partial where `present` is false."""
    return tl.load(pointers, present, LOWEST), tl.load(pointers + 1, present, 0.0)


@inline
def merge_into_statistics(pointers: Block, latest: Block, present: Block, merges: Block) -> tuple[Block, Block]:
    """Store a split's statistics, merged with the stored ones if `merges`. Returns the `factors` for `end_split`."""
    tl.debug_barrier()  # Around each read of a stored partial: one thread may read what another writes.
    merged, rescales = merge_statistics(load_statistics(pointers, present & merges), latest)
    tl.debug_barrier()
    tl.store(pointers, merged[0], present)
    tl.store(pointers + 1, merged[1], present)
    return rescales, merged[1]


@inline
def finish(values: Block, sums: Block, gates: Block, outs: Block, inside: Block, GATED: tl.constexpr) -> None:
    result = values * (1 / sums)[:, None] + 0.0  # Merging an empty partial can turn -0 into 0. This always does.
    if GATED:
        result *= sigmoid(tl.load(gates, inside, 0.0).to(tl.float32))
    store(outs, result, inside)


@inline
def end_split(
    values: Block,
    factors: Block,
    targets: Block,
    present: Block,
    merges: Block,
    finishes: Block,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Merge a split's weighted values with those that wait in the scratch, and then store or finish them.

    It takes a few columns at a time, from FIRST on, since the accumulator leaves few registers free.
    """
    HALF: tl.constexpr = values.shape[1] // 2
    if 2 * HALF > _END_COLUMNS:
        left, right = column_halves(values)
        end_split(left, factors, targets, present, merges, finishes, FIRST, SIZE, GATED)
        end_split(right, factors, targets, present, merges, finishes, FIRST + HALF, SIZE, GATED)
    else:
        rescales, sums = factors
        scratch, gates, outs = targets
        i = FIRST + tl.arange(0, 2 * HALF)[None, :]
        inside = present[:, None] & (i < SIZE)
        if merges:
            values = merge_values(tl.load(scratch[:, None] + i, inside, 0.0), values, rescales)
            tl.debug_barrier()
        if finishes:
            finish(values, sums, gates[:, None] + i, outs[:, None] + i, inside, GATED)
        else:
            tl.store(scratch[:, None] + i, values, inside)


@inline
def row_sums(x: Block) -> Block:
    """Adds halves until one column is left. The order of `tl.sum` would depend on how a tile is laid out over warps."""
    if x.shape[1] > 2:
        return row_sums(tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1))
    return tl.sum(x, 1)


@inline
def load_query(heads: Block, present: Block, SIZE: tl.constexpr, PIECE: tl.constexpr) -> Block:
    """A tile of queries as a tuple of pieces, from a pointer to each query."""
    i = tl.arange(0, PIECE)[None, :]
    query: Block = ()
    for column in tl.static_range(0, SIZE, PIECE):
        query += (tl.load(heads[:, None] + column + i, present[:, None] & (i < SIZE - column), 0.0),)
    return query


@inline
def attend_split(
    query: Block,
    query_position: Block,
    lowest_position: Block,
    cache: Block,
    start: Block,
    stop: Block,
    softmax_scale: Block,
    SIZE: tl.constexpr,
    SKIP_FIRST: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[Block, Block]:
    """The partial of the tokens from `start` to `stop`. Queries and weighted values are tuples of pieces."""
    QUERIES: tl.constexpr = query[0].shape[0]
    PIECE: tl.constexpr = query[0].shape[1]
    keys, values, pages = cache
    i = tl.arange(0, PIECE)[None, :]
    running_max, running_sum = no_statistics(QUERIES)
    weighted: Block = ()
    for _ in tl.static_range(len(query)):
        weighted += (tl.full((QUERIES, PIECE), 0, tl.float32),)
    for first in range(start, stop, KEYS):
        token = first + tl.arange(0, KEYS)
        offsets, stored = block_offsets(pages, first, token < stop, SIZE)[:, None] + i, (token < stop)[:, None]
        scores = new_accumulator(QUERIES, KEYS)
        for piece in tl.static_range(len(query)):
            key = tl.load(keys + offsets + piece * PIECE, stored & (i < SIZE - piece * PIECE), 0.0)
            scores = dot(query[piece], tl.trans(key), scores)
        scores = scores.to(tl.float32) * softmax_scale
        if (first + KEYS - 1 > lowest_position) | (SKIP_FIRST & (first == 0)):  # Otherwise every query sees every key.
            visible = token[None, :] <= query_position[:, None]
            if SKIP_FIRST:
                visible &= (token[None, :] > 0) | (query_position[:, None] == 0)
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        running_max, running_sum = new_max, tl.fma(running_sum, rescale, row_sums(weights))
        rounded = to_bf16(weights)
        updated: Block = ()
        for piece in tl.static_range(len(query)):
            value = tl.load(values + offsets + piece * PIECE, stored & (i < SIZE - piece * PIECE), 0.0)
            updated += (dot(rounded, value, weighted[piece] * rescale[:, None]),)
        weighted = updated
    return (running_max, running_sum), weighted
