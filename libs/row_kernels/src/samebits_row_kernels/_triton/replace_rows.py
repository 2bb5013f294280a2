"""Puts given embeddings, such as an image's, in the place of some tokens' own."""

import torch
import triton.language as tl

from .checks import BF16, INT32, check, strided
from .language import AnyPointer, Kernel, cdiv, store

_COLUMNS = 1024


def replace_rows(x: torch.Tensor, source: torch.Tensor, flags: torch.Tensor) -> None:
    """Copy to x [rows, width] the rows of the bfloat16 `source` whose int32 flag is not 0."""
    target = strided("x", x, None, None)
    rows, width = x.shape
    given = strided("source", source, rows, width, dtypes=BF16)
    check("flags", flags, rows, dtypes=INT32)
    _replace_rows[rows, cdiv(width, _COLUMNS)](*target, *given, flags, width, _COLUMNS)


@Kernel
def _replace_rows(
    x: AnyPointer,
    x_stride: tl.int64,
    source: AnyPointer,
    source_stride: tl.int64,
    flags: AnyPointer,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (column < WIDTH) & (tl.load(flags + r) != 0)
    values = tl.load(source + r * source_stride + column, inside, 0.0).to(tl.float32)
    store(x + r * x_stride + column, values, inside)
