"""The state at each multiple of 64 tokens, from matrix products over whole chunks (the WY representation).

With G the cumulative sum of g within a chunk and S the state before it, the new values D solve a triangular system:

    (I + A) D = beta (V - exp(G) K S),    A[t, j] = beta[t] exp(G[t] - G[j]) k[t].k[j]  for j < t

`prepare_wy` computes what does not depend on S, for all chunks in parallel:

    W = (I + A)^-1 beta exp(G) K;    U = (I + A)^-1 beta V

`scan_chunks` then goes through a sequence's chunks in order (' transposes):

    D = U - W S;    S = exp(G[-1]) S + (exp(G[-1] - G) K)' D

A chunk's first rows may come from earlier calls, which saved them in a ring buffer of the last two chunks. That holds
keys and values as bfloat16, so new rows are rounded likewise, and a chunk's bits do not depend on where it was cut.
"""

import triton.language as tl

from samebits_row_kernels.triton_primitives import (
    AlignedPointer,
    AnyPointer,
    Block,
    Kernel,
    dot,
    inline,
    locate_tile,
    row,
    store,
    to_bf16,
)

from .delta import EPS, state_tile

CHUNK = tl.constexpr(64)
RING = tl.constexpr(128)
_LEVELS = tl.constexpr(6)
_SAVE_ROWS = tl.constexpr(16)
_MIN_LOG_DECAY = tl.constexpr(-80.0)  # exp(-80) is 0 in effect, but unlike -inf keeps cumulative sums finite.


@inline
def sequence_bounds(starts: Block, positions: Block, sequence: Block) -> tuple[Block, Block, Block, Block]:
    """A sequence's first row, its end row, its first position, and the number of chunks that this call completes."""
    start, end, position = tl.load(starts + sequence), tl.load(starts + sequence + 1), tl.load(positions + sequence)
    return start, end, position, (position % CHUNK + end - start) // CHUNK


@inline
def chunk_start_state(chunk_starts: Block, place: Block, position: Block, STATE: tl.constexpr) -> Block:
    """A pointer to the saved state at the start of a position's chunk. Chunks alternate between two buffers."""
    return chunk_starts + (place.to(tl.int64) * 2 + position // CHUNK % 2) * STATE


@inline
def _chunk_rows(new: Block, ring: Block, is_new: Block, inside: Block) -> Block:
    old = tl.load(ring, inside & ~is_new, 0.0).to(tl.float32)
    return tl.where(is_new, to_bf16(tl.load(new, inside & is_new, 0.0)).to(tl.float32), old)


@inline
def _invert(lower: Block) -> Block:
    """(I + lower)^-1, by merging inverted diagonal blocks in pairs. A power series would suffer cancellation."""
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(t == j, 1.0, tl.where(t ^ j == 1, -lower, 0.0))
    for level in range(1, _LEVELS):
        corners = tl.where((t ^ j) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision="tf32"), inverse, input_precision="tf32")
    return inverse


