"""The bias of a linear layer, added in FP32 after the product. Nothing is summed, so rows need no alignment."""

import torch
import triton.language as tl

from .checks import check, strided
from .language import AnyPointer, Kernel, cdiv, store

_COLUMNS = 1024


def add_bias(x: torch.Tensor, bias: torch.Tensor) -> None:
    """Add `bias`, of [width] or [rows, width], to x [rows, width] in place. `x` may be a view of some columns."""
    target = strided("x", x, None, None)
    rows, width = x.shape
    check("bias", bias, *(x.shape if bias.ndim == 2 else [width]))
    _add_bias[rows, cdiv(width, _COLUMNS)](*target, bias, bias.expand(rows, width).stride(0), width, _COLUMNS)


@Kernel
def _add_bias(
    x: AnyPointer,
    x_stride: tl.int64,
    bias: AnyPointer,
    bias_stride: tl.int64,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pointers, inside = x + tl.program_id(0) * x_stride + column, column < WIDTH
    bias += tl.program_id(0) * bias_stride
    total = tl.load(pointers, inside, 0.0).to(tl.float32) + tl.load(bias + column, inside, 0.0).to(tl.float32)
    store(pointers, total, inside)
