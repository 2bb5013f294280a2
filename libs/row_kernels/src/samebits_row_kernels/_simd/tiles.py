"""The one matrix product, which linear layers and attention share.

Each output is one chain of FP32 additions over its bfloat16 products: pair by pair in rising order, the odd element
of a pair first, with one rounding for each. Lanes and registers go across outputs, so the tile's shape changes no bit.

The left side is an *operand*: [blocks][TILE_ROWS][16] values. The right side is made of *blocks* of 16 x 16 values,
laid out as [8 pairs of depth][16 columns][2]. A *strip* is a column of blocks, and a *panel* is four strips.
"""

from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import target
from .memory import CACHE_LINE, Floats, Halves, as_halves, fetch, store, store_halves
from .vector import I32, I64, LANES, Vector, call, fused, inline, instruction, spread

BLOCK = LANES * LANES
BLOCK_BYTES = 2 * BLOCK
STRIPS = 4
PANEL = STRIPS * LANES
TILE_ROWS = 12 if target.AVX512 else 6
_ACCUMULATORS = 24 if target.AVX512 else 6

# Without a bf16 instruction, operands hold their rounded values as FP32, which saves widening them in the inner loop.
OPERAND_DTYPE = torch.bfloat16 if target.BF16_DOT else torch.float32
Operand: TypeAlias = Halves if target.BF16_DOT else Floats  # type: ignore[valid-type]
OPERAND_BLOCK = TILE_ROWS * LANES
_store_values = store_halves if target.BF16_DOT else store
as_operand = as_halves if target.BF16_DOT else inline(lambda pointer: pointer)

_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
_PREFETCH_BLOCKS = 2


@inline
def store_operand(operand: Operand, row: int, block: int, rounded: Vector) -> None:
    _store_values(operand + (block * OPERAND_BLOCK + row * LANES), rounded)


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _add_pair_bf16(builder: Any, totals: list[list[Any]], left: Any, right: list[Any]) -> None:
    halves = ir.VectorType(_BFloat(), 2 * LANES)
    for r, row in enumerate(totals):
        pair = builder.load(builder.bitcast(builder.gep(left, [I64(r * LANES)]), I32.as_pointer()))
        x = builder.bitcast(spread(builder, pair), halves)
        for total, w in zip(row, right, strict=True):
            arguments = builder.load(total), builder.bitcast(w, halves), x
            builder.store(call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, *arguments), total)


def _add_pair_fma(builder: Any, totals: list[list[Any]], left: Any, right: list[Any]) -> None:
    for half, widen, constant in ((1, builder.and_, -(2**16)), (0, builder.shl, 16)):
        widened = [builder.bitcast(widen(w, _WORDS([constant] * LANES)), _FLOATS) for w in right]
        for r, row in enumerate(totals):
            x = spread(builder, builder.load(builder.gep(left, [I64(r * LANES + half)])))
            for total, w in zip(row, widened, strict=True):
                builder.store(fused(builder, w, x, builder.load(total)), total)


def _emit_tile(builder: Any, rows: int, out: Any, stride: Any, left: Any, across: Any, along: Any, blocks: Any) -> None:
    add_pair = _add_pair_bf16 if target.BF16_DOT else _add_pair_fma
    width = next(width for width in (4, 2, 1) if rows * width <= _ACCUMULATORS)
    with cgutils.for_range(builder, I64(STRIPS // width)) as group:
        numbers = [builder.add(builder.mul(group.index, I64(width)), I64(j)) for j in range(width)]
        strips = [builder.load(builder.gep(across, [number])) for number in numbers]
        totals = [[cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in strips] for _ in range(rows)]
        with cgutils.for_range(builder, blocks) as block:
            offset = builder.load(builder.gep(along, [block.index]))
            rights = [builder.inttoptr(builder.add(strip, offset), _WORDS.as_pointer()) for strip in strips]
            lefts = builder.gep(left, [builder.mul(block.index, I64(OPERAND_BLOCK))])
            with cgutils.for_range(builder, I64(LANES // 2)) as pair:
                lines = [builder.gep(right, [pair.index]) for right in rights]
                for line in lines:
                    fetch(builder, builder.gep(line, [I64(_PREFETCH_BLOCKS * BLOCK_BYTES // CACHE_LINE)]))
                pairs = builder.gep(lefts, [builder.mul(pair.index, I64(2))])
                add_pair(builder, totals, pairs, [builder.load(line, align=4) for line in lines])
        for r, row in enumerate(totals):
            for number, total in zip(numbers, row, strict=True):
                place = builder.gep(out, [builder.add(builder.mul(stride, I64(r)), builder.mul(number, I64(LANES)))])
                builder.store(builder.load(total), builder.bitcast(place, _FLOATS.as_pointer()), align=4)


def _emit_tiles(builder: Any, rows: Any, *arguments: Any) -> None:
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for count in range(1, TILE_ROWS + 1):
        case = builder.append_basic_block()
        switch.add_case(I64(count), case)
        builder.position_at_end(case)
        _emit_tile(builder, count, *arguments)
        builder.branch(done)
    builder.position_at_end(done)


multiply = instruction(types.void, _emit_tiles)
"""multiply(rows, out, out_stride, operand, across, along, blocks) writes [rows][PANEL] products.

Block b of strip j is at the address across[j] + along[b], so the right side may be scattered over pages.
"""
