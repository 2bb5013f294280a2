"""What may follow a linear layer, in FP32: its bias, or SwiGLU if that could not be fused into the product."""

import torch

from .runtime.checks import check
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.elementary import silu
from .simd.memory import FloatRows, Floats, load_masked, row, store_masked
from .simd.vector import LANES

_ROWS_PER_TASK = 16


def add_bias(x: torch.Tensor, bias: torch.Tensor, *, on: Runner = None) -> None:
    """Add `bias`, of [width] or [rows, width], to x [rows, width] in place. `x` may be a view of some columns."""
    check("x", x, None, None)
    rows, width = x.shape
    check("bias", bias, *(x.shape if bias.ndim == 2 else [width]))
    submit(on, _add_bias.launch(-(-rows // _ROWS_PER_TASK), x, rows, width, bias.expand(rows, width)))


def silu_and_mul(gate: torch.Tensor, up: torch.Tensor, *, on: Runner = None) -> None:
    """Overwrite `gate` [rows, width] with silu(gate) * up. The bits are those of a weight from `pack_swiglu`."""
    check("gate", gate, None, None)
    check("up", up, *gate.shape)
    submit(on, _silu_and_mul.launch(-(-len(gate) // _ROWS_PER_TASK), gate, *gate.shape, up))


@Kernel
def _silu_and_mul(task: int, scratch: Floats, gate: FloatRows, rows: int, width: int, up: FloatRows) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for i in range(0, width, LANES):
            place, count = row(gate, r) + i, width - i
            store_masked(place, silu(load_masked(place, count, 0.0)) * load_masked(row(up, r) + i, count, 0.0), count)
    return 0


@Kernel
def _add_bias(task: int, scratch: Floats, x: FloatRows, rows: int, width: int, bias: FloatRows) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for i in range(0, width, LANES):
            place, term, count = row(x, r) + i, row(bias, r) + i, width - i
            store_masked(place, load_masked(place, count, 0.0) + load_masked(term, count, 0.0), count)
    return 0
