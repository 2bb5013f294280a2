"""Causal attention over pages, with one arithmetic for prefill and decode.

Keys are taken in *spans* of 256, fixed by absolute position. Each span gives a *partial* of its own: its largest
score, the sum of its weights, and its weighted values. Partials are merged in rising order. Queries and weights are
rounded to bfloat16, and a key that a query may not see has the weight 0 exactly.

A task takes a *piece*: consecutive rows of one sequence, for the query heads that share one head of keys. When a batch
has too few pieces to share out, as in decoding, threads take spans instead and a second pass merges their partials,
in the same order and so to the same bits.
"""

import math

import torch

from .._shared import PAGE_TOKENS
from .pages import LARGEST_HEAD, PagedBatch, batch_arguments, check_cache
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, borrow, submit, team_of
from .simd.elementary import exp, round_to_bf16, sigmoid
from .simd.gemm import (
    BF16_OPERAND_BLOCK,
    BLOCK_BYTES,
    PANEL,
    STRIPS,
    TILE_ROWS,
    multiply,
    store_bf16_operand,
)
from .simd.memory import (
    FloatRows,
    Floats,
    HalfRows,
    Halves,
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
from .simd.varlen import covers
from .simd.vector import LANES, first_lanes, fma, inline, lane, lane_max, lane_sum, maximum, splat, where, zeros

_SPAN = 256
_SPAN_PAGES = _SPAN // PAGE_TOKENS
_PIECE_QUERIES = 144
_LARGEST_GROUP = 48
_SHARED_QUERIES = 256  # Spans are shared out in batches of at most this many queries: rows times heads.
_TASKS_PER_THREAD = 4
_LOWEST = -3e38

# A partial is [largest score, sum of weights, ...weighted values from _VALUES on].
_VALUES = LANES
_PARTIAL = _VALUES + LARGEST_HEAD

# The places of things in a thread's scratch memory.
_TOTALS = 0
_QUERIES = _TOTALS + _PIECE_QUERIES * _PARTIAL
_PARTIALS = _QUERIES + _PIECE_QUERIES * LARGEST_HEAD
_SCORES = _PARTIALS + TILE_ROWS * _PARTIAL
_WEIGHTS = _SCORES + TILE_ROWS * _SPAN
_LAST_PAGE = _WEIGHTS + TILE_ROWS * _SPAN
_TABLES = _LAST_PAGE + PAGE_TOKENS * LARGEST_HEAD
_KEY_PAGES, _VALUE_PAGES, _BLOCKS = 0, _SPAN_PAGES, 2 * _SPAN_PAGES  # Within the tables.

_WHOLE, _SHARE, _MERGE = range(3)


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
    """Attend from q [rows, heads, size] to the tokens up to each row's own, which `store_kv` has written.

    `scale` defaults to 1 / sqrt(size). The result is multiplied by sigmoid(gate) if that is given. With
    `skip_first`, token 0 is seen by its own row alone.
    """
    check("q", q, None, None, None)
    rows, heads, size = q.shape
    check_cache(cache, size)
    _, kv_heads, pool, _ = cache.shape
    if not 0 < heads <= _LARGEST_GROUP * kv_heads or heads % kv_heads:
        raise ValueError(
            f"{heads} query heads do not form equal groups of up to {_LARGEST_GROUP} on {kv_heads} KV heads"
        )
    if gate is not None:
        check("gate", gate, *q.shape)
    scale = 1 / math.sqrt(size) if scale is None else scale
    if not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    out = output(out, *q.shape)
    group, (sequences, width) = heads // kv_heads, batch.pages.shape
    pieces = kv_heads * (sequences + max(0, rows - sequences) // (_PIECE_QUERIES // group))
    spans = -(-width // _SPAN_PAGES)
    shares = min(spans, _TASKS_PER_THREAD * team_of(on).threads // max(1, pieces))
    shared = shares > 1 and rows * heads <= _SHARED_QUERIES
    partials = borrow(on, shared * rows * heads * spans * (_VALUES + size))
    gating = (False, q) if gate is None else (True, gate)
    keys = skip_first, cache[0], cache[1], pool, *batch_arguments(batch)
    arguments = q, rows, kv_heads, group, size, scale, *keys, *gating, out
    passes = [(_SHARE, shares), (_MERGE, 1)] if shared else [(_WHOLE, 1)]
    submit(on, *(_attend.launch(pieces * parts, mode, parts, partials, *arguments) for mode, parts in passes))
    return out


@Kernel
def _attend(
    task: int,
    scratch: Floats,
    mode: int,
    shares: int,
    partials: Floats,
    q: FloatRows,
    rows: int,
    kv_heads: int,
    group: int,
    size: int,
    scale: float,
    skip_first: int,
    keys: HalfRows,
    values: HalfRows,
    pool: int,
    starts: Ints,
    positions: Ints,
    pages: IntRows,
    sequences: int,
    width: int,
    gated: int,
    gate: FloatRows,
    out: FloatRows,
) -> int:
    task, share = divmod(task, shares)
    piece, head = divmod(task, kv_heads)
    if not covers(starts, sequences, rows):
        return 1
    sequence, first, count = _find_piece(piece, starts, sequences, _PIECE_QUERIES // group)
    if not count:
        return 0
    position = positions[sequence] + first - starts[sequence]
    end, queries, column = position + count, count * group, head * group * size
    if positions[sequence] < 0 or end > width * PAGE_TOKENS:
        return 1
    spans, step = -(-end // _SPAN), _VALUES + size
    shared = partials + (first * kv_heads + head * count) * group * -(-width // _SPAN_PAGES) * step
    first_span, end_span = share * spans // shares, (share + 1) * spans // shares
    if first_span == end_span:
        return 0

    if mode != _MERGE:
        _prepare(scratch, (row(q, first) + column, q[1]), queries, group, size)
    for span in range(first_span, end_span):
        start = span * _SPAN
        if mode != _MERGE:
            table = row(pages, sequence) + span * _SPAN_PAGES
            if not _locate(scratch, table, min(_SPAN, end - start), row(keys, head), row(values, head), pool, size):
                return 1
        for tile in range(0, queries, TILE_ROWS):
            height, seen = min(TILE_ROWS, queries - tile), position + 1 - start
            if mode != _MERGE:
                _tile_partials(scratch, tile, height, group, seen, size, scale, skip_first != 0 and span == 0)
            for r in range(height):
                if seen + (tile + r) // group <= 0:
                    continue
                partial, kept = scratch + _PARTIALS + r * _PARTIAL, shared + (span * queries + tile + r) * step
                if mode == _SHARE:
                    copy(kept, partial, step)
                else:
                    _merge(scratch + _TOTALS + (tile + r) * step, kept if mode == _MERGE else partial, size, span == 0)
    if mode != _SHARE:
        for query in range(queries):
            r, place = first + query // group, column + query % group * size
            _finish(scratch + _TOTALS + query * step, size, gated, row(gate, r) + place, row(out, r) + place)
    return 0


@inline
def _find_piece(piece: int, starts: Ints, sequences: int, most_rows: int) -> tuple[int, int, int]:
    """(sequence, first row, rows). A sequence's later pieces, which cost more, come first."""
    for sequence in range(sequences):
        rows = starts[sequence + 1] - starts[sequence]
        pieces = -(-rows // most_rows)
        if piece < pieces:
            skipped = (pieces - 1 - piece) * most_rows
            return sequence, starts[sequence] + skipped, min(most_rows, rows - skipped)
        piece -= pieces
    return 0, 0, 0


@inline
def _query_tile(scratch: Floats, query: int, size: int) -> Floats:
    return scratch + _QUERIES + query // TILE_ROWS * (size // LANES) * BF16_OPERAND_BLOCK


@inline
def _prepare(scratch: Floats, q: FloatRows, queries: int, group: int, size: int) -> None:
    """Round the queries, and note where the blocks lie within a page."""
    blocks, tables = size // LANES, as_longs(scratch + _TABLES)
    for query in range(queries):
        source, tile = row(q, query // group) + query % group * size, _query_tile(scratch, query, size)
        for block in range(blocks):
            store_bf16_operand(tile, query % TILE_ROWS, block, round_to_bf16(load(source + block * LANES)))
    for block in range(-(-blocks // STRIPS) * STRIPS):
        tables[_BLOCKS + block] = min(block, blocks - 1) * BLOCK_BYTES


@inline
def _locate(scratch: Floats, table: Ints, tokens: int, keys: Halves, values: Halves, pool: int, size: int) -> bool:
    """Note the addresses of a span's pages; False if one is outside the pool."""
    tables, last = as_longs(scratch + _TABLES), (tokens - 1) // PAGE_TOKENS
    for index in range(_SPAN_PAGES):
        page = table[min(index, last)]
        if not 0 <= page < pool:
            return False
        tables[_KEY_PAGES + index] = address(keys + page * PAGE_TOKENS * size)
        tables[_VALUE_PAGES + index] = address(values + page * PAGE_TOKENS * size)
    if tokens % PAGE_TOKENS:
        # Zero times a stale NaN is no zero, so the last page is read from a copy without its unwritten tokens.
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
    scratch: Floats, tile: int, height: int, group: int, seen: int, size: int, scale: float, skip_first: bool
) -> None:
    """The partials of `height` queries from `tile` on, where the piece's first row sees `seen` keys of the span."""
    tables, weights = as_longs(scratch + _TABLES), scratch + _WEIGHTS
    used = -(-min(_SPAN, seen + (tile + height - 1) // group) // PAGE_TOKENS)
    if used <= 0:
        return
    queries = _query_tile(scratch, tile, size)
    for page in range(0, used, STRIPS):
        scores = scratch + _SCORES + page * PAGE_TOKENS
        multiply(height, scores, _SPAN, queries, tables + _KEY_PAGES + page, tables + _BLOCKS, size // LANES)
    for r in range(height):
        partial, visible = scratch + _PARTIALS + r * _PARTIAL, seen + (tile + r) // group
        if skip_first and visible > 1:
            scratch[_SCORES + r * _SPAN] = -math.inf
        partial[0], partial[1] = _weigh(scratch + _SCORES + r * _SPAN, used, visible, scale, weights, r)
    for column in range(0, size, PANEL):
        sums = scratch + _PARTIALS + _VALUES + column
        multiply(height, sums, _PARTIAL, weights, tables + _BLOCKS + column // LANES, tables + _VALUE_PAGES, used)


@inline
def _weigh(scores: Floats, pages: int, visible: int, scale: float, weights: Floats, r: int) -> tuple[float, float]:
    """Turn a row of scores into weights; give the largest scaled score and the sum of the weights."""
    for page in range(max(0, visible // PAGE_TOKENS), pages):
        place = scores + page * PAGE_TOKENS
        store(place, where(first_lanes(visible - page * PAGE_TOKENS), load(place), -math.inf))
    peaks, sums = splat(_LOWEST), zeros()
    for page in range(pages):
        peaks = maximum(load(scores + page * PAGE_TOKENS), peaks)
    peak = lane_max(peaks)
    for page in range(pages):
        weight = round_to_bf16(exp((load(scores + page * PAGE_TOKENS) - peak) * scale))
        store_bf16_operand(weights, r, page, weight)
        sums += weight
    return peak * scale, lane_sum(sums)


@inline
def _merge(total: Floats, partial: Floats, size: int, first: bool) -> None:
    if first:
        copy(total, partial, _VALUES + size)
        return
    peak = maximum(splat(partial[0]), total[0])
    old, new = exp(total[0] - peak), exp(partial[0] - peak)
    total[0], total[1] = lane(peak, 0), lane(fma(new, partial[1], old * total[1]), 0)
    for i in range(_VALUES, _VALUES + size, LANES):
        store(total + i, fma(new, load(partial + i), old * load(total + i)))


@inline
def _finish(total: Floats, size: int, gated: int, gate: Floats, out: Floats) -> None:
    factor = 1.0 / splat(total[1])
    for i in range(0, size, LANES):
        value = load(total + _VALUES + i) * factor
        store(out + i, value * sigmoid(load(gate + i)) if gated else value)
