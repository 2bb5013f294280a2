"""The second kernel of the chunked delta rule: a program takes some columns of one state through a sequence's chunks.

It holds them transposed, as [columns, K]. So the result of each product is the left factor of the next, and stays in
registers. Every sum is a tensor-core product along K or along a chunk, so the tile changes no bit.

Most chunks of a prefill are whole and write nothing but outputs. They run in a pipelined loop without branches. The
others are *edge chunks*: one that earlier calls began, those with a snapshot, and the last few, which go to the ring.
A decode is a single edge chunk.
"""

import triton.language as tl

from samebits_row_kernels.triton_primitives import (
    AlignedPointer,
    AnyPointer,
    Block,
    Kernel,
    dot,
    inline,
    row,
    store,
    to_bf16,
)

from .wy import CHUNK, DECAY, DECAY_TO_END, GATES, KEY_SCALE, LOG_DECAY, QUERY_SCALE, SPARE_CHUNKS, VECTORS

_SEARCH_ROWS = tl.constexpr(512)


@inline
def _first_snapshot(snapshots: Block, first: Block, end: Block) -> Block:
    """The first of the rows first:end that has a snapshot, or `end`."""
    found = end
    while first < found:
        r = first + tl.arange(0, _SEARCH_ROWS)
        found = tl.min(tl.where(tl.load(snapshots + r, r < end, -1) >= 0, r, end))
        first += _SEARCH_ROWS
    return found


@inline
def _solve(
    state: Block, queries: Block, keys: Block, values: Block, matrices: Block, vectors: Block
) -> tuple[Block, Block]:
    """A chunk's outputs and its U / |k|. Like `values`, both are [columns, CHUNK]."""
    t = tl.arange(0, CHUNK)
    matrices += t[None, :] * CHUNK + t[:, None]
    inverse, scores = tl.load(matrices), tl.load(matrices + CHUNK * CHUNK)
    key_scale, query_scale = tl.load(vectors + KEY_SCALE * CHUNK + t), tl.load(vectors + QUERY_SCALE * CHUNK + t)
    rounded, zeros = to_bf16(state), tl.full(values.shape, 0, tl.float32)
    predicted, recalled = dot(rounded, tl.trans(keys), zeros), dot(rounded, tl.trans(queries), zeros)
    # A product adds the values, because Triton prefetches asynchronously only the tiles that feed one.
    errors = dot(values, to_bf16(tl.where(t[:, None] == t[None, :], 1.0, 0.0)), predicted * key_scale[None, :])
    updates = dot(to_bf16(errors), inverse, zeros)
    return dot(to_bf16(updates), scores, recalled * query_scale[None, :]), updates


@inline
def _state_after_chunk(state: Block, keys: Block, updates: Block, vectors: Block) -> Block:
    decays = tl.load(vectors + DECAY_TO_END * CHUNK + tl.arange(0, CHUNK))
    return dot(to_bf16(updates * decays[None, :]), keys, state * tl.load(vectors + DECAY * CHUNK + CHUNK - 1))


@inline
def _state_inside_chunk(
    state: Block, keys: Block, updates: Block, vectors: Block, last: Block, DEFERRED: tl.constexpr
) -> Block:
    """What a slot holds after the chunk's row `last`. No later token's bits depend on it."""
    if not DEFERRED:
        t, log_decay = tl.arange(0, CHUNK), vectors + LOG_DECAY * CHUNK
        decays = tl.exp(tl.load(log_decay + last) - tl.load(log_decay + t))
        decayed = tl.where(t[None, :] <= last, updates * decays[None, :], 0.0)
        state = dot(to_bf16(decayed), keys, state * tl.load(vectors + DECAY * CHUNK + last))
    return state


