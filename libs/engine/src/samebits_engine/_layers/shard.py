"""The part of a model that one rank holds: a pipeline stage's layers, and a tensor-parallel shard of each.

No sum is ever split between ranks, so there is no all-reduce. Every matrix is sharded by its outputs: each rank
computes whole output elements, in the order that a single rank would use, and an all-gather joins them. The parallel
layout therefore changes no bit.

Context-parallel ranks share out the KV pages of one shard of attention's heads, as in Helix parallelism: each of them
projects all of those heads' queries, keys and values, and from attention's output on they are tensor-parallel ranks.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import attrs
import torch

from .kernels import Kernels


class ContextGroup(Protocol):
    """The context-parallel ranks that have the same heads. All tensors are contiguous."""

    def all_to_all(self, sent: torch.Tensor, received: torch.Tensor, counts: Sequence[int]) -> None:
        """Send each rank an equal part of the rows, and receive `counts` rows from each."""

    def broadcast_parts(self, parts: Sequence[torch.Tensor]) -> None:
        """Each rank has filled its own part, and receives the others."""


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
    cp_rank: int = 0
    cp_size: int = 1
    cp_shards: int = 1
    """How many tensor-parallel shards the ranks of a context group hold between them."""
    context_group: ContextGroup | None = None

    @property
    def attention(self) -> "Shard":
        """For the heads whose queries, keys and values are computed here."""
        return Shard(tp_rank=self.tp_rank // self.cp_shards, tp_size=self.tp_size // self.cp_shards)

    @property
    def within_attention(self) -> "Shard":
        """For this rank's own heads among those."""
        return Shard(tp_rank=self.tp_rank % self.cp_shards, tp_size=self.cp_shards)

    @property
    def copies(self) -> int:
        """How many neighbouring ranks hold the same weights and recurrent states."""
        return self.cp_size // self.cp_shards

    @property
    def communicates(self) -> bool:
        """Whether its layers wait for other ranks."""
        return self.all_gather is not None or self.context_group is not None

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
