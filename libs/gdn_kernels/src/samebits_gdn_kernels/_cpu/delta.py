"""The gated delta rule in its recurrent form. A sequence can be cut at any token without changing a bit.

With the decay a = exp(g), and the factors nk and nq that normalise k and q, each token computes (' transposes)

    delta = nk * beta * (v - a * nk * S'k);    S = a * S + k delta';    o = nq * S'q

Sums over the key dimension run in ascending order. The columns of the state S are independent, so a task keeps a tile
of them in the L1 cache. One pass over the tile updates S, and computes S'q and the next token's S'k. A single token
needs no tile, and gets the same operations in place.
"""

import math

import torch

from samebits_row_kernels import Graph, Team
from samebits_row_kernels.cpu_primitives import (
    AVX512,
    LANES,
    FloatRows,
    Floats,
    Ints,
    Kernel,
    Vector,
    check,
    copy,
    exp,
    extract_lane,
    fma,
    inline,
    output,
    prefetch,
    row,
    rsqrt,
    splat,
    store,
    submit,
    sum_of_squares,
    wide_loader,
)

from .batch import StateBatch, batch_arguments, indices_in_range

_TILE_COLUMNS = 64 if AVX512 else 32
_MAX_KEY_SIZE = 1024
_EPS = 1e-6
_PREFETCH_ROWS = 3
_PREFETCH_STATE_ROWS = 16
_load_tile_row = wide_loader(_TILE_COLUMNS)


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    states: torch.Tensor,
    batch: StateBatch,
    *,
    out: torch.Tensor | None = None,
    on: Team | Graph | None = None,
) -> torch.Tensor:
    """The outputs, shaped like v. q and k are L2-normalised here, and q is scaled by 1 / sqrt(K).

    q and k are [rows, key heads, K]; v is [rows, heads, V]; g (the log of the decay) and beta are [rows, heads];
    `states` is [slots, heads, K, V]. Head h uses the key head h // (heads // key heads).
    """
    check("q", q, None, None, None)
    rows, key_heads, key_size = q.shape
    check("k", k, *q.shape)
    check("v", v, rows, None, None)
    _, heads, value_size = v.shape
    check("g", g, rows, heads)
    check("beta", beta, rows, heads)
    check("states", states, None, heads, key_size, value_size)
    if not key_heads or heads % key_heads:
        raise ValueError(f"{heads} value heads do not form equal groups on {key_heads} key heads")
    if not 0 < key_size <= _MAX_KEY_SIZE:
        raise ValueError(f"a key's size must be from 1 to {_MAX_KEY_SIZE}, not {key_size}")
    out = output(out, *v.shape)
    sizes = heads, heads // key_heads, key_size, value_size, 1 / math.sqrt(key_size)
    tasks = len(batch.slots) * heads
    submit(on, _delta_rule.launch(tasks, q, k, v, g, beta, *sizes, out, *batch_arguments(batch, rows, states)))
    return out


@Kernel
def _delta_rule(
    task: int,
    scratch: Floats,
    q: FloatRows,
    k: FloatRows,
    v: FloatRows,
    g: FloatRows,
    beta: FloatRows,
    heads: int,
    group: int,
    key_size: int,
    value_size: int,
    scale: float,
    out: FloatRows,
    states: FloatRows,
    num_slots: int,
    starts: Ints,
    slots: Ints,
    snapshots: Ints,
    sequences: int,
    rows: int,
) -> int:
    sequence, head = divmod(task, heads)
    if not indices_in_range(sequence, num_slots, starts, slots, snapshots, sequences, rows):
        return 1
    start, end, key_column = starts[sequence], starts[sequence + 1], head // group * key_size
    if start == end:
        return 0
    if end == start + 1 and value_size % _TILE_COLUMNS == 0:
        place, column = head * key_size * value_size, head * value_size
        state, query, key = row(states, slots[sequence]) + place, row(q, start) + key_column, row(k, start) + key_column
        gates, sizes = (row(g, start)[head], row(beta, start)[head], scale), (key_size, value_size)
        _decode(state, query, key, row(v, start) + column, row(out, start) + column, scratch, *gates, *sizes)
        if snapshots[start] >= 0:
            copy(row(states, snapshots[start]) + place, state, key_size * value_size)
        return 0
    staging, tile = scratch, scratch + _TILE_COLUMNS  # Rows pass through `staging`: the last tile may be narrower.
    for first in range(0, value_size, _TILE_COLUMNS):
        width, column = min(_TILE_COLUMNS, value_size - first), head * value_size + first
        place = head * key_size * value_size + first
        state = row(states, slots[sequence]) + place
        _load_tile(tile, state, key_size, value_size, width, first == 0)
        state_k = _state_times_key(tile, row(k, start) + key_column, key_size)
        for r in range(start, end):
            query, key = row(q, r) + key_column, row(k, r) + key_column
            for i in range(0, key_size, LANES):
                prefetch(row(q, r + _PREFETCH_ROWS) + key_column + i)
                prefetch(row(k, r + _PREFETCH_ROWS) + key_column + i)
            for i in range(0, width, LANES):
                prefetch(row(v, r + _PREFETCH_ROWS) + column + i)
                prefetch(row(out, r + _PREFETCH_ROWS) + column + i)
            decay, key_norm, query_norm = _factors(row(g, r)[head], query, key, key_size, scale)
            copy(staging, row(v, r) + column, width)
            delta = (_load_tile_row(staging) - state_k * (decay * key_norm)) * (row(beta, r)[head] * key_norm)
            next_key = row(k, min(r + 1, end - 1)) + key_column
            state_q, state_k = _update_tile(tile, decay, delta, key, query, next_key, key_size)
            store(staging, state_q * query_norm)
            copy(row(out, r) + column, staging, width)
            if snapshots[r] >= 0:
                _copy_tile((row(states, snapshots[r]) + place, value_size), (tile, _TILE_COLUMNS), key_size, width)
        _copy_tile((state, value_size), (tile, _TILE_COLUMNS), key_size, width)
    return 0


