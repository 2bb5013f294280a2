"""Puts given embeddings, such as an image's, in the place of some tokens' own."""

import torch

from .runtime.checks import check
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit
from .simd.memory import Bf16Rows, FloatRows, Floats, Ints, load_bf16, row, store
from .simd.vector import LANES

_ROWS_PER_TASK = 32


def replace_rows(x: torch.Tensor, source: torch.Tensor, flags: torch.Tensor, *, on: Runner = None) -> None:
    """Copy to x [rows, width] the rows of the bfloat16 `source` whose int32 flag is not 0. 16 divides the width."""
    check("x", x, None, None)
    rows, width = x.shape
    check("source", source, rows, width, dtype=torch.bfloat16)
    check("flags", flags, rows, dtype=torch.int32)
    if width % LANES:
        raise ValueError(f"the width must be a multiple of {LANES}, not {width}")
    submit(on, _replace_rows.launch(-(-rows // _ROWS_PER_TASK), x, rows, width, source, flags))


@Kernel
def _replace_rows(
    task: int, scratch: Floats, x: FloatRows, rows: int, width: int, source: Bf16Rows, flags: Ints
) -> int:
    for r in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        if flags[r]:
            for i in range(0, width, LANES):
                store(row(x, r) + i, load_bf16(row(source, r) + i))
    return 0
