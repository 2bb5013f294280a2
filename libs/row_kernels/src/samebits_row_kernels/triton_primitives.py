"""Building blocks for libraries that add batch-invariant Triton kernels, as samebits-gdn-kernels does.

Triton specialises a kernel on the values and the alignment of its arguments, and the specialised code may sum in
another order. `Kernel` turns that off, and FMA contraction too. Annotate a pointer as `AlignedPointer` and pass it
through `aligned`, or as `AnyPointer` and pass it through `strided`. A kernel stays batch-invariant as long as no
`tl.constexpr` that orders a sum depends on the batch. Needs the `triton` extra.

- Defining: Kernel, inline, and the annotations AlignedPointer, AnyPointer and Block.
- Checking arguments: check, aligned, strided, output.
- Sizing a launch: cdiv, block_size, max_tiles, and TileTable for parameters that a sweep may tune.
- Inside a kernel: locate_tile, row, store, to_bf16, dot, sigmoid. They also work under TRITON_INTERPRET=1.
"""

from ._triton.checks import aligned, check, output, strided
from ._triton.language import (
    AlignedPointer,
    AnyPointer,
    Block,
    Kernel,
    block_size,
    cdiv,
    dot,
    inline,
    locate_tile,
    max_tiles,
    row,
    sigmoid,
    store,
    to_bf16,
)
from ._triton.tiles import TileTable

__all__ = [
    "AlignedPointer",
    "AnyPointer",
    "Block",
    "Kernel",
    "TileTable",
    "aligned",
    "block_size",
    "cdiv",
    "check",
    "dot",
    "inline",
    "locate_tile",
    "max_tiles",
    "output",
    "row",
    "sigmoid",
    "store",
    "strided",
    "to_bf16",
]
