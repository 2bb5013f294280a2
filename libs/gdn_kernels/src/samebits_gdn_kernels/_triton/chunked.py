"""The gated delta rule with a prefill that runs all chunks in parallel, and a decode that matches it bit for bit.

The state at a multiple of 64 tokens is *defined* by the chunk arithmetic of `boundaries`. Every other state, and every
output, is defined by the recurrence from the boundary before it. A *segment* is the part of a call's rows that lies in
one chunk. Prefill runs all segments at once; decode is a segment of one row, and every 64th step completes a chunk.
"""

import attrs
import torch
import triton.language as tl

from samebits_row_kernels._triton.checks import INT32, check, output
from samebits_row_kernels._triton.language import Kernel, Pointer, Table, block_for, blocks, locate, packed_tiles, row

from .batch import StateBatch
from .boundaries import CHUNK, RING, anchor_of, carry, extent, keep_rows, solve
from .delta import advance, check_inputs, slab_of, snapshot

CHUNK_TOKENS: int = CHUNK.value
_CARRIED_COLUMNS = 32


@attrs.frozen(eq=False)
class OpenChunks:
    """What running sequences need beside their states: their latest rows, and the states at their latest boundaries.

    Nothing here needs clearing or saving. A sequence may begin from any state at a multiple of CHUNK_TOKENS, or go
    back to a snapshot that it wrote during its last CHUNK_TOKENS tokens.
    """

    _keys: torch.Tensor
    _values: torch.Tensor
    _gates: torch.Tensor
    _anchors: torch.Tensor

    @classmethod
    def empty(
        cls,
        places: int,
        key_heads: int,
        heads: int,
        key_size: int,
        value_size: int,
        *,
        device: torch.device | str = "cuda",
    ) -> "OpenChunks":
        """With room for this many running sequences."""
        ring = places, RING.value
        return cls(
            torch.empty(*ring, key_heads, key_size, dtype=torch.bfloat16, device=device),
            torch.empty(*ring, heads, value_size, dtype=torch.bfloat16, device=device),
            torch.empty(*ring, heads, 2, dtype=torch.float32, device=device),
            torch.empty(places, 2, heads, key_size, value_size, dtype=torch.float32, device=device),
        )

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._keys, self._values, self._gates, self._anchors))


def chunked_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    states: torch.Tensor,
    batch: StateBatch,
    chunks: OpenChunks,
    positions: torch.Tensor,
    places: torch.Tensor,
    *,
    scale: float | None = None,
    normalize: bool = True,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Like `gated_delta_rule`, with bits of its own.

    For each sequence, in int32, `positions` counts the tokens that it has had and `places` names its place in `chunks`.
    """
    out = output(out, v, *v.shape)
    given = check_inputs(q, k, v, g, beta, states, batch, out, scale)
    heads, key_size, value_size = given.heads, given.key_size, given.value_size
    check("places", places, len(batch), dtypes=INT32)
    check("positions", positions, len(batch), dtypes=INT32)
    check("the keys of chunks", chunks._keys, None, RING.value, *k.shape[1:])
    check("the values of chunks", chunks._values, None, RING.value, *v.shape[1:])

    count, segments = (packed_tiles(len(v), len(batch), CHUNK_TOKENS, spare) for spare in (1, 2))
    recall, faded = (v.new_empty((count, heads, CHUNK_TOKENS, key_size), dtype=torch.bfloat16) for _ in range(2))
    fresh = states.new_empty((count, heads, CHUNK_TOKENS, value_size))
    solved = recall, faded, fresh, states.new_empty((count, heads))
    boundaries = chunks._anchors, states.new_empty((segments, heads, key_size, value_size))
    ring, tables = (chunks._keys, chunks._values, chunks._gates), (batch.starts, positions, places)
    value_block = block_for(value_size)
    carried = min(value_block, _CARRIED_COLUMNS)

    solve[count, heads](*given.written, *ring, *solved, *tables, len(batch), *given.sizes, value_block, normalize)
    carry[len(batch), blocks(value_size, carried), heads](
        *solved, *boundaries, *given.pool, positions, places, *given.sizes, carried, num_stages=2
    )
    keep_rows[len(batch), heads](*given.written, *ring, *tables, *given.sizes, value_block)
    _recur_in_chunks[segments, blocks(value_size, given.slab), heads](
        *(*given.query, *given.written, *given.out, *given.pool, positions, places, len(batch), *boundaries),
        *(*given.sizes, given.slab, normalize),
        num_warps=1,
    )
    return out


@Kernel
def _recur_in_chunks(
    q: Pointer,
    q_stride: tl.int64,
    scale: tl.float32,
    k: Pointer,
    k_stride: tl.int64,
    v: Pointer,
    v_stride: tl.int64,
    g: Table,
    g_stride: tl.int64,
    beta: Table,
    beta_stride: tl.int64,
    out: Pointer,
    out_stride: tl.int64,
    states: Pointer,
    states_stride: tl.int64,
    starts: Table,
    slots: Table,
    snapshots: Table,
    positions: Table,
    places: Table,
    sequences: tl.int32,
    anchors: Pointer,
    entries: Pointer,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    SLAB: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    """Only a sequence's sole segment reads the running slot, so the last of several is free to write it."""
    STATE: tl.constexpr = HEADS * KEY * VALUE
    sequence, segment = locate(starts, sequences, 1, CHUNK, 2)
    start, end, position, completed = extent(starts, positions, sequence)
    boundary = start - position % CHUNK + segment * CHUNK
    first, last = tl.maximum(start, boundary), tl.minimum(end, boundary + CHUNK)
    if first >= last:
        return
    tensors = q, q_stride, scale, k, k_stride, v, v_stride, g, g_stride, beta, beta_stride, out, out_stride
    pool, slab = (states, states_stride, snapshots), slab_of(KEY, VALUE, KEY_BLOCK, SLAB)
    running = row(states, states_stride, tl.load(slots + sequence))
    entry = entries + tl.program_id(0).to(tl.int64) * STATE
    source = running
    if completed > 0:
        source = entry
    state = tl.load(source + slab[0], slab[1], 0.0)
    if (first == boundary) & (end - boundary <= RING):
        anchor = anchor_of(anchors, tl.load(places + sequence), position + first - start, STATE)
        tl.store(anchor + slab[0], state, slab[1])
    state = advance(state, first, last, tensors, pool, slab, GROUP, KEY, VALUE, NORMALIZE)
    if segment < completed:
        state = tl.load(entry + STATE + slab[0], slab[1], 0.0)
    snapshot(state, last - 1, pool, slab)
    if last == end:
        tl.store(running + slab[0], state, slab[1])
