"""The product of one panel of a quantised weight with a block of rows, and the lookup of one row of the weight.

With few rows the product is bound by memory, and codes are unpacked in registers. With more, a chunk of the panel is
unpacked into the L1 cache once, and multiplied by all the rows.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import attrs
from numba import types
from numba.core import cgutils

from ..._quantized import BLOCK_INPUTS, QuantFormat
from ..runtime.kernel import call_kernel
from ..simd.gemm import PANEL, STRIPS, TILE_ROWS
from ..simd.memory import (
    CACHE_LINE,
    Bytes,
    FloatRows,
    Floats,
    Ints,
    Longs,
    address,
    as_longs,
    emit_prefetch,
    row,
    store,
)
from ..simd.vector import I64, LANES, emit_call, inline, instruction, zeros
from .activations import operand_block_words
from .layout import for_each_format
from .microkernels import microkernel
from .unpack import PackedBlock, Panel, emit_advance, emit_index, emit_load

MOST_ROWS = 528
"""In one call of `multiply_panel`, whose products are [rows][PANEL] at the start of its scratch memory."""

_UNPACKED = MOST_ROWS * PANEL
_CHUNK_BYTES = 20 << 10
_ARGUMENTS = _UNPACKED + _CHUNK_BYTES // 4
_FEW_ROWS = 4
_UNROLLED_ROWS = 2
_PREFETCH_BYTES = 4096


@inline
def multiply_panel(
    rows: int, scratch: Floats, operand: Floats, panel: int, kernel: int, memory: Bytes, streams: Longs
) -> None:
    """`kernel` is the format's `multiply`."""
    arguments = as_longs(scratch + _ARGUMENTS)
    arguments[0], arguments[1], arguments[2], arguments[3] = address(operand), panel, address(memory), address(streams)
    call_kernel(kernel, rows, scratch, arguments)