@Kernel
def prepare_wy(
    k: AlignedPointer,
    k_stride: tl.int64,
    v: AlignedPointer,
    v_stride: tl.int64,
    g: AnyPointer,
    g_stride: tl.int64,
    beta: AnyPointer,
    beta_stride: tl.int64,
    ring_keys: AlignedPointer,
    ring_values: AlignedPointer,
    ring_gates: AnyPointer,
    w: AlignedPointer,
    decayed_k: AlignedPointer,
    u: AlignedPointer,
    decays: AnyPointer,
    starts: AnyPointer,
    positions: AnyPointer,
    places: AnyPointer,
    sequences: tl.int32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    sequence, chunk = locate_tile(starts, sequences, 1, CHUNK)
    start, _, position, completed = sequence_bounds(starts, positions, sequence)
    if chunk >= completed:
        return
    head, t = tl.program_id(1), tl.arange(0, CHUNK)
    i, column = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    step = chunk * CHUNK - position % CHUNK + t
    r, is_new = start + step, step >= 0
    ring_row = (tl.load(places + sequence).to(tl.int64) * RING + (position + step) % RING) * HEADS + head

    log_decay = tl.load(g + r * g_stride + head, is_new, 0.0).to(tl.float32)
    log_decay = tl.where(is_new, log_decay, tl.load(ring_gates + 2 * ring_row, ~is_new, 0.0))
    beta_t = tl.load(beta + r * beta_stride + head, is_new, 0.0).to(tl.float32)
    beta_t = tl.where(is_new, beta_t, tl.load(ring_gates + 2 * ring_row + 1, ~is_new, 0.0))[:, None]
    g_cumsum = tl.cumsum(tl.maximum(log_decay, _MIN_LOG_DECAY), 0)
    g_total = tl.sum(tl.where(t == CHUNK - 1, g_cumsum, 0.0))

    new_keys = row(k, k_stride, r)[:, None] + head // GROUP * KEY + i
    keys = _chunk_rows(new_keys, ring_keys + (ring_row // GROUP)[:, None] * KEY + i, is_new[:, None], i < KEY)
    if NORMALIZE:
        keys *= tl.rsqrt(tl.sum(keys * keys, 1) + EPS)[:, None]
    rounded, earlier = to_bf16(keys), t[None, :] < t[:, None]
    kkt = dot(rounded, tl.trans(rounded), tl.full((CHUNK, CHUNK), 0, tl.float32))
    decay_mask = tl.exp(tl.where(earlier, g_cumsum[:, None] - g_cumsum[None, :], float("-inf")))
    inverse = to_bf16(_invert(kkt * decay_mask * beta_t))

    chunk_head = tl.program_id(0).to(tl.int64) * HEADS + head
    line = (chunk_head * CHUNK + t)[:, None]
    tl.store(decays + chunk_head, tl.exp(g_total))
    store(decayed_k + line * KEY + i, keys * tl.exp(g_total - g_cumsum)[:, None], i < KEY)
    weighted = to_bf16(keys * (beta_t * tl.exp(g_cumsum)[:, None]))
    store(w + line * KEY + i, dot(inverse, weighted, tl.full((CHUNK, KEY_BLOCK), 0, tl.float32)), i < KEY)
    new_values = row(v, v_stride, r)[:, None] + head * VALUE + column
    values = _chunk_rows(new_values, ring_values + ring_row[:, None] * VALUE + column, is_new[:, None], column < VALUE)
    updates = dot(inverse, to_bf16(values * beta_t), tl.full((CHUNK, VALUE_BLOCK), 0, tl.float32))
    tl.store(u + line * VALUE + column, updates, column < VALUE)


@Kernel
def scan_chunks(
    w: AlignedPointer,
    decayed_k: AlignedPointer,
    u: AlignedPointer,
    decays: AnyPointer,
    chunk_starts: AlignedPointer,
    segment_states: AlignedPointer,
    states: AlignedPointer,
    states_stride: tl.int64,
    starts: AnyPointer,
    slots: AnyPointer,
    snapshots: AnyPointer,
    positions: AnyPointer,
    places: AnyPointer,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """For a sequence that completes a chunk, write its running state to `segment_states`, then each boundary's."""
    STATE: tl.constexpr = HEADS * KEY * VALUE
    sequence = tl.program_id(0)
    start, _, position, completed = sequence_bounds(starts, positions, sequence)
    if completed == 0:
        return
    offsets, inside = state_tile(KEY, VALUE, KEY_BLOCK, BLOCK_V)
    slot, first = tl.load(slots + sequence), (start // CHUNK + sequence).to(tl.int64)
    segment_states += (first + sequence) * STATE
    state = tl.load(row(states, states_stride, slot) + offsets, inside, 0.0)
    tl.store(segment_states + offsets, state, inside)
    if position % CHUNK != 0:
        chunk_start = chunk_start_state(chunk_starts, tl.load(places + sequence), position, STATE)
        state = tl.load(chunk_start + offsets, inside, 0.0)

    i, column = tl.arange(0, KEY_BLOCK)[None, :], tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    for chunk in range(completed):
        chunk_head = (first + chunk) * HEADS + tl.program_id(2)
        line = (chunk_head * CHUNK + tl.arange(0, CHUNK))[:, None]
        w_tile = tl.load(w + line * KEY + i, i < KEY, 0.0)
        k_tile = tl.load(decayed_k + line * KEY + i, i < KEY, 0.0)
        v_new = dot(w_tile, to_bf16(-state), tl.load(u + line * VALUE + column, column < VALUE, 0.0))
        state = dot(tl.trans(k_tile), to_bf16(v_new), state * tl.load(decays + chunk_head))
        segment_states += STATE
        tl.store(segment_states + offsets, state, inside)


@Kernel
def save_rows(
    k: AlignedPointer,
    k_stride: tl.int64,
    v: AlignedPointer,
    v_stride: tl.int64,
    g: AnyPointer,
    g_stride: tl.int64,
    beta: AnyPointer,
    beta_stride: tl.int64,
    ring_keys: AlignedPointer,
    ring_values: AlignedPointer,
    ring_gates: AnyPointer,
    starts: AnyPointer,
    positions: AnyPointer,
    places: AnyPointer,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """Save each sequence's latest rows in its ring buffer, for the call that completes their chunk."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end, position, _ = sequence_bounds(starts, positions, sequence)
    ring = tl.load(places + sequence).to(tl.int64) * RING
    i, column = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    for first in range(tl.maximum(start, end - RING), end, _SAVE_ROWS):
        r = first + tl.arange(0, _SAVE_ROWS)[:, None]
        ring_row = (ring + (position + r - start) % RING) * HEADS + head
        tl.store(ring_gates + 2 * ring_row, tl.load(g + r * g_stride + head, r < end).to(tl.float32), r < end)
        tl.store(ring_gates + 2 * ring_row + 1, tl.load(beta + r * beta_stride + head, r < end).to(tl.float32), r < end)
        inside = (r < end) & (column < VALUE)
        values = tl.load(row(v, v_stride, r) + head * VALUE + column, inside)
        store(ring_values + ring_row * VALUE + column, values, inside)
        if head % GROUP == 0:
            present = (r < end) & (i < KEY)
            keys = tl.load(row(k, k_stride, r) + head // GROUP * KEY + i, present)
            store(ring_keys + ring_row // GROUP * KEY + i, keys, present)
