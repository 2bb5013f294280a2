"""RMSNorm in FP32. Squares are summed within each lane in ascending order, and then across the lanes."""

from collections.abc import Callable

import torch

from .._shared import Activation, check_activation
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.elementary import rsqrt, sigmoid, silu, sum_of_squares
from .simd.memory import FloatRows, Floats, load_masked, prefetch, row, store_masked
from .simd.vector import LANES, Vector

_ROWS_PER_TASK = 16


def rms_norm(
    x: torch.Tensor,
    scale: torch.Tensor,
    eps: float,
    *,
    gate: torch.Tensor | None = None,
    activation: Activation = "silu",
    out: torch.Tensor | None = None,
    on: Runner = None,
) -> torch.Tensor:
    """Normalise each group of len(scale) columns (a whole row, or one head) and multiply it by `scale`.

    With a `gate`, the result is also multiplied by activation(gate). `out` may be `x`.
    """
    check_activation(activation)
    check("x", x, None, None)
    check("scale", scale, None)
    rows, width = x.shape
    if not len(scale) or width % len(scale):
        raise ValueError(f"the {width} columns of x do not divide into groups of {len(scale)}, the length of scale")
    if gate is not None:
        check("gate", gate, rows, width)
    out = output(out, rows, width)
    gating = (False, x) if gate is None else (True, gate)
    kernel = _silu_gated if activation == "silu" else _sigmoid_gated
    submit(on, kernel.launch(-(-rows // _ROWS_PER_TASK), x, rows, width, scale, len(scale), eps, *gating, out))
    return out


def _norm_kernel(name: str, activation: Callable[[Vector], Vector]) -> Kernel:
    """Each activation gets a kernel of its own, so the inner loop does not choose between them."""

    def body(
        task: int,
        scratch: Floats,
        x: FloatRows,
        rows: int,
        width: int,
        scale: Floats,
        group_size: int,
        eps: float,
        gated: int,
        gate: FloatRows,
        out: FloatRows,
    ) -> int:
        for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
            for group in range(width // group_size):  # A range with a variable step would need numba's runtime.
                first = group * group_size
                source, target = row(x, r) + first, row(out, r) + first
                inverse_rms = rsqrt(sum_of_squares(source, group_size) / group_size + eps)
                for i in range(0, group_size, LANES):
                    count = group_size - i
                    value = load_masked(source + i, count, 0.0) * inverse_rms * load_masked(scale + i, count, 0.0)
                    prefetch(row(x, r + 1) + first + i)
                    if gated:
                        prefetch(row(gate, r + 1) + first + i)
                        value *= activation(load_masked(row(gate, r) + first + i, count, 0.0))
                    store_masked(target + i, value, count)
        return 0

    return Kernel(body, name)


_silu_gated, _sigmoid_gated = _norm_kernel("rms_norm", silu), _norm_kernel("rms_norm_sigmoid", sigmoid)
