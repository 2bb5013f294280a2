"""The instructions of each processor that the quantised kernels use. All of them give the same results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
from llvmlite import ir

from ..._quantized import BLOCK_INPUTS, QuantFormat
from ..simd import target
from ..simd.arm import emit_sdot
from ..simd.vector import FLOAT_LANES, I32, LANES, WORD_LANES, emit_call, emit_splat

INT8_MAX = 127
"""Activations are never -128."""

_INT16_MAX = 0x7FFF
_REGISTER_BYTES = 64 if target.AVX512 else 32 if target.AVX2 else 16
_REGISTERS = 4 * LANES // _REGISTER_BYTES
_BYTE_LANES, _SHORT_LANES = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)
_HALF_TO_FLOAT = target.ARM or target.AVX512 or "+f16c" in target.FEATURES.split(",")

PAIRED = target.AVX2 and not target.INT8_DOT
"""x86 without VNNI: `pmaddubsw` adds products in pairs, so a word's sum is kept in two int16 until its group ends."""


@attrs.frozen(kw_only=True)
class IntegerDot:
    """Sums the products of a group's unsigned codes with signed activations. Every sum is exact.

    The accumulator starts at `bias` times the sum of the activations. The result still lacks `remainder` times that
    sum, which the caller adds.
    """

    group: int
    """The inputs that one sum covers: a block, or half of one."""
    bias: int
    remainder: int = 0
    signed: bool = False
    """Arm's `sdot` takes no unsigned side, so codes of 8 bits have 128 taken off."""
    nibbles: bool = False
    """Codes whose products would overflow int16 are multiplied as two digits."""

    @property
    def digit_count(self) -> int:
        return 2 if self.nibbles else 1

    def digits(self, builder: Any, codes: Any) -> list[Any]:
        if self.nibbles:
            return [builder.and_(builder.lshr(codes, WORD_LANES(shift)), WORD_LANES(0x0F0F0F0F)) for shift in (0, 4)]
        return [builder.xor(codes, WORD_LANES(0x80808080)) if self.signed else codes]

    def add(self, builder: Any, accumulator: Any, w: Any, x: Any) -> Any:
        """All three are vectors of words."""
        if PAIRED:
            name = "llvm.x86.avx512.pmaddubs.w.512" if target.AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
            products = _by_register(builder, name, _SHORT_LANES, *(builder.bitcast(v, _BYTE_LANES) for v in (w, x)))
            return builder.bitcast(builder.add(builder.bitcast(accumulator, _SHORT_LANES), products), WORD_LANES)
        if target.X86 and target.INT8_DOT:
            name = f"llvm.x86.avx512.vpdpbusd.{8 * _REGISTER_BYTES}"
            return _by_register(builder, name, WORD_LANES, accumulator, w, x)
        if target.ARM:
            return emit_sdot(builder, accumulator, w, x)
        # Each word is two int16. The product of a code and an activation fits one.
        w, x, eight = builder.bitcast(w, _SHORT_LANES), builder.bitcast(x, _SHORT_LANES), _SHORT_LANES(8)
        even = builder.mul(builder.and_(w, _SHORT_LANES(0xFF)), builder.ashr(builder.shl(x, eight), eight))
        odd = builder.mul(builder.lshr(w, eight), builder.ashr(x, eight))
        return builder.add(accumulator, builder.add(_add_pairs(builder, even, 1), _add_pairs(builder, odd, 1)))

    def total(self, builder: Any, accumulators: Sequence[Any]) -> Any:
        """From one accumulator for each digit. The sum is below 2**24, so FP32 holds it exactly."""
        if PAIRED:
            accumulators = [
                _add_pairs(builder, builder.bitcast(each, _SHORT_LANES), 16**digit)
                for digit, each in enumerate(accumulators)
            ]
        return builder.sitofp(functools.reduce(builder.add, accumulators), FLOAT_LANES)


def unsigned_table(form: QuantFormat) -> tuple[list[int] | None, int]:
    """The format's table, moved up so that it has no negative value, and the zero point that undoes this."""
    if form.table is None:
        return None, form.zero_point or 0
    lowest = min(0, *form.table)
    return [value - lowest for value in form.table], -lowest


