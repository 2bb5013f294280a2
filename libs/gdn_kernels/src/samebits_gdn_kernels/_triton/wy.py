"""The first kernel of the chunked delta rule: all that does not depend on the state, for all chunks in parallel.

In a chunk let G be the cumulative sum of g, D[t, j] = exp(G[t] - G[j]), and S the state before it (' transposes):

    U = (I + tril(beta D K K', -1))^-1 beta (V - exp(G) K S)        the new values (the WY representation)
    O = exp(G) Q S + tril(D Q K') U
    S = exp(G[-1]) S + K' exp(G[-1] - G) U

`prepare_wy` makes the two triangular matrices and the factors of each row. Normalising q and k only scales rows, so it
is folded into those, and `scan_chunks` multiplies by q and k as they are given.

Rows that have not come yet are zeros. Row t of every product depends on the rows up to t alone, so a token has the same
bits however much of its chunk is there.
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
    to_bf16,
)

from .delta import EPS
from .gates import activate

CHUNK = tl.constexpr(16)
SPARE_CHUNKS = tl.constexpr(2)  # A sequence's rows may both begin and end inside a chunk.
WARPS = 1
"""Not part of any tile, because the order of the cumulative sum may depend on it."""

# The FP32 vectors that are prepared for each chunk and head.
KEY_SCALE = tl.constexpr(0)  # -exp(G) / |k|
QUERY_SCALE = tl.constexpr(1)  # exp(G) scale / |q|
DECAY_TO_END = tl.constexpr(2)  # exp(G[-1] - G)
DECAY = tl.constexpr(3)  # exp(G)
LOG_DECAY = tl.constexpr(4)  # G
GATES = tl.constexpr(5)  # g, and after it beta
VECTORS = tl.constexpr(7)

_LEVELS = tl.constexpr(4)
_MIN_LOG_DECAY = tl.constexpr(-80.0)  # exp(-80) is 0 in effect, but unlike -inf keeps cumulative sums finite.


@inline
def _inverse_norms(gram: Block) -> Block:
    t = tl.arange(0, CHUNK)
    return tl.rsqrt(tl.sum(tl.where(t[:, None] == t[None, :], gram, 0.0), 1) + EPS)


@inline
def _invert(lower: Block) -> Block:
    """(I + lower)^-1, by merging inverted diagonal blocks in pairs. A power series would suffer cancellation."""
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(t == j, 1.0, tl.where(t ^ j == 1, -lower, 0.0))
    for level in tl.static_range(1, _LEVELS):
        corners = tl.where((t ^ j) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision="tf32"), inverse, input_precision="tf32")
    return inverse


@Kernel
def prepare_wy(
    q: AlignedPointer,
    q_stride: tl.int64,
    scale: tl.float32,
    k: AlignedPointer,
    k_stride: tl.int64,
    g: AnyPointer,
    g_stride: tl.int64,
    beta: AnyPointer,
    beta_stride: tl.int64,
    a_log: AnyPointer,
    dt_bias: AnyPointer,
    ring_keys: AlignedPointer,
    ring_gates: AlignedPointer,
    old_keys: AlignedPointer,
    matrices: AlignedPointer,
    vectors: AlignedPointer,
    starts: AnyPointer,
    positions: AnyPointer,
    places: AnyPointer,
    sequences: tl.int32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    RING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    RAW_GATES: tl.constexpr,
    DOUBLE_BETA: tl.constexpr,
) -> None:
    """Also copies the keys that earlier calls left in the open chunk to `old_keys`.

    Several programs of `scan_chunks` need them, and one of those may already be overwriting the ring.
    """
    sequence, chunk = locate_tile(starts, sequences, 1, CHUNK, SPARE_CHUNKS)
    start, end, position = tl.load(starts + sequence), tl.load(starts + sequence + 1), tl.load(positions + sequence)
    entry = tl.load(places + sequence).to(tl.int64) * RING + position // CHUNK % RING
    first = start - position % CHUNK + chunk * CHUNK
    if (start >= end) | (first >= end):
        return
    head, t, i = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)[None, :]
    r = first + t
    old, new = r < start, (r >= start) & (r < end)

    new_g = tl.load(g + r * g_stride + head, new, 0.0).to(tl.float32)
    new_beta = tl.load(beta + r * beta_stride + head, new, 0.0).to(tl.float32)
    ring_gates += (entry * HEADS + head) * 2 * CHUNK + t
    old_g, old_beta = tl.load(ring_gates, old, 0.0), tl.load(ring_gates + CHUNK, old, 0.0)
    columns, within = head // GROUP * KEY + i, (head // GROUP * CHUNK + t[:, None]) * KEY + i
    queries = to_bf16(tl.load(row(q, q_stride, r)[:, None] + columns, new[:, None] & (i < KEY), 0.0))
    keys = to_bf16(tl.load(row(k, k_stride, r)[:, None] + columns, new[:, None] & (i < KEY), 0.0))
    KEYS: tl.constexpr = HEADS // GROUP * CHUNK * KEY
    kept = tl.load(ring_keys + entry * KEYS + within, old[:, None] & (i < KEY), 0.0)
    if RAW_GATES:
        new_g, new_beta = activate(new_g, new_beta, a_log + head, dt_bias + head, DOUBLE_BETA)
    tl.store(old_keys + sequence.to(tl.int64) * KEYS + within, kept, old[:, None] & (i < KEY) & (head % GROUP == 0))
    keys = tl.where(old[:, None], kept, keys)
    g_t, beta_t = tl.where(new, tl.maximum(new_g, _MIN_LOG_DECAY), old_g), tl.where(new, new_beta, old_beta)

    zeros = tl.full((CHUNK, CHUNK), 0, tl.float32)
    kkt, qkt = dot(keys, tl.trans(keys), zeros), dot(queries, tl.trans(keys), zeros)
    key_scale, query_scale = tl.full((CHUNK,), 1, tl.float32), tl.full((CHUNK,), 1, tl.float32) * scale
    if NORMALIZE:
        key_scale = _inverse_norms(kkt)
        query_scale *= _inverse_norms(dot(queries, tl.trans(queries), zeros))
    log_decay = tl.cumsum(g_t, 0)
    decay, total = tl.exp(log_decay), tl.sum(tl.where(t == CHUNK - 1, log_decay, 0.0))

    own = tl.program_id(0).to(tl.int64) * HEADS + head
    vectors += own * VECTORS * CHUNK + t
    tl.store(vectors + KEY_SCALE * CHUNK, -decay * key_scale)
    tl.store(vectors + QUERY_SCALE * CHUNK, decay * query_scale)
    tl.store(vectors + DECAY_TO_END * CHUNK, tl.exp(total - log_decay))
    tl.store(vectors + DECAY * CHUNK, decay)
    tl.store(vectors + LOG_DECAY * CHUNK, log_decay)
    tl.store(vectors + GATES * CHUNK, g_t)
    tl.store(vectors + (GATES + 1) * CHUNK, beta_t)

    later, earlier = t[:, None], t[None, :]
    decays = tl.exp(tl.where(earlier <= later, log_decay[:, None] - log_decay[None, :], float("-inf")))
    lower = tl.where(earlier < later, kkt * decays * (beta_t * key_scale)[:, None] * key_scale[None, :], 0.0)
    matrices += (own * 2 * CHUNK + later) * CHUNK + earlier
    tl.store(matrices, to_bf16(_invert(lower) * key_scale[:, None] * beta_t[None, :]))
    tl.store(matrices + CHUNK * CHUNK, to_bf16(qkt * decays * query_scale[:, None]))
