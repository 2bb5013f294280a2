"""Pointer types, loads and stores for compiled code, and the allocator of aligned tensors. No bounds are checked."""

import math
import mmap
import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import torch
from llvmlite import ir
from numba import types
from numba.extending import overload

from .vector import (
    FLOAT_LANES,
    FLOATS,
    I32,
    LANES,
    WORD_LANES,
    Vector,
    VectorType,
    emit_call,
    first_lanes,
    inline,
    instruction,
    splat,
)

CACHE_LINE = 64
_BF16_LANES = ir.VectorType(ir.IntType(16), LANES)

# Annotations for a kernel's parameters. They tell `Kernel` how to pass a tensor.
Floats: TypeAlias = Annotated[Any, types.CPointer(types.float32)]
Bf16s: TypeAlias = Annotated[Any, types.CPointer(types.uint16)]
"""bfloat16 values, as their bits."""
Bytes: TypeAlias = Annotated[Any, types.CPointer(types.uint8)]
Ints: TypeAlias = Annotated[Any, types.CPointer(types.int32)]
Longs: TypeAlias = Annotated[Any, types.CPointer(types.int64)]
FloatRows: TypeAlias = Annotated[Any, types.Tuple([types.CPointer(types.float32), types.int64])]
"""A pointer and the stride of the tensor's first dimension."""
Bf16Rows: TypeAlias = Annotated[Any, types.Tuple([types.CPointer(types.uint16), types.int64])]
ByteRows: TypeAlias = Annotated[Any, types.Tuple([types.CPointer(types.uint8), types.int64])]
IntRows: TypeAlias = Annotated[Any, types.Tuple([types.CPointer(types.int32), types.int64])]
LongRows: TypeAlias = Annotated[Any, types.Tuple([types.CPointer(types.int64), types.int64])]


def reserve(size: int) -> mmap.mmap:
    """Zeroed memory that is committed only where it is written, in huge pages if possible."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def allocate(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A zeroed, page-aligned CPU tensor. Memory is committed only where it is written, in huge pages if possible."""
    size = math.prod(shape) * dtype.itemsize
    return torch.frombuffer(reserve(max(size, 1)), dtype=torch.uint8)[:size].view(dtype).view(shape)


_advance = instruction(lambda pointer, _: pointer, lambda builder, pointer, count: builder.gep(pointer, [count]))


@overload(operator.add, jit_options={"forceinline": True})
def _add(pointer, count):  # type: ignore[no-untyped-def]  # numba requires the same signature as the lambda's
    return (lambda pointer, count: _advance(pointer, count)) if isinstance(pointer, types.CPointer) else None


def _pointer_cast(element: Any) -> Callable[..., Any]:
    kind = ir.IntType(element.bitwidth).as_pointer()
    return instruction(types.CPointer(element), lambda builder, pointer: builder.bitcast(pointer, kind))


as_bytes, as_bf16, as_ints, as_longs = map(_pointer_cast, (types.uint8, types.uint16, types.int32, types.int64))
address = instruction(types.int64, lambda builder, pointer: builder.ptrtoint(pointer, ir.IntType(64)))


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Prefetch a cache line. The address need not be valid."""
    pointer = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


prefetch = instruction(types.void, emit_prefetch)
"""prefetch(pointer), for any address."""


def wide_loader(lanes: int) -> Callable[..., Vector]:
    """Make a `load` for FP32 vectors of `lanes` lanes, for lane-wise arithmetic with no reduction across lanes."""
    kind = ir.VectorType(ir.FloatType(), lanes).as_pointer()
    return instruction(
        VectorType(types.float32, lanes), lambda builder, pointer: builder.load(builder.bitcast(pointer, kind), align=4)
    )


def _emit_store(builder: Any, pointer: Any, x: Any) -> None:
    builder.store(x, builder.bitcast(pointer, x.type.as_pointer()), align=4)


def _emit_store_bf16(builder: Any, pointer: Any, x: Any) -> None:
    bits = builder.trunc(builder.lshr(builder.bitcast(x, WORD_LANES), WORD_LANES(16)), _BF16_LANES)
    builder.store(bits, builder.bitcast(pointer, _BF16_LANES.as_pointer()), align=2)


def _emit_load_bf16(builder: Any, pointer: Any) -> Any:
    bits = builder.load(builder.bitcast(pointer, _BF16_LANES.as_pointer()), align=2)
    return builder.bitcast(builder.shl(builder.zext(bits, WORD_LANES), WORD_LANES(16)), FLOAT_LANES)


load = wide_loader(LANES)
store = instruction(types.void, _emit_store)
"""store(pointer, x) writes all the lanes of a vector of any width."""
load_bf16 = instruction(FLOATS, _emit_load_bf16)
store_bf16 = instruction(types.void, _emit_store_bf16)
"""Stores values that are already rounded to bfloat16."""


@inline
def row(rows: Any, index: int) -> Any:
    """A pointer to one row of a (pointer, stride) pair such as `FloatRows`."""
    return rows[0] + index * rows[1]


@inline
def copy(target: Floats, source: Floats, count: int) -> None:
    """Copy `count` floats."""
    for i in range(0, count, LANES):
        store_masked(target + i, load_masked(source + i, count - i, 0.0), count - i)


@inline
def load_masked(pointer: Floats, count: int, fill: float) -> Vector:
    """Read at most `count` values, and put `fill` in the other lanes."""
    if count >= LANES:
        return load(pointer)
    return _masked_load(pointer, first_lanes(count), splat(fill))


@inline
def store_masked(pointer: Floats, x: Vector, count: int) -> None:
    """Write at most the first `count` lanes."""
    if count >= LANES:
        store(pointer, x)
    else:
        _masked_store(x, pointer, first_lanes(count))


_masked_load = instruction(
    FLOATS,
    lambda builder, pointer, mask, fill: emit_call(
        builder, "llvm.masked.load.v16f32.p0", fill.type, pointer, I32(4), mask, fill
    ),
)
_masked_store = instruction(
    types.void,
    lambda builder, x, pointer, mask: emit_call(
        builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), x, pointer, I32(4), mask
    ),
)
