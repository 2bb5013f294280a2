"""The left-hand operand of a quantised product: a tile of rows, as [blocks][TILE_ROWS][RECORD_WORDS].

A record holds a block's 32 activations as int8, their scale, and for each of its groups the accumulator's first value
(see `IntegerDot`) and the sum of the activations. FP8 takes the operand of a bfloat16 product instead.
"""

from typing import Any

from llvmlite import ir
from numba import types

from ..._quantized import BLOCK_INPUTS, QuantFormat
from ..simd.elementary import round_to_bf16
from ..simd.gemm import BF16_OPERAND_BLOCK, TILE_ROWS, store_bf16_operand
from ..simd.memory import Floats, Ints, as_ints, load, load_masked
from ..simd.vector import (
    I32,
    LANES,
    Vector,
    bits_of,
    emit_call,
    extract_lane,
    fma,
    inline,
    instruction,
    xor_shuffle,
    zeros,
)
from .dot import INT8_MAX, PAIRED, integer_dot
from .layout import BLOCK_WORDS

SCALE, STARTS, SUMS, RECORD_WORDS = BLOCK_WORDS, BLOCK_WORDS + 1, BLOCK_WORDS + 3, BLOCK_WORDS + 5
_SMALLEST_MAXIMUM = 0x0D800000  # 2**-100, so that a block of zeros has a scale to divide by.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_swap_1, _swap_4, _swap_8 = map(xor_shuffle, (1, 4, 8))


def operand_block_words(form: QuantFormat) -> int:
    return 2 * BF16_OPERAND_BLOCK if form.fp8 else TILE_ROWS * RECORD_WORDS


def operand_arguments(form: QuantFormat) -> tuple[int, int]:
    """`group` and `bias` for `prepare_row`."""
    return (0, 0) if form.fp8 else (integer_dot(form).group, integer_dot(form).bias)


def _emit_largest(builder: Any, low: Any, high: Any) -> Any:
    """Magnitudes are compared as integers, among which NaN is the largest."""
    both = emit_call(builder, "llvm.umax.v16i32", low.type, low, high)
    largest = emit_call(builder, "llvm.vector.reduce.umax.v16i32", I32, both)
    return builder.bitcast(emit_call(builder, "llvm.umax.i32", I32, largest, I32(_SMALLEST_MAXIMUM)), ir.FloatType())


def _emit_store_bytes(builder: Any, place: Any, words: Any) -> None:
    narrow = builder.trunc(words, ir.VectorType(ir.IntType(8), LANES))
    builder.store(narrow, builder.bitcast(place, narrow.type.as_pointer()), align=4)


_largest = instruction(types.float32, _emit_largest)
_store_bytes = instruction(types.void, _emit_store_bytes)


@inline
def _store_sums(record: Floats, number: int, values: Vector, bias: int) -> None:
    values += _swap_8(values)
    values += _swap_4(values)
    values += _swap_1(values)
    low, high = types.int32(extract_lane(values, 0)), types.int32(extract_lane(values, 2))  # Of each word's two pairs.
    record[SUMS + number] = low + high
    as_ints(record)[STARTS + number] = (bias * low & 0xFFFF | bias * high << 16) if PAIRED else bias * (low + high)


@inline
def prepare_row(
    tile: Floats, r: int, source: Floats, inputs: int, group: int, bias: int, order: Ints, reordered: int, spare: Floats
) -> None:
    """Write row r of a tile. `spare` has room for a row. A block with a value that is not finite gets the scale NaN."""
    if reordered:
        for i in range(inputs):
            spare[i] = source[order[i]]
        source = spare
    blocks = -(-inputs // BLOCK_INPUTS)
    if not group:
        for half in range(2 * blocks):
            values = load(source + half * LANES) if half * LANES < inputs else zeros()
            store_bf16_operand(tile, r, half, round_to_bf16(values))
        return
    for block in range(blocks):  # A pass of its own, so that rounding a block does not wait for its scale.
        place = source + block * BLOCK_INPUTS
        low, high = load(place), load_masked(place + LANES, inputs - block * BLOCK_INPUTS - LANES, 0.0)
        largest = _largest(bits_of(low) & 0x7FFFFFFF, bits_of(high) & 0x7FFFFFFF)
        tile[(block * TILE_ROWS + r) * RECORD_WORDS + SCALE] = largest / types.float32(INT8_MAX) + (largest - largest)
    for block in range(blocks):
        place, record = source + block * BLOCK_INPUTS, tile + (block * TILE_ROWS + r) * RECORD_WORDS
        low, high = load(place), load_masked(place + LANES, inputs - block * BLOCK_INPUTS - LANES, 0.0)
        inverse = types.float32(1) / record[SCALE]
        first = bits_of(fma(low, inverse, _ROUNDER)) - _ROUNDER_BITS
        second = bits_of(fma(high, inverse, _ROUNDER)) - _ROUNDER_BITS
        _store_bytes(record, first)
        _store_bytes(record + BLOCK_WORDS // 2, second)
        if group == BLOCK_INPUTS:
            _store_sums(record, 0, first + second, bias)
        else:
            _store_sums(record, 0, first, bias)
            _store_sums(record, 1, second, bias)
