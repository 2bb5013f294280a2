"""Weights for `linear`, and the embedding lookup, which reads the same copy.

A bfloat16 matrix is row-major [outputs, inputs], as in checkpoints; `packing.py` lays out a quantised one. A SwiGLU
weight interleaves the rows of its gate and up matrices, so that one thread holds both factors of an output.
"""

from typing import TypeAlias

import attrs
import torch
import triton.language as tl

from .._quantized import QuantFormat, QuantizedMatrix
from .checks import INT32, aligned, check, output
from .language import AlignedPointer, AnyPointer, Kernel, cdiv, row, store, to_bf16
from .packing import PackedMatrices, dtype_of
from .widen import widen

Matrix: TypeAlias = torch.Tensor | QuantizedMatrix

_INPUT_MULTIPLE = 16
_TOKENS, _COLUMNS = 8, 256
_WIDENED_ROWS = 32


@attrs.frozen(eq=False)
class Weight:
    """A bfloat16 or quantised matrix of [outputs, inputs]. Made by `pack`, or by `empty` and `fill`."""

    outputs: int
    inputs: int
    _gated: bool
    _matrix: torch.Tensor | PackedMatrices = attrs.field(repr=False)

    @classmethod
    def empty(
        cls,
        outputs: int,
        inputs: int,
        dtype: torch.dtype | QuantFormat = torch.bfloat16,
        *,
        device: torch.device | str = "cuda",
    ) -> "Weight":
        """A matrix of zeros for `fill` to write in pieces, so that loading never holds two copies of a large one."""
        matrices = empty_matrices(1, outputs, inputs, dtype, device)
        return cls(outputs, inputs, False, matrices if isinstance(matrices, PackedMatrices) else matrices[0])

    @classmethod
    def pack(cls, matrix: Matrix, *, device: torch.device | str = "cuda") -> "Weight":
        """A tensor is rounded to bfloat16, and a quantised matrix keeps its format."""
        _check_matrix("matrix", matrix, None, None)
        weight = cls.empty(len(matrix), matrix.shape[1], dtype_of(matrix), device=device)
        weight.fill(0, matrix)
        return weight

    @classmethod
    def pack_swiglu(cls, gate: Matrix, up: Matrix, *, device: torch.device | str = "cuda") -> "Weight":
        """A weight with which `linear` gives silu(x @ gate.T) * (x @ up.T). Both must have one format and order."""
        _check_matrix("gate", gate, None, None)
        _check_matrix("up", up, *gate.shape)
        weight = cls.empty_swiglu(len(gate), gate.shape[1], dtype_of(gate), device=device)
        weight.fill_swiglu(gate, up)
        return weight

    @classmethod
    def empty_swiglu(
        cls,
        outputs: int,
        inputs: int,
        dtype: torch.dtype | QuantFormat = torch.bfloat16,
        *,
        device: torch.device | str = "cuda",
    ) -> "Weight":
        """Zeros, for `fill_swiglu` to write."""
        return attrs.evolve(cls.empty(2 * outputs, inputs, dtype, device=device), outputs=outputs, gated=True)

    def fill_swiglu(self, gate: Matrix, up: Matrix) -> None:
        """Write all of a SwiGLU weight, in place and from any device."""
        if not self._gated or not gate.shape == up.shape == (self.outputs, self.inputs):
            raise ValueError(f"gate and up of {list(gate.shape)} and {list(up.shape)} do not fit {self}")
        if isinstance(self._matrix, PackedMatrices):
            self._matrix.fill(0, gate, up)
        else:
            self._matrix[0::2], self._matrix[1::2] = floats(gate), floats(up)

    def forget_order(self) -> None:
        """Let `fill` take rows in a new order of inputs. Every row must then be written again."""
        if isinstance(self._matrix, PackedMatrices):
            self._matrix.forget_order()

    def unfused(self) -> "Weight":
        """A view of a SwiGLU weight whose product is the gate's and the up matrix's, interleaved for `add_lora`."""
        if not self._gated:
            raise ValueError("only a gated weight can be unfused")
        return attrs.evolve(self, outputs=2 * self.outputs, gated=False)

    def fill(self, first: int, rows: Matrix) -> None:
        """Write the outputs from `first` on, from any device. All rows must have the weight's format, and one order."""
        if self._gated or rows.shape[1:] != (self.inputs,) or not 0 <= first <= self.outputs - len(rows):
            raise ValueError(f"rows of {list(rows.shape)} from {first} on do not fit {self}")
        if isinstance(self._matrix, PackedMatrices):
            self._matrix.fill_rows(first, rows)
        else:
            self._matrix[first : first + len(rows)] = floats(rows)


