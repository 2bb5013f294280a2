"""Copies between the pools and pinned memory, on a stream of their own. Blocks are laid out as on the CPU.

Only the compute stream ever touches a pool: it moves blocks to or from a staging buffer, at the speed of the GPU's
memory. So copies take effect in order with the steps, while the slow half over the bus overlaps with them. A staging
buffer is handed between the streams by one event, which each records after its turn and awaits before the next.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from samebits_hicache import Copied, Copy, Move

STAGING_BYTES = 128 << 20


@attrs.frozen
class _Copy:
    _event: Any

    def done(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        self._event.synchronize()


@attrs.define(eq=False)
class _Staging:
    memory: torch.Tensor
    released: Any


class Transfers:
    def __init__(self, pools: Mapping[str, Sequence[torch.Tensor]], where: torch.device) -> None:
        """`pools` is `MemoryPool.blocks`."""
        self._pools, self._where, self._api = pools, where, torch.get_device_module(where)
        self._bus = self._api.Stream()
        size = max(STAGING_BYTES, *(sum(part[:1].nbytes for part in parts) for parts in pools.values()))
        memories = [torch.empty(size, dtype=torch.uint8, device=where) for _ in range(2)]
        self._buffers = itertools.cycle([_Staging(memory, self._mark(self._compute)) for memory in memories])

    @property
    def _compute(self) -> Any:
        return self._api.current_stream(self._where)

    def copy_out(self, moves: Sequence[Move]) -> Copy:
        copy: Copy = Copied()
        for staging, slots, staged, hosts in self._batches(moves):
            self._take_turn(self._compute, staging, slots, staged)
            copy = self._take_turn(self._bus, staging, staged, hosts)
        return copy

    def copy_in(self, moves: Sequence[Move]) -> Copy:
        copy: Copy = Copied()
        for staging, slots, staged, hosts in self._batches(moves):
            copy = self._take_turn(self._bus, staging, hosts, staged)
            self._take_turn(self._compute, staging, staged, slots)
        return copy

    def close(self) -> None:
        """Wait for the bus, before the staging memory goes to another use."""
        self._mark(self._bus).synchronize()

    def _batches(self, moves: Sequence[Move]) -> Iterator[tuple[_Staging, Any, Any, Any]]:
        """As many moves at a time as fit a staging buffer, with views of each in the pool, staged and on the host."""
        done = 0
        while done < len(moves):
            staging, views, used = next(self._buffers), [], 0
            while done < len(moves) and used + len((move := moves[done]).data) <= len(staging.memory):
                host = torch.frombuffer(move.data, dtype=torch.uint8)
                for part in self._pools[move.component]:
                    slot = part[move.slot].view(torch.uint8)
                    views.append(
                        (slot, staging.memory[used:][: slot.nbytes].view_as(slot), host[: slot.nbytes].view_as(slot))
                    )
                    host, used = host[slot.nbytes :], used + slot.nbytes
                done += 1
            slots, staged, hosts = zip(*views, strict=True)
            yield staging, slots, staged, hosts

    def _take_turn(
        self, stream: Any, staging: _Staging, sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
    ) -> Copy:
        staging.released.wait(stream)
        with self._api.stream(stream):
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)
        staging.released = self._mark(stream)
        return _Copy(staging.released)

    def _mark(self, stream: Any) -> Any:
        event = self._api.Event()
        event.record(stream)
        return event
