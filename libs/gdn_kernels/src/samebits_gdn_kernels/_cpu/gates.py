"""The delta rule's gates, in FP32."""

import torch

from samebits_row_kernels import Graph, Team
from samebits_row_kernels._cpu.runtime.checks import check, output
from samebits_row_kernels._cpu.runtime.kernel import Kernel
from samebits_row_kernels._cpu.runtime.thread_pool import submit
from samebits_row_kernels._cpu.simd.elementary import exp, sigmoid, softplus
from samebits_row_kernels._cpu.simd.memory import FloatRows, Floats, load_some, row, store_some
from samebits_row_kernels._cpu.simd.vector import LANES

_ROWS_PER_TASK = 64


def gates(
    a: torch.Tensor,
    b: torch.Tensor,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    *,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
    on: Team | Graph | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """g = -exp(a_log) * softplus(a + dt_bias) and beta = sigmoid(b), each [rows, heads]. `out` may be (a, b)."""
    check("a", a, None, None)
    rows, heads = a.shape
    check("b", b, rows, heads)
    check("a_log", a_log, heads)
    check("dt_bias", dt_bias, heads)
    g, beta = (output(given, rows, heads) for given in out or (None, None))
    submit(on, _gates.launch(-(-rows // _ROWS_PER_TASK), a, b, a_log, dt_bias, rows, heads, g, beta))
    return g, beta


@Kernel
def _gates(
    task: int,
    scratch: Floats,
    a: FloatRows,
    b: FloatRows,
    a_log: Floats,
    dt_bias: Floats,
    rows: int,
    heads: int,
    g: FloatRows,
    beta: FloatRows,
) -> int:
    for i in range(0, heads, LANES):
        left = heads - i
        rate, bias = 0.0 - exp(load_some(a_log + i, left, 0.0)), load_some(dt_bias + i, left, 0.0)
        for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
            store_some(row(g, r) + i, rate * softplus(load_some(row(a, r) + i, left, 0.0) + bias), left)
            store_some(row(beta, r) + i, sigmoid(load_some(row(b, r) + i, left, 0.0)), left)
    return 0