def empty_matrices(
    count: int, outputs: int, inputs: int, dtype: torch.dtype | QuantFormat, device: torch.device | str
) -> torch.Tensor | PackedMatrices:
    if outputs < 1 or inputs < 1 or inputs % _INPUT_MULTIPLE:
        raise ValueError(
            f"a weight of {outputs} x {inputs} needs an output, and inputs in a multiple of {_INPUT_MULTIPLE}"
        )
    if isinstance(dtype, QuantFormat):
        return PackedMatrices.empty(dtype, count, outputs, inputs, device)
    if dtype != torch.bfloat16:
        raise ValueError(f"the GPU's kernels take weights in bfloat16 or a QuantFormat, not in {dtype}")
    return torch.zeros(count, outputs, inputs, dtype=dtype, device=device)


def floats(matrix: Matrix) -> torch.Tensor:
    if isinstance(matrix, QuantizedMatrix):
        raise ValueError(f"a weight in {torch.bfloat16} cannot take rows in {matrix.format}")
    return matrix


def _check_matrix(name: str, matrix: Matrix, *shape: int | None) -> None:
    if isinstance(matrix, QuantizedMatrix):
        check(name, torch.empty(matrix.shape, device="meta"), *shape)
    else:
        check(name, matrix.contiguous(), *shape)


def embed(tokens: torch.Tensor, weight: Weight, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The weight's rows for int32 `tokens`. A token that is out of range gives NaN."""
    check("tokens", tokens, None, dtypes=INT32)
    if weight._gated:
        raise ValueError("a gated weight is no embedding")
    shape = len(tokens), weight.inputs
    out = output(out, tokens, *shape)
    if isinstance(matrix := weight._matrix, PackedMatrices):
        _launch_widen(matrix, tokens, 0, matrix.orders, out)
    else:
        _embed[cdiv(len(tokens), _TOKENS), cdiv(weight.inputs, _COLUMNS)](
            tokens, len(tokens), matrix, *aligned("out", out, *shape), *matrix.shape, _TOKENS, _COLUMNS
        )
    return out


@Kernel
def _embed(
    tokens: AnyPointer,
    rows: tl.int32,
    matrix: AlignedPointer,
    out: AlignedPointer,
    out_stride: tl.int64,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    r = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token = tl.load(tokens + r, r < rows, -1).to(tl.int64)
    known = (token >= 0) & (token < VOCABULARY)
    values = tl.load(matrix + token * WIDTH + column, known & (column < WIDTH), 0.0).to(tl.float32)
    store(row(out, out_stride, r) + column, tl.where(known, values, float("nan")), (r < rows) & (column < WIDTH))


def widen_rows(matrix: PackedMatrices, first: int, out: torch.Tensor) -> None:
    """Fill `out` with the rows from `first` on, and leave their columns in the stored order."""
    _launch_widen(matrix, None, first, None, out)


def _launch_widen(
    matrix: PackedMatrices, tokens: torch.Tensor | None, first: int, order: torch.Tensor | None, out: torch.Tensor
) -> None:
    per_program = _WIDENED_ROWS if tokens is None else _TOKENS
    target = aligned("out", out, len(out if tokens is None else tokens), matrix.shape[1])
    _widen[cdiv(len(out), per_program), matrix.layout.chunks](
        tokens, first, len(out), matrix.words, order, *target, *matrix.shape, matrix.layout, per_program
    )


@Kernel
def _widen(
    tokens: AnyPointer,
    first: tl.int32,
    rows: tl.int32,
    words: AlignedPointer,
    order: AlignedPointer,
    out: AlignedPointer,
    out_stride: tl.int64,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    r, chunk = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    if tokens is None:
        values = widen(words, (first + r) % LAYOUT.rows, chunk, LAYOUT, 1, True)
    else:
        token = tl.load(tokens + r, r < rows, -1)
        known = (token >= 0) & (token < VOCABULARY)
        values = to_bf16(widen(words, tl.where(known, token, 0), chunk, LAYOUT, 1, False)).to(tl.float32)
        values = tl.where(known[:, None], values, float("nan"))
    column = chunk * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    inside = (r < rows)[:, None] & (column < WIDTH)
    if order is not None:
        column = tl.load(order + column, column < WIDTH, 0)
    store(row(out, out_stride, r)[:, None] + column, values, inside)
