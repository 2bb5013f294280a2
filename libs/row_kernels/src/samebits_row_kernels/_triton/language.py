"""The launcher and the device functions that keep Triton kernels batch-invariant.

Triton specialises a kernel on arguments that are 1 or a multiple of 16, and the specialised code may sum in another
order. Here no run-time value selects code: an `AlignedPointer` is always aligned, because `checks` refuses any other,
and all other run-time arguments are `do_not_specialize`. FMA contraction is off too, so kernels that want a fused
multiply-add call `tl.fma`.

Triton's interpreter truncates when it casts to bfloat16 and cannot multiply it, so `to_bf16` and `dot` emulate both.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl

# Triton evaluates annotations, and accepts only its own types there.
Block: TypeAlias = tl.tensor
AlignedPointer: TypeAlias = tl.pointer_type
"""An address that is a multiple of 16 bytes."""
AnyPointer: TypeAlias = tl.tensor
"""Any address."""

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOWEST = tl.constexpr(-3e38)
_SEARCH_BLOCK = tl.constexpr(128)


class Kernel:
    """`triton.jit` without FMA contraction, and specialised only on `tl.constexpr` and `AlignedPointer` parameters.

    Launch it as `kernel[grid](...)`. An empty grid launches nothing.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        unspecialized = [each.name for each in parameters if each.annotation not in (AlignedPointer, tl.constexpr)]
        self._function = triton.jit(function, do_not_specialize=unspecialized)

    def __getitem__(self, grid: int | tuple[int, ...]) -> Callable[..., None]:
        sizes = (grid,) if isinstance(grid, int) else grid

        def launch(*arguments: object, **options: object) -> None:
            if all(sizes):
                self._function[sizes](*arguments, **options, enable_fp_fusion=False)

        return launch


def inline(function: Callable[..., Any]) -> Any:
    """`triton.jit` for device functions, with type annotations."""
    return triton.jit(function)


def cdiv(count: int, size: int) -> int:
    """Division, rounded up."""
    return -(-count // size)


def block_size(size: int) -> int:
    """The smallest power of two that holds `size` values and that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


def max_tiles(items: int, sequences: int, tile: int, spare: int = 1) -> int:
    """A grid size that is enough for `locate_tile`, however the items are divided among the sequences."""
    return items // tile + spare * sequences


@inline
def locate_tile(
    starts: Block, sequences: Block, PER_ROW: tl.constexpr, TILE: tl.constexpr, SPARE: tl.constexpr = 1
) -> tuple[Block, Block]:
    """This program's sequence in a packed batch, and its tile within that sequence, which may lie past the end.

    A row has PER_ROW items and a tile TILE; each sequence gets SPARE extra programs for partial tiles. The host need
    not know the lengths, so one CUDA graph serves any.
    """
    program, sequence = tl.program_id(0), -1
    for first in range(0, sequences, _SEARCH_BLOCK):
        each = first + tl.arange(0, _SEARCH_BLOCK)
        first_tiles = tl.load(starts + each, each < sequences, 0) * PER_ROW // TILE + SPARE * each
        sequence += tl.sum(((each < sequences) & (first_tiles <= program)).to(tl.int32))
    return sequence, program - tl.load(starts + sequence) * PER_ROW // TILE - SPARE * sequence


@inline
def row(base: Block, stride: Block, index: Block) -> Block:
    """A pointer to a row, with a 64-bit offset. `stride` is in units of 16 bytes, which proves its alignment."""
    return base + index.to(tl.int64) * stride * (128 // base.dtype.element_ty.primitive_bitwidth)


@inline
def to_bf16(x: Block) -> Block:
    """Round to the nearest bfloat16, ties to even."""
    if INTERPRETED and x.dtype != tl.bfloat16:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(tl.bfloat16)


@inline
def store(pointers: Block, values: Block, mask: Block) -> None:
    """`tl.store`, with `to_bf16`'s rounding if the target is bfloat16."""
    if pointers.dtype.element_ty == tl.bfloat16:
        values = to_bf16(values)
    tl.store(pointers, values, mask)


@inline
def dot(a: Block, b: Block, accumulator: Block) -> Block:
    """accumulator + a @ b, for bfloat16 factors and an FP32 accumulator."""
    if INTERPRETED:  # In FP64, because numpy's order of FP32 sums depends on the shape of the tile.
        product = tl.dot(a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64), out_dtype=tl.float64)
        accumulator += product.to(accumulator.dtype)
    else:
        accumulator = tl.dot(a, b, accumulator)
    return accumulator


@inline
def column_halves(x: Block) -> tuple[Block, Block]:
    """The left and the right half of a matrix. In an accumulator's layout this moves no data."""
    left, right = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
    return left, right


@inline
def sigmoid(x: Block) -> Block:
    return 1 / (1 + tl.exp(-x))
