"""Moves activations between ranks: gloo on CPUs, NCCL on GPUs. They are copied, never summed, so no bit can change."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._layers.device import Device
from .._layers.shard import Shard
from .rendezvous import Rendezvous


class Collectives:
    device: Device
    """Set once the model is loaded."""

    def __init__(self, rendezvous: Rendezvous, shard: Shard, *, nccl: bool) -> None:
        rank, stage_size = rendezvous.rank, rendezvous.size // shard.pp_size
        first, copies = shard.pp_rank * stage_size, shard.copies

        def join(purpose: str, members: range) -> Any:
            return rendezvous.group(purpose, members, nccl=nccl) if len(members) > 1 else None

        self._shard, self._nccl = shard, nccl
        self._tp_group = join("tp", range(first + rank % copies, first + stage_size, copies))
        self._cp_group = join("cp", range(rank - shard.cp_rank, rank - shard.cp_rank + shard.cp_size))
        self._pp_group = join("pp", range(rank - first, rendezvous.size, stage_size))
        self._staging: dict[torch.dtype, torch.Tensor] = {}

    def all_gather(self, part: torch.Tensor, whole: torch.Tensor) -> None:
        shard = self._shard
        staged = self._staged((shard.tp_size, *part.shape), part.dtype)
        self.device.assign(own := staged[shard.tp_rank], part)
        group, parts = self._tp_group, list(staged.unbind())
        if self._nccl:
            transfers = [group.allgather([parts], [own])]
        else:  # gloo's all-gather goes round a ring, with a network round trip for each rank. This takes one in all.
            others = [rank for rank in range(shard.tp_size) if rank != shard.tp_rank]
            transfers = [group.recv([parts[rank]], rank, 0) for rank in others]
            transfers += [group.send([own], rank, 0) for rank in others]
        for transfer in transfers:
            transfer.wait()
        self.device.assign(whole.unflatten(-1, (shard.tp_size, -1)), staged.movedim(0, -2))

    def all_to_all(self, sent: torch.Tensor, received: torch.Tensor, counts: Sequence[int]) -> None:
        self._cp_group.alltoall_base(received, sent, list(counts), [len(sent) // len(counts)] * len(counts)).wait()

    def broadcast_parts(self, parts: Sequence[torch.Tensor]) -> None:
        for transfer in [self._cp_group.broadcast(part, rank) for rank, part in enumerate(parts) if len(part)]:
            transfer.wait()

    def send_to_next_stage(self, rows: torch.Tensor) -> None:
        self.device.assign(staged := self._staged(rows.shape, rows.dtype), rows)
        self._pp_group.send([staged], self._shard.pp_rank + 1, 0).wait()

    def receive_from_previous_stage(self, rows: torch.Tensor) -> None:
        self._pp_group.recv([staged := self._staged(rows.shape, rows.dtype)], self._shard.pp_rank - 1, 0).wait()
        self.device.assign(rows, staged)

    def _staged(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A contiguous staging buffer, valid until the next call."""
        size = math.prod(shape)
        if len(self._staging.get(dtype, ())) < size:
            self._staging[dtype] = self.device.zeros((2 * size,), dtype)
        return self._staging[dtype][:size].view(shape)
