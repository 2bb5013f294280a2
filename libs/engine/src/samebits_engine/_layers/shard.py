"""The part of a model that one rank holds: a pipeline stage's layers, and a tensor-parallel shard of each.

No sum is ever split between ranks, so there is no all-reduce. Every matrix is sharded by its outputs: each rank
computes whole output elements, in the order that a single rank would use, and an all-gather joins them. The parallel
layout therefore changes no bit.
"""

import functools
from collections.abc import Callable

import attrs
import torch

from .kernels import Kernels


@attrs.frozen(kw_only=True)
class Shard:
    """By default the whole model, without its MTP module."""

    mtp: bool = False
    pp_rank: int = 0
    pp_size: int = 1
    tp_rank: int = 0
    tp_size: int = 1
    all_gather: Callable[[torch.Tensor, torch.Tensor], None] | None = None
    """Takes this rank's part, and fills a tensor that has all ranks' parts side by side in its last dimension."""

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    @property
    def has_mtp(self) -> bool:
        return self.mtp and self.is_last_stage

    def layers(self, count: int) -> range:
        """This stage's layers, of a model that has `count`."""
        return range(self.pp_rank * count // self.pp_size, (self.pp_rank + 1) * count // self.pp_size)

    def size(self, count: int) -> int:
        """How many of `count` heads or outputs are here. With fewer heads than ranks, neighbours hold copies."""
        return max(count // self.tp_size, 1)

    def of(self, count: int, unit: int = 1, offset: int = 0) -> slice:
        """This rank's indices, among `count` heads of `unit` values each that begin at `offset`."""
        first = offset + self.tp_rank * count // self.tp_size * unit
        return slice(first, first + self.size(count) * unit)

    def of_sections(self, *sections: int) -> list[slice]:
        """This rank's indices, in sections of these sizes that follow one another and are each sharded."""
        return [self.of(size, offset=sum(sections[:index])) for index, size in enumerate(sections)]

    def own(self, matrix: torch.Tensor) -> torch.Tensor:
        """This rank's columns."""
        return matrix[:, self.of(matrix.shape[1])]

    def gather(self, whole: torch.Tensor, kernels: Kernels, part: torch.Tensor | None = None) -> torch.Tensor:
        """Complete a tensor of which each rank has computed a `part`, by default in its `own` columns."""
        if self.all_gather is not None:
            kernels.call(functools.partial(self.all_gather, self.own(whole) if part is None else part, whole))
        return whole
