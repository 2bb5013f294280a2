"""Weight formats. Each matrix has a `LinearMethod`, which reads it from the checkpoint into the kernels' layout."""

from collections.abc import Callable, Sequence
from typing import Protocol

import attrs
import torch

from .._checkpoint.weight_source import TensorSlice, WeightSource
from .kernels import ExpertWeights, Kernels, Weight


class LinearMethod(Protocol):
    """Matrices that are loaded together have equal methods. The kernels pick their code by the weight that it makes."""

    @property
    def bits_per_weight(self) -> float: ...

    def load(self, parts: Sequence[TensorSlice], source: WeightSource, kernels: Kernels) -> Weight:
        """The parts, stacked into one matrix."""

    def load_swiglu(self, gate: TensorSlice, up: TensorSlice, source: WeightSource, kernels: Kernels) -> Weight: ...

    def load_experts(
        self, experts: Sequence[Sequence[TensorSlice]], source: WeightSource, kernels: Kernels
    ) -> ExpertWeights:
        """Each expert has one matrix, or its gate and up matrices."""


MethodChooser = Callable[[str], LinearMethod]
"""From the name of a tensor to its method."""


@attrs.frozen
class ConvertingMethod:
    """Reads floats, and converts them to `dtype` as it packs them."""

    dtype: torch.dtype

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.dtype.itemsize

    def load(self, parts: Sequence[TensorSlice], source: WeightSource, kernels: Kernels) -> Weight:
        weight, first = kernels.empty_weight(sum(len(part.rows) for part in parts), parts[0].shape[-1], self.dtype), 0
        for piece in (piece for part in parts for piece in part.pieces()):
            kernels.fill_weight(weight, first, source.read(piece))
            first += len(piece.rows)
        return weight

    def load_swiglu(self, gate: TensorSlice, up: TensorSlice, source: WeightSource, kernels: Kernels) -> Weight:
        return kernels.swiglu_weight(source.read(gate), source.read(up), self.dtype)

    def load_experts(
        self, experts: Sequence[Sequence[TensorSlice]], source: WeightSource, kernels: Kernels
    ) -> ExpertWeights:
        first, *others = experts[0]
        weights = kernels.empty_experts(len(experts), len(first.rows), first.shape[-1], self.dtype, gated=bool(others))
        for number, matrices in enumerate(experts):
            kernels.fill_expert(weights, number, *map(source.read, matrices))
        return weights


BFLOAT16, INT8 = ConvertingMethod(torch.bfloat16), ConvertingMethod(torch.int8)

# A router is small, and an error in it picks another expert.
_NEVER_QUANTIZED = ("mlp.gate.weight", "mlp.shared_expert_gate.weight")


def choose_methods(quantize: str | None) -> MethodChooser:
    """The methods for the option `quantize`."""
    return lambda name: INT8 if quantize and not name.endswith(_NEVER_QUANTIZED) else BFLOAT16
