"""The gated delta rule in its recurrent form. A sequence can be cut at any token without changing a bit.

The columns of the state are independent, so one warp keeps a tile of BLOCK_V of them in registers and loops over the
tokens. Prefill and decode run the same loop.
"""

import attrs
import torch
import triton.language as tl

from samebits_row_kernels.triton_primitives import (
    AlignedPointer,
    AnyPointer,
    Block,
    Kernel,
    aligned,
    block_size,
    cdiv,
    inline,
    output,
    row,
    store,
    strided,
)

from .batch import StateBatch, state_arguments

EPS = tl.constexpr(1e-6)
_TILE_VALUES = 2048
_MAX_KEY_SIZE = 256


@attrs.frozen(eq=False)
class Inputs:
    """The checked arguments of the recurrent or the chunked form, grouped as their kernels take them."""

    query: tuple[object, ...]
    state_inputs: tuple[object, ...]
    """k, v, g and beta: what the state depends on."""
    out: tuple[object, ...]
    state_args: tuple[object, ...]
    heads: int
    group: int
    key_size: int
    value_size: int

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.heads, self.group, self.key_size, self.value_size, block_size(self.key_size)

    @property
    def block_v(self) -> int:
        return min(block_size(self.value_size), _TILE_VALUES // block_size(self.key_size))


def check_inputs(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    states: torch.Tensor,
    batch: StateBatch,
    out: torch.Tensor,
    scale: float | None,
) -> Inputs:
    query = aligned("q", q, None, None, None)
    rows, key_heads, key_size = q.shape
    state_inputs: tuple[object, ...] = *aligned("k", k, *q.shape), *aligned("v", v, rows, None, None)
    _, heads, value_size = v.shape
    state_inputs += *strided("g", g, rows, heads), *strided("beta", beta, rows, heads)
    if not key_heads or heads % key_heads:
        raise ValueError(f"{heads} value heads do not form equal groups on {key_heads} key heads")
    if not 0 < key_size <= _MAX_KEY_SIZE:
        raise ValueError(f"a key's size must be from 1 to {_MAX_KEY_SIZE}, not {key_size}")
    state_args = state_arguments(batch, rows, states, heads, key_size, value_size)
    scaled = *query, key_size**-0.5 if scale is None else float(scale)
    return Inputs(
        scaled, state_inputs, aligned("out", out, *v.shape), state_args, heads, heads // key_heads, key_size, value_size
    )


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    states: torch.Tensor,
    batch: StateBatch,
    *,
    scale: float | None = None,
    normalize: bool = True,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The outputs, shaped like v. By default q and k are L2-normalised here, and q is scaled by 1 / sqrt(K).

    q and k are [rows, key heads, K]; v is [rows, heads, V]; g (the log of the decay) and beta are [rows, heads];
    `states` is FP32 of [slots, heads, K, V]. Head h uses the key head h // (heads // key heads).
    """
    out = output(out, v, *v.shape)
    inputs = check_inputs(q, k, v, g, beta, states, batch, out, scale)
    _recurrent[len(batch), cdiv(inputs.value_size, inputs.block_v), inputs.heads](
        *inputs.query,
        *inputs.state_inputs,
        *inputs.out,
        *inputs.state_args,
        *inputs.sizes,
        inputs.block_v,
        normalize,
        num_warps=1,
    )
    return out


@inline
def state_tile(
    KEY: tl.constexpr, VALUE: tl.constexpr, KEY_BLOCK: tl.constexpr, BLOCK_V: tl.constexpr
) -> tuple[Block, Block]:
    """The offsets of this program's tile within a state, and their mask."""
    i, column = tl.arange(0, KEY_BLOCK)[:, None], tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    return (tl.program_id(2) * KEY + i) * VALUE + column, (i < KEY) & (column < VALUE)


@inline
def write_snapshot(state: Block, r: Block, state_args: Block, tile: Block) -> None:
    """Write the state to row r's snapshot slot, if it has one."""
    states, states_stride, snapshots = state_args
    slot = tl.load(snapshots + r)
    if slot >= 0:
        tl.store(row(states, states_stride, slot) + tile[0], state, tile[1])


@inline
def run_recurrence(
    state: Block,
    start: Block,
    end: Block,
    tensors: Block,
    state_args: Block,
    tile: Block,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> Block:
    """Return the state after the rows start:end. Writes their outputs, and the snapshots of all but the last."""
    q, q_stride, scale, k, k_stride, v, v_stride, g, g_stride, beta, beta_stride, out, out_stride = tensors
    head, i = tl.program_id(2), tl.arange(0, state.shape[0])
    column = tl.program_id(1) * state.shape[1] + tl.arange(0, state.shape[1])
    key_columns, value_columns = head // GROUP * KEY + i, head * VALUE + column
    for step in range(end - start):
        r = start + step
        query = tl.load(row(q, q_stride, r) + key_columns, i < KEY, 0.0).to(tl.float32)
        key = tl.load(row(k, k_stride, r) + key_columns, i < KEY, 0.0).to(tl.float32)
        value = tl.load(row(v, v_stride, r) + value_columns, column < VALUE, 0.0).to(tl.float32)
        beta_t = tl.load(beta + r * beta_stride + head).to(tl.float32)
        state *= tl.exp(tl.load(g + r * g_stride + head).to(tl.float32))
        if NORMALIZE:
            query *= tl.rsqrt(tl.sum(query * query) + EPS)
            key *= tl.rsqrt(tl.sum(key * key) + EPS)
        delta = (value - tl.sum(state * key[:, None], 0)) * beta_t
        state = tl.fma(key[:, None], delta[None, :], state)
        store(row(out, out_stride, r) + value_columns, tl.sum(state * query[:, None], 0) * scale, column < VALUE)
        if r + 1 < end:
            write_snapshot(state, r, state_args, tile)
    return state


@Kernel
def _recurrent(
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
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    BLOCK_V: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start >= end:
        return
    tensors = q, q_stride, scale, k, k_stride, v, v_stride, g, g_stride, beta, beta_stride, out, out_stride
    state_args, tile = (states, states_stride, snapshots), state_tile(KEY, VALUE, KEY_BLOCK, BLOCK_V)
    running = row(states, states_stride, tl.load(slots + sequence)) + tile[0]
    state = run_recurrence(
        tl.load(running, tile[1], 0.0), start, end, tensors, state_args, tile, GROUP, KEY, VALUE, NORMALIZE
    )
    write_snapshot(state, end - 1, state_args, tile)
    tl.store(running, state, tile[1])
