"""The place for LoRA adapters beside one linear layer, or beside one matrix of all experts.

Every rank holds all of A and its own outputs' rows of B, so no sum is split. A layer has no slots, and launches
nothing, until an adapter for it is first loaded.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Self, TypeAlias

import attrs
import torch

from .._checkpoint.adapter import Adapter, LoraModule
from .._checkpoint.weight_source import TensorSlice
from .forward_batch import Buffers, ForwardBatch
from .kernels import ExpertWeights, Kernels, LoraWeights, Weight

Pair: TypeAlias = tuple[torch.Tensor, torch.Tensor]

EACH_EXPERT = "{expert}"
_UNFUSED = "unfused gate and up"


@attrs.frozen
class Projection:
    """Neighbouring outputs of a layer that come from one of an adapter's modules."""

    sources: Mapping[str, Sequence[Sequence[int]]]
    """For each name that the module may have, the runs of its rows. A name may stand for a module of `EACH_EXPERT`."""

    @classmethod
    def all_of(cls, parts: Sequence[TensorSlice]) -> list[Self]:
        """Those of a layer whose adapters are named and laid out as its own matrices."""
        by_name = itertools.groupby(parts, lambda part: part.name.removesuffix(".weight"))
        return [cls({name: [part.rows for part in group]}) for name, group in by_name]

    @property
    def outputs(self) -> int:
        return sum(map(len, next(iter(self.sources.values()))))


@attrs.define(eq=False)
class Lora:
    projections: Sequence[Projection]
    inputs: int
    experts: int | None = None
    top_k: int = 1
    swiglu: Weight | ExpertWeights | None = None
    """The base's weight, if that fuses SwiGLU. The two projections are then its gate and up."""
    weights: LoraWeights | None = None

    def pairs(self, adapter: Adapter) -> list[Pair | None]:
        """For each projection, the adapter's A and this rank's rows of B', if it has any."""
        rounded: dict[str, Pair | None] = {}

        def find(projection: Projection) -> Pair | None:
            for name, runs in projection.sources.items():
                if name not in rounded:
                    rounded[name] = self._rounded(adapter.modules, name)
                if pair := rounded[name]:
                    return pair[0], pair[1][..., list(itertools.chain(*runs)), :]
            return None

        return list(map(find, self.projections))

    def open(self, slots: int, rank: int, kernels: Kernels, buffers: Buffers) -> LoraWeights:
        """The slots. The first call makes them, and takes the buffer that a step with adapters needs."""
        if self.weights is None:
            if self.swiglu is not None:
                buffers.get(_UNFUSED, 0, self.top_k * self.swiglu.unfused().outputs)
            widths = [projection.outputs for projection in self.projections]
            self.weights = kernels.lora_weights(slots, widths, self.inputs, rank, experts=self.experts)
        return self.weights

    def add(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        adapters: torch.Tensor | None,
        kernels: Kernels,
        chosen: torch.Tensor | None = None,
    ) -> None:
        """Add each row's adapter to the base's product."""
        if adapters is not None and self.weights is not None:
            kernels.add_lora(x, self.weights, adapters, out, chosen=chosen)

    def write_swiglu(
        self, x: torch.Tensor, out: torch.Tensor, batch: ForwardBatch, chosen: torch.Tensor | None = None
    ) -> bool:
        """Compute the base's product too, since the adapters' come before the activation. False if there are none."""
        if self.swiglu is None or batch.adapters is None or self.weights is None:
            return False
        kernels, unfused = batch.kernels, self.swiglu.unfused()
        both = batch.buffer(_UNFUSED, self.top_k * unfused.outputs)
        if chosen is None:
            kernels.linear(x, unfused, out=both)
        else:
            both = kernels.expert_linear(x, unfused, chosen, out=both.unflatten(1, (self.top_k, -1)))
        kernels.add_lora(x, self.weights, batch.adapters, out, chosen=chosen, swiglu=both)
        return True

    def _rounded(self, modules: Mapping[str, LoraModule], name: str) -> Pair | None:
        """Experts that are adapted one by one are stacked, with zeros up to the largest rank and for those left out."""
        if EACH_EXPERT not in name:
            return modules[name].rounded() if name in modules else None
        names = {expert: name.replace(EACH_EXPERT, str(expert)) for expert in range(self.experts or 0)}
        found = {expert: modules[each].rounded() for expert, each in names.items() if each in modules}
        if not found:
            return None
        rank, outputs = max(len(a) for a, _ in found.values()), max(len(b) for _, b in found.values())
        all_a = torch.zeros(len(names), rank, self.inputs, dtype=torch.bfloat16)
        all_b = torch.zeros(len(names), outputs, rank, dtype=torch.bfloat16)
        for expert, (a, b) in found.items():
            all_a[expert, : len(a)], all_b[expert, :, : len(a)] = a, b
        return all_a, all_b
