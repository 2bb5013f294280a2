"""The gated delta rule with a chunkwise-parallel prefill, and a decode that matches it bit for bit.

The state at a multiple of 64 tokens is *defined* by the chunk arithmetic of `boundaries`. Every other state, and every
output, is defined by the recurrence from the boundary before it. A *segment* is the part of a call's rows that lies in
one chunk. Prefill runs all segments in parallel; decode is a segment of one row, and every 64th step completes a chunk.
"""

import attrs
import torch
import triton.language as tl

from samebits_row_kernels.triton_primitives import (
    AlignedPointer,
    AnyPointer,
    Kernel,
    block_size,
    cdiv,
    check,
    locate_tile,
    max_tiles,
    output,
    row,
)

from .batch import StateBatch
from .boundaries import CHUNK, RING, chunk_start_state, prepare_wy, save_rows, scan_chunks, sequence_bounds
from .delta import check_inputs, run_recurrence, state_tile, write_snapshot

CHUNK_TOKENS: int = CHUNK.value
_SCAN_BLOCK_V = 32


@attrs.frozen(eq=False)
class OpenChunks:
    """Buffers for the unfinished chunks of running sequences: their latest rows, and their last two boundary states.

    Nothing here needs clearing or saving. A sequence may start from any state at a multiple of CHUNK_TOKENS, or roll
    back to a snapshot that it wrote during its last CHUNK_TOKENS tokens.
    """

    _keys: torch.Tensor
    _values: torch.Tensor
    _gates: torch.Tensor
    _anchors: torch.Tensor
    """The states at the starts of the last two chunks."""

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
        """Allocate the buffers for `places` running sequences."""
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
    """Like `gated_delta_rule`, but chunkwise parallel, and so with different bits.

    For each sequence, in int32, `positions` counts its tokens before this call and `places` is its index in `chunks`.
    """
    out = output(out, v, *v.shape)
    inputs = check_inputs(q, k, v, g, beta, states, batch, out, scale)
    heads, key_size, value_size = inputs.heads, inputs.key_size, inputs.value_size
    check("places", places, len(batch), dtypes=(torch.int32,))
    check("positions", positions, len(batch), dtypes=(torch.int32,))
    check("the keys of chunks", chunks._keys, None, RING.value, *k.shape[1:])
    check("the values of chunks", chunks._values, None, RING.value, *v.shape[1:])

    count, segments = (max_tiles(len(v), len(batch), CHUNK_TOKENS, spare) for spare in (1, 2))
    w, decayed_k = (v.new_empty((count, heads, CHUNK_TOKENS, key_size), dtype=torch.bfloat16) for _ in range(2))
    u = states.new_empty((count, heads, CHUNK_TOKENS, value_size))
    wy = w, decayed_k, u, states.new_empty((count, heads))
    boundaries = chunks._anchors, states.new_empty((segments, heads, key_size, value_size))
    ring, tables = (chunks._keys, chunks._values, chunks._gates), (batch.starts, positions, places)
    value_block = block_size(value_size)
    scan_block_v = min(value_block, _SCAN_BLOCK_V)

    prepare_wy[count, heads](
        *inputs.state_inputs, *ring, *wy, *tables, len(batch), *inputs.sizes, value_block, normalize
    )
    scan_chunks[len(batch), cdiv(value_size, scan_block_v), heads](
        *wy, *boundaries, *inputs.state_args, positions, places, *inputs.sizes, scan_block_v, num_stages=2
    )
    save_rows[len(batch), heads](*inputs.state_inputs, *ring, *tables, *inputs.sizes, value_block)
    _recurrent_in_chunks[segments, cdiv(value_size, inputs.block_v), heads](
        *(*inputs.query, *inputs.state_inputs, *inputs.out, *inputs.state_args),
        *(positions, places, len(batch), *boundaries),
        *(*inputs.sizes, inputs.block_v, normalize),
        num_warps=1,
    )
    return out


@Kernel
def _recurrent_in_chunks(
    q: AlignedPointer,
    q_stride: tl.int64,
    scale: tl.float32,
    k: AlignedPointer,
    k_stride: tl.int64,
    v: AlignedPointer,
    v_stride: tl.int64,
    g: AnyPointer,
    g_stride: tl.int64,
    beta: AnyPointer,
    beta_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    states: AlignedPointer,
    states_stride: tl.int64,
    starts: AnyPointer,
    slots: AnyPointer,
    snapshots: AnyPointer,
    positions: AnyPointer,
    places: AnyPointer,
    sequences: tl.int32,
    chunk_starts: AlignedPointer,
    segment_states: AlignedPointer,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    BLOCK_V: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    """Run one segment. Only a sequence with a single segment reads its running slot here, so the last may write it."""
    STATE: tl.constexpr = HEADS * KEY * VALUE
    sequence, segment = locate_tile(starts, sequences, 1, CHUNK, 2)
    start, end, position, completed = sequence_bounds(starts, positions, sequence)
    boundary = start - position % CHUNK + segment * CHUNK
    first, last = tl.maximum(start, boundary), tl.minimum(end, boundary + CHUNK)
    if first >= last:
        return
    tensors = q, q_stride, scale, k, k_stride, v, v_stride, g, g_stride, beta, beta_stride, out, out_stride
    state_args, tile = (states, states_stride, snapshots), state_tile(KEY, VALUE, KEY_BLOCK, BLOCK_V)
    running = row(states, states_stride, tl.load(slots + sequence))
    segment_state = segment_states + tl.program_id(0).to(tl.int64) * STATE
    source = running
    if completed > 0:
        source = segment_state
    state = tl.load(source + tile[0], tile[1], 0.0)
    if (first == boundary) & (end - boundary <= RING):
        chunk_start = chunk_start_state(chunk_starts, tl.load(places + sequence), position + first - start, STATE)
        tl.store(chunk_start + tile[0], state, tile[1])
    state = run_recurrence(state, first, last, tensors, state_args, tile, GROUP, KEY, VALUE, NORMALIZE)
    if segment < completed:
        state = tl.load(segment_state + STATE + tile[0], tile[1], 0.0)
    write_snapshot(state, last - 1, state_args, tile)
    if last == end:
        tl.store(running + tile[0], state, tile[1])
