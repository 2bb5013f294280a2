"""SIMD vectors as numba values, with IEEE arithmetic that is the same on every processor.

A vector has 16 lanes whatever the hardware's width; LLVM splits it over narrower registers. Nothing here is
reassociated, contracted or approximated. A scalar operand is converted to the vector's lane type and broadcast.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
I32, I64 = ir.IntType(32), ir.IntType(64)
FLOAT_LANES, WORD_LANES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)

Vector: TypeAlias = Any
"""A `VectorType` value, which exists only in compiled code."""
Function = TypeVar("Function", bound=Callable[..., Any])


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lane: Any, lanes: int = LANES) -> None:
        self.lane, self.lanes = lane, lanes
        super().__init__(f"{lane}x{lanes}")


FLOATS, WORDS = VectorType(types.float32), VectorType(types.uint32)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.lane).get_value_type(), vector.lanes))


def inline(function: Function) -> Function:
    """A decorator for functions that kernels call. They are compiled into their callers."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(forceinline=True, error_model="numpy", **options)(function))


def instruction(result: Any, emit: Callable[..., Any], *, lanewise: bool = False) -> Callable[..., Any]:
    """Make a numba intrinsic from a function that emits LLVM IR: `emit(builder, *values)`.

    `result` is a numba type, or a function of the arguments' types. With `lanewise`, scalars are broadcast to the type
    of the first numeric vector among the arguments (or to 16 floats), and `result` is a function of that type alone.
    """

    def type_call(_: Any, *arguments: Any) -> Any:
        numeric = (kind for kind in arguments if isinstance(kind, VectorType) and kind.lane != types.boolean)
        shape = next(numeric, FLOATS) if lanewise else None

        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0])
            for i, kind in enumerate(signature.args[0]):
                if shape is not None and not isinstance(kind, VectorType):
                    values[i] = emit_splat(builder, context.cast(builder, values[i], kind, shape.lane), shape.lanes)
            value = emit(builder, *values)
            return context.get_dummy_value() if signature.return_type == types.void else value

        returned = result if isinstance(result, types.Type) else result(shape) if lanewise else result(*arguments)
        return returned(types.StarArgTuple.from_types(arguments)), generate

    return cast(Callable[..., Any], intrinsic(type_call))


def emit_splat(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    empty = ir.VectorType(scalar.type, lanes)(None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, ir.VectorType(I32, lanes)(None))


def emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


def _lanewise(emit: Callable[..., Any], lane: Any = None) -> Callable[..., Any]:
    return instruction(lambda shape: VectorType(lane or shape.lane, shape.lanes), emit, lanewise=True)


def _overload_operator(
    symbols: list[Any], on_floats: Callable[..., Any] | None, on_words: Any, lane: Any = None
) -> None:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        return (on_floats if on_floats and a.type.element == ir.FloatType() else on_words)(builder, a, b)

    operation = _lanewise(emit, lane)

    def choose(a, b):  # type: ignore[no-untyped-def]  # numba requires the same signature as the lambda's
        if isinstance(a, VectorType) or isinstance(b, VectorType):
            return lambda a, b: operation(a, b)
        return None

    for symbol in symbols:
        overload(symbol, jit_options={"forceinline": True})(choose)


def _overload_comparison(symbol: Any, predicate: str) -> None:
    _overload_operator([symbol], lambda builder, a, b: builder.fcmp_ordered(predicate, a, b), None, types.boolean)


_overload_operator([operator.add, operator.iadd], ir.IRBuilder.fadd, ir.IRBuilder.add)
_overload_operator([operator.sub, operator.isub], ir.IRBuilder.fsub, ir.IRBuilder.sub)
_overload_operator([operator.mul, operator.imul], ir.IRBuilder.fmul, ir.IRBuilder.mul)
_overload_operator([operator.truediv], ir.IRBuilder.fdiv, None)
_overload_operator([operator.and_], None, ir.IRBuilder.and_)
_overload_operator([operator.xor], None, ir.IRBuilder.xor)
_overload_operator([operator.lshift], None, ir.IRBuilder.shl)
_overload_operator([operator.rshift], None, ir.IRBuilder.lshr)
_overload_comparison(operator.lt, "<")
_overload_comparison(operator.gt, ">")
_overload_comparison(operator.ge, ">=")
_overload_comparison(operator.eq, "==")


fma = _lanewise(emit_fma)
"""a * b + c, rounded once."""
splat = _lanewise(lambda _, x: x)
"""A scalar, broadcast to every lane."""
where = _lanewise(ir.IRBuilder.select)
bits_of = _lanewise(lambda builder, x: builder.bitcast(x, WORD_LANES), types.uint32)
from_bits = _lanewise(lambda builder, x: builder.bitcast(x, FLOAT_LANES), types.float32)
to_floats = _lanewise(lambda builder, x: builder.sitofp(x, FLOAT_LANES), types.float32)
"""Converts 32-bit words, read as signed integers."""
lane_ids = instruction(WORDS, lambda _: WORD_LANES(list(range(LANES))))
zeros = instruction(FLOATS, lambda _: FLOAT_LANES(None))
extract_lane = instruction(lambda x, _: x.lane, ir.IRBuilder.extract_element)
"""extract_lane(x, index) is one lane, as a scalar."""
any_lane = instruction(
    types.boolean, lambda builder, x: emit_call(builder, "llvm.vector.reduce.or.v16i1", x.type.element, x)
)


def _emit_xor_shuffle(builder: Any, x: Any, distance: int) -> Any:
    return builder.shuffle_vector(x, x, WORD_LANES([i ^ distance for i in range(LANES)]))


def xor_shuffle(distance: int) -> Callable[..., Vector]:
    """Make an instruction that exchanges each lane i with lane i ^ distance."""
    return _lanewise(lambda builder, x: _emit_xor_shuffle(builder, x, distance))


def _reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    """A horizontal reduction by a fixed butterfly of shuffles."""

    def emit(builder: Any, x: Any) -> Any:
        for distance in (8, 4, 2, 1):
            x = combine(builder, x, _emit_xor_shuffle(builder, x, distance))
        return builder.extract_element(x, I32(0))

    return instruction(lambda x: x.lane, emit)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


maximum = _lanewise(_emit_maximum)
"""a if a > b else b."""
word_sum = _reduction(ir.IRBuilder.add)
lane_sum = _reduction(ir.IRBuilder.fadd)
"""The sum of the lanes, by one fixed tree."""
lane_max = _reduction(_emit_maximum)


@inline
def first_lanes(count: int) -> Vector:
    """A mask of the first `count` lanes."""
    return to_floats(lane_ids()) < count
