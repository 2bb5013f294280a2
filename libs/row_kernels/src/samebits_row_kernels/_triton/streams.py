"""Gated residual streams (hyper-connections) in FP32. A row holds its streams side by side, all of one size.

Streams are added in ascending order. One program sums along a whole stream, in a tile that depends on its size alone.
"""

import torch
import triton.language as tl

from .._shared import count_streams
from .checks import aligned, output, strided
from .language import AlignedPointer, AnyPointer, Kernel, block_size, cdiv, row, sigmoid, store

_COLUMNS = 512
_WIDEST_FOR_FOUR_WARPS = 2048


def norm_streams(x: torch.Tensor, scale: torch.Tensor, eps: float, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """RMSNorm of each stream, with its own row of `scale` [streams, size]. `out` may be `x`."""
    scales, source = strided("scale", scale, None, None), aligned("x", x, None, scale.numel())
    (streams, size), out = scale.shape, output(out, x, *x.shape)
    _norm_streams[len(x), streams](
        *source, *scales, *aligned("out", out, *x.shape), eps, size, block_size(size), num_warps=_warps(size)
    )
    return out


def scaled_silu(x: torch.Tensor, scale: float, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """silu(x * scale). `out` may be `x`."""
    source, out = strided("x", x, None, None), output(out, x, *x.shape)
    rows, width = x.shape
    _scaled_silu[rows, cdiv(width, _COLUMNS)](*source, *strided("out", out, rows, width), scale, width, _COLUMNS)
    return out


def mix_streams(
    x: torch.Tensor, gates: torch.Tensor, *, out: torch.Tensor, clear: torch.Tensor | None = None
) -> torch.Tensor:
    """Write the mean over the streams of x * sigmoid(gates) to `out` [rows, size].

    `clear` has the shape of `out`, and is set to zero in the same pass, for a block to add its output to.
    """
    inputs = *aligned("x", x, None, None), *aligned("gates", gates, *x.shape)
    target = aligned("out", out, len(x), None)
    rows, size = out.shape
    cleared = target if clear is None else aligned("clear", clear, rows, size)
    _mix_streams[rows, cdiv(size, _COLUMNS)](
        *inputs, *target, *cleared, clear is not None, count_streams(x.shape[1], size), size, _COLUMNS
    )
    return out


def spread(x: torch.Tensor, streams: torch.Tensor, *, gates: torch.Tensor | None = None, add: bool = True) -> None:
    """Add x [rows, size] to every stream, or without `add` overwrite them.

    With `gates` [rows, streams], each stream gets x times 2 * sigmoid(its gate / the number of streams).
    """
    source, target = aligned("x", x, None, None), aligned("streams", streams, len(x), None)
    rows, size = x.shape
    count = count_streams(streams.shape[1], size)
    gating = source if gates is None else strided("gates", gates, rows, count)
    _spread[rows, cdiv(size, _COLUMNS)](*source, *target, *gating, gates is not None, add, count, size, _COLUMNS)


def gate_value(
    q: torch.Tensor, k: torch.Tensor, value: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """For each stream, `value` [rows, size] times sigmoid(sign(s) * sqrt(|s|)), where s = q . k / sqrt(size).

    |s| counts as at least 1e-6. `out` has the shape of `q` and `k`, and may be either.
    """
    inputs = *aligned("q", q, None, None), *aligned("k", k, *q.shape), *aligned("value", value, len(q), None)
    size, out = value.shape[1], output(out, q, *q.shape)
    _gate_value[len(q), count_streams(q.shape[1], size)](
        *inputs, *aligned("out", out, *q.shape), size**-0.5, size, block_size(size), num_warps=_warps(size)
    )
    return out


def _warps(size: int) -> int:
    return 8 if size > _WIDEST_FOR_FOUR_WARPS else 4


@Kernel
def _norm_streams(
    x: AlignedPointer,
    x_stride: tl.int64,
    scale: AnyPointer,
    scale_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    eps: tl.float32,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    r, stream, i = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    column, inside = stream * SIZE + i, i < SIZE
    values = tl.load(row(x, x_stride, r) + column, inside, 0.0).to(tl.float32)
    scales = tl.load(scale + stream * scale_stride + i, inside, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    store(row(out, out_stride, r) + column, values * inverse_rms * scales, inside)


@Kernel
def _scaled_silu(
    x: AnyPointer,
    x_stride: tl.int64,
    out: AnyPointer,
    out_stride: tl.int64,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(x + r * x_stride + column, column < WIDTH, 0.0).to(tl.float32) * scale
    store(out + r * out_stride + column, values * sigmoid(values), column < WIDTH)


@Kernel
def _mix_streams(
    x: AlignedPointer,
    x_stride: tl.int64,
    gates: AlignedPointer,
    gates_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    clear: AlignedPointer,
    clear_stride: tl.int64,
    CLEARS: tl.constexpr,
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r, i = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total, inside = tl.zeros((COLUMNS,), tl.float32), i < SIZE
    for stream in tl.static_range(STREAMS):
        gate = sigmoid(tl.load(row(gates, gates_stride, r) + stream * SIZE + i, inside, 0.0).to(tl.float32))
        total = tl.fma(gate, tl.load(row(x, x_stride, r) + stream * SIZE + i, inside, 0.0).to(tl.float32), total)
    store(row(out, out_stride, r) + i, total * (1 / STREAMS), inside)
    if CLEARS:
        store(row(clear, clear_stride, r) + i, tl.zeros((COLUMNS,), tl.float32), inside)


@Kernel
def _spread(
    x: AlignedPointer,
    x_stride: tl.int64,
    streams: AlignedPointer,
    streams_stride: tl.int64,
    gates: AnyPointer,
    gates_stride: tl.int64,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r, i = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = i < SIZE
    values = tl.load(row(x, x_stride, r) + i, inside, 0.0).to(tl.float32)
    for stream in tl.static_range(STREAMS):
        target, result = row(streams, streams_stride, r) + stream * SIZE + i, values
        if GATED:
            result *= 2 * sigmoid(tl.load(gates + r * gates_stride + stream).to(tl.float32) * (1 / STREAMS))
        if ADD:
            result += tl.load(target, inside, 0.0).to(tl.float32)
        store(target, result, inside)


@Kernel
def _gate_value(
    q: AlignedPointer,
    q_stride: tl.int64,
    k: AlignedPointer,
    k_stride: tl.int64,
    value: AlignedPointer,
    value_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    scale: tl.float32,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    r, i = tl.program_id(0), tl.arange(0, BLOCK)
    column, inside = tl.program_id(1) * SIZE + i, i < SIZE
    query = tl.load(row(q, q_stride, r) + column, inside, 0.0).to(tl.float32)
    key = tl.load(row(k, k_stride, r) + column, inside, 0.0).to(tl.float32)
    values = tl.load(row(value, value_stride, r) + i, inside, 0.0).to(tl.float32)
    score = tl.sum(query * key) * scale
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    gate = sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, score)))
    store(row(out, out_stride, r) + column, values * gate, inside)
