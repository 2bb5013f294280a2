"""Building blocks for libraries that add batch-invariant CPU kernels, as samebits-gdn-kernels does. Needs numba.

A kernel is a Python function that is compiled for this processor. Its vectors have LANES = 16 lanes everywhere, take
the usual operators, and follow IEEE arithmetic with no reassociation or contraction. It stays batch-invariant as long
as no sum's order depends on the batch, on the division into tasks, or on AVX512, which is only for sizing tiles.

    @Kernel
    def _double(task: int, scratch: Floats, x: FloatRows, width: int) -> int:
        for i in range(0, width, LANES):
            store_masked(row(x, task) + i, 2.0 * load_masked(row(x, task) + i, width - i, 0.0), width - i)
        return 0

    def double(x: torch.Tensor, on: Team | Graph | None = None) -> None:
        check("x", x, None, None)
        submit(on, _double.launch(len(x), x, x.shape[1]))

Compiled code checks no bounds, so check every tensor first and every index inside the kernel. The cache of compiled
kernels notices changes to this library and to the kernel's own package, or its one file if it is in no package. So a
kernel must be defined in a file, and call no `inline` function from anywhere else.

- Defining and launching: Kernel, inline, check, output, submit.
- Annotations: Floats and Ints (pointers), FloatRows (a pointer and a row stride), Vector.
- Memory: row, load_masked, store_masked, wide_loader, store, copy, prefetch.
- Arithmetic: splat, extract_lane, fma, exp, sigmoid, silu, softplus, rsqrt, sum_of_squares.
- Packed batches: sequence_of, valid_starts.
"""

from ._cpu.runtime.checks import check, output
from ._cpu.runtime.kernel import Kernel
from ._cpu.runtime.thread_pool import submit
from ._cpu.simd.elementary import exp, rsqrt, sigmoid, silu, softplus, sum_of_squares
from ._cpu.simd.memory import (
    FloatRows,
    Floats,
    Ints,
    copy,
    load_masked,
    prefetch,
    row,
    store,
    store_masked,
    wide_loader,
)
from ._cpu.simd.target import AVX512
from ._cpu.simd.varlen import sequence_of, valid_starts
from ._cpu.simd.vector import LANES, Vector, extract_lane, fma, inline, splat

__all__ = [
    "AVX512",
    "LANES",
    "FloatRows",
    "Floats",
    "Ints",
    "Kernel",
    "Vector",
    "check",
    "copy",
    "exp",
    "extract_lane",
    "fma",
    "inline",
    "load_masked",
    "output",
    "prefetch",
    "row",
    "rsqrt",
    "sequence_of",
    "sigmoid",
    "silu",
    "softplus",
    "splat",
    "store",
    "store_masked",
    "submit",
    "sum_of_squares",
    "valid_starts",
    "wide_loader",
]
