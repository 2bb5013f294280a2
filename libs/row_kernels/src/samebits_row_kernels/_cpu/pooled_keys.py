"""The indexer's keys: the mean of each pool's, normalised and then rotated as the pool's first token is.

A pool's keys are added one by one in FP32, so it makes no difference where a step ends. `_sparse` has the layout.
"""

import torch

from .._sparse import check_open_pools, pooled_page
from .pages import PagedBatch, batch_arguments, cache_place
from .runtime.checks import check
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.elementary import round_to_bf16, rsqrt, sum_of_squares
from .simd.memory import Bf16s, FloatRows, Floats, IntRows, Ints, copy, load, row, store, store_bf16
from .simd.varlen import valid_starts
from .simd.vector import LANES, inline, zeros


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
    on: Runner = None,
) -> None:
    """Add k [rows, size] to the sequences' open pools, and write the key of each pool that they fill.

    `angles` are those of `rotate`, and `scale` and `eps` those of `rms_norm`. `pooled` is bfloat16 of
    [pages, PAGE_TOKENS // pool * size], and needs no initialising.

    `states` is [slots, copies, 2, size]: an open pool's sum and its first angles, or zeros if it is empty. The first
    copy is read, and all are written. Sequence s advances states[slots[s]], and where snapshots[r] is not -1, the state
    after row r is written to that slot too.
    """
    check("k", k, None, None)
    rows, size = k.shape
    check("angles", angles, rows, 2, None)
    check("scale", scale, size)
    check_pooled(pooled, size, pool)
    check("states", states, None, None, 2, size)
    check_open_pools(states.shape[1], angles.shape[2], size)
    check("slots", slots, len(batch.positions), dtype=torch.int32)
    check("snapshots", snapshots, rows, dtype=torch.int32)
    keys = k, rows, size, angles, angles.shape[2], scale, eps, pool, skip_first
    caches = states, *states.shape[:2], slots, snapshots, pooled, len(pooled), *batch_arguments(batch)
    submit(on, _pool_keys.launch(len(slots), *keys, *caches))


def check_pooled(pooled: torch.Tensor, size: int, pool: int) -> None:
    check("pooled", pooled, None, pooled_page(size, pool), dtype=torch.bfloat16)
    if not pooled.is_contiguous():
        raise ValueError(f"pooled must be contiguous, but has the strides {list(pooled.stride())}")


@Kernel
def _pool_keys(
    sequence: int,
    scratch: Floats,
    k: FloatRows,
    rows: int,
    size: int,
    angles: FloatRows,
    pairs: int,
    scale: Floats,
    eps: float,
    pool: int,
    skipped: int,
    states: FloatRows,
    num_slots: int,
    copies: int,
    slots: Ints,
    snapshots: Ints,
    pooled: Bf16s,
    num_pages: int,
    starts: Ints,
    positions: Ints,
    pages: IntRows,
    sequences: int,
    max_pages: int,
) -> int:
    if not (valid_starts(starts, sequences, rows) and 0 <= slots[sequence] < num_slots):
        return 1
    total, first_angles = scratch, scratch + size
    copy(scratch, row(states, slots[sequence]), 2 * size)
    for r in range(starts[sequence], starts[sequence + 1]):
        place = cache_place(r, num_pages, starts, positions, pages, sequences, max_pages)
        if place < 0 or not -1 <= snapshots[r] < num_slots:
            return 1
        index = positions[sequence] + r - starts[sequence] - skipped
        if index < 0 or index % pool == 0:
            _clear(scratch, 2 * size)
        if index < 0:
            for i in range(0, size, LANES):
                store_bf16(pooled + place // pool * size + i, zeros())
        else:
            if index % pool == 0:
                copy(first_angles, row(angles, r), 2 * pairs)
            for i in range(0, size, LANES):
                store(total + i, load(total + i) + load(row(k, r) + i))
            if index % pool == pool - 1:
                _write_key(pooled + place // pool * size, total, first_angles, size, pairs, scale, eps, pool)
                _clear(scratch, 2 * size)
        if snapshots[r] >= 0:
            _write_state(row(states, snapshots[r]), scratch, copies, size)
    if starts[sequence] < starts[sequence + 1]:
        _write_state(row(states, slots[sequence]), scratch, copies, size)
    return 0


@inline
def _clear(values: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store(values + i, zeros())


@inline
def _write_state(target: Floats, state: Floats, copies: int, size: int) -> None:
    for number in range(copies):
        copy(target + number * 2 * size, state, 2 * size)


@inline
def _write_key(
    target: Bf16s, key: Floats, angles: Floats, size: int, pairs: int, scale: Floats, eps: float, pool: int
) -> None:
    """`key` is the pool's sum, and is overwritten."""
    for i in range(0, size, LANES):
        store(key + i, load(key + i) / pool)
    inverse_rms = rsqrt(sum_of_squares(key, size) / size + eps)
    for i in range(0, size, LANES):
        store(key + i, load(key + i) * inverse_rms * load(scale + i))
    for i in range(pairs):
        low, high, cosine, sine = key[i], key[pairs + i], angles[i], angles[pairs + i]
        key[i], key[pairs + i] = low * cosine - high * sine, high * cosine + low * sine
    for i in range(0, size, LANES):
        store_bf16(target + i, round_to_bf16(load(key + i)))
