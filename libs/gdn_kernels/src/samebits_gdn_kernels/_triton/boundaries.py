"""The state at each multiple of 64 tokens, from matrix products over whole chunks.

With G the running sum of g within a chunk and S the state before it, the updates U solve a triangular system:

    (I + A) U = beta (V - exp(G) K S),    A[t, j] = beta[t] exp(G[t] - G[j]) k[t].k[j]  for j < t

`solve` does all that does not need S, for every chunk at once. `carry` then walks along a sequence's chunks:

    U = fresh - recall S;    S = exp(G[-1]) S + (exp(G[-1] - G) K)' U

A chunk may take its first rows from earlier calls, which left them in a *ring* of the last two chunks. The ring holds
keys and values as bfloat16, so new rows are rounded likewise: a chunk's bits do not depend on where it was cut.
"""

import triton.language as tl

from samebits_row_kernels._triton.language import Block, Kernel, Pointer, Table, dot, inline, locate, put, row, to_bf16

from .delta import EPS, slab_of

CHUNK = tl.constexpr(64)
RING = tl.constexpr(128)
_LEVELS = tl.constexpr(6)
_KEPT_TOGETHER = tl.constexpr(16)
_STEEPEST = tl.constexpr(-80.0)  # A decay of nothing in effect, whose running sums are still finite.


@inline
def extent(starts: Block, positions: Block, sequence: Block) -> tuple[Block, Block, Block, Block]:
    """A sequence's first row and its end, its first position, and the number of chunks that it completes."""
    start, end, position = tl.load(starts + sequence), tl.load(starts + sequence + 1), tl.load(positions + sequence)
    return start, end, position, (position % CHUNK + end - start) // CHUNK


@inline
def anchor_of(anchors: Block, place: Block, position: Block, STATE: tl.constexpr) -> Block:
    """Where the state before a position's chunk is kept. Chunks alternate between two places."""
    return anchors + (place.to(tl.int64) * 2 + position // CHUNK % 2) * STATE


@inline
def _chunk_rows(new: Block, kept: Block, is_new: Block, inside: Block) -> Block:
    old = tl.load(kept, inside & ~is_new, 0.0).to(tl.float32)
    return tl.where(is_new, to_bf16(tl.load(new, inside & is_new, 0.0)).to(tl.float32), old)


@inline
def _invert(lower: Block) -> Block:
    """(I + lower)^-1, by joining inverted diagonal blocks in pairs. Unlike a power series, this does not cancel."""
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(t == j, 1.0, tl.where(t ^ j == 1, -lower, 0.0))
    for level in range(1, _LEVELS):
        corners = tl.where((t ^ j) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision="tf32"), inverse, input_precision="tf32")
    return inverse


