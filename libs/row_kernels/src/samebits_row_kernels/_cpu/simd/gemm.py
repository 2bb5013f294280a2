"""The GEMM microkernel: one register tile of a matrix product. Linear layers and attention share it.

In bfloat16 each output is a single chain of FP32 additions along K, here called the depth: pair by pair in ascending
order, the odd element of a pair first, with one rounding for each product. In int8 the sums are exact. Lanes and
registers hold different outputs, never parts of one sum, so the tile's shape changes no bit.

The right-hand matrix (weights, keys or values) is packed in 32-bit words of two bfloat16 or four uint8:

- a *block* is [8 words of depth][16 columns];
- a *strip* is all the blocks of 16 columns;
- a *panel* is four strips, the width of a tile.

The left-hand matrix (activations) is packed into an *operand* of [blocks][TILE_ROWS][a block's depth]. On a processor
with no dot-product instruction it holds FP32 or int16, which saves widening the values in the inner loop.
"""

import functools
from collections.abc import Callable
from typing import Any

import attrs
from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import target
from .arm import emit_sdot
from .memory import CACHE_LINE, Floats, as_bf16, emit_prefetch, store, store_bf16
from .vector import (
    FLOAT_LANES,
    I32,
    I64,
    LANES,
    WORD_LANES,
    Vector,
    emit_call,
    emit_fma,
    emit_splat,
    inline,
    instruction,
)

DEPTH_WORDS = 8
BLOCK_WORDS = DEPTH_WORDS * LANES
BLOCK_BYTES = 4 * BLOCK_WORDS
STRIPS = 4
PANEL = STRIPS * LANES
TILE_ROWS = 12 if target.AVX512 else 6
_ACCUMULATORS = 24 if target.AVX512 else 6
_PREFETCH_BLOCKS = 6

_BYTE_DOT = target.INT8_DOT or target.ARM
_BF16_ROW = DEPTH_WORDS if target.BF16_DOT else 2 * DEPTH_WORDS
_INT8_ROW = DEPTH_WORDS if _BYTE_DOT else 2 * DEPTH_WORDS
BF16_OPERAND_BLOCK, INT8_OPERAND_BLOCK = TILE_ROWS * _BF16_ROW, TILE_ROWS * _INT8_ROW
"""The size of an operand's block, in 32-bit words."""


@inline
def store_bf16_operand(operand: Floats, row: int, block: int, rounded: Vector) -> None:
    place = operand + (block * BF16_OPERAND_BLOCK + row * _BF16_ROW)
    if target.BF16_DOT:
        store_bf16(as_bf16(place), rounded)
    else:
        store(place, rounded)