@inline
def _factors(g: float, query: Floats, key: Floats, key_size: int, scale: float) -> tuple[float, float, float]:
    """a, nk and nq."""
    key_norm = rsqrt(sum_of_squares(key, key_size) + _EPS)
    return extract_lane(exp(splat(g)), 0), key_norm, rsqrt(sum_of_squares(query, key_size) + _EPS) * scale


@inline
def _decode(
    state: Floats,
    query: Floats,
    key: Floats,
    value: Floats,
    out: Floats,
    scratch: Floats,
    g: float,
    beta: float,
    scale: float,
    key_size: int,
    value_size: int,
) -> None:
    """One token, which is bound by memory: both passes go through the state in place, in the order of its addresses."""
    decay, key_norm, query_norm = _factors(g, query, key, key_size, scale)
    sums, deltas = scratch, scratch + value_size
    for i in range(key_size):
        for first in range(0, value_size, _TILE_COLUMNS):
            place = state + (i * value_size + first)
            for line in range(0, _TILE_COLUMNS, LANES):
                prefetch(place + (_PREFETCH_STATE_ROWS * value_size + line))
            old = _load_tile_row(place)
            store(sums + first, fma(old, key[i], _load_tile_row(sums + first)) if i else old * key[0])
    for first in range(0, value_size, _TILE_COLUMNS):
        error = _load_tile_row(value + first) - _load_tile_row(sums + first) * (decay * key_norm)
        store(deltas + first, error * (beta * key_norm))
    for i in range(key_size):
        for first in range(0, value_size, _TILE_COLUMNS):
            place = state + (i * value_size + first)
            new = fma(_load_tile_row(deltas + first), key[i], _load_tile_row(place) * decay)
            store(place, new)
            store(sums + first, fma(new, query[i], _load_tile_row(sums + first)) if i else new * query[0])
    for first in range(0, value_size, _TILE_COLUMNS):
        store(out + first, _load_tile_row(sums + first) * query_norm)


@inline
def _load_tile(tile: Floats, state: Floats, key_size: int, value_size: int, width: int, first: bool) -> None:
    """Copy a tile out of the state. The first also prefetches the other tiles, so memory is read sequentially."""
    for i in range(key_size):
        for column in range(0, value_size * first, LANES):
            prefetch(state + (i + _PREFETCH_STATE_ROWS) * value_size + column)
        _copy_tile((tile + i * _TILE_COLUMNS, 0), (state + i * value_size, 0), 1, width)


@inline
def _copy_tile(target: FloatRows, source: FloatRows, rows: int, width: int) -> None:
    for i in range(rows):
        if width == _TILE_COLUMNS:
            store(row(target, i), _load_tile_row(row(source, i)))
        else:
            copy(row(target, i), row(source, i), width)


@inline
def _state_times_key(tile: Floats, key: Floats, key_size: int) -> Vector:
    state_k = _load_tile_row(tile) * key[0]
    for i in range(1, key_size):
        state_k = fma(_load_tile_row(tile + i * _TILE_COLUMNS), key[i], state_k)
    return state_k


@inline
def _update_tile(
    tile: Floats, decay: float, delta: Vector, key: Floats, query: Floats, next_key: Floats, key_size: int
) -> tuple[Vector, Vector]:
    """Update the tile. Returns S'q and the next token's S'k, which is summed exactly as in `_state_times_key`."""
    state = fma(delta, key[0], _load_tile_row(tile) * decay)
    store(tile, state)
    state_q, state_k = state * query[0], state * next_key[0]
    for i in range(1, key_size):
        state = fma(delta, key[i], _load_tile_row(tile + i * _TILE_COLUMNS) * decay)
        store(tile + i * _TILE_COLUMNS, state)
        state_q, state_k = fma(state, query[i], state_q), fma(state, next_key[i], state_k)
    return state_q, state_k
