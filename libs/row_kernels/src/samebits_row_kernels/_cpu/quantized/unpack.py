"""Emits the code that reads one block of a strip: its codes, and its groups' scales, mins and zero points."""

import functools
from typing import Any

import attrs
import torch
from llvmlite import ir

from ..._quantized import BLOCK_INPUTS, QuantFormat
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


@attrs.frozen
class PackedBlock:
    """Its methods emit loads where they are called, and return a vector with a lane for each of the strip's outputs."""

    builder: Any
    form: QuantFormat
    strip_codes: Any
    strip_factors: Any
    blocks: Any
    """In the whole strip."""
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

    def prefetch(self, blocks_ahead: int, factor_bytes: Any) -> None:
        """Fetch a later block's codes, and this block's share of the next strip's factors."""
        builder, bits = self.builder, self.form.bits
        for line in range(bits):
            emit_prefetch(builder, emit_advance(builder, self._start(), (blocks_ahead * bits + line) * CACHE_LINE))
        share = round((self.form.bits_per_weight() - bits) * CACHE_LINE + 0.5) + 2  # With those of the whole row.
        place = builder.add(factor_bytes, builder.mul(self.number, I64(share)))
        for offset in range(0, share, CACHE_LINE):
            emit_prefetch(builder, emit_advance(builder, self.strip_factors, builder.add(place, I64(offset))))

    def _start(self) -> Any:
        return emit_advance(
            self.builder, self.strip_codes, self.builder.mul(self.number, I64(self.form.bits * CACHE_LINE))
        )

    def _product(self, numbers: range, first_input: int) -> Any:
        return functools.reduce(self.builder.fmul, (self._factor(number, first_input) for number in numbers))

    def _factor(self, number: int, first_input: int) -> Any:
        builder, factors = self.builder, self.form.factors

        def groups_before(blocks: Any, group: int, rounding: int) -> Any:
            if group == BLOCK_INPUTS // 2:
                return builder.add(blocks, blocks)
            size = group // BLOCK_INPUTS
            return builder.udiv(builder.add(blocks, I64(rounding * (size - 1))), I64(size)) if size else I64(rounding)

        offset = I64(0)
        for dtype, group in factors[:number]:
            offset = builder.add(offset, builder.mul(groups_before(self.blocks, group, 1), I64(LANES * dtype.itemsize)))
        dtype, group = factors[number]
        index = builder.add(groups_before(self.number, group, 0), I64(first_input // group if group else 0))
        offset = builder.add(offset, builder.mul(index, I64(LANES * dtype.itemsize)))
        bits = emit_load(builder, ir.VectorType(ir.IntType(8 * dtype.itemsize), LANES), self.strip_factors, offset)
        return self._widen(bits, dtype)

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
