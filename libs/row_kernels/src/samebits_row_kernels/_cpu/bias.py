"""The bias of a linear layer, added in FP32 after the product."""

import torch

from .runtime.checks import check
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.memory import FloatRows, Floats, load_masked, row, store_masked
from .simd.vector import LANES

_ROWS_PER_TASK = 16


def add_bias(x: torch.Tensor, bias: torch.Tensor, *, on: Runner = None) -> None:
    """Add `bias` [width] to each row of x [rows, width], in place. `x` may be a view of some columns."""
    check("x", x, None, None)
    rows, width = x.shape
    check("bias", bias, width)
    submit(on, _add_bias.launch(-(-rows // _ROWS_PER_TASK), x, rows, width, bias))


@Kernel
def _add_bias(task: int, scratch: Floats, x: FloatRows, rows: int, width: int, bias: Floats) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for i in range(0, width, LANES):
            place, count = row(x, r) + i, width - i
            store_masked(place, load_masked(place, count, 0.0) + load_masked(bias + i, count, 0.0), count)
    return 0
