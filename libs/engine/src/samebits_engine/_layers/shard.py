"""The part of a model that one rank holds: a stage's layers, and of each layer a strip of heads and outputs.

No sum is ever split between ranks. Each computes whole output elements, in the order that one rank would use, and then
they gather them. So the layout changes no bit.
"""

import functools
from collections.abc import Callable

import attrs
import torch

from .._checkpoint.config import DeltaShape, ModelConfig
from .device import Kernels, Weight


@attrs.frozen(kw_only=True)
class Shard:
    """By default the whole model, without its MTP head."""

    mtp: bool = False
    pp_rank: int = 0
    pp_size: int = 1
    tp_rank: int = 0
    tp_size: int = 1
    all_gather: Callable[[torch.Tensor, torch.Tensor], None] | None = None
    """From this rank's strip and the other ranks', fills a tensor that has them side by side in its last dimension."""

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    @property
    def has_mtp(self) -> bool:
        """Whether the MTP head is here."""
        return self.mtp and self.is_last_stage

    def layers(self, config: ModelConfig) -> range:
        count = len(config.recurrent)
        return range(self.pp_rank * count // self.pp_size, (self.pp_rank + 1) * count // self.pp_size)

    def size(self, count: int) -> int:
        """How many of `count` heads or outputs are here. Where there are fewer than strips, neighbours hold copies."""
        return max(count // self.tp_size, 1)

    def of(self, count: int, unit: int = 1, offset: int = 0) -> slice:
        """This rank's indices, among `count` heads of `unit` values each that begin at `offset`."""
        first = offset + self.tp_rank * count // self.tp_size * unit
        return slice(first, first + self.size(count) * unit)

    def delta(self, shape: DeltaShape) -> DeltaShape:
        return attrs.evolve(shape, key_heads=self.size(shape.key_heads), value_heads=self.size(shape.value_heads))

    def channels(self, shape: DeltaShape) -> list[slice]:
        """This rank's channels of q, of k and of v."""
        keys = shape.key_heads * shape.key_size
        return [self.of(keys), self.of(keys, offset=keys), self.of(shape.channels - 2 * keys, offset=2 * keys)]

    def own(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix[:, self.of(matrix.shape[1])]

    def gather(self, whole: torch.Tensor, kernels: Kernels, strip: torch.Tensor | None = None) -> torch.Tensor:
        """Complete a tensor of which each rank has computed a `strip`, by default in its `own` columns."""
        if self.all_gather is not None:
            kernels.call(functools.partial(self.all_gather, self.own(whole) if strip is None else strip, whole))
        return whole

    def linear(
        self, x: torch.Tensor, weight: Weight, out: torch.Tensor, kernels: Kernels, *, add: bool = False
    ) -> torch.Tensor:
        """All of `out`, from a weight that holds either this rank's outputs or every one."""
        if weight.outputs == out.shape[1]:
            return kernels.linear(x, weight, out=out, add=add)
        kernels.linear(x, weight, out=self.own(out), add=add)
        return self.gather(out, kernels)
