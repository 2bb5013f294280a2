"""Turns a checkpoint's tensors into the forms that the kernels read."""

from collections.abc import Sequence

import attrs
import torch

from .._checkpoint.config import ModelConfig
from .._checkpoint.weights import SafetensorsWeights
from .device import Device, Weight
from .shard import Shard


@attrs.frozen
class Loader:
    config: ModelConfig
    tensors: SafetensorsWeights
    device: Device
    shard: Shard
    prefix: str = ""

    def within(self, prefix: str) -> "Loader":
        return attrs.evolve(self, prefix=f"{self.prefix}{prefix}.")

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self.tensors.read(self.prefix + name, *shape)

    def floats(self, name: str, *shape: int, rows: Sequence[slice] = (slice(None),)) -> torch.Tensor:
        stored = self.read(name, *shape)
        return self.device.place(torch.cat([stored[part] for part in rows]).float())

    def norm_scale(self, name: str, size: int) -> torch.Tensor:
        scale = self.floats(f"{name}.weight", size)
        return scale + 1 if self.config.qwen else scale

    def stacked(self, inputs: int, **outputs: int) -> Weight:
        """The named projections as one matrix, in the order given."""
        return self.joined(inputs, [(name, count, slice(0, count)) for name, count in outputs.items()])

    def strip(self, inputs: int, **outputs: int) -> Weight:
        """As `stacked`, with this rank's outputs of each."""
        return self.joined(inputs, [(name, count, self.shard.of(count)) for name, count in outputs.items()])

    def joined(self, inputs: int, parts: Sequence[tuple[str, int, slice]]) -> Weight:
        """One matrix from (a projection's name, its outputs, those to take)."""
        weight, first = self.device.kernels.empty_weight(sum(rows.stop - rows.start for *_, rows in parts), inputs), 0
        for name, count, wanted in parts:
            for offset, piece in self.tensors.pieces(f"{self.prefix}{name}.weight", count, inputs):
                if len(rows := piece[max(wanted.start - offset, 0) : max(wanted.stop - offset, 0)]):
                    self.device.kernels.fill(weight, first, rows)
                    first += len(rows)
        return weight
