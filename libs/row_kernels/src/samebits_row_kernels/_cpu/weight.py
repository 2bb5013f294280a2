"""Weights packed for `linear`, and the embedding lookup, which reads the same packed copy.

Strip j of every panel (see `simd.gemm`) is stored in the j-th quarter of the memory. A thread that goes through the
panels thus reads four long streams, which suits the hardware prefetcher best. A SwiGLU weight interleaves the strips of
its gate and up matrices.
"""

import attrs
import torch

from .._quantized import QuantFormat, QuantizedMatrix
from .int8 import HADAMARD_SIZE, ZERO_POINT, hadamard, quantize
from .quantized.layout import column_for
from .quantized.panel import embed_rows
from .quantized.storage import QuantizedStorage
from .runtime.arena import allocate_weight
from .runtime.checks import check, output
from .runtime.kernel import Argument, Kernel
from .runtime.thread_pool import Runner, submit
from .simd.elementary import round_to_bf16
from .simd.gemm import PANEL, STRIPS
from .simd.memory import (
    Bf16Rows,
    FloatRows,
    Floats,
    IntRows,
    Ints,
    as_bf16,
    as_bytes,
    as_ints,
    load,
    load_bf16,
    row,
    store,
    store_bf16,
)
from .simd.vector import LANES, inline

_MAX_INPUTS = 1 << 17

Matrix = torch.Tensor | QuantizedMatrix


