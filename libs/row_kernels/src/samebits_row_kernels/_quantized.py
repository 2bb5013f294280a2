"""One form for the matrices of GGUF, GPTQ, AWQ, compressed-tensors and FP8 files, which keeps each file's own numbers.

    weight = scale * (value - zero point) - min

A *code* of a few bits stands for each value. Neighbouring inputs form a *group* with one scale. A scale may be stored
as two factors, as in GGUF's K quants: a float for 256 inputs, times a small integer for each 32 of them. So may a min.
"""

import functools
import math
from typing import Self

import attrs
import torch

Factor = tuple[torch.dtype, int]
"""How one factor of a scale is stored: its type, and how many inputs share it. 0 stands for the whole row."""

BLOCK_INPUTS = 32
"""A group is half a block, or a whole number of blocks."""

_BITS = (2, 3, 4, 5, 6, 8)
_MOST_TABLE_BITS = 4
_FACTOR_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.int8)


@attrs.frozen(kw_only=True)
class QuantFormat:
    """How a matrix is quantised. Kernels are compiled for each format, and a `Weight` takes one as its `dtype`."""

    bits: int
    """Of a code: 2 to 6, or 8."""
    scales: tuple[Factor, ...]
    """One or two factors."""
    mins: tuple[Factor, ...] = ()
    """Up to two factors."""
    zero_point: int | None = 0
    """None if each group of the last factor of `scales` has its own."""
    table: tuple[int, ...] | None = None
    """The value of each code of up to 4 bits, from -128 to 127. By default a code is its own value."""
    fp8: bool = False
    """Codes are the bits of E4M3 floats."""
    unit: float = 1.0
    """A power of two that multiplies every scale, so that a table can hold halves as integers."""
    reordered: bool = False
    """The columns of codes are in another order than the inputs, as with GPTQ's activation order."""

    def __attrs_post_init__(self) -> None:
        if self.bits not in _BITS:
            raise ValueError(f"codes have {', '.join(map(str, _BITS))} bits, not {self.bits}")
        if not 1 <= len(self.scales) <= 2 or len(self.mins) > 2:
            raise ValueError("a scale has one or two factors, and a min at most two")
        for dtype, group in (*self.scales, *self.mins):
            if dtype not in _FACTOR_TYPES:
                raise ValueError(f"a scale is stored as one of {', '.join(map(str, _FACTOR_TYPES))}, not as {dtype}")
            if group < 0 or (group % BLOCK_INPUTS and 2 * group != BLOCK_INPUTS):
                raise ValueError(f"a group has 16 inputs or a multiple of {BLOCK_INPUTS}, not {group}")
        if not 0 <= (self.zero_point or 0) < 1 << self.bits:
            raise ValueError(f"{self.zero_point} is no zero point for codes of {self.bits} bits")
        if self.table is not None:
            fits = self.bits <= _MOST_TABLE_BITS and len(self.table) == 1 << self.bits
            if not fits or self.zero_point != 0 or not all(-128 <= value < 128 for value in self.table):
                raise ValueError(f"a table has an int8 value for each code of up to 4 bits, and no zero point: {self}")
        if self.fp8 and (self.bits, self.zero_point, self.mins) != (8, 0, ()):
            raise ValueError("FP8 codes have 8 bits, and neither a zero point nor a min")
        if math.frexp(self.unit)[0] != 0.5:
            raise ValueError(f"unit must be a power of two, not {self.unit}")

    @property
    def factors(self) -> tuple[Factor, ...]:
        """All that is stored beside the codes: the factors of the scale, those of the min, and the zero points."""
        zero_points = ((torch.uint8, self.scales[-1][1]),) if self.zero_point is None else ()
        return *self.scales, *self.mins, *zero_points

    def bits_per_weight(self) -> float:
        """Leaves out factors that a whole row shares."""
        return self.bits + sum(8 * dtype.itemsize / group for dtype, group in self.factors if group)


def group_count(inputs: int, group: int) -> int:
    """The last group may be short."""
    return -(-inputs // group) if group else 1


@attrs.frozen(eq=False)
class QuantizedMatrix:
    """Rows of a quantised matrix on their way into a `Weight`, which packs the codes."""

    format: QuantFormat
    codes: torch.Tensor = attrs.field(repr=False)
    """uint8 [rows, inputs], one code to a byte."""
    factors: tuple[torch.Tensor, ...] = attrs.field(repr=False)
    """[rows, groups] for each of the format's `factors`."""
    order: torch.Tensor | None = attrs.field(default=None, repr=False)
    """In a reordered format, int32 [inputs]: the input that each column of codes multiplies."""

    def __attrs_post_init__(self) -> None:
        if self.codes.ndim != 2 or self.codes.dtype != torch.uint8:
            raise ValueError(f"codes must be a matrix of uint8, not {list(self.codes.shape)} of {self.codes.dtype}")
        rows, inputs = self.codes.shape
        wanted = [(dtype, [rows, group_count(inputs, group)]) for dtype, group in self.format.factors]
        if (given := [(factor.dtype, list(factor.shape)) for factor in self.factors]) != wanted:
            raise ValueError(f"the factors must be {wanted}, not {given}")
        if (self.order is not None) != self.format.reordered:
            raise ValueError("a matrix has an order if its format is reordered, and only then")
        if self.order is not None and not (
            self.order.dtype == torch.int32 and self.order.sort().values.equal(torch.arange(inputs).to(self.order))
        ):
            raise ValueError(f"order must hold each of the {inputs} inputs once, as int32")

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return 2

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | list[int]) -> Self:
        return attrs.evolve(self, codes=self.codes[rows], factors=tuple(factor[rows] for factor in self.factors))

    def dequantize(self) -> torch.Tensor:
        """The weights in FP32, with their columns in the order of the inputs."""
        form, inputs = self.format, self.codes.shape[1]
        spread = [
            factor.float().repeat_interleave(group or inputs, 1)[:, :inputs]
            for factor, (_, group) in zip(self.factors, form.factors, strict=True)
        ]
        if form.table is not None:
            values = torch.tensor(form.table, dtype=torch.float32, device=self.codes.device)[self.codes.int()]
        else:
            values = (self.codes.view(torch.float8_e4m3fn) if form.fp8 else self.codes).float()
        values -= spread.pop() if form.zero_point is None else form.zero_point
        values *= functools.reduce(torch.mul, spread[: len(form.scales)]) * form.unit
        if form.mins:
            values -= functools.reduce(torch.mul, spread[len(form.scales) :])
        return values if self.order is None else values[:, self.order.argsort()]
