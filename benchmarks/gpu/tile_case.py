"""What `sweep.py` needs to know of a kernel. Each `sweep_*.py` has a `cases(architecture)` that yields `Case`s."""

from collections.abc import Callable, Sequence

import attrs
import torch
import triton

from samebits_row_kernels.triton_primitives import TileTable, cdiv

REHEARSAL = triton.knobs.runtime.interpret
"""Under the interpreter, cases must be few and tiny."""

_BEYOND_L2 = 256 << 20
_MOST_COPIES = 64


@attrs.frozen
class Work:
    run: Callable[[int], Sequence[torch.Tensor]]
    """Launches the kernel on one copy of its data, and returns all that it wrote. A CUDA graph will capture it."""
    copies: int = 1
    """The timed launches take turns with this many copies, so that none finds its data in L2."""
    reset: Callable[[], object] = lambda: None
    """Called before each comparison of bits: restores any state that `run` advances, and clears reused outputs."""


@attrs.frozen
class Case:
    """One shape class: every lookup that the work makes in `table` must be for the same one."""

    table: TileTable
    candidates: Sequence[object]
    prepare: Callable[[torch.device], Work]
    """Makes the data. To compile the candidates it is also called with the meta device, whose values cannot be read."""


def copies_beyond_l2(size_bytes):
    return 1 if REHEARSAL else min(cdiv(_BEYOND_L2, size_bytes), _MOST_COPIES)
