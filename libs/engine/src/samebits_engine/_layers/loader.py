"""Loads one rank's shard of a checkpoint's tensors, in the forms that the kernels read."""

import itertools
import logging
from collections.abc import Sequence

import attrs
import torch

from .._checkpoint.weight_source import TensorSlice, WeightSource
from .device import Device
from .kernels import ExpertWeights
from .linear import Linear
from .norm import NormConfig, RmsNorm
from .quantization import BFLOAT16, LinearMethod, MethodChooser
from .shard import Shard

_log = logging.getLogger(__name__)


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
        """One layer with the outputs of all the parts. Neighbours in the same format become one matrix."""
        groups = itertools.groupby(parts, self._layout)
        weights = [method.load(list(group), self.source, self.device.kernels) for (method, _), group in groups]
        biases = [TensorSlice(part.name.removesuffix("weight") + "bias", part.shape[:1], part.rows) for part in parts]
        return Linear(weights, self.shard, self.floats(*biases) if bias else None)

    def swiglu(self, gate: TensorSlice, up: TensorSlice) -> Linear:
        """The layer that computes silu(gate(x)) * up(x), from matrices that `can_fuse`."""
        weight = self.method_for(gate.name).load_swiglu(gate, up, self.source, self.device.kernels)
        return Linear([weight], self.shard)

    def experts(self, experts: Sequence[Sequence[TensorSlice]]) -> ExpertWeights:
        """A kernel takes one format for all experts. Those that differ in theirs are held as bfloat16."""
        method, *others = {self.method_for(part.name) for parts in experts for part in parts}
        if others:
            _log.warning("The experts in %s differ in their format, so they take 16 bits a weight", self.prefix[:-1])
        return (BFLOAT16 if others else method).load_experts(experts, self.source, self.device.kernels)

    def can_fuse(self, gate: TensorSlice, up: TensorSlice) -> bool:
        return self._layout(gate) == self._layout(up)

    def _layout(self, part: TensorSlice) -> tuple[LinearMethod, bytes]:
        method = self.method_for(part.name)
        return method, method.input_order(part, self.source)
