"""RMSNorm in FP32. The tile shape, and with it the order of the sum, depends on the normalised length alone."""

import torch
import triton.language as tl

from .._shared import Activation, check_activation
from .checks import aligned, check, output
from .language import AlignedPointer, AnyPointer, Kernel, block_size, cdiv, row, sigmoid, store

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
    (rows, width), group_size = x.shape, len(scale)
    if not group_size or width % group_size:
        raise ValueError(f"x has {width} columns, which is no multiple of the {group_size} of scale")
    out, block = output(out, x, rows, width), block_size(group_size)
    groups, groups_per_program = rows * (width // group_size), max(1, _TILE // block)
    _rms_norm[cdiv(groups, groups_per_program)](
        *source,
        *(source if gate is None else aligned("gate", gate, rows, width)),
        *aligned("out", out, rows, width),
        scale,
        eps,
        groups,
        width // group_size,
        group_size,
        gate is not None,
        activation == "silu",
        groups_per_program,
        block,
        num_warps=8 if block > _TILE else 4,
    )
    return out


@Kernel
def _rms_norm(
    x: AlignedPointer,
    x_stride: tl.int64,
    gate: AlignedPointer,
    gate_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    scale: AnyPointer,
    eps: tl.float32,
    groups: tl.int32,
    GROUPS_PER_ROW: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GATED: tl.constexpr,
    SILU: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    group, i = tl.program_id(0) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)[:, None], tl.arange(0, BLOCK)[None, :]
    r, column, inside = (
        group // GROUPS_PER_ROW,
        group % GROUPS_PER_ROW * GROUP_SIZE + i,
        (group < groups) & (i < GROUP_SIZE),
    )
    values = tl.load(row(x, x_stride, r) + column, inside, 0.0).to(tl.float32)
    scales = tl.load(scale + i, i < GROUP_SIZE, 0.0)  # Loads come before the sum, so that their latencies overlap.
    if GATED:
        z = tl.load(row(gate, gate_stride, r) + column, inside, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1)[:, None] / GROUP_SIZE + eps)
    values = values * inverse_rms * scales.to(tl.float32)
    if GATED:
        values *= z * sigmoid(z) if SILU else sigmoid(z)
    store(row(out, out_stride, r) + column, values, inside)
