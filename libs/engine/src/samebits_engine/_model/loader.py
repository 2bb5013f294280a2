"""Turns a checkpoint's tensors into the forms that the kernels read."""

import attrs
import torch

from samebits_row_kernels import Team, Weight

from .._checkpoint import ModelConfig, Tensors


@attrs.frozen
class Loader:
    config: ModelConfig
    tensors: Tensors
    team: Team
    dtype: torch.dtype
    prefix: str = ""

    def within(self, prefix: str) -> "Loader":
        return attrs.evolve(self, prefix=f"{self.prefix}{prefix}.")

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self.tensors.read(self.prefix + name, *shape)

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        return self.read(name, *shape).to(torch.float32, copy=True)

    def norm_scale(self, name: str, size: int) -> torch.Tensor:
        scale = self.floats(f"{name}.weight", size)
        return scale + 1 if self.config.qwen else scale

    def stacked(self, inputs: int, **outputs: int) -> Weight:
        """The named projections as one matrix, in the order given."""
        weight, first = Weight.empty(sum(outputs.values()), inputs, self.dtype), 0
        for name, count in outputs.items():
            for offset, rows in self.tensors.pieces(f"{self.prefix}{name}.weight", count, inputs):
                weight.fill(first + offset, rows, on=self.team)
            first += count
        return weight
