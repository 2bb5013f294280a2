"""How each weight in memory is made from a checkpoint's tensors.

A recipe can fill any weight that has its `form`, in place. Two checkpoints of one model may name, stack and fuse their
tensors differently: their recipes then differ in their `parts`, and still have the same forms in the same order.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from samebits_row_kernels import QuantFormat

from .._checkpoint.mapped_table import MappedTable
from .._checkpoint.weight_source import Constants, TensorSlice, WeightSource
from .device import Device
from .kernels import ExpertWeights, Weight, WeightType
from .quantization import LinearMethod


@attrs.frozen
class Form:
    """All that decides a weight's memory and the kernels that read it."""

    kind: str
    shape: tuple[int, ...]
    dtype: WeightType

    def __str__(self) -> str:
        quantized = isinstance(self.dtype, QuantFormat)
        return f"{self.kind} of {list(self.shape)} in {self.dtype if quantized else str(self.dtype).split('.')[-1]}"


class Recipe(abc.ABC):
    parts: Sequence[TensorSlice]
    """All that it reads."""

    @property
    @abc.abstractmethod
    def form(self) -> Form: ...

    @abc.abstractmethod
    def make(self, source: WeightSource, device: Device) -> Any: ...

    @abc.abstractmethod
    def fill(self, weight: Any, source: WeightSource, device: Device, /) -> None: ...


@attrs.frozen
class Floats(Recipe):
    """A small tensor in FP32."""

    parts: Sequence[TensorSlice]
    derive: Callable[[torch.Tensor], torch.Tensor] | None

    @property
    def form(self) -> Form:
        return Form("a tensor", (sum(len(part.rows) for part in self.parts), *self.parts[0].row_shape), torch.float32)

    def make(self, source: WeightSource, device: Device) -> torch.Tensor:
        values = torch.cat([source.read(part).float() for part in self.parts])
        return device.place(self.derive(values) if self.derive else values)

    def fill(self, weight: torch.Tensor, source: WeightSource, device: Device) -> None:
        device.assign(weight, self.make(source, device))


@attrs.frozen
class Rows(Recipe):
    """The parts, stacked into one matrix."""

    method: LinearMethod
    parts: Sequence[TensorSlice]

    @property
    def form(self) -> Form:
        outputs = sum(len(part.rows) for part in self.parts)
        return Form("a matrix", (outputs, self.parts[0].shape[-1]), self.method.dtype)

    def make(self, source: WeightSource, device: Device) -> Weight:
        outputs, inputs = self.form.shape
        self.fill(weight := device.kernels.empty_weight(outputs, inputs, self.method.dtype), source, device)
        return weight

    def fill(self, weight: Weight, source: WeightSource, device: Device) -> None:
        weight.forget_order()
        first = 0
        for rows in self.method.read((piece for part in self.parts for piece in part.pieces()), source):
            device.kernels.fill_weight(weight, first, rows)
            first += len(rows)


@attrs.frozen
class Swiglu(Recipe):
    """The gate and up matrices, as one weight."""

    method: LinearMethod
    parts: Sequence[TensorSlice]

    @property
    def form(self) -> Form:
        return Form("a gate and up pair", (len(self.parts[0].rows), self.parts[0].shape[-1]), self.method.dtype)

    def make(self, source: WeightSource, device: Device) -> Weight:
        outputs, inputs = self.form.shape
        self.fill(weight := device.kernels.empty_swiglu(outputs, inputs, self.method.dtype), source, device)
        return weight

    def fill(self, weight: Weight, source: WeightSource, device: Device) -> None:
        gate, up = self.method.read(self.parts, source)
        device.kernels.fill_swiglu(weight, gate, up)


@attrs.frozen
class Experts(Recipe):
    """Each expert has one matrix, or its gate and up matrices."""

    method: LinearMethod
    experts: Sequence[Sequence[TensorSlice]]
    parts: Sequence[TensorSlice] = attrs.field(init=False)

    @parts.default
    def _all_parts(self) -> list[TensorSlice]:
        return [part for parts in self.experts for part in parts]

    @property
    def form(self) -> Form:
        shape = len(self.experts), len(self.parts[0].rows), self.parts[0].shape[-1]
        return Form("gate and up pairs" if self._gated else "matrices", shape, self.method.dtype)

    @property
    def _gated(self) -> bool:
        return len(self.experts[0]) > 1

    def make(self, source: WeightSource, device: Device) -> ExpertWeights:
        count, outputs, inputs = self.form.shape
        weights = device.kernels.empty_experts(count, outputs, inputs, self.method.dtype, gated=self._gated)
        self.fill(weights, source, device)
        return weights

    def fill(self, weights: ExpertWeights, source: WeightSource, device: Device) -> None:
        matrices = self.method.read(self.parts, source)
        for number, parts in enumerate(self.experts):
            device.kernels.fill_expert(weights, number, *[next(matrices) for _ in parts])


@attrs.define
class HeldTable:
    """An update cannot write to a table's files, so it maps others in their place."""

    mapped: MappedTable


@attrs.frozen
class Mapped(Recipe):
    """An n-gram table. No kernel reads it, so an update may change its type. Without `parts`, an update keeps it."""

    parts: Sequence[TensorSlice]
    constants: Constants

    @property
    def form(self) -> Form:
        return Form("a mapped table", self.parts[0].row_shape, torch.float32)

    def make(self, source: WeightSource, device: Device) -> HeldTable:
        return HeldTable(source.map_table(self.parts[0], self.constants))

    def fill(self, weight: HeldTable, source: WeightSource, device: Device) -> None:
        if self.parts:
            weight.mapped = self.make(source, device).mapped