@Kernel
def solve(
    k: Pointer,
    k_stride: tl.int64,
    v: Pointer,
    v_stride: tl.int64,
    g: Table,
    g_stride: tl.int64,
    beta: Table,
    beta_stride: tl.int64,
    kept_keys: Pointer,
    kept_values: Pointer,
    kept_gates: Table,
    recall: Pointer,
    faded: Pointer,
    fresh: Pointer,
    decays: Table,
    starts: Table,
    positions: Table,
    places: Table,
    sequences: tl.int32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    sequence, chunk = locate(starts, sequences, 1, CHUNK)
    start, _, position, completed = extent(starts, positions, sequence)
    if chunk >= completed:
        return
    head, t = tl.program_id(1), tl.arange(0, CHUNK)
    i, column = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    step = chunk * CHUNK - position % CHUNK + t
    r, is_new = start + step, step >= 0
    kept = (tl.load(places + sequence).to(tl.int64) * RING + (position + step) % RING) * HEADS + head

    log_decay = tl.load(g + r * g_stride + head, is_new, 0.0).to(tl.float32)
    log_decay = tl.where(is_new, log_decay, tl.load(kept_gates + 2 * kept, ~is_new, 0.0))
    strength = tl.load(beta + r * beta_stride + head, is_new, 0.0).to(tl.float32)
    strength = tl.where(is_new, strength, tl.load(kept_gates + 2 * kept + 1, ~is_new, 0.0))[:, None]
    so_far = tl.cumsum(tl.maximum(log_decay, _STEEPEST), 0)
    in_all = tl.sum(tl.where(t == CHUNK - 1, so_far, 0.0))

    new_keys = row(k, k_stride, r)[:, None] + head // GROUP * KEY + i
    keys = _chunk_rows(new_keys, kept_keys + (kept // GROUP)[:, None] * KEY + i, is_new[:, None], i < KEY)
    if NORMALIZE:
        keys *= tl.rsqrt(tl.sum(keys * keys, 1) + EPS)[:, None]
    rounded, earlier = to_bf16(keys), t[None, :] < t[:, None]
    overlaps = dot(rounded, tl.trans(rounded), tl.full((CHUNK, CHUNK), 0, tl.float32))
    fading = tl.exp(tl.where(earlier, so_far[:, None] - so_far[None, :], float("-inf")))
    inverse = to_bf16(_invert(overlaps * fading * strength))

    solved = tl.program_id(0).to(tl.int64) * HEADS + head
    line = (solved * CHUNK + t)[:, None]
    tl.store(decays + solved, tl.exp(in_all))
    put(faded + line * KEY + i, keys * tl.exp(in_all - so_far)[:, None], i < KEY)
    weighted = to_bf16(keys * (strength * tl.exp(so_far)[:, None]))
    put(recall + line * KEY + i, dot(inverse, weighted, tl.full((CHUNK, KEY_BLOCK), 0, tl.float32)), i < KEY)
    new_values = row(v, v_stride, r)[:, None] + head * VALUE + column
    values = _chunk_rows(new_values, kept_values + kept[:, None] * VALUE + column, is_new[:, None], column < VALUE)
    updates = dot(inverse, to_bf16(values * strength), tl.full((CHUNK, VALUE_BLOCK), 0, tl.float32))
    tl.store(fresh + line * VALUE + column, updates, column < VALUE)


@Kernel
def carry(
    recall: Pointer,
    faded: Pointer,
    fresh: Pointer,
    decays: Table,
    anchors: Pointer,
    entries: Pointer,
    states: Pointer,
    states_stride: tl.int64,
    starts: Table,
    slots: Table,
    snapshots: Table,
    positions: Table,
    places: Table,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    """For a sequence that completes a chunk, write its running state to `entries`, and then each boundary's."""
    STATE: tl.constexpr = HEADS * KEY * VALUE
    sequence = tl.program_id(0)
    start, _, position, completed = extent(starts, positions, sequence)
    if completed == 0:
        return
    offsets, inside = slab_of(KEY, VALUE, KEY_BLOCK, SLAB)
    slot, first = tl.load(slots + sequence), (start // CHUNK + sequence).to(tl.int64)
    entries += (first + sequence) * STATE
    state = tl.load(row(states, states_stride, slot) + offsets, inside, 0.0)
    tl.store(entries + offsets, state, inside)
    if position % CHUNK != 0:
        state = tl.load(anchor_of(anchors, tl.load(places + sequence), position, STATE) + offsets, inside, 0.0)

    i, column = tl.arange(0, KEY_BLOCK)[None, :], tl.program_id(1) * SLAB + tl.arange(0, SLAB)[None, :]
    for chunk in range(completed):
        solved = (first + chunk) * HEADS + tl.program_id(2)
        line = (solved * CHUNK + tl.arange(0, CHUNK))[:, None]
        recalling, fading = (
            tl.load(recall + line * KEY + i, i < KEY, 0.0),
            tl.load(faded + line * KEY + i, i < KEY, 0.0),
        )
        updates = dot(recalling, to_bf16(-state), tl.load(fresh + line * VALUE + column, column < VALUE, 0.0))
        state = dot(tl.trans(fading), to_bf16(updates), state * tl.load(decays + solved))
        entries += STATE
        tl.store(entries + offsets, state, inside)


@Kernel
def keep_rows(
    k: Pointer,
    k_stride: tl.int64,
    v: Pointer,
    v_stride: tl.int64,
    g: Table,
    g_stride: tl.int64,
    beta: Table,
    beta_stride: tl.int64,
    kept_keys: Pointer,
    kept_values: Pointer,
    kept_gates: Table,
    starts: Table,
    positions: Table,
    places: Table,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end, position, _ = extent(starts, positions, sequence)
    ring = tl.load(places + sequence).to(tl.int64) * RING
    i, column = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    for first in range(tl.maximum(start, end - RING), end, _KEPT_TOGETHER):
        r = first + tl.arange(0, _KEPT_TOGETHER)[:, None]
        kept = (ring + (position + r - start) % RING) * HEADS + head
        tl.store(kept_gates + 2 * kept, tl.load(g + r * g_stride + head, r < end).to(tl.float32), r < end)
        tl.store(kept_gates + 2 * kept + 1, tl.load(beta + r * beta_stride + head, r < end).to(tl.float32), r < end)
        inside = (r < end) & (column < VALUE)
        put(kept_values + kept * VALUE + column, tl.load(row(v, v_stride, r) + head * VALUE + column, inside), inside)
        if head % GROUP == 0:
            present = (r < end) & (i < KEY)
            keys = tl.load(row(k, k_stride, r) + head // GROUP * KEY + i, present)
            put(kept_keys + kept // GROUP * KEY + i, keys, present)