@functools.cache
def integer_dot(form: QuantFormat) -> IntegerDot:
    group = min(group for _, group in (*form.factors, (None, BLOCK_INPUTS)) if group)
    table, zero = unsigned_table(form)
    largest = max(table) if table else (1 << form.bits) - 1
    if target.ARM and largest > INT8_MAX:
        return IntegerDot(group=group, bias=128 - zero, signed=True)
    if not PAIRED:
        return IntegerDot(group=group, bias=-zero)
    # An int16 sums half of a group. It may wrap around on the way, so only its final value has to fit, and that is
    # smallest if the codes are centred on zero.
    for centre in (zero, (largest + 1) // 2):
        if max(centre, largest - centre) * INT8_MAX * group // 2 <= _INT16_MAX:
            return IntegerDot(group=group, bias=-centre, remainder=centre - zero)
    return IntegerDot(group=group, bias=0, remainder=-zero, nibbles=True)


def word_broadcaster(builder: Any, operand: Any) -> Callable[[int, int], Any]:
    """Makes a function that emits a word of activations in every lane, given its record's start and its number.

    Arm's `sdot` can take any lane of a register, so there one load serves four words.
    """
    words = builder.bitcast(operand, I32.as_pointer())

    @functools.cache
    def four_words(first: int) -> Any:
        place = builder.gep(words, [I32(first)])
        return builder.load(builder.bitcast(place, ir.VectorType(I32, 4).as_pointer()), align=4)

    def broadcast(record: int, word: int) -> Any:
        if not target.ARM_DOT:
            return emit_splat(builder, builder.load(builder.gep(words, [I32(record + word)])))
        register = four_words(record + word - word % 4)
        return builder.shuffle_vector(register, register, WORD_LANES(word % 4))

    return broadcast


def emit_look_up(builder: Any, table: Sequence[int], codes: Any) -> Any:
    """Replace each byte of a vector of words by its entry in a table of at most 16 bytes."""
    codes, entries = builder.bitcast(codes, _BYTE_LANES), _BYTE_LANES([*table, *[0] * (16 - len(table))] * (LANES // 4))
    if target.ARM or target.AVX2:
        x86 = "llvm.x86.avx512.pshuf.b.512" if target.AVX512 else "llvm.x86.avx2.pshuf.b"
        values = _by_register(
            builder, "llvm.aarch64.neon.tbl1.v16i8" if target.ARM else x86, _BYTE_LANES, entries, codes
        )
    else:
        values = _BYTE_LANES(0)
        for code, value in enumerate(table):
            values = builder.select(builder.icmp_unsigned("==", codes, _BYTE_LANES(code)), _BYTE_LANES(value), values)
    return builder.bitcast(values, WORD_LANES)


def emit_widen_half(builder: Any, halves: Any) -> Any:
    """FP32 from the bits of 16 float16 values."""
    if _HALF_TO_FLOAT:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOAT_LANES)
    bits = builder.shl(builder.sext(halves, WORD_LANES), WORD_LANES(13))
    tiny = builder.bitcast(builder.and_(bits, WORD_LANES(0x8FFFE000)), FLOAT_LANES)
    exponent = WORD_LANES(0x0F800000)
    finite = builder.icmp_unsigned("!=", builder.and_(bits, exponent), exponent)
    special = builder.bitcast(builder.or_(bits, WORD_LANES(0x7F800000)), FLOAT_LANES)
    return builder.select(finite, builder.fmul(tiny, FLOAT_LANES(2.0**112)), special)


def emit_pin(builder: Any, vector: Any) -> Any:
    """The same value, computed before any later one that is pinned. No instruction is emitted.

    Left alone, LLVM regroups sums and starts all products early, and then has to spill them to the stack.
    """
    constraint = "=w,0" if target.ARM else "=v,0" if target.AVX512 else "=x,0"
    pieces = _split(builder, vector)
    signature = ir.FunctionType(pieces[0].type, [pieces[0].type])
    return _join(builder, [builder.asm(signature, "", constraint, [piece], side_effect=True) for piece in pieces])


def _add_pairs(builder: Any, shorts: Any, weight: int) -> Any:
    """weight * (the low int16 + the high int16) of each word."""
    if target.AVX2:
        name = "llvm.x86.avx512.pmaddw.d.512" if target.AVX512 else "llvm.x86.avx2.pmadd.wd"
        return _by_register(builder, name, WORD_LANES, shorts, _SHORT_LANES(weight))
    low, high = (builder.sext(_lanes(builder, shorts, range(first, 2 * LANES, 2)), WORD_LANES) for first in (0, 1))
    return builder.mul(builder.add(low, high), WORD_LANES(weight))


def _lanes(builder: Any, vector: Any, numbers: range, second: Any = None) -> Any:
    return builder.shuffle_vector(vector, second or vector, ir.VectorType(I32, len(numbers))(list(numbers)))


def _by_register(builder: Any, name: str, result: Any, *vectors: Any) -> Any:
    """Apply an instruction to each register of 64-byte vectors."""
    kind, registers = ir.VectorType(result.element, result.count // _REGISTERS), (_split(builder, v) for v in vectors)
    return _join(builder, [emit_call(builder, name, kind, *parts) for parts in zip(*registers, strict=True)])


def _split(builder: Any, vector: Any) -> list[Any]:
    size = vector.type.count // _REGISTERS
    return [_lanes(builder, vector, range(first, first + size)) for first in range(0, vector.type.count, size)]


def _join(builder: Any, pieces: list[Any]) -> Any:
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [_lanes(builder, low, range(2 * low.type.count), high) for low, high in pairs]
    return pieces[0]
