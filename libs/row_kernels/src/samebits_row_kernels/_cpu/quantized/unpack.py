"""Emits the code that reads one block of a strip: its codes, and its groups' scales, mins and zero points."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import attrs
import torch
from llvmlite import ir

from ..._quantized import BLOCK_INPUTS, QuantFormat, group_count
from ..simd.gemm import PANEL, STRIPS
from ..simd.memory import CACHE_LINE, emit_prefetch
from ..simd.vector import FLOAT_LANES, I64, LANES, WORD_LANES
from .dot import emit_look_up, emit_widen_half, unsigned_table
from .layout import bit_fields, emit_shift_left

_BYTE = ir.IntType(8)
_SHORT_LANES = ir.VectorType(ir.IntType(16), LANES)
_E4M3_TO_HALF = 256.0  # An E4M3 value's bits, moved into a float16, stand for a value that is this much smaller.


def emit_load(builder: Any, kind: Any, start: Any, offset: Any) -> Any:
    """Load a value from `offset` bytes after a pointer."""
    return builder.load(builder.bitcast(emit_advance(builder, start, offset), kind.as_pointer()), align=4)


def emit_advance(builder: Any, start: Any, offset: Any) -> Any:
    offset = I64(offset) if isinstance(offset, int) else offset
    return builder.gep(builder.bitcast(start, _BYTE.as_pointer()), [offset])


def emit_index(builder: Any, start: Any, *steps: tuple[Any, int]) -> Any:
    """A pointer, moved on by each (count, bytes)."""
    for count, size in steps:
        start = emit_advance(builder, start, builder.mul(count, I64(size)))
    return start


@attrs.frozen
class Panel:
    """Pointers into each stream of a matrix, as `layout.panel_start` gives them."""

    codes: Any
    strip_stride: Any
    factors: Sequence[Any]

    @classmethod
    def emit(cls, builder: Any, form: QuantFormat, memory: Any, streams: Any, number: Any) -> Self:
        def start(stream: int) -> Any:
            first, size = (emit_load(builder, I64, streams, 8 * word) for word in (2 * stream, 2 * stream + 1))
            return emit_advance(builder, memory, builder.add(first, builder.mul(number, size)))

        factors = [start(STRIPS + factor) for factor in range(len(form.factors))]
        return cls(start(0), emit_load(builder, I64, streams, 16), factors)


@attrs.frozen
class PackedBlock:
    """Its methods emit loads where they are called, and return a vector with a lane for each of the strip's outputs."""

    builder: Any
    form: QuantFormat
    panel: Panel
    strip: Any
    number: Any

    def codes(self, word: int) -> Any:
        """Four unsigned bytes in each lane, after the table if there is one."""
        builder, (table, _) = self.builder, unsigned_table(self.form)
        fields = []
        for field in bit_fields(self.form.bits)[word]:
            packed = emit_load(builder, WORD_LANES, self._start(), field.packed_word * CACHE_LINE)
            moved = emit_shift_left(builder, packed, field.shift - field.packed_shift)
            fields.append(builder.and_(moved, WORD_LANES(field.mask)))
        codes = functools.reduce(builder.or_, fields)
        return emit_look_up(builder, table, codes) if table else codes

    def scale(self, first_input: int) -> Any:
        product = self._product(range(len(self.form.scales)), first_input)
        return self.builder.fmul(product, FLOAT_LANES(float(self.form.unit)))

    def min(self, first_input: int) -> Any:
        return self._product(range(len(self.form.scales), len(self.form.scales) + len(self.form.mins)), first_input)

    def zero_point(self, first_input: int) -> Any:
        return self._factor(len(self.form.factors) - 1, first_input)

    def weight(self, index: int) -> Any:
        """One input's weights in FP32. Those of FP8 are rounded to bfloat16."""
        builder, form = self.builder, self.form
        if form.fp8:
            codes = emit_load(builder, ir.VectorType(_BYTE, LANES), self._start(), index * LANES)
            value = builder.fmul(self._small_e4m3(codes), builder.fmul(self.scale(index), FLOAT_LANES(_E4M3_TO_HALF)))
            spread = builder.fmul(value, FLOAT_LANES(2.0**16 + 1))  # Veltkamp's split rounds to nearest, ties to even.
            return builder.fsub(spread, builder.fsub(spread, value))
        code = builder.and_(builder.lshr(self.codes(index // 4), WORD_LANES(8 * (index % 4))), WORD_LANES(0xFF))
        zero = self.zero_point(index) if form.zero_point is None else FLOAT_LANES(float(unsigned_table(form)[1]))
        value = builder.fmul(builder.fsub(builder.sitofp(code, FLOAT_LANES), zero), self.scale(index))
        return builder.fsub(value, self.min(index)) if form.mins else value

    def prefetch_codes(self, blocks_ahead: int) -> None:
        for line in range(self.form.bits):
            offset = (blocks_ahead * self.form.bits + line) * CACHE_LINE
            emit_prefetch(self.builder, emit_advance(self.builder, self._start(), offset))

    def prefetch_factors(self, blocks_ahead: int) -> None:
        """Those of all strips, if this is the first."""
        for number, (dtype, group) in enumerate(self.form.factors):
            ahead = group_count(blocks_ahead * BLOCK_INPUTS, group)
            for line in range(group_count(BLOCK_INPUTS, group) * dtype.itemsize):
                offset = ahead * PANEL * dtype.itemsize + line * CACHE_LINE
                emit_prefetch(self.builder, emit_advance(self.builder, self._factor_start(number, 0), offset))

    def _start(self) -> Any:
        strip = emit_advance(self.builder, self.panel.codes, self.builder.mul(self.strip, self.panel.strip_stride))
        return emit_index(self.builder, strip, (self.number, self.form.bits * CACHE_LINE))

    def _product(self, numbers: range, first_input: int) -> Any:
        return functools.reduce(self.builder.fmul, (self._factor(number, first_input) for number in numbers))

    def _factor_start(self, number: int, first_input: int) -> Any:
        builder, (dtype, group) = self.builder, self.form.factors[number]
        if group == BLOCK_INPUTS // 2:
            index = builder.add(builder.mul(self.number, I64(2)), I64(first_input // group))
        else:
            index = builder.udiv(self.number, I64(group // BLOCK_INPUTS)) if group else I64(0)
        steps = (index, PANEL * dtype.itemsize), (self.strip, LANES * dtype.itemsize)
        return emit_index(builder, self.panel.factors[number], *steps)

    def _factor(self, number: int, first_input: int) -> Any:
        dtype, _ = self.form.factors[number]
        kind = ir.VectorType(ir.IntType(8 * dtype.itemsize), LANES)
        return self._widen(emit_load(self.builder, kind, self._factor_start(number, first_input), 0), dtype)

    def _widen(self, bits: Any, dtype: torch.dtype) -> Any:
        builder = self.builder
        match dtype:
            case torch.int8 | torch.uint8:
                return builder.sitofp(
                    (builder.sext if dtype.is_signed else builder.zext)(bits, WORD_LANES), FLOAT_LANES
                )
            case torch.float16:
                return emit_widen_half(builder, bits)
            case torch.float8_e4m3fn:
                return builder.fmul(self._small_e4m3(bits), FLOAT_LANES(_E4M3_TO_HALF))
            case torch.bfloat16:
                bits = builder.shl(builder.zext(bits, WORD_LANES), WORD_LANES(16))
            case torch.float8_e8m0fnu:  # An exponent alone. The lowest is subnormal in FP32.
                bits = builder.shl(builder.zext(bits, WORD_LANES), WORD_LANES(23))
                bits = builder.select(builder.icmp_unsigned("==", bits, WORD_LANES(0)), WORD_LANES(1 << 22), bits)
        return builder.bitcast(bits, FLOAT_LANES)

    def _small_e4m3(self, codes: Any) -> Any:
        moved = self.builder.shl(self.builder.sext(codes, _SHORT_LANES), _SHORT_LANES(7))
        return emit_widen_half(self.builder, self.builder.and_(moved, _SHORT_LANES(0xBF80)))
