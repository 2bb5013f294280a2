"""Turns a checkpoint's tensors into the forms that the kernels read."""

import attrs
import torch

from .._checkpoint import ModelConfig, Tensors
from .device import Device, Weight


@attrs.frozen
class Loader:
    config: ModelConfig
    tensors: Tensors
    device: Device
    prefix: str = ""

    def within(self, prefix: str) -> "Loader":
        return attrs.evolve(self, prefix=f"{self.prefix}{prefix}.")

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self.tensors.read(self.prefix + name, *shape)

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        return self.device.place(self.read(name, *shape).to(torch.float32, copy=True))

    def norm_scale(self, name: str, size: int) -> torch.Tensor:
        scale = self.floats(f"{name}.weight", size)
        return scale + 1 if self.config.qwen else scale

    def stacked(self, inputs: int, **outputs: int) -> Weight:
        """The named projections as one matrix, in the order given."""
        weight, first = self.device.kernels.empty_weight(sum(outputs.values()), inputs), 0
        for name, count in outputs.items():
            for offset, rows in self.tensors.pieces(f"{self.prefix}{name}.weight", count, inputs):
                self.device.kernels.fill(weight, first + offset, rows)
            first += count
        return weight
