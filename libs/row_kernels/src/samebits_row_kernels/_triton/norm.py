"""RMS normalisation in FP32. The tile, and with it the order of the sum, follows the length of a run alone."""

import torch
import triton.language as tl

from .._shared import Activation, check_activation
from .checks import aligned, check, output
from .language import Kernel, Pointer, Table, block_for, blocks, put, row, sigmoid

_TILE = 2048


def rms_norm(
    x: torch.Tensor,
    scale: torch.Tensor,
    eps: float,
    *,
    gate: torch.Tensor | None = None,
    activation: Activation = "silu",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Normalise each group of len(scale) columns (a whole row, or one head) and multiply it by `scale`.

    With a `gate`, the result is also multiplied by activation(gate). `out` may be `x`.
    """
    check_activation(activation)
    source = aligned("x", x, None, None)
    check("scale", scale, None)
    (rows, width), run = x.shape, len(scale)
    if not run or width % run:
        raise ValueError(f"x has {width} columns, which is no multiple of the {run} of scale")
    out, block = output(out, x, rows, width), block_for(run)
    runs, together = rows * (width // run), max(1, _TILE // block)
    _rms_norm[blocks(runs, together)](
        *source,
        *(source if gate is None else aligned("gate", gate, rows, width)),
        *aligned("out", out, rows, width),
        scale,
        eps,
        runs,
        width // run,
        run,
        gate is not None,
        activation == "silu",
        together,
        block,
        num_warps=8 if block > _TILE else 4,
    )
    return out


@Kernel
def _rms_norm(
    x: Pointer,
    x_stride: tl.int64,
    gate: Pointer,
    gate_stride: tl.int64,
    out: Pointer,
    out_stride: tl.int64,
    scale: Table,
    eps: tl.float32,
    runs: tl.int32,
    RUNS_PER_ROW: tl.constexpr,
    RUN: tl.constexpr,
    GATED: tl.constexpr,
    SILU: tl.constexpr,
    TOGETHER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    run, i = tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER)[:, None], tl.arange(0, BLOCK)[None, :]
    r, column, inside = run // RUNS_PER_ROW, run % RUNS_PER_ROW * RUN + i, (run < runs) & (i < RUN)
    values = tl.load(row(x, x_stride, r) + column, inside, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values, 1)[:, None] / RUN + eps)
    values = values * factor * tl.load(scale + i, i < RUN, 0.0).to(tl.float32)
    if GATED:
        z = tl.load(row(gate, gate_stride, r) + column, inside, 0.0).to(tl.float32)
        values *= z * sigmoid(z) if SILU else sigmoid(z)
    put(row(out, out_stride, r) + column, values, inside)
