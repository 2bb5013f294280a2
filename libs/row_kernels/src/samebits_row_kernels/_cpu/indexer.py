"""The indexer of sparse attention: it scores the pools that a row sees, and lists the tokens of the best.

A score is the sum of relu(query . pooled key) over the heads, in their order, with the products of `simd.gemm`. It has
no scale, which would change no rank. The lowest score to be chosen is found bit by bit, by counting the scores that
reach a candidate, so there is no sort whose order could vary. `_sparse` has the rule for ties.

Rows go in waves, so that their scores take bounded memory at any context. A row that sees no more pools than the budget
holds is not scored.
"""

import torch

from .._shared import PAGE_TOKENS
from .._sparse import MAX_SPARSE_HEAD, most_chosen
from .pages import PagedBatch, batch_arguments
from .pooled_keys import check_pooled
from .runtime.checks import check
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit, team_of, workspace
from .simd.elementary import round_to_bf16
from .simd.gather import gather_columns
from .simd.gemm import BF16_OPERAND_BLOCK, BLOCK_BYTES, PANEL, STRIPS, TILE_ROWS, gemm_tile, store_bf16_operand
from .simd.memory import Bf16s, FloatRows, Floats, IntRows, Ints, address, as_ints, as_longs, load, row, store
from .simd.varlen import sequence_of
from .simd.vector import LANES, any_lane, inline, lane_sum, maximum, where, zeros

_WAVE_SCORES = 1 << 22
_BLOCK_QUERIES = 192
_TASKS_PER_THREAD = 4
_UNSEEN = -1.0  # Below every score.

# Offsets into a thread's scratch memory, in floats.
_QUERIES = 0
_KEYS = _QUERIES + _BLOCK_QUERIES * MAX_SPARSE_HEAD
_PRODUCTS = _KEYS + PANEL * MAX_SPARSE_HEAD // 2
_TABLES = _PRODUCTS + _BLOCK_QUERIES * PANEL
_STRIPS, _BLOCKS, _OFFSETS = 0, STRIPS, STRIPS + MAX_SPARSE_HEAD // LANES  # Offsets into _TABLES.


