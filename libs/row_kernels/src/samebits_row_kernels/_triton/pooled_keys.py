"""The indexer's keys: the mean of each pool's, normalised and then rotated as the pool's first token is.

Every row works out the open pool as it is after that row, by adding the pool's keys one by one in FP32, starting from
the state if the pool began in an earlier step. So rows need not wait for each other, and it makes no difference where a
step ends. A second kernel then advances the states. `_sparse` has the layout.
"""

import torch
import triton.language as tl

from .._shared import PAGE_TOKENS
from .._sparse import check_open_pools, pooled_page
from .checks import BF16, FP32, INT32, aligned, check, strided
from .language import AlignedPointer, AnyPointer, Block, Kernel, block_size, inline, locate_tile, max_tiles, row, store
from .online_softmax import row_sums
from .pages import PagedBatch

_PAGE = tl.constexpr(PAGE_TOKENS)
_TILE = 1024


def pool_keys(
    k: torch.Tensor,
    angles: torch.Tensor,
    scale: torch.Tensor,
    eps: float,
    pooled: torch.Tensor,
    batch: PagedBatch,
    states: torch.Tensor,
    slots: torch.Tensor,
    snapshots: torch.Tensor,
    *,
    pool: int,
    skip_first: bool = False,
) -> None:
    """Add k [rows, size] to the sequences' open pools, and write the key of each pool that they fill.

    The arguments are those of the CPU's `pool_keys`.
    """
    keys, (rows, size) = aligned("k", k, None, None), k.shape
    rotations, pairs = strided("angles", angles, rows, 2, None, dtypes=FP32), angles.shape[2]
    check("scale", scale, size, dtypes=FP32)
    open_pools = strided("states", states, None, None, 2, size, dtypes=FP32)
    check_open_pools(states.shape[1], pairs, size)
    check("slots", slots, len(batch), dtypes=INT32)
    check("snapshots", snapshots, rows, dtypes=INT32)
    paged, block = pooled_arguments(pooled, size, pool, batch), block_size(size)
    sources, model = (
        (*keys, *rotations, *open_pools, slots),
        (size, pairs, pool, int(skip_first), states.shape[1], block),
    )
    programs = max_tiles(rows, len(batch), _TILE // block) if len(batch) else 0
    _pool_keys[programs](*sources, snapshots, scale, eps, *paged, *model, _TILE // block)
    _advance_open_pools[len(batch)](*sources, batch.starts, batch.positions, *model)


def pooled_arguments(pooled: torch.Tensor, size: int, pool: int, batch: PagedBatch) -> tuple[object, ...]:
    aligned("pooled", pooled, None, pooled_page(size, pool), dtypes=BF16)
    if not pooled.is_contiguous():
        raise ValueError(f"pooled must be contiguous, but has the strides {list(pooled.stride())}")
    return pooled, batch.starts, batch.positions, len(batch), batch.pages, batch.pages.stride(0)


@inline
def pooled_key(
    pooled: Block, table: Block, slot: Block, present: Block, SIZE: tl.constexpr, POOL: tl.constexpr
) -> Block:
    """A pointer to the key in a slot of the sequence whose page table this is."""
    PER_PAGE: tl.constexpr = _PAGE // POOL
    return pooled + (tl.load(table + slot // PER_PAGE, present, 0).to(tl.int64) * PER_PAGE + slot % PER_PAGE) * SIZE


@inline
def _filled(position: Block, POOL: tl.constexpr, SKIPPED: tl.constexpr) -> Block:
    """How many tokens the pool of a position has up to there: from 1 to POOL, or 0 if the position is skipped."""
    return tl.where(position < SKIPPED, 0, (position + POOL - SKIPPED) % POOL + 1)


@inline
def _sum(keys: Block, state: Block, span: Block, i: Block, inside: Block, POOL: tl.constexpr) -> Block:
    """Columns i of a pool's sum. `span` is the pool's first row, its tokens, and the sequence's first row."""
    first, filled, start = span
    total = tl.load(state + i, inside & (first < start), 0.0)
    for token in tl.static_range(POOL):
        here = inside & (token < filled) & (first + token >= start)
        total += tl.load(row(keys[0], keys[1], first + token) + i, here, 0.0).to(tl.float32)
    return total


@inline
def _first_angles(angles: Block, state: Block, span: Block, i: Block, inside: Block, SIZE: tl.constexpr) -> Block:
    first, _, start = span
    kept = tl.load(state + SIZE + i, inside & (first < start), 0.0)
    return tl.where(first < start, kept, tl.load(angles[0] + first * angles[1] + i, inside & (first >= start), 0.0))


@inline
def _store_state(
    target: Block, total: Block, angles: Block, i: Block, inside: Block, SIZE: tl.constexpr, COPIES: tl.constexpr
) -> None:
    for copy in tl.static_range(COPIES):
        tl.store(target + 2 * copy * SIZE + i, total, inside)
        tl.store(target + (2 * copy + 1) * SIZE + i, angles, inside)


@Kernel
def _pool_keys(
    k: AlignedPointer,
    k_stride: tl.int64,
    angles: AnyPointer,
    angles_stride: tl.int64,
    states: AnyPointer,
    states_stride: tl.int64,
    slots: AnyPointer,
    snapshots: AnyPointer,
    scale: AnyPointer,
    eps: tl.float32,
    pooled: AlignedPointer,
    starts: AnyPointer,
    positions: AnyPointer,
    sequences: tl.int32,
    pages: AnyPointer,
    pages_stride: tl.int64,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    POOL: tl.constexpr,
    SKIPPED: tl.constexpr,
    COPIES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    sequence, tile = locate_tile(starts, sequences, 1, ROWS)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start + tile * ROWS >= end:
        return
    r, i = start + tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    position, state = tl.load(positions + sequence) + r - start, states + tl.load(slots + sequence) * states_stride
    filled, snapshot = _filled(position, POOL, SKIPPED), tl.load(snapshots + r, r < end, -1)
    span, keys, rotations = (r + 1 - filled, filled, start), (k, k_stride), (angles, angles_stride)
    full, columns = (r < end) & (filled == POOL), i + 0 * r
    saved = (snapshot >= 0) & (i < SIZE)
    stays_open = saved & (filled % POOL > 0)
    total = _sum(keys, state, span, columns, (full & (i < SIZE)) | stays_open, POOL)
    kept = _first_angles(rotations, state, span, columns, stays_open & (i < 2 * PAIRS), SIZE)
    _store_state(states + snapshot * states_stride, tl.where(stays_open, total, 0.0), kept, i, saved, SIZE, COPIES)

    rotated, pair, partner = full & (i < 2 * PAIRS), columns % PAIRS, (columns + PAIRS) % (2 * PAIRS)
    mean, partner_mean = total * (1 / POOL), _sum(keys, state, span, partner, rotated, POOL) * (1 / POOL)
    inverse_rms = 1 / tl.sqrt(row_sums(mean * mean)[:, None] / SIZE + eps)
    key = mean * inverse_rms * tl.load(scale + i, i < SIZE, 0.0)
    other = partner_mean * inverse_rms * tl.load(scale + partner)
    cosine = _first_angles(rotations, state, span, pair, rotated, SIZE)
    sine = _first_angles(rotations, state, span, PAIRS + pair, rotated, SIZE)
    key = tl.where(i < 2 * PAIRS, key * cosine + tl.where(i < PAIRS, -other, other) * sine, key)
    written = full | ((r < end) & (filled == 0))
    target = pooled_key(pooled, pages + sequence * pages_stride, position // POOL, written, SIZE, POOL)
    store(target + i, tl.where(full, key, 0.0), written & (i < SIZE))


@Kernel
def _advance_open_pools(
    k: AlignedPointer,
    k_stride: tl.int64,
    angles: AnyPointer,
    angles_stride: tl.int64,
    states: AnyPointer,
    states_stride: tl.int64,
    slots: AnyPointer,
    starts: AnyPointer,
    positions: AnyPointer,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    POOL: tl.constexpr,
    SKIPPED: tl.constexpr,
    COPIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, i = tl.program_id(0), tl.arange(0, BLOCK)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start == end:
        return
    filled = _filled(tl.load(positions + sequence) + end - 1 - start, POOL, SKIPPED)
    state, span = states + tl.load(slots + sequence) * states_stride, (end - filled, filled, start)
    stays_open = (i < SIZE) & (filled % POOL > 0)
    total = _sum((k, k_stride), state, span, i, stays_open, POOL)
    kept = _first_angles((angles, angles_stride), state, span, i, stays_open & (i < 2 * PAIRS), SIZE)
    tl.debug_barrier()  # One thread may read what another writes.
    _store_state(state, total, kept, i, i < SIZE, SIZE, COPIES)