@Kernel
def scan_chunks(
    q: AlignedPointer,
    q_stride: tl.int64,
    k: AlignedPointer,
    k_stride: tl.int64,
    v: AlignedPointer,
    v_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    states: AlignedPointer,
    states_stride: tl.int64,
    starts: AnyPointer,
    slots: AnyPointer,
    snapshots: AnyPointer,
    positions: AnyPointer,
    places: AnyPointer,
    ring_keys: AlignedPointer,
    ring_values: AlignedPointer,
    ring_gates: AlignedPointer,
    ring_states: AlignedPointer,
    old_keys: AlignedPointer,
    matrices: AlignedPointer,
    vectors: AlignedPointer,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    RING: tl.constexpr,
    DEFERRED: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = HEADS // GROUP * CHUNK * KEY
    STATE: tl.constexpr = HEADS * KEY * VALUE
    SLABS: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)  # Neighbours read neighbouring parts of a state, and the same keys.
    sequence, head, first_column = program // SLABS // HEADS, program // SLABS % HEADS, program % SLABS * COLUMNS
    start, end, position = tl.load(starts + sequence), tl.load(starts + sequence + 1), tl.load(positions + sequence)
    running, ring = tl.load(slots + sequence), tl.load(places + sequence).to(tl.int64) * RING
    if start >= end:
        return
    origin = start - position % CHUNK  # The row at which the first chunk would begin.
    chunks, first_chunk = tl.cdiv(end - origin, CHUNK), (start // CHUNK + SPARE_CHUNKS * sequence).to(tl.int64)

    # With this program's offsets in the base pointers, those within a tile are constants, and take no registers.
    q, k = q + head // GROUP * KEY, k + head // GROUP * KEY
    v, out = v + head * VALUE + first_column, out + head * VALUE + first_column
    states += head * KEY * VALUE + first_column
    ring_states += head * KEY * VALUE + first_column
    ring_keys += head // GROUP * CHUNK * KEY
    old_keys += sequence.to(tl.int64) * KEYS + head // GROUP * CHUNK * KEY
    matrices += (first_chunk * HEADS + head) * 2 * CHUNK * CHUNK
    vectors += (first_chunk * HEADS + head) * VECTORS * CHUNK
    t, i, column = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, COLUMNS)[:, None]
    in_key, in_value = i < KEY, (first_column + column < VALUE) | (VALUE % COLUMNS == 0)
    tile, in_tile = i * VALUE + column, in_key & in_value

    source = row(states, states_stride, running)
    if not DEFERRED and origin < start:
        source = ring_states + (ring + position // CHUNK % RING) * STATE
    state = tl.load(source + tile, in_tile, 0.0)
    chunk = 0
    while chunk < chunks:
        edge, first = chunk, origin + chunk * CHUNK
        if (first >= start) & (chunk < chunks - RING):
            edge = (_first_snapshot(snapshots, first, origin + (chunks - RING) * CHUNK) - origin) // CHUNK
            for plain in tl.range(chunk, edge, num_stages=STAGES):
                r, own = origin + plain * CHUNK + t, tl.cast(plain, tl.int64) * HEADS
                queries = to_bf16(tl.load(row(q, q_stride, r)[:, None] + i, in_key, 0.0))
                keys = to_bf16(tl.load(row(k, k_stride, r)[:, None] + i, in_key, 0.0))
                values = to_bf16(tl.load(row(v, v_stride, r)[None, :] + column, in_value, 0.0))
                own_matrices, own_vectors = matrices + own * 2 * CHUNK * CHUNK, vectors + own * VECTORS * CHUNK
                outputs, updates = _solve(state, queries, keys, values, own_matrices, own_vectors)
                state = _state_after_chunk(state, keys, updates, own_vectors)
                store(row(out, out_stride, r)[None, :] + column, outputs, in_value)

        first, own = origin + edge * CHUNK, tl.cast(edge, tl.int64) * HEADS
        own_matrices, own_vectors = matrices + own * 2 * CHUNK * CHUNK, vectors + own * VECTORS * CHUNK
        r, last, entry = first + t, tl.minimum(first + CHUNK, end) - 1, ring + (position // CHUNK + edge) % RING
        old, new = r < start, (r >= start) & (r < end)
        key_tile, value_tile = t[:, None] * KEY + i, t[None, :] * VALUE + column
        own_values = ring_values + (entry * HEADS + head) * CHUNK * VALUE + first_column
        queries = to_bf16(tl.load(row(q, q_stride, r)[:, None] + i, new[:, None] & in_key, 0.0))
        keys = to_bf16(tl.load(row(k, k_stride, r)[:, None] + i, new[:, None] & in_key, 0.0))
        values = to_bf16(tl.load(row(v, v_stride, r)[None, :] + column, new[None, :] & in_value, 0.0))
        keys = tl.where(old[:, None], tl.load(old_keys + key_tile, old[:, None] & in_key, 0.0), keys)
        values = tl.where(old[None, :], tl.load(own_values + value_tile, old[None, :] & in_value, 0.0), values)
        gates, last_slot = tl.load(own_vectors + GATES * CHUNK + tl.arange(0, 2 * CHUNK)), tl.load(snapshots + last)
        outputs, updates = _solve(state, queries, keys, values, own_matrices, own_vectors)

        tl.debug_barrier()  # From here on, one thread may overwrite what another has read.
        store(row(out, out_stride, r)[None, :] + column, outputs, new[None, :] & in_value)
        if edge >= chunks - RING:
            tl.store(own_values + value_tile, values, new[None, :] & in_value)
            if first_column == 0:
                tl.store(ring_gates + (entry * HEADS + head) * 2 * CHUNK + tl.arange(0, 2 * CHUNK), gates)
                tl.store(ring_keys + entry * KEYS + key_tile, keys, new[:, None] & in_key & (head % GROUP == 0))
            if not DEFERRED and first >= start:
                tl.store(ring_states + entry * STATE + tile, state, in_tile)
        for each in range(tl.maximum(first, start), last):
            slot = tl.load(snapshots + each)
            if slot >= 0:
                inside = _state_inside_chunk(state, keys, updates, own_vectors, each - first, DEFERRED)
                tl.store(row(states, states_stride, slot) + tile, inside, in_tile)
        if first + CHUNK <= end:
            state = _state_after_chunk(state, keys, updates, own_vectors)
        else:
            state = _state_inside_chunk(state, keys, updates, own_vectors, last - first, DEFERRED)
        if last_slot >= 0:
            tl.store(row(states, states_stride, last_slot) + tile, state, in_tile)
        chunk = edge + 1
    if not DEFERRED or origin + CHUNK <= end:
        tl.store(row(states, states_stride, running) + tile, state, in_tile)