def choose_tokens(
    q: torch.Tensor,
    pooled: torch.Tensor,
    batch: PagedBatch,
    *,
    pool: int,
    budget: int,
    skip_first: bool = False,
    out: torch.Tensor | None = None,
    on: Runner = None,
) -> torch.Tensor:
    """The tokens for `attend_chosen`, by the indexer's q [rows, heads, size]. Call `pool_keys` for these rows first.

    The result is int32 of [rows, budget + pool - 1]: in ascending order the positions of the best budget / pool pools
    and of the open pool, and then -1. With `skip_first`, only position 0 chooses position 0.
    """
    check("q", q, None, None, None)
    rows, heads, size = q.shape
    check_pooled(pooled, size, pool)
    width = most_chosen(heads, pool, budget)
    out = torch.empty((rows, width), dtype=torch.int32, device="cpu") if out is None else out
    check("out", out, rows, width, dtype=torch.int32)
    panels = max(1, -(-batch.pages.shape[1] * PAGE_TOKENS // (pool * PANEL)))
    wave = max(1, min(rows, _WAVE_SCORES // (panels * PANEL)))
    scores = workspace(on, wave * panels * PANEL)[: wave * panels * PANEL].view(wave, -1)
    for first in range(0, rows, wave):
        count = min(wave, rows - first)
        blocks = -(-count // (_BLOCK_QUERIES // heads))
        parts = min(panels, -(-_TASKS_PER_THREAD * team_of(on).threads // blocks))
        shared = scores, first, pool, budget // pool, skip_first, *batch_arguments(batch)
        scoring = _score_pools.launch(blocks * parts, parts, count, q, heads, size, pooled, len(pooled), *shared)
        submit(on, scoring, _list_best.launch(count, out, *shared))
    return out


@inline
def _slots_seen(position: int, pool: int, skipped: int) -> int:
    """One more than the slot of the last pool that is full at a position. With `skip_first`, slot 0 is unused."""
    return (position + 1 - skipped) // pool + skipped


@Kernel
def _score_pools(
    task: int,
    scratch: Floats,
    parts: int,
    count: int,
    q: FloatRows,
    heads: int,
    size: int,
    pooled: Bf16s,
    num_pages: int,
    scores: FloatRows,
    first_row: int,
    pool: int,
    kept: int,
    skipped: int,
    starts: Ints,
    positions: Ints,
    pages: IntRows,
    sequences: int,
    max_pages: int,
) -> int:
    """A task has a block of the wave's rows, which may span sequences, and one of `parts` shares of their pools."""
    block, part = divmod(task, parts)
    block_rows = _BLOCK_QUERIES // heads
    first, block_end = first_row + block * block_rows, first_row + min(count, (block + 1) * block_rows)
    while first < block_end:
        sequence = sequence_of(first, starts, sequences)
        if sequence < 0:
            return 1
        end = min(block_end, starts[sequence + 1])
        last_position = positions[sequence] + end - 1 - starts[sequence]
        if last_position >= max_pages * PAGE_TOKENS:
            return 1
        slots = _slots_seen(last_position, pool, skipped)
        panels = -(-slots // PANEL) if slots - skipped > kept else 0
        first_panel, end_panel = part * panels // parts, (part + 1) * panels // parts
        if first_panel < end_panel:
            _pack_queries(scratch, (row(q, first), q[1]), end - first, heads, size)
        for panel in range(first_panel, end_panel):
            if not _gather_panel(scratch, panel * PANEL, slots, pooled, row(pages, sequence), num_pages, pool, size):
                return 1
            _score_panel(scratch, (row(scores, first - first_row) + panel * PANEL, scores[1]), end - first, heads, size)
        first = end
    return 0


@inline
def _query_tile(scratch: Floats, query: int, size: int) -> Floats:
    return scratch + _QUERIES + query // TILE_ROWS * (size // LANES) * BF16_OPERAND_BLOCK


@inline
def _pack_queries(scratch: Floats, q: FloatRows, rows: int, heads: int, size: int) -> None:
    """Also tabulates where the blocks of the gathered keys are."""
    tables = as_longs(scratch + _TABLES)
    for block in range(size // LANES):
        tables[_BLOCKS + block] = block * BLOCK_BYTES
    for strip in range(STRIPS):
        tables[_STRIPS + strip] = address(scratch + _KEYS + strip * LANES * size // 2)
    for query in range(rows * heads):
        values, tile = row(q, query // heads) + query % heads * size, _query_tile(scratch, query, size)
        for i in range(0, size, LANES):
            store_bf16_operand(tile, query % TILE_ROWS, i // LANES, round_to_bf16(load(values + i)))


@inline
def _gather_panel(
    scratch: Floats, first: int, slots: int, pooled: Bf16s, table: Ints, num_pages: int, pool: int, size: int
) -> bool:
    """Pack the keys from slot `first` on. The last one stands in for those past it. False if a page is out of range."""
    offsets, key_values = as_longs(scratch + _TABLES) + _OFFSETS, size // pool
    for i in range(PANEL + LANES):
        index, token = divmod(min(first + i, slots - 1) * pool, PAGE_TOKENS)
        if not 0 <= table[index] < num_pages:
            return False
        offsets[i] = (table[index] * PAGE_TOKENS + token) * key_values
    for i in range(0, PANEL, LANES):
        gather_columns(scratch + _KEYS + i * size // 2, pooled, offsets + i, size)
    return True


@inline
def _score_panel(scratch: Floats, scores: FloatRows, rows: int, heads: int, size: int) -> None:
    tables, products = as_longs(scratch + _TABLES), scratch + _PRODUCTS
    for query in range(0, rows * heads, TILE_ROWS):
        tile_rows, tile = min(TILE_ROWS, rows * heads - query), _query_tile(scratch, query, size)
        gemm_tile(tile_rows, products + query * PANEL, PANEL, tile, tables + _STRIPS, tables + _BLOCKS, size // LANES)
    for r in range(rows):
        for i in range(0, PANEL, LANES):
            total = zeros()
            for head in range(heads):
                total += maximum(load(products + (r * heads + head) * PANEL + i), 0.0)  # NaN counts as 0.
            store(row(scores, r) + i, total)


@Kernel
def _list_best(
    task: int,
    scratch: Floats,
    out: IntRows,
    wave_scores: FloatRows,
    first_row: int,
    pool: int,
    kept: int,
    skipped: int,
    starts: Ints,
    positions: Ints,
    pages: IntRows,
    sequences: int,
    max_pages: int,
) -> int:
    r = first_row + task
    sequence = sequence_of(r, starts, sequences)
    if sequence < 0 or positions[sequence] < 0:
        return 1
    position, chosen = positions[sequence] + r - starts[sequence], row(out, r)
    slots, listed, rest = _slots_seen(position, pool, skipped), 0, min(skipped, position)
    if slots - skipped > kept:
        scores, end = row(wave_scores, task), slots + -slots % PANEL
        for slot in range(slots, end):
            scores[slot] = _UNSEEN
        if skipped:
            scores[0] = _UNSEEN
        lowest, ties = _lowest_chosen(scratch, scores, end, kept)
        for first in range(0, end, LANES):
            if any_lane(load(scores + first) >= lowest):
                for slot in range(first, first + LANES):
                    if scores[slot] > lowest or (scores[slot] == lowest and ties > 0):
                        ties -= scores[slot] == lowest
                        for i in range(pool):
                            chosen[listed + i] = (slot - skipped) * pool + skipped + i
                        listed += pool
        rest = (slots - skipped) * pool + skipped
    for i in range((kept + 1) * pool - 1 - listed):
        chosen[listed + i] = rest + i if rest + i <= position else -1
    return 0


@inline
def _lowest_chosen(scratch: Floats, scores: Floats, end: int, kept: int) -> tuple[float, int]:
    """The bar that `kept` scores reach, and how many may only equal it. Scores are ordered like their bits."""
    bits, found = as_ints(scratch), 0
    for bit in range(30, -1, -1):
        bits[0] = found | 1 << bit
        reaching = _count_reaching(scores, end, scratch[0])
        if reaching == kept:
            return scratch[0], kept
        if reaching > kept:
            found |= 1 << bit
    bits[0], bits[1] = found, found + 1
    return scratch[0], kept - _count_reaching(scores, end, scratch[1])


@inline
def _count_reaching(scores: Floats, end: int, bar: float) -> int:
    counts = zeros()
    for first in range(0, end, PANEL):
        found = where(load(scores + first) >= bar, 1.0, 0.0)
        for i in range(LANES, PANEL, LANES):
            found += where(load(scores + first + i) >= bar, 1.0, 0.0)
        counts += found
    return int(lane_sum(counts))
