"""Weights for `linear`, and the embedding lookup, which reads the same copy.

A matrix is row-major [outputs, inputs], as in checkpoints. A SwiGLU weight interleaves the rows of its gate and up
matrices, so that one thread holds both factors of an output.
"""

import attrs
import torch
import triton.language as tl

from .checks import INT32, aligned, check, output
from .language import AlignedPointer, AnyPointer, Kernel, cdiv, row, store

_INPUT_MULTIPLE = 16
_TOKENS, _COLUMNS = 8, 256


@attrs.frozen(eq=False)
class Weight:
    """A bfloat16 matrix of [outputs, inputs]. Made by `pack`, or by `empty` and `fill`."""

    outputs: int
    inputs: int
    _gated: bool
    _matrix: torch.Tensor = attrs.field(repr=False)

    @classmethod
    def empty(cls, outputs: int, inputs: int, *, device: torch.device | str = "cuda") -> "Weight":
        """A matrix of zeros for `fill` to write in pieces, so that loading never holds two copies of a large one."""
        if outputs < 1 or inputs < 1 or inputs % _INPUT_MULTIPLE:
            raise ValueError(
                f"a weight of {outputs} x {inputs} needs an output, and inputs in a multiple of {_INPUT_MULTIPLE}"
            )
        return cls(outputs, inputs, False, torch.zeros(outputs, inputs, dtype=torch.bfloat16, device=device))

    @classmethod
    def pack(cls, matrix: torch.Tensor, *, device: torch.device | str = "cuda") -> "Weight":
        check("matrix", matrix.contiguous(), None, None)
        weight = cls.empty(len(matrix), matrix.shape[1], device=device)
        weight.fill(0, matrix)
        return weight

    @classmethod
    def pack_swiglu(cls, gate: torch.Tensor, up: torch.Tensor, *, device: torch.device | str = "cuda") -> "Weight":
        """A weight with which `linear` gives silu(x @ gate.T) * (x @ up.T)."""
        check("gate", gate.contiguous(), None, None)
        check("up", up.contiguous(), *gate.shape)
        weight = cls.empty(2 * len(gate), gate.shape[1], device=device)
        weight._matrix[0::2], weight._matrix[1::2] = gate, up
        return attrs.evolve(weight, outputs=len(gate), gated=True)

    def fill(self, first: int, rows: torch.Tensor) -> None:
        """Write the outputs from `first` on, from any device. Values are rounded to bfloat16."""
        if self._gated or rows.shape[1:] != (self.inputs,) or not 0 <= first <= self.outputs - len(rows):
            raise ValueError(f"rows of {list(rows.shape)} from {first} on do not fit {self}")
        self._matrix[first : first + len(rows)] = rows


def embed(tokens: torch.Tensor, weight: Weight, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The weight's rows for int32 `tokens`. A token that is out of range gives NaN."""
    check("tokens", tokens, None, dtypes=INT32)
    if weight._gated:
        raise ValueError("a gated weight is no embedding")
    shape = len(tokens), weight.inputs
    out = output(out, tokens, *shape)
    _embed[cdiv(len(tokens), _TOKENS), cdiv(weight.inputs, _COLUMNS)](
        tokens, len(tokens), weight._matrix, *aligned("out", out, *shape), *weight._matrix.shape, _TOKENS, _COLUMNS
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
