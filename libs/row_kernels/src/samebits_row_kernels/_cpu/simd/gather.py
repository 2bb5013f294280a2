"""Packs scattered rows of bfloat16 into the right-hand matrix of `gemm`, 16 rows at a time.

The rows are given by their offsets from one pointer, in values. Those of the next 16 follow in the same table, and are
prefetched meanwhile: the processor cannot guess them.
"""

from typing import Any

from llvmlite import ir
from numba import types

from .gemm import BLOCK_WORDS, DEPTH_WORDS
from .memory import Bf16s, Floats, Longs, load_bf16, prefetch, store
from .vector import I32, I64, LANES, WORD_LANES, bits_of, inline, instruction

_HALF_LINE = ir.VectorType(I32, DEPTH_WORDS)


def _emit_transposed_block(builder: Any, block: Any, source: Any, offsets: Any) -> None:
    """Rows i and i + 8 share a vector. Both halves of 8 x 8 words are transposed, by swapping ever larger squares."""

    def half(index: int) -> Any:
        start = builder.gep(source, [builder.load(builder.gep(offsets, [I64(index)]))])
        return builder.load(builder.bitcast(start, _HALF_LINE.as_pointer()), align=2)

    whole = WORD_LANES(list(range(LANES)))
    lines = [builder.shuffle_vector(half(i), half(i + DEPTH_WORDS), whole) for i in range(DEPTH_WORDS)]
    for distance in (1, 2, 4):
        upper = [lane + LANES - distance if lane & distance else lane for lane in range(LANES)]
        masks = WORD_LANES(upper), WORD_LANES([lane + distance for lane in upper])
        for i in (i for i in range(DEPTH_WORDS) if not i & distance):
            lines[i], lines[i + distance] = [builder.shuffle_vector(lines[i], lines[i + distance], m) for m in masks]
    for i, line in enumerate(lines):
        builder.store(line, builder.bitcast(builder.gep(block, [I64(i * LANES)]), WORD_LANES.as_pointer()), align=4)


_transposed_block = instruction(types.void, _emit_transposed_block)


@inline
def gather_columns(strip: Floats, source: Bf16s, offsets: Longs, size: int) -> None:
    """Make 16 rows of `size` values the columns of a strip, as keys are."""
    for block in range(size // LANES):
        _transposed_block(strip + block * BLOCK_WORDS, source + block * LANES, offsets)
        for i in range(DEPTH_WORDS):  # A cache line holds two blocks of a row.
            prefetch(source + offsets[LANES + block % 2 * DEPTH_WORDS + i] + block * LANES)


@inline
def gather_depth(blocks: Floats, source: Bf16s, offsets: Longs, size: int) -> None:
    """Make 16 rows the depth of one block for each 16 of their values, as attention's values are."""
    for word in range(DEPTH_WORDS):
        even, odd = source + offsets[2 * word], source + offsets[2 * word + 1]
        for block in range(size // LANES):
            low, high = load_bf16(even + block * LANES), load_bf16(odd + block * LANES)
            store(blocks + block * BLOCK_WORDS + word * LANES, (bits_of(low) >> 16) ^ bits_of(high))
            prefetch(source + offsets[LANES + 2 * word + block % 2] + block * LANES)
