"""The delta rule's gates, in FP32."""

import torch

from samebits_row_kernels import Graph, Team
from samebits_row_kernels.cpu_primitives import (
    LANES,
    FloatRows,
    Floats,
    Kernel,
    check,
    exp,
    load_masked,
    output,
    row,
    sigmoid,
    softplus,
    store_masked,
    submit,
)

_ROWS_PER_TASK = 64


def gates(
    a: torch.Tensor,
    b: torch.Tensor,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    *,
    allow_neg_eigval: bool = False,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
    on: Team | Graph | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """g = -exp(a_log) * softplus(a + dt_bias) and beta = sigmoid(b), each [rows, heads]. `out` may be (a, b).

    `allow_neg_eigval` doubles beta.
    """
    check("a", a, None, None)
    rows, heads = a.shape
    check("b", b, rows, heads)
    check("a_log", a_log, heads)
    check("dt_bias", dt_bias, heads)
    g, beta = (output(given, rows, heads) for given in out or (None, None))
    tasks, beta_scale = -(-rows // _ROWS_PER_TASK), 2.0 if allow_neg_eigval else 1.0
    submit(on, _gates.launch(tasks, a, b, a_log, dt_bias, beta_scale, rows, heads, g, beta))
    return g, beta


@Kernel
def _gates(
    task: int,
    scratch: Floats,
    a: FloatRows,
    b: FloatRows,
    a_log: Floats,
    dt_bias: Floats,
    beta_scale: float,
    rows: int,
    heads: int,
    g: FloatRows,
    beta: FloatRows,
) -> int:
    for i in range(0, heads, LANES):
        count = heads - i
        rate, bias = 0.0 - exp(load_masked(a_log + i, count, 0.0)), load_masked(dt_bias + i, count, 0.0)
        for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
            store_masked(row(g, r) + i, rate * softplus(load_masked(row(a, r) + i, count, 0.0) + bias), count)
            store_masked(row(beta, r) + i, sigmoid(load_masked(row(b, r) + i, count, 0.0)) * beta_scale, count)
    return 0
