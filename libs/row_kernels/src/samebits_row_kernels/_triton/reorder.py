"""Puts inputs in the order of a reordered weight's columns, so that the product can read both in sequence."""

import torch
import triton.language as tl

from .checks import aligned
from .language import AlignedPointer, AnyPointer, Kernel, cdiv, row

_COLUMNS = 1024


def reorder(x: torch.Tensor, orders: torch.Tensor, chosen: torch.Tensor | None = None) -> torch.Tensor:
    """x [rows, inputs] in the first order; or as [rows, top, inputs], in the order of each of the `chosen` experts."""
    rows, (count, inputs), top = len(x), orders.shape, 1 if chosen is None else chosen.shape[1]
    out = x.new_empty(rows, top, inputs)
    choices = (None, 0) if chosen is None else (chosen, chosen.stride(0))
    _reorder[rows * top, cdiv(inputs, _COLUMNS)](
        *aligned("x", x, *x.shape), *choices, orders, out, top, inputs if x.ndim == 3 else 0, count, inputs, _COLUMNS
    )
    return out[:, 0] if chosen is None else out


@Kernel
def _reorder(
    x: AlignedPointer,
    x_stride: tl.int64,
    chosen: AnyPointer,
    chosen_stride: tl.int64,
    orders: AlignedPointer,
    out: AlignedPointer,
    TOP: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    ORDERS: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pair, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    r, rank = pair // TOP, pair % TOP
    if chosen is not None:  # An expert that does not exist gets any order, since its product is never made.
        orders += tl.minimum(tl.maximum(tl.load(chosen + r * chosen_stride + rank), 0), ORDERS - 1) * INPUTS
    values = tl.load(row(x, x_stride, r) + rank * RANK_STRIDE + tl.load(orders + column, column < INPUTS, 0))
    tl.store(out + pair.to(tl.int64) * INPUTS + column, values, column < INPUTS)
