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
    Kernel,
    aligned,
    block_size,
    cdiv,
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

    q: tuple[object, ...]
    scale: float
    k: tuple[object, ...]
    v: tuple[object, ...]
    gates: tuple[object, ...]
    out: tuple[object, ...]
    state_args: tuple[object, ...]
    heads: int
    group: int
    key_size: int
    value_size: int

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.heads, self.group, self.key_size, self.value_size, block_size(self.key_size)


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
    key, value = aligned("k", k, *q.shape), aligned("v", v, rows, None, None)
    _, heads, value_size = v.shape
    gates = *strided("g", g, rows, heads), *strided("beta", beta, rows, heads)
    if not key_heads or heads % key_heads:
        raise ValueError(f"{heads} value heads do not form equal groups on {key_heads} key heads")
    if not 0 < key_size <= _MAX_KEY_SIZE:
        raise ValueError(f"a key's size must be from 1 to {_MAX_KEY_SIZE}, not {key_size}")
    state_args = state_arguments(batch, rows, states, heads, key_size, value_size)
    scale, sizes = key_size**-0.5 if scale is None else float(scale), (heads, heads // key_heads, key_size, value_size)
    return Inputs(query, scale, key, value, gates, aligned("out", out, *v.shape), state_args, *sizes)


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
    block_v = min(block_size(inputs.value_size), _TILE_VALUES // block_size(inputs.key_size))
    _recurrent[len(batch), cdiv(inputs.value_size, block_v), inputs.heads](
        *(*inputs.q, inputs.scale, *inputs.k, *inputs.v, *inputs.gates, *inputs.out, *inputs.state_args),
        *(*inputs.sizes, block_v, normalize),
        num_warps=1,
    )
    return out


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
    head, i, column = tl.program_id(2), tl.arange(0, KEY_BLOCK), tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    key_columns, value_columns = head // GROUP * KEY + i, head * VALUE + column
    tile, inside = (head * KEY + i[:, None]) * VALUE + column[None, :], (i[:, None] < KEY) & (column[None, :] < VALUE)
    running = row(states, states_stride, tl.load(slots + sequence)) + tile
    state = tl.load(running, inside, 0.0)
    for step in range(end - start):
        r = start + step
        query = tl.load(row(q, q_stride, r) + key_columns, i < KEY, 0.0).to(tl.float32)
        key = tl.load(row(k, k_stride, r) + key_columns, i < KEY, 0.0).to(tl.float32)
        value = tl.load(row(v, v_stride, r) + value_columns, column < VALUE, 0.0).to(tl.float32)
        beta_t, slot = tl.load(beta + r * beta_stride + head).to(tl.float32), tl.load(snapshots + r)
        state *= tl.exp(tl.load(g + r * g_stride + head).to(tl.float32))
        if NORMALIZE:
            query *= tl.rsqrt(tl.sum(query * query) + EPS)
            key *= tl.rsqrt(tl.sum(key * key) + EPS)
        delta = (value - tl.sum(state * key[:, None], 0)) * beta_t
        state = tl.fma(key[:, None], delta[None, :], state)
        store(row(out, out_stride, r) + value_columns, tl.sum(state * query[:, None], 0) * scale, column < VALUE)
        if slot >= 0:
            tl.store(row(states, states_stride, slot) + tile, state, inside)
    tl.store(running, state, inside)
