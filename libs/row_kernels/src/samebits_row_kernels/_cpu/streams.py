"""Gated residual streams (hyper-connections) in FP32. A row holds its streams side by side, all of one size.

Streams are added in ascending order. A sum along a stream is taken within each lane, and then across the lanes.
"""

import math

import torch

from .._shared import count_streams
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.elementary import rsqrt, sigmoid, silu, sum_of_squares
from .simd.memory import FloatRows, Floats, load_masked, row, store_masked
from .simd.vector import LANES, fma, lane_sum, splat, zeros

_ROWS_PER_TASK = 4
_LEAST_SCORE = 1e-6


def norm_streams(
    x: torch.Tensor, scale: torch.Tensor, eps: float, *, out: torch.Tensor | None = None, on: Runner = None
) -> torch.Tensor:
    """RMSNorm of each stream, with its own row of `scale` [streams, size]. `out` may be `x`."""
    check("scale", scale, None, None)
    check("x", x, None, scale.numel())
    out = output(out, *x.shape)
    submit(on, _norm_streams.launch(_tasks(x), x, len(x), *scale.shape, scale, eps, out))
    return out


def scaled_silu(x: torch.Tensor, scale: float, *, out: torch.Tensor | None = None, on: Runner = None) -> torch.Tensor:
    """silu(x * scale). `out` may be `x`."""
    check("x", x, None, None)
    out = output(out, *x.shape)
    submit(on, _scaled_silu.launch(_tasks(x), x, *x.shape, scale, out))
    return out


def mix_streams(
    x: torch.Tensor, gates: torch.Tensor, *, out: torch.Tensor, clear: torch.Tensor | None = None, on: Runner = None
) -> torch.Tensor:
    """Write the mean over the streams of x * sigmoid(gates) to `out` [rows, size].

    `clear` has the shape of `out`, and is set to zero in the same pass, for a block to add its output to.
    """
    check("x", x, None, None)
    check("gates", gates, *x.shape)
    check("out", out, len(x), None)
    if clear is not None:
        check("clear", clear, *out.shape)
    sizes = count_streams(x.shape[1], out.shape[1]), out.shape[1]
    clearing = (False, out) if clear is None else (True, clear)
    submit(on, _mix_streams.launch(_tasks(x), x, len(x), *sizes, gates, out, *clearing))
    return out


def spread(
    x: torch.Tensor, streams: torch.Tensor, *, gates: torch.Tensor | None = None, add: bool = True, on: Runner = None
) -> None:
    """Add x [rows, size] to every stream, or without `add` overwrite them.

    With `gates` [rows, streams], each stream gets x times 2 * sigmoid(its gate / the number of streams).
    """
    check("x", x, None, None)
    check("streams", streams, len(x), None)
    count = count_streams(streams.shape[1], x.shape[1])
    if gates is not None:
        check("gates", gates, len(x), count)
    gating = (False, x) if gates is None else (True, gates)
    submit(on, _spread.launch(_tasks(x), x, len(x), count, x.shape[1], *gating, 1 / count, add, streams))


def gate_value(
    q: torch.Tensor, k: torch.Tensor, value: torch.Tensor, *, out: torch.Tensor | None = None, on: Runner = None
) -> torch.Tensor:
    """For each stream, `value` [rows, size] times sigmoid(sign(s) * sqrt(|s|)), where s = q . k / sqrt(size).

    |s| counts as at least 1e-6. `out` has the shape of `q` and `k`, and may be either.
    """
    check("q", q, None, None)
    check("k", k, *q.shape)
    check("value", value, len(q), None)
    size, out = value.shape[1], output(out, *q.shape)
    count = count_streams(q.shape[1], size)
    submit(on, _gate_value.launch(_tasks(q), q, len(q), count, size, k, value, 1 / math.sqrt(size), out))
    return out


def _tasks(x: torch.Tensor) -> int:
    return -(-len(x) // _ROWS_PER_TASK)


@Kernel
def _norm_streams(
    task: int,
    scratch: Floats,
    x: FloatRows,
    rows: int,
    streams: int,
    size: int,
    scale: FloatRows,
    eps: float,
    out: FloatRows,
) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for stream in range(streams):
            source, target = row(x, r) + stream * size, row(out, r) + stream * size
            inverse_rms = rsqrt(sum_of_squares(source, size) / size + eps)
            for i in range(0, size, LANES):
                normed = load_masked(source + i, size - i, 0.0) * inverse_rms
                store_masked(target + i, normed * load_masked(row(scale, stream) + i, size - i, 0.0), size - i)
    return 0


@Kernel
def _scaled_silu(task: int, scratch: Floats, x: FloatRows, rows: int, width: int, scale: float, out: FloatRows) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for i in range(0, width, LANES):
            store_masked(row(out, r) + i, silu(load_masked(row(x, r) + i, width - i, 0.0) * scale), width - i)
    return 0


@Kernel
def _mix_streams(
    task: int,
    scratch: Floats,
    x: FloatRows,
    rows: int,
    streams: int,
    size: int,
    gates: FloatRows,
    out: FloatRows,
    clears: int,
    clear: FloatRows,
) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for i in range(0, size, LANES):
            total, count = zeros(), size - i
            for stream in range(streams):
                gate = sigmoid(load_masked(row(gates, r) + stream * size + i, count, 0.0))
                total = fma(gate, load_masked(row(x, r) + stream * size + i, count, 0.0), total)
            store_masked(row(out, r) + i, total * (1 / streams), count)
            if clears:
                store_masked(row(clear, r) + i, zeros(), count)
    return 0


@Kernel
def _spread(
    task: int,
    scratch: Floats,
    x: FloatRows,
    rows: int,
    count: int,
    size: int,
    gated: int,
    gates: FloatRows,
    gate_scale: float,
    add: int,
    streams: FloatRows,
) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for stream in range(count):
            weight = sigmoid(splat(row(gates, r)[stream]) * gate_scale) * 2.0 if gated else splat(1.0)
            target = row(streams, r) + stream * size
            for i in range(0, size, LANES):
                before = load_masked(target + i, size - i, 0.0) if add else zeros()
                store_masked(target + i, fma(load_masked(row(x, r) + i, size - i, 0.0), weight, before), size - i)
    return 0


@Kernel
def _gate_value(
    task: int,
    scratch: Floats,
    q: FloatRows,
    rows: int,
    streams: int,
    size: int,
    k: FloatRows,
    value: FloatRows,
    scale: float,
    out: FloatRows,
) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for stream in range(streams):
            first, totals = stream * size, zeros()
            for i in range(0, size, LANES):
                query = load_masked(row(q, r) + first + i, size - i, 0.0)
                totals = fma(query, load_masked(row(k, r) + first + i, size - i, 0.0), totals)
            score = lane_sum(totals) * scale
            root = math.sqrt(max(abs(score), _LEAST_SCORE))
            gate = sigmoid(splat(root if score > 0 else -root if score < 0 else score))
            for i in range(0, size, LANES):
                store_masked(row(out, r) + first + i, load_masked(row(value, r) + i, size - i, 0.0) * gate, size - i)
    return 0