@inline
def store_int8_operand(operand: Floats, row: int, depth: int, words: Vector) -> None:
    """Store one row's 16 quantised values from `depth` on."""
    block, half = divmod(depth // LANES, 2)
    _store_narrowed(operand + (block * INT8_OPERAND_BLOCK + row * _INT8_ROW + half * _INT8_ROW // 2), words)


def _emit_store_narrowed(builder: Any, place: Any, words: Any) -> None:
    if not _BYTE_DOT:  # One word multiplies the even bytes of a weight's word, and the next the odd bytes.
        words = builder.shuffle_vector(
            words, words, WORD_LANES([i + j for i in range(0, LANES, 4) for j in (0, 2, 1, 3)])
        )
    narrow = builder.trunc(words, ir.VectorType(ir.IntType(8 if _BYTE_DOT else 16), LANES))
    builder.store(narrow, builder.bitcast(place, narrow.type.as_pointer()), align=4)


_store_narrowed = instruction(types.void, _emit_store_narrowed)


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _by_halves(builder: Any, name: str, *vectors: Any) -> Any:
    """Apply a 256-bit instruction with 32-bit results to each half of 512-bit vectors."""
    count, half = vectors[0].type.count, ir.VectorType(I32, LANES // 2)
    results = []
    for first in (0, count // 2):
        lanes = ir.VectorType(I32, count // 2)(list(range(first, first + count // 2)))
        results.append(emit_call(builder, name, half, *(builder.shuffle_vector(x, x, lanes) for x in vectors)))
    return builder.shuffle_vector(*results, WORD_LANES(list(range(LANES))))


def dot_bf16(builder: Any, accumulator: Any, w: Any, x: Any) -> Any:
    halves = (builder.bitcast(words, ir.VectorType(_BFloat(), 2 * LANES)) for words in (w, x))
    return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOAT_LANES, accumulator, *halves)


def dot_fp32(builder: Any, accumulator: Any, w: Any, x: Any) -> Any:
    return emit_fma(builder, builder.bitcast(w, FLOAT_LANES), builder.bitcast(x, FLOAT_LANES), accumulator)


def _dot_int8(builder: Any, accumulator: Any, w: Any, x: Any) -> Any:
    if target.ARM:  # Both sides are signed: flipping each byte's top bit takes the zero point off the weights.
        return emit_sdot(builder, accumulator, builder.xor(w, WORD_LANES(0x80808080)), x)
    if target.AVX512:
        return emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", WORD_LANES, accumulator, w, x)
    return _by_halves(builder, "llvm.x86.avx512.vpdpbusd.256", accumulator, w, x)


def _dot_int16(builder: Any, accumulator: Any, w: Any, x: Any) -> Any:
    w, x = (builder.bitcast(words, ir.VectorType(ir.IntType(16), 2 * LANES)) for words in (w, x))
    if target.AVX512:
        return builder.add(accumulator, emit_call(builder, "llvm.x86.avx512.pmaddw.d.512", WORD_LANES, w, x))
    if target.AVX2:
        return builder.add(accumulator, _by_halves(builder, "llvm.x86.avx2.pmadd.wd", w, x))
    for first in (0, 1):
        lanes = WORD_LANES(list(range(first, 2 * LANES, 2)))
        accumulator = builder.add(
            accumulator, builder.mul(*(builder.sext(builder.shuffle_vector(v, v, lanes), WORD_LANES) for v in (w, x)))
        )
    return accumulator


@attrs.frozen
class _Dot:
    """How one word of depth is multiplied and added to an accumulator on this processor."""

    add: Callable[..., Any]
    parts: tuple[tuple[int, int, int], ...] = ((0, 0, -1),)
    """For each instruction: which word of the operand, and the left shift and mask that extract its weights."""


_BF16 = _Dot(dot_bf16) if target.BF16_DOT else _Dot(dot_fp32, ((1, 0, -0x10000), (0, 16, -1)))
_INT8 = _Dot(_dot_int8) if _BYTE_DOT else _Dot(_dot_int16, ((0, 0, 0x00FF00FF), (1, -8, 0x00FF00FF)))


def _accumulate(
    builder: Any,
    dot: _Dot,
    accumulators: list[list[Any]],
    left: Any,
    strips: list[Any],
    block_offsets: Any,
    blocks: Any,
) -> None:
    row_words = DEPTH_WORDS * len(dot.parts)
    with cgutils.for_range(builder, blocks) as block:
        offset = builder.load(builder.gep(block_offsets, [block.index]))
        rights = [builder.inttoptr(builder.add(strip, offset), WORD_LANES.as_pointer()) for strip in strips]
        lefts = builder.gep(left, [builder.mul(block.index, I64(TILE_ROWS * row_words))])
        with cgutils.for_range(builder, I64(DEPTH_WORDS)) as depth:
            lines = [builder.gep(right, [depth.index]) for right in rights]
            for line in lines:
                emit_prefetch(builder, builder.gep(line, [I64(_PREFETCH_BLOCKS * BLOCK_BYTES // CACHE_LINE)]))
            words = builder.gep(lefts, [builder.mul(depth.index, I64(len(dot.parts)))])
            for word, shift, mask in dot.parts:
                if len(dot.parts) > 1:  # Make LLVM reload the weights: no registers are free to hold them.
                    builder.fence("seq_cst", "singlethread")
                move, distance = builder.shl if shift > 0 else builder.lshr, WORD_LANES(abs(shift))
                weights = [
                    builder.and_(move(builder.load(line, align=4), distance), WORD_LANES(mask)) for line in lines
                ]
                for r, row in enumerate(accumulators):
                    x = emit_splat(builder, builder.load(builder.gep(words, [I64(r * row_words + word)])))
                    for accumulator, w in zip(row, weights, strict=True):
                        builder.store(dot.add(builder, builder.load(accumulator), w, x), accumulator)
            loop_end = builder.block
        if target.ARM:  # Unrolled, the loop has its loads moved to the front, and runs out of registers.
            _forbid_unrolling(builder.module, loop_end.terminator)


def _forbid_unrolling(module: Any, back_edge: Any) -> None:
    loop = ir.MDValue(module, [module.add_metadata(["llvm.loop.unroll.disable"])], str(len(module.metadata)))
    loop.operands = loop, *loop.operands  # LLVM identifies a loop by a node that refers to itself.
    back_edge.set_metadata("llvm.loop", loop)


def _emit_tile(
    builder: Any,
    rows: int,
    out: Any,
    stride: Any,
    left: Any,
    strip_addresses: Any,
    block_offsets: Any,
    blocks: Any,
    factors: Any = None,
    *,
    count: int,
) -> None:
    # Arm's instructions cannot read memory, so each strip's weights take as many registers as a row's accumulators.
    widest = next(width for width in (4, 2, 1) if (rows + target.ARM) * width <= _ACCUMULATORS + target.ARM)
    width = min(widest, count)

    def factor(index: int) -> Any:
        return emit_splat(builder, builder.load(builder.gep(factors, [I64(index)])))

    def first_sum(r: int) -> Any:
        if not factors:
            return FLOAT_LANES(None)
        return WORD_LANES(None) if target.ARM else builder.bitcast(factor(2 * r + 1), WORD_LANES)

    with cgutils.for_range(builder, I64(count // width)) as group:
        numbers = [builder.add(builder.mul(group.index, I64(width)), I64(j)) for j in range(width)]
        strips = [builder.load(builder.gep(strip_addresses, [number])) for number in numbers]
        accumulators = [
            [cgutils.alloca_once_value(builder, start) for _ in strips] for start in map(first_sum, range(rows))
        ]
        words = builder.bitcast(left, I32.as_pointer())
        _accumulate(builder, _INT8 if factors else _BF16, accumulators, words, strips, block_offsets, blocks)
        for r, row in enumerate(accumulators):
            for number, accumulator in zip(numbers, row, strict=True):
                place = builder.gep(out, [builder.add(builder.mul(stride, I64(r)), builder.mul(number, I64(LANES)))])
                place, value = builder.bitcast(place, FLOAT_LANES.as_pointer()), builder.load(accumulator)
                if factors:
                    value = emit_fma(
                        builder, builder.sitofp(value, FLOAT_LANES), factor(2 * r), builder.load(place, align=4)
                    )
                builder.store(value, place, align=4)


def _emit_tiles(strips: int, builder: Any, rows: Any, *arguments: Any) -> None:
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for count in range(1, TILE_ROWS + 1):
        case = builder.append_basic_block()
        switch.add_case(I64(count), case)
        builder.position_at_end(case)
        _emit_tile(builder, count, *arguments, count=strips)
        builder.branch(done)
    builder.position_at_end(done)


gemm_tile = instruction(types.void, functools.partial(_emit_tiles, STRIPS))
"""gemm_tile(rows, out, out_stride, operand, strip_addresses, block_offsets, blocks) writes [rows][PANEL] FP32 sums.

Block b of strip j is at strip_addresses[j] + block_offsets[b], so the right-hand matrix may be scattered over pages.

Both matrices are bfloat16, or int8 if there is one more argument, `factors`. Row r's sums then start from the integer
factors[2r + 1], the zero-point correction, and are multiplied by the scale factors[2r] and added to `out`. Arm's
dot product needs no correction.
"""
gemm_strip = instruction(types.void, functools.partial(_emit_tiles, 1))
"""`gemm_tile` for one strip, which gives [rows][LANES] sums."""
