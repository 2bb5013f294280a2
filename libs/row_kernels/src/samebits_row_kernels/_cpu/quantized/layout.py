"""Where a quantised matrix's codes and factors lie in memory, and the kernels that put them there.

As in `simd.gemm`, a vector holds one 32-bit word for each of a strip's 16 outputs, and a panel is four strips.
Unpacked, a block of 32 inputs is 8 such words, of four one-byte codes each. Packed, it is as many words as a code has
bits. FP8 needs no packing, and a block of it is [input][output].

The codes are [strip][panel][block][packed word][output]. Each factor follows as [panel][group][output], in the file's
own type. A thread that goes through the panels thus reads a few sequential streams, which is faster than reading one.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
from numba import types

from ..._quantized import BLOCK_INPUTS, QuantFormat, group_count
from ..runtime.kernel import Kernel
from ..simd.gemm import PANEL, STRIPS
from ..simd.memory import CACHE_LINE, ByteRows, Bytes, Floats, Longs, as_bf16, as_ints, row
from ..simd.vector import I32, I64, LANES, inline, instruction

BLOCK_WORDS = BLOCK_INPUTS // 4


class BitField(NamedTuple):
    """`width` bits of each code of an unpacked word, from bit `shift` on, and their place in a packed word's bytes."""

    shift: int
    width: int
    packed_word: int
    packed_shift: int

    @property
    def mask(self) -> int:
        return (((1 << self.width) - 1) << self.shift) * 0x01010101


@functools.cache
def bit_fields(bits: int) -> list[list[BitField]]:
    """For each unpacked word. Most codes are stored whole, which is the cheapest to unpack; the rest fill the gaps."""
    whole = 8 // bits
    words = [[BitField(0, bits, word, number * bits)] for word in range(bits) for number in range(whole)]
    gaps = itertools.product(range(bits), range(whole * bits, 8))
    while len(words) < BLOCK_WORDS:
        fields: list[BitField] = []
        for word, places in itertools.groupby(itertools.islice(gaps, bits), lambda gap: gap[0]):
            shifts = [shift for _, shift in places]
            fields.append(BitField(sum(field.width for field in fields), len(shifts), word, shifts[0]))
        words.append(fields)
    return words


def emit_shift_left(builder: Any, words: Any, distance: int) -> Any:
    """A negative distance shifts right."""
    return (builder.shl if distance > 0 else builder.lshr)(words, words.type(abs(distance)))


def block_count(inputs: int) -> int:
    return group_count(inputs, BLOCK_INPUTS)


def panel_bytes(form: QuantFormat, inputs: int) -> list[int]:
    """The size of one panel's part of each stream."""
    padded = block_count(inputs) * BLOCK_INPUTS
    factors = (group_count(padded, group) * PANEL * dtype.itemsize for dtype, group in form.factors)
    return [*[padded * LANES * form.bits // 8] * STRIPS, *factors]


def for_each_format(make: Callable[[QuantFormat], Callable[..., int]]) -> Callable[[QuantFormat], Kernel]:
    """A decorator for a function that writes a kernel's body for one format."""

    @functools.cache
    def kernel(form: QuantFormat) -> Kernel:
        digest = hashlib.sha256(repr(form).encode()).hexdigest()[:16]
        return Kernel(make(form), f"{make.__name__}_{form.bits}_bits_{digest}")

    return lambda form: kernel(attrs.evolve(form, reordered=False) if form.reordered else form)


@inline
def panel_start(memory: Bytes, streams: Longs, stream: int, panel: int) -> Bytes:
    """A stream is a strip's codes or, after those, a factor. `streams` has each one's offset and its `panel_bytes`."""
    return memory + (streams[2 * stream] + panel * streams[2 * stream + 1])


@inline
def column_for(first: int, r: int, gated: int) -> int:
    """The output that row r of a matrix becomes. A gated weight leaves every other strip to its second matrix."""
    return first + r + gated * (r // LANES * LANES)


def _emit_pack_block(bits: int, builder: Any, source: Any, target: Any) -> None:
    source, packed = builder.bitcast(source, I32.as_pointer()), [I32(0)] * bits
    for number, fields in enumerate(bit_fields(bits)):
        codes = builder.load(builder.gep(source, [I64(number)]), align=1)
        for field in fields:
            moved = emit_shift_left(builder, builder.and_(codes, I32(field.mask)), field.packed_shift - field.shift)
            packed[field.packed_word] = builder.or_(packed[field.packed_word], moved)
    for number, word in enumerate(packed):
        builder.store(word, builder.gep(target, [I64(number * LANES)]))


@functools.cache
def pack_codes(bits: int, fp8: bool) -> Kernel:
    pack_block = instruction(types.void, functools.partial(_emit_pack_block, bits))

    def pack(
        task: int, scratch: Floats, source: ByteRows, rows: int, first: int, gated: int, memory: Bytes, streams: Longs
    ) -> int:
        block_bytes = bits * CACHE_LINE
        for r in range(task * PANEL, min(rows, (task + 1) * PANEL)):
            column = column_for(first, r, gated)
            start, lane = panel_start(memory, streams, column // LANES % STRIPS, column // PANEL), column % LANES
            for block in range(streams[1] // block_bytes):
                codes = row(source, r) + block * BLOCK_INPUTS
                target = start + block * block_bytes
                if fp8:
                    for i in range(BLOCK_INPUTS):
                        target[i * LANES + lane] = codes[i]
                else:
                    pack_block(codes, as_ints(target) + lane)
        return 0

    return Kernel(pack, "pack_fp8" if fp8 else f"pack_{bits}_bits")


@Kernel
def pack_factor(
    task: int,
    scratch: Floats,
    source: ByteRows,
    rows: int,
    first: int,
    gated: int,
    groups: int,
    size: int,
    memory: Bytes,
    streams: Longs,
    stream: int,
) -> int:
    """`size` is that of one value, in bytes."""
    for r in range(task * PANEL, min(rows, (task + 1) * PANEL)):
        column = column_for(first, r, gated)
        values, target = row(source, r), panel_start(memory, streams, stream, column // PANEL) + column % PANEL * size
        for group in range(groups):
            if size == 1:
                target[group * PANEL] = values[group]
            elif size == 2:
                as_bf16(target)[group * PANEL] = as_bf16(values)[group]
            else:
                as_ints(target)[group * PANEL] = as_ints(values)[group]
    return 0
