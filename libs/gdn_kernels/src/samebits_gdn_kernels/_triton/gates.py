"""The delta rule's gates, in FP32."""

import torch
import triton.language as tl

from samebits_row_kernels.triton_primitives import (
    AnyPointer,
    Block,
    Kernel,
    cdiv,
    check,
    inline,
    output,
    sigmoid,
    strided,
)

_TILE = 512


def gates(
    a: torch.Tensor,
    b: torch.Tensor,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    *,
    allow_neg_eigval: bool = False,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """g = -exp(a_log) * softplus(a + dt_bias) and beta = sigmoid(b), each [rows, heads]. `out` may be (a, b).

    `allow_neg_eigval` doubles beta.
    """
    sources = *strided("a", a, None, None), *strided("b", b, *a.shape)
    rows, heads = a.shape
    check("a_log", a_log, heads)
    check("dt_bias", dt_bias, heads)
    g, beta = (output(given, a, rows, heads) for given in out or (None, None))
    targets = (
        *strided("g", g, rows, heads, dtypes=(torch.float32,)),
        *strided("beta", beta, rows, heads, dtypes=(torch.float32,)),
    )
    _gates[cdiv(rows * heads, _TILE)](*sources, a_log, dt_bias, *targets, rows, heads, allow_neg_eigval, _TILE)
    return g, beta


@inline
def _softplus(x: Block) -> Block:
    """Slow decays come from very negative x, where 1 + exp(x) rounds. The quotient corrects for that, as in log1p."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, small, tl.log(1 + small) * (small / tl.maximum(rounded, 1e-30)))


@inline
def activate(a: Block, b: Block, a_log: Block, dt_bias: Block, DOUBLE_BETA: tl.constexpr) -> tuple[Block, Block]:
    """g and beta. `a_log` and `dt_bias` are pointers."""
    dt = a.to(tl.float32) + tl.load(dt_bias).to(tl.float32)
    g, beta = -tl.exp(tl.load(a_log).to(tl.float32)) * _softplus(dt), sigmoid(b.to(tl.float32))
    if DOUBLE_BETA:
        beta *= 2
    return g, beta


@Kernel
def _gates(
    a: AnyPointer,
    a_stride: tl.int64,
    b: AnyPointer,
    b_stride: tl.int64,
    a_log: AnyPointer,
    dt_bias: AnyPointer,
    g: AnyPointer,
    g_stride: tl.int64,
    beta: AnyPointer,
    beta_stride: tl.int64,
    rows: tl.int32,
    HEADS: tl.constexpr,
    DOUBLE_BETA: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    item = tl.program_id(0) * TILE + tl.arange(0, TILE)
    r, head = item // HEADS, item % HEADS
    raw_a, raw_b = tl.load(a + r * a_stride + head, r < rows, 0.0), tl.load(b + r * b_stride + head, r < rows, 0.0)
    g_t, beta_t = activate(raw_a, raw_b, a_log + head, dt_bias + head, DOUBLE_BETA)
    tl.store(g + r * g_stride + head, g_t, r < rows)
    tl.store(beta + r * beta_stride + head, beta_t, r < rows)
