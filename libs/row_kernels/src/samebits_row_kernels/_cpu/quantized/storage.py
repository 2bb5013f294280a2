"""A quantised matrix in the kernels' layout. It takes about as much memory as in its file."""

import itertools
import math
from typing import Self

import attrs
import numpy as np
import torch

from ..._quantized import BLOCK_INPUTS, QuantFormat, QuantizedMatrix
from ..runtime.arena import allocate_weight
from ..runtime.kernel import Argument, Launch
from ..simd.gemm import PANEL, STRIPS
from .activations import operand_arguments, operand_block_words
from .layout import block_count, pack_codes, pack_factor, panel_bytes

_SMALLEST_E4M3, _SMALLEST_WEIGHT = 2.0**-9, 2.0**-56


@attrs.frozen(eq=False)
class QuantizedStorage:
    form: QuantFormat
    inputs: int
    memory: torch.Tensor
    streams: torch.Tensor
    """These two are for `panel_start`."""
    orders: torch.Tensor
    """[matrices, inputs], or no inputs unless the format is reordered. An order that is not yet written is all 0."""

    @classmethod
    def empty(cls, form: QuantFormat, panels: int, inputs: int, matrices: int) -> Self:
        sizes = panel_bytes(form, inputs)
        *offsets, total = itertools.accumulate((panels * size for size in sizes), initial=0)
        streams = torch.tensor(list(zip(offsets, sizes, strict=True)), device="cpu")
        orders = torch.zeros(matrices, inputs * form.reordered, dtype=torch.int32, device="cpu")
        return cls(form, inputs, allocate_weight((total,), torch.uint8), streams, orders)

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.memory, self.streams

    @property
    def operand_arguments(self) -> tuple[Argument, ...]:
        return self.inputs, *operand_arguments(self.form), self.orders, self.form.reordered

    @property
    def operand_words(self) -> int:
        return block_count(self.inputs) * operand_block_words(self.form)

    def write(self, rows: QuantizedMatrix, first: int, gated: bool, matrix: int) -> list[Launch]:
        """The launches that pack these rows, which belong to the matrix of that number."""
        if rows.shape[1] != self.inputs or not all(each.is_cpu for each in (rows.codes, *rows.factors)):
            raise ValueError(f"rows must have {self.inputs} inputs and be on the CPU, not {list(rows.shape)}")
        if rows.order is not None:
            if (order := self.orders[matrix]).any() and not order.equal(rows.order):
                raise ValueError("all rows of a weight must have their inputs in the same order")
            order.copy_(rows.order)
        rows = _with_ordinary_fp8(rows) if self.form.fp8 and len(rows) else rows
        codes = rows.codes.contiguous()
        if padding := -self.inputs % BLOCK_INPUTS:
            codes = torch.nn.functional.pad(codes, (0, padding))
        tasks, place = -(-len(rows) // PANEL), (len(rows), first, gated)
        launches = [pack_codes(self.form.bits, self.form.fp8).launch(tasks, codes, *place, *self.arguments)]
        for stream, factor in enumerate(rows.factors, STRIPS):
            source = factor.contiguous().flatten().view(torch.uint8).view(len(rows), factor.shape[1] * factor.itemsize)
            sizes = factor.shape[1], factor.itemsize
            launches.append(pack_factor.launch(tasks, source, *place, *sizes, *self.arguments, stream))
        return launches


def _with_ordinary_fp8(rows: QuantizedMatrix) -> QuantizedMatrix:
    """The kernel widens FP8 without looking for NaN, or for weights so small that a bfloat16 weight holds them as 0."""
    codes = rows.codes.numpy()
    if codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F:
        first, broken = rows.factors[0], (rows.codes & 0x7F == 0x7F).any(1, keepdim=True)
        rows = attrs.evolve(
            rows, factors=(first.float().masked_fill(broken, math.nan).to(first.dtype), *rows.factors[1:])
        )
    least = math.prod(float(np.abs(each.float().numpy()).min()) for each in rows.factors)
    if least * rows.format.unit * _SMALLEST_E4M3 >= _SMALLEST_WEIGHT:
        return rows
    tiny = rows.dequantize().bfloat16().abs() < _SMALLEST_WEIGHT
    return attrs.evolve(rows, codes=rows.codes.masked_fill(tiny if rows.order is None else tiny[:, rows.order], 0))
