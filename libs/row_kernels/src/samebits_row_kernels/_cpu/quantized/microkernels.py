"""Emits the product of one block of some strips with some rows, which is added to their totals in memory.

A microkernel names the vectors that it needs of a block. They come straight from the packed block if there are few
rows, and otherwise from a buffer into which the block was unpacked once.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

from llvmlite import ir

from ..._quantized import BLOCK_INPUTS, QuantFormat
from ..simd import target
from ..simd.gemm import BF16_OPERAND_BLOCK, DEPTH_WORDS, PANEL, STRIPS, TILE_ROWS, dot_bf16, dot_fp32
from ..simd.vector import FLOAT_LANES, I32, LANES, WORD_LANES, emit_fma, emit_splat
from .activations import RECORD_WORDS, SCALE, STARTS, SUMS
from .dot import emit_pin, integer_dot, word_broadcaster
from .layout import BLOCK_WORDS
from .unpack import PackedBlock, emit_advance, emit_load

Vectors: TypeAlias = Callable[[Hashable], Any]
"""Emits the vector of that name, for one strip."""


class Microkernel(Protocol):
    strips: int
    rows: int
    """The most that it takes at once, so that their accumulators fit the registers."""
    row_words: int
    """The distance between two rows of the operand."""
    unpackers: dict[Hashable, Callable[[PackedBlock], Any]]

    def emit(self, builder: Any, rows: int, strips: Sequence[Vectors], operand: Any, totals: Any) -> None:
        """`totals` points into [rows][PANEL], at the first of these rows and strips."""


def microkernel(form: QuantFormat) -> Microkernel:
    return _Fp8() if form.fp8 else _Integer(form)


def _broadcast(builder: Any, kind: Any, operand: Any, word: int) -> Any:
    return emit_splat(builder, emit_load(builder, kind, operand, 4 * word))


def _total(builder: Any, totals: Any, r: int, strip: int) -> Any:
    return builder.bitcast(emit_advance(builder, totals, 4 * (r * PANEL + strip * LANES)), FLOAT_LANES.as_pointer())


class _Integer:
    row_words = RECORD_WORDS

    def __init__(self, form: QuantFormat) -> None:
        self._form, self._dot = form, (dot := integer_dot(form))
        self.strips = STRIPS if target.AVX512 else 1
        self.rows = 6 if dot.group == BLOCK_INPUTS and not dot.nibbles and not target.ARM else 3
        self._groups = range(0, BLOCK_INPUTS, dot.group)

        def digit(word: int, number: int, block: PackedBlock) -> Any:
            return dot.digits(block.builder, block.codes(word))[number]

        self.unpackers: dict[Hashable, Callable[[PackedBlock], Any]] = {
            key: functools.partial(digit, *key) for key in itertools.product(range(BLOCK_WORDS), range(dot.digit_count))
        }
        needed = {"scale": True, "min": bool(form.mins), "zero_point": form.zero_point is None}
        for name, first in itertools.product(filter(needed.get, needed), self._groups):
            self.unpackers[name, first] = functools.partial(getattr(PackedBlock, name), first_input=first)

    def emit(self, builder: Any, rows: int, strips: Sequence[Vectors], operand: Any, totals: Any) -> None:
        def broadcast(kind: Any, r: int, word: int) -> Any:
            return _broadcast(builder, kind, operand, r * RECORD_WORDS + word)

        dot, digits, places = (
            self._dot,
            range(self._dot.digit_count),
            list(itertools.product(range(rows), range(len(strips)))),
        )
        activations = word_broadcaster(builder, operand)
        scaled: dict[tuple[int, int], Any] = {}
        for number, first in enumerate(self._groups):
            starts = [broadcast(I32, r, STARTS + number) if dot.bias else WORD_LANES(0) for r in range(rows)]
            sums = {(r, strip, digit): starts[r] for r, strip in places for digit in digits}
            for word, digit in itertools.product(range(first // 4, (first + dot.group) // 4), digits):
                weights = [vectors((word, digit)) for vectors in strips]
                for r in range(rows):
                    x = activations(r * RECORD_WORDS, word)
                    for strip, w in enumerate(weights):
                        sums[r, strip, digit] = emit_pin(builder, dot.add(builder, sums[r, strip, digit], w, x))
            for strip, vectors in enumerate(strips):
                factors = {
                    name: vectors((name, first))
                    for name in ("scale", "min", "zero_point")
                    if (name, first) in self.unpackers
                }
                for r in range(rows):
                    exact = dot.total(builder, [sums[r, strip, digit] for digit in digits])
                    x_sum = broadcast(ir.FloatType(), r, SUMS + number)
                    value = self._scale(builder, exact, x_sum, factors, scaled.get((r, strip)))
                    scaled[r, strip] = value = emit_pin(builder, value)
                    if first == self._groups[-1]:
                        total = _total(builder, totals, r, strip)
                        x_scale = broadcast(ir.FloatType(), r, SCALE)
                        builder.store(emit_fma(builder, value, x_scale, builder.load(total, align=4)), total, align=4)

    def _scale(self, builder: Any, exact: Any, x_sum: Any, factors: dict[str, Any], before: Any) -> Any:
        if self._dot.remainder:  # This and the zero point are exact: all is in integers below 2**24.
            exact = emit_fma(builder, FLOAT_LANES(float(self._dot.remainder)), x_sum, exact)
        if "zero_point" in factors:
            exact = emit_fma(builder, builder.fneg(factors["zero_point"]), x_sum, exact)
        scale = factors["scale"]
        value = builder.fmul(exact, scale) if before is None else emit_fma(builder, exact, scale, before)
        return emit_fma(builder, builder.fneg(factors["min"]), x_sum, value) if "min" in factors else value


class _Fp8:
    """The sums of `simd.gemm` in bfloat16: pair by pair, the odd input first."""

    strips, rows = STRIPS if target.AVX512 else 1, 3 if target.ARM else 6
    row_words = BF16_OPERAND_BLOCK // TILE_ROWS

    def __init__(self) -> None:
        def pair(index: int, block: PackedBlock) -> Any:
            low, high = (block.builder.bitcast(block.weight(index + i), WORD_LANES) for i in (0, 1))
            return block.builder.or_(block.builder.lshr(low, WORD_LANES(16)), high)

        self.unpackers: dict[Hashable, Callable[[PackedBlock], Any]] = {
            index: functools.partial(pair, index)
            if target.BF16_DOT
            else functools.partial(PackedBlock.weight, index=index)
            for index in self._order()
        }

    def _order(self) -> list[int]:
        return list(range(0, BLOCK_INPUTS, 2)) if target.BF16_DOT else [index ^ 1 for index in range(BLOCK_INPUTS)]

    def emit(self, builder: Any, rows: int, strips: Sequence[Vectors], operand: Any, totals: Any) -> None:
        places = {(r, strip): _total(builder, totals, r, strip) for r in range(rows) for strip in range(len(strips))}
        add = dot_bf16 if target.BF16_DOT else dot_fp32
        sums = {key: builder.load(place, align=4) for key, place in places.items()}
        for index in self._order():
            half, within = divmod(index, 2 * DEPTH_WORDS)
            word = half * BF16_OPERAND_BLOCK + (within // 2 if target.BF16_DOT else within)
            weights = [vectors(index) for vectors in strips]
            for r in range(rows):
                x = _broadcast(builder, I32 if target.BF16_DOT else ir.FloatType(), operand, word + r * self.row_words)
                for strip, w in enumerate(weights):
                    sums[r, strip] = emit_pin(builder, add(builder, sums[r, strip], w, x))
        for key, place in places.items():
            builder.store(sums[key], place, align=4)