@for_each_format
def multiply(form: QuantFormat) -> Callable[..., int]:
    def emit(builder: Any, rows: Any, scratch: Any, operand: Any, blocks: Any, *panel: Any) -> None:
        _Product(builder, form, rows, scratch, operand, blocks, Panel.emit(builder, form, *panel)).emit()

    product, block_bytes = instruction(types.void, emit), form.bits * CACHE_LINE

    def body(rows: int, scratch: Floats, operand: Floats, panel: int, memory: Bytes, streams: Longs) -> int:
        for i in range(0, rows * PANEL, LANES):
            store(scratch + i, zeros())
        product(rows, scratch, operand, streams[1] // block_bytes, memory, streams, panel)
        return 0

    return body


@attrs.frozen
class _Product:
    builder: Any
    form: QuantFormat
    rows: Any
    scratch: Any
    operand: Any
    blocks: Any
    panel: Panel

    def emit(self) -> None:
        with self.builder.if_else(self.builder.icmp_signed("<=", self.rows, I64(_FEW_ROWS))) as (few, many):
            with few:
                self._for_each_count(self.rows, _FEW_ROWS, self._from_packed)
            with many:
                self._from_unpacked()

    def _from_packed(self, rows: int) -> None:
        builder, kernel = self.builder, microkernel(self.form)
        ahead = -(-_PREFETCH_BYTES // (STRIPS * self.form.bits * CACHE_LINE))
        block_bytes = 4 * operand_block_words(self.form)
        with self._loop(self.blocks) as block:
            self._block(I64(0), block).prefetch_factors(2 * ahead)
            operand = emit_index(builder, self.operand, (block, block_bytes))
            for line in range(0, 4 * rows * kernel.row_words + CACHE_LINE, CACHE_LINE):  # Another core wrote these.
                emit_prefetch(builder, emit_advance(builder, operand, ahead * block_bytes + line))

            def some_strips(first: Any) -> None:
                packed = [self._block(builder.add(first, I64(j)), block) for j in range(kernel.strips)]
                for each in packed:
                    each.prefetch_codes(ahead)
                strips = [functools.partial(lambda each, name: kernel.unpackers[name](each), each) for each in packed]
                kernel.emit(builder, rows, strips, operand, emit_index(builder, self.scratch, (first, 4 * LANES)))

            # For so little work, computing each strip's addresses would take a tenth of the time.
            if rows <= _UNROLLED_ROWS and self.form.bits <= 4:
                for first in range(0, STRIPS, kernel.strips):
                    some_strips(I64(first))
            else:
                with self._loop(I64(STRIPS), step=kernel.strips) as first:
                    some_strips(first)

    def _from_unpacked(self) -> None:
        builder, kernel, block_bytes = self.builder, microkernel(self.form), 4 * operand_block_words(self.form)
        record_bytes = len(kernel.unpackers) * CACHE_LINE
        chunk_blocks, kinds = _CHUNK_BYTES // (STRIPS * record_bytes), dict[Hashable, Any]()
        offsets = {name: number * CACHE_LINE for number, name in enumerate(kernel.unpackers)}
        buffer = emit_advance(builder, self.scratch, 4 * _UNPACKED)

        def record(strip: Any, block: Any) -> Any:
            return emit_index(builder, buffer, (block, STRIPS * record_bytes), (strip, record_bytes))

        def unpacked(start: Any, name: Hashable) -> Any:
            return emit_load(builder, kinds[name], start, offsets[name])

        with self._loop(self.blocks, step=chunk_blocks) as chunk:
            count = self._smaller(builder.sub(self.blocks, chunk), chunk_blocks)
            with self._loop(count) as block, self._loop(I64(STRIPS)) as strip:
                packed = self._block(strip, builder.add(chunk, block))
                for name, unpack in kernel.unpackers.items():
                    vector = unpack(packed)
                    kinds[name], place = vector.type, emit_advance(builder, record(strip, block), offsets[name])
                    builder.store(vector, builder.bitcast(place, vector.type.as_pointer()), align=4)

            with self._loop(self.rows, step=kernel.rows) as r:
                tile, within = builder.udiv(r, I64(TILE_ROWS)), builder.urem(r, I64(TILE_ROWS))
                first_block = builder.add(builder.mul(tile, self.blocks), chunk)
                left = emit_index(builder, self.operand, (first_block, block_bytes), (within, 4 * kernel.row_words))

                def some_rows(rows: int) -> None:
                    with self._loop(count) as block:
                        operand = emit_index(builder, left, (block, block_bytes))
                        following = emit_index(builder, operand, (self.blocks, block_bytes))
                        for line in range(0, block_bytes, CACHE_LINE):
                            emit_prefetch(builder, emit_advance(builder, following, line))
                        with builder.if_then(builder.icmp_signed("==", r, I64(0))):
                            self._block(I64(0), builder.add(chunk, block)).prefetch_factors(chunk_blocks)
                        with self._loop(I64(STRIPS), step=kernel.strips) as first:
                            numbers = [builder.add(first, I64(j)) for j in range(kernel.strips)]
                            with builder.if_then(builder.icmp_signed("==", r, I64(0))):
                                for number in numbers:
                                    self._block(number, builder.add(chunk, block)).prefetch_codes(chunk_blocks)
                            strips = [functools.partial(unpacked, record(number, block)) for number in numbers]
                            totals = emit_index(builder, self.scratch, (r, 4 * PANEL), (first, 4 * LANES))
                            kernel.emit(builder, rows, strips, operand, totals)

                self._for_each_count(self._smaller(builder.sub(self.rows, r), kernel.rows), kernel.rows, some_rows)

    def _block(self, strip: Any, number: Any) -> PackedBlock:
        return PackedBlock(self.builder, self.form, self.panel, strip, number)

    def _smaller(self, value: Any, limit: int) -> Any:
        return emit_call(self.builder, "llvm.smin.i64", I64, value, I64(limit))

    @contextlib.contextmanager
    def _loop(self, stop: Any, step: int = 1) -> Iterator[Any]:
        with cgutils.for_range_slice(self.builder, I64(0), stop, I64(step)) as (index, _):
            yield index

    def _for_each_count(self, count: Any, most: int, emit: Callable[[int], None]) -> None:
        """Emit code of its own for each value that `count` can have."""
        builder, done = self.builder, self.builder.append_basic_block()
        switch = builder.switch(count, done)
        for value in range(1, most + 1):
            switch.add_case(I64(value), case := builder.append_basic_block())
            builder.position_at_end(case)
            emit(value)
            builder.branch(done)
        builder.position_at_end(done)


@for_each_format
def embed_rows(form: QuantFormat) -> Callable[..., int]:
    def emit(builder: Any, strip: Any, number: Any, lane: Any, out: Any, *panel: Any) -> None:
        block = PackedBlock(builder, form, Panel.emit(builder, form, *panel), strip, number)
        for index, weights in enumerate([block.weight(index) for index in range(BLOCK_INPUTS)]):
            builder.store(builder.extract_element(weights, lane), builder.gep(out, [I64(index)]))

    dequantize = instruction(types.void, emit)

    def body(
        task: int,
        scratch: Floats,
        tokens: Ints,
        outputs: int,
        inputs: int,
        out: FloatRows,
        order: Ints,
        reordered: int,
        memory: Bytes,
        streams: Longs,
    ) -> int:
        token = tokens[task]
        if not 0 <= token < outputs:
            return 1
        panel, strip = divmod(token // LANES, STRIPS)
        for block in range(-(-inputs // BLOCK_INPUTS)):
            dequantize(strip, block, token % LANES, scratch + block * BLOCK_INPUTS, memory, streams, panel)
        for i in range(inputs):
            row(out, task)[order[i] if reordered else i] = scratch[i]
        return 0

    return body
