"""Loads one rank's shard of a checkpoint's tensors, in the forms that the kernels read."""

import itertools
from collections.abc import Sequence

import attrs
import torch

from .._checkpoint.files import CheckpointError
from .._checkpoint.weight_source import TensorSlice, WeightSource
from .device import Device
from .kernels import ExpertWeights
from .linear import Linear
from .norm import NormConfig, RmsNorm
from .quantization import LinearMethod, MethodChooser
from .shard import Shard


@attrs.frozen(kw_only=True)
class Loader:
    source: WeightSource
    method_for: MethodChooser
    device: Device
    shard: Shard
    hidden_size: int
    norm: NormConfig
    prefix: str = ""

    def within(self, name: str) -> "Loader":
        return attrs.evolve(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source.sizes

    def tensor(self, name: str, *shape: int, expert: int | None = None) -> TensorSlice:
        """All rows of a tensor, or of one expert's matrix in it. A wrong shape is refused before memory is taken."""
        whole = TensorSlice(self.prefix + name, shape, range(shape[0 if expert is None else 1]), expert)
        self.source.check(whole)
        return whole

    def floats(self, *parts: TensorSlice) -> torch.Tensor:
        """The parts one after another, in FP32 on the device."""
        return self.device.place(torch.cat([self.source.read(part).float() for part in parts]))

    def rms_norm(self, name: str, size: int | None = None) -> RmsNorm:
        """By default over the hidden size."""
        weight = self.floats(self.tensor(f"{name}.weight", size or self.hidden_size))
        return RmsNorm(weight + 1 if self.norm.zero_centered else weight, self.norm.eps)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        """This rank's outputs of one projection."""
        return self.fused_linear(self.tensor(f"{name}.weight", outputs, inputs)[self.shard.of(outputs)], bias=bias)

    def fused_linear(self, *parts: TensorSlice, bias: bool = False) -> Linear:
        """One layer with the outputs of all the parts. Neighbours with the same method become one matrix."""
        groups = itertools.groupby(parts, lambda part: self.method_for(part.name))
        weights = [method.load(list(group), self.source, self.device.kernels) for method, group in groups]
        biases = [TensorSlice(part.name.removesuffix("weight") + "bias", part.shape[:1], part.rows) for part in parts]
        return Linear(weights, self.shard, self.floats(*biases) if bias else None)

    def swiglu(self, gate: TensorSlice, up: TensorSlice) -> Linear:
        """The layer that computes silu(gate(x)) * up(x)."""
        return Linear(
            [self._one_method([gate, up]).load_swiglu(gate, up, self.source, self.device.kernels)], self.shard
        )

    def experts(self, experts: Sequence[Sequence[TensorSlice]]) -> ExpertWeights:
        method = self._one_method([part for parts in experts for part in parts])
        return method.load_experts(experts, self.source, self.device.kernels)

    def _one_method(self, parts: Sequence[TensorSlice]) -> LinearMethod:
        method = self.method_for(parts[0].name)
        if other := next((part for part in parts if self.method_for(part.name) != method), None):
            raise CheckpointError(f"{parts[0].name} and {other.name} are computed together, but differ in their format")
        return method
