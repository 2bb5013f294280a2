"""SwiGLU's activation on its own, for gate and up matrices that cannot share a weight. Rows need no alignment."""

import torch
import triton.language as tl

from .checks import strided
from .language import AnyPointer, Kernel, cdiv, sigmoid, store

_COLUMNS = 1024


def silu_and_mul(gate: torch.Tensor, up: torch.Tensor) -> None:
    """Overwrite `gate` [rows, width] with silu(gate) * up, computed in FP32. Either may be a view of some columns."""
    target = strided("gate", gate, None, None)
    rows, width = gate.shape
    _silu_and_mul[rows, cdiv(width, _COLUMNS)](*target, *strided("up", up, rows, width), width, _COLUMNS)


@Kernel
def _silu_and_mul(
    gate: AnyPointer,
    gate_stride: tl.int64,
    up: AnyPointer,
    up_stride: tl.int64,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pointers, inside = gate + r * gate_stride + column, column < WIDTH
    x = tl.load(pointers, inside, 0.0).to(tl.float32)
    store(pointers, x * sigmoid(x) * tl.load(up + r * up_stride + column, inside, 0.0).to(tl.float32), inside)