@attrs.frozen(eq=False)
class Weight:
    """A matrix of [outputs, inputs], held as bfloat16, as int8 or in a `QuantFormat`.

    Made by `pack`, or by `empty` and `fill`. A weight in a format takes a `QuantizedMatrix`, and any other floats.
    """

    outputs: int
    inputs: int
    dtype: torch.dtype | QuantFormat
    _gated: bool
    _words: torch.Tensor = attrs.field(repr=False)
    """[STRIPS, panels, words of depth, LANES]. A weight in a format has no words here, but in `_quantized`."""
    _scales: torch.Tensor = attrs.field(repr=False)
    _quantized: QuantizedStorage | None = attrs.field(default=None, repr=False)

    @classmethod
    def empty(cls, outputs: int, inputs: int, dtype: torch.dtype | QuantFormat = torch.bfloat16) -> "Weight":
        """A matrix of zeros for `fill` to write in pieces, so that loading never holds two copies of a large one."""
        return cls._stack_of(1, outputs, inputs, dtype)

    @classmethod
    def _stack_of(cls, matrices: int, outputs: int, inputs: int, dtype: torch.dtype | QuantFormat) -> "Weight":
        """`outputs` counts those of all the matrices."""
        if outputs < 1 or not 0 < inputs <= _MAX_INPUTS or inputs % LANES:
            raise ValueError(
                f"a weight of {outputs} x {inputs} cannot be packed: "
                f"its inputs must be a multiple of {LANES} up to {_MAX_INPUTS}, and it needs an output"
            )
        panels = -(-outputs // PANEL)
        if isinstance(dtype, QuantFormat):
            nothing = torch.empty((STRIPS, panels, 0, LANES), dtype=torch.int32, device="cpu")
            storage = QuantizedStorage.empty(dtype, panels, inputs, matrices)
            return cls(outputs, inputs, dtype, False, nothing, nothing, storage)
        if dtype not in (torch.bfloat16, torch.int8):
            raise ValueError(f"a weight is held as torch.bfloat16 or torch.int8, or in a QuantFormat, not {dtype}")
        depth = -(-inputs // HADAMARD_SIZE) * HADAMARD_SIZE // 4 if dtype == torch.int8 else inputs // 2
        scales = torch.zeros(panels * PANEL if dtype == torch.int8 else 0, dtype=torch.float32, device="cpu")
        return cls(outputs, inputs, dtype, False, allocate_weight((STRIPS, panels, depth, LANES), torch.int32), scales)

    @classmethod
    def pack(cls, matrix: Matrix, dtype: torch.dtype | QuantFormat = torch.bfloat16, *, on: Runner = None) -> "Weight":
        """A quantised matrix keeps its format."""
        if matrix.ndim != 2:
            raise ValueError(f"a matrix has 2 dimensions, not the shape {list(matrix.shape)}")
        weight = cls.empty(len(matrix), matrix.shape[1], _held_as(matrix, dtype))
        weight.fill(0, matrix, on=on)
        return weight

    @classmethod
    def pack_swiglu(
        cls, gate: Matrix, up: Matrix, dtype: torch.dtype | QuantFormat = torch.bfloat16, *, on: Runner = None
    ) -> "Weight":
        """A weight with which `linear` gives silu(x @ gate.T) * (x @ up.T)."""
        if gate.ndim != 2 or gate.shape != up.shape:
            raise ValueError(f"gate and up must be matrices of one shape, not {list(gate.shape)} and {list(up.shape)}")
        weight = cls.empty_swiglu(len(gate), gate.shape[1], _held_as(gate, dtype))
        weight.fill_swiglu(gate, up, on=on)
        return weight

    def unfused(self) -> "Weight":
        """A view of a SwiGLU weight whose product is the gate's and the up matrix's, interleaved for `add_lora`."""
        if not self._gated:
            raise ValueError("only a gated weight can be unfused")
        return attrs.evolve(self, outputs=2 * LANES * -(-self.outputs // LANES), gated=False)

    @classmethod
    def empty_swiglu(cls, outputs: int, inputs: int, dtype: torch.dtype | QuantFormat = torch.bfloat16) -> "Weight":
        """Zeros, for `fill_swiglu` to write."""
        return attrs.evolve(cls.empty(2 * LANES * -(-outputs // LANES), inputs, dtype), outputs=outputs, gated=True)

    def fill_swiglu(self, gate: Matrix, up: Matrix, *, on: Runner = None) -> None:
        """Write all of a SwiGLU weight, in place."""
        if not self._gated or not gate.shape == up.shape == (self.outputs, self.inputs):
            raise ValueError(f"gate and up of {list(gate.shape)} and {list(up.shape)} do not fit {self}")
        self.forget_order()
        self._write(gate, 0, on)
        self._write(up, LANES, on)

    def forget_order(self) -> None:
        """Let `fill` take rows in a new order of inputs. Every row must then be written again."""
        if self._quantized:
            self._quantized.orders.zero_()

    def fill(self, first: int, rows: Matrix, *, on: Runner = None) -> None:
        """Write the outputs from `first` on. Floats are rounded to bfloat16 first."""
        if self._gated or not 0 <= first <= self.outputs - len(rows):
            raise ValueError(f"{len(rows)} rows from {first} on do not fit {self}")
        self._write(rows, first, on)

    def _write(self, rows: Matrix, first: int, on: Runner, matrix: int = 0) -> None:
        if self._quantized and isinstance(rows, QuantizedMatrix) and rows.format == self.dtype:
            submit(on, *self._quantized.write(rows, first, self._gated, matrix))
            return
        if self._quantized or isinstance(rows, QuantizedMatrix):
            raise ValueError(f"rows of {_held_as(rows, torch.bfloat16)} do not fit a weight of {self.dtype}")
        rows = rows.to(torch.bfloat16).contiguous()
        check("rows", rows, None, self.inputs, dtype=torch.bfloat16)
        submit(on, _pack.launch(-(-len(rows) // PANEL), rows, len(rows), first, self._gated, *weight_arguments(self)))


def _held_as(matrix: Matrix, dtype: torch.dtype | QuantFormat) -> torch.dtype | QuantFormat:
    return matrix.format if isinstance(matrix, QuantizedMatrix) else dtype


def weight_arguments(weight: Weight) -> tuple[Argument, ...]:
    return weight._words, weight._words.shape[2], weight.inputs, weight.dtype == torch.int8, weight._scales


def embed(tokens: torch.Tensor, weight: Weight, *, out: torch.Tensor | None = None, on: Runner = None) -> torch.Tensor:
    """The weight's rows for int32 `tokens`. A tied LM head and embedding can thus share one `Weight`."""
    check("tokens", tokens, None, dtype=torch.int32)
    if weight._gated:
        raise ValueError("a gated weight is no embedding")
    out = output(out, len(tokens), weight.inputs)
    if storage := weight._quantized:
        sizes, order = (weight.outputs, weight.inputs), (storage.orders, storage.form.reordered)
        submit(on, embed_rows(storage.form).launch(len(tokens), tokens, *sizes, out, *order, *storage.arguments))
    else:
        submit(on, _embed.launch(len(tokens), tokens, weight.outputs, out, *weight_arguments(weight)))
    return out


@inline
def column_of(words: IntRows, depth: int, column: int) -> Ints:
    """The first word of one output's weights. The following words are LANES apart."""
    panel, strip = divmod(column // LANES, STRIPS)
    return row(words, strip) + panel * depth * LANES + column % LANES


@Kernel
def _pack(
    task: int,
    scratch: Floats,
    source: Bf16Rows,
    rows: int,
    first: int,
    gated: int,
    words: IntRows,
    depth: int,
    inputs: int,
    quantized: int,
    scales: Floats,
) -> int:
    packed = scratch + _MAX_INPUTS
    for r in range(task * PANEL, min(rows, (task + 1) * PANEL)):
        column = column_for(first, r, gated)
        if quantized:
            for i in range(0, inputs, LANES):
                store(scratch + i, load_bf16(row(source, r) + i))
            scale = hadamard(scratch, scratch, inputs)
            scales[column] = scale / HADAMARD_SIZE
            for i in range(0, 4 * depth, LANES):
                store(scratch + i, quantize(scratch + i, 1 / scale) + ZERO_POINT)
            for i in range(4 * depth):
                as_bytes(packed)[i] = as_ints(scratch)[i]
        else:
            for i in range(0, inputs, LANES):
                store_bf16(as_bf16(packed) + i, round_to_bf16(load_bf16(row(source, r) + i)))
        target = column_of(words, depth, column)
        for i in range(depth):
            target[i * LANES] = as_ints(packed)[i]
    return 0


@Kernel
def _embed(
    task: int,
    scratch: Floats,
    tokens: Ints,
    outputs: int,
    out: FloatRows,
    words: IntRows,
    depth: int,
    inputs: int,
    quantized: int,
    scales: Floats,
) -> int:
    token, packed = tokens[task], scratch + _MAX_INPUTS
    if not 0 <= token < outputs:
        return 1
    source = column_of(words, depth, token)
    for i in range(depth):
        as_ints(packed)[i] = source[i * LANES]
    if quantized:
        for i in range(4 * depth):
            scratch[i] = float(as_bytes(packed)[i]) - ZERO_POINT
        hadamard(scratch, scratch, 4 * depth)  # Its own inverse, up to a factor that the scales include.
    for i in range(0, inputs, LANES):
        value = load(scratch + i) * scales[token] if quantized else load_bf16(as_bf16(packed) + i)
        store(row(out, task) + i, value)
    return 0
