"""The indexer of sparse attention: it scores the pools that a row sees, and lists the tokens of the best.

A score is the sum of relu(query . pooled key) over the heads, by a fixed tree, and prefill and decode have the same
tile. The lowest score to be chosen is found two bits at a time, by counting the scores that reach a candidate, so there
is no sort and no atomic whose order could vary. `_sparse` has the rule for ties.

Rows go in waves, so that their scores take bounded memory however wide the page table is. The grids do not depend on
the sequences' lengths, and the work does not depend on the table's width.
"""

import torch
import triton.language as tl

from .._shared import PAGE_TOKENS
from .._sparse import most_chosen
from .attention_plan import find_sequence
from .checks import INT32, aligned_bf16, strided
from .gemm import new_accumulator
from .hardware import sms
from .language import AlignedPointer, AnyPointer, Block, Kernel, block_size, cdiv, dot, inline, row
from .online_softmax import row_sums
from .pages import PagedBatch
from .pooled_keys import pooled_arguments, pooled_key

_WAVE_BYTES = 128 << 20
_QUERIES, _KEYS = tl.constexpr(64), tl.constexpr(64)
_PROGRAMS_PER_SM = 16
_SCORES = 2048  # That a program counts at once.


def choose_tokens(
    q: torch.Tensor,
    pooled: torch.Tensor,
    batch: PagedBatch,
    *,
    pool: int,
    budget: int,
    skip_first: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The tokens for `attend_chosen`, by the indexer's q [rows, heads, size]. Call `pool_keys` for these rows first.

    The result is that of the CPU's `choose_tokens`. `q` is copied to bfloat16 if it has another type.
    """
    queries, (rows, heads, size) = aligned_bf16("q", q, None, None, None), q.shape
    paged, width = pooled_arguments(pooled, size, pool, batch), most_chosen(heads, pool, budget)
    out = batch.starts.new_empty((rows, width)) if out is None else out
    target = strided("out", out, rows, width, dtypes=INT32)
    if not (rows and len(batch)):
        return out
    blocks = max(1, cdiv(batch.pages.shape[1] * PAGE_TOKENS // pool, _KEYS.value))
    wave = max(1, min(rows, _WAVE_BYTES // (4 * blocks * _KEYS.value)))
    scores = q.new_empty((wave, blocks * _KEYS.value), dtype=torch.float32)
    rules, tile = (pool, budget // pool, int(skip_first)), (max(2, 1 << (heads - 1).bit_length()), block_size(size))
    for first in range(0, rows, wave):
        count, shared = min(wave, rows - first), (scores, scores.stride(0) // 4, first)
        parts = min(blocks, cdiv(_PROGRAMS_PER_SM * sms(q.device), count))
        _score_pools[count, parts](*queries, *shared, *paged, *rules, heads, size, *tile, num_stages=2)
        _list_best[count](*target, *shared, batch.starts, batch.positions, len(batch), *rules, _SCORES, num_warps=8)
    return out


@inline
def _slots_seen(position: Block, POOL: tl.constexpr, SKIPPED: tl.constexpr) -> Block:
    """One more than the slot of the last pool that is full at a position. With `skip_first`, slot 0 is unused."""
    return (position + 1 - SKIPPED) // POOL + SKIPPED


@Kernel
def _score_pools(
    q: AlignedPointer,
    q_stride: tl.int64,
    scores: AlignedPointer,
    scores_stride: tl.int64,
    first_row: tl.int32,
    pooled: AlignedPointer,
    starts: AnyPointer,
    positions: AnyPointer,
    sequences: tl.int32,
    pages: AnyPointer,
    pages_stride: tl.int64,
    POOL: tl.constexpr,
    KEPT: tl.constexpr,
    SKIPPED: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each row of the wave has programs, but only those work whose row begins a tile. They divide its pools."""
    ROWS: tl.constexpr = _QUERIES // TILE_HEADS
    first = first_row + tl.program_id(0)
    if first >= tl.load(starts + sequences):
        return
    sequence, within = find_sequence(starts + 1, sequences, first)
    start = first - within
    end = tl.minimum(tl.minimum(first + ROWS, tl.load(starts + sequence + 1)), first_row + tl.num_programs(0))
    slots = _slots_seen(tl.load(positions + sequence) + end - 1 - start, POOL, SKIPPED)
    begins_tile = (first - tl.maximum(start, first_row)) % ROWS == 0
    if begins_tile & (slots - SKIPPED > KEPT) & (tl.program_id(1) * _KEYS < slots):
        each, i = tl.arange(0, _QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
        r, head = first + each // TILE_HEADS, each % TILE_HEADS
        query = tl.load(row(q, q_stride, r) + head * SIZE + i, (r < end) & (head < HEADS) & (i < SIZE), 0.0)
        own = first + tl.arange(0, ROWS)[None, :]
        for block in range(tl.program_id(1) * _KEYS, slots, tl.num_programs(1) * _KEYS):
            slot = block + tl.arange(0, _KEYS)[:, None]
            source = pooled_key(pooled, pages + sequence * pages_stride, slot, slot < slots, SIZE, POOL)
            keys = tl.load(source + i, (slot < slots) & (i < SIZE), 0.0)
            products = dot(keys, tl.trans(query), new_accumulator(_KEYS, _QUERIES)).to(tl.float32)
            positive = tl.where(products > 0, products, 0.0)  # NaN counts as 0.
            total = tl.reshape(row_sums(tl.reshape(positive, (_KEYS * ROWS, TILE_HEADS))), (_KEYS, ROWS))
            tl.store(row(scores, scores_stride, own - first_row) + slot, total, own < end)


@inline
def _load_bits(scores: Block, slot: Block, slots: Block, SKIPPED: tl.constexpr) -> Block:
    """Scores are not negative, and so are ordered like their bits. A pool that is not seen has a negative one."""
    return tl.load(scores + slot, (slot >= SKIPPED) & (slot < slots), -1.0).to(tl.int32, bitcast=True)


@inline
def _lowest_chosen(
    scores: Block, slots: Block, KEPT: tl.constexpr, SKIPPED: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[Block, Block]:
    """The bits of the lowest score that is chosen, and how many scores are above it."""
    found, above, digits = 0 * slots, 0 * slots, tl.arange(0, 4)
    for step in range(16):
        bars = found + (digits << tl.maximum(29 - 2 * step, 0))  # In the last step, digits 2 and 3 fail once more.
        reaching = tl.full((4, BLOCK), 0, tl.int32)
        for first in range(0, slots, BLOCK):
            bits = _load_bits(scores, first + tl.arange(0, BLOCK), slots, SKIPPED)
            reaching += (bits[None, :] >= bars[:, None]).to(tl.int32)
        counts = tl.sum(reaching, 1)
        found = tl.max(tl.where(counts >= KEPT, bars, 0))
        above = tl.maximum(above, tl.max(tl.where(counts < KEPT, counts, 0)))
    return found, above


@Kernel
def _list_best(
    out: AnyPointer,
    out_stride: tl.int64,
    wave_scores: AlignedPointer,
    scores_stride: tl.int64,
    first_row: tl.int32,
    starts: AnyPointer,
    positions: AnyPointer,
    sequences: tl.int32,
    POOL: tl.constexpr,
    KEPT: tl.constexpr,
    SKIPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = (KEPT + 1) * POOL - 1
    r, i = first_row + tl.program_id(0), tl.arange(0, BLOCK)
    if r >= tl.load(starts + sequences):
        return
    sequence, within = find_sequence(starts + 1, sequences, r)
    position, chosen = tl.load(positions + sequence) + within, out + r * out_stride
    slots, listed, rest = _slots_seen(position, POOL, SKIPPED), 0 * position, tl.minimum(position, SKIPPED)
    if slots - SKIPPED > KEPT:
        scores = row(wave_scores, scores_stride, tl.program_id(0))
        lowest, above = _lowest_chosen(scores, slots, KEPT, SKIPPED, BLOCK)
        ties = KEPT - above
        for first in range(0, slots, BLOCK):
            bits = _load_bits(scores, first + i, slots, SKIPPED)
            tied = (bits == lowest).to(tl.int32)
            taken = (bits > lowest) | ((bits == lowest) & (tl.cumsum(tied) <= ties))
            places = listed + (tl.cumsum(taken.to(tl.int32)) - 1) * POOL
            for token in tl.static_range(POOL):
                tl.store(chosen + places + token, (first + i - SKIPPED) * POOL + SKIPPED + token, taken)
            listed, ties = listed + tl.sum(taken.to(tl.int32)) * POOL, ties - tl.sum(tied)
        rest = (slots - SKIPPED) * POOL + SKIPPED
    for place in range(listed, WIDTH, BLOCK):
        tokens = rest + place - listed + i
        tl.store(chosen + place + i, tl.where(tokens <= position, tokens, -1), place + i < WIDTH)
