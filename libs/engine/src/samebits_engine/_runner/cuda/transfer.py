"""Copies between the pools and pinned memory, on a stream of their own. Blocks are laid out as on the CPU.

Only the compute stream ever touches a pool: it moves blocks to or from a *stage*, at the speed of the GPU's memory. So
copies take effect in order with the steps, while the slow half over the bus overlaps with them. A stage is handed
between the streams by one event, which each records after its turn and awaits before the next.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from samebits_hicache import Copied, Copy, Move

STAGE_BYTES = 128 << 20


@attrs.frozen
class _Copy:
    _event: Any

    def done(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        self._event.synchronize()


@attrs.define(eq=False)
class _Stage:
    memory: torch.Tensor
    released: Any


class Transfers:
    def __init__(self, pools: Mapping[str, torch.Tensor], where: torch.device) -> None:
        """`pools` has each component's slots along the first dimension."""
        self._pools, self._where, self._api = pools, where, torch.get_device_module(where)
        self._bus = self._api.Stream()
        size = max(STAGE_BYTES, *(pool[:1].nbytes for pool in pools.values()))
        memories = [torch.empty(size, dtype=torch.uint8, device=where) for _ in range(2)]
        self._stages = itertools.cycle([_Stage(memory, self._mark(self._compute)) for memory in memories])

    @property
    def _compute(self) -> Any:
        return self._api.current_stream(self._where)

    def copy_out(self, moves: Sequence[Move]) -> Copy:
        copy: Copy = Copied()
        for stage, slots, staged, hosts in self._loads(moves):
            self._take_turn(self._compute, stage, slots, staged)
            copy = self._take_turn(self._bus, stage, staged, hosts)
        return copy

    def copy_in(self, moves: Sequence[Move]) -> Copy:
        copy: Copy = Copied()
        for stage, slots, staged, hosts in self._loads(moves):
            copy = self._take_turn(self._bus, stage, hosts, staged)
            self._take_turn(self._compute, stage, staged, slots)
        return copy

    def close(self) -> None:
        """Wait for the bus, before the stages' memory goes to another use."""
        self._mark(self._bus).synchronize()

    def _loads(self, moves: Sequence[Move]) -> Iterator[tuple[_Stage, Any, Any, Any]]:
        """As many moves at a time as fit a stage, with three views of each: in its pool, staged and on the host."""
        done = 0
        while done < len(moves):
            stage, views, used = next(self._stages), [], 0
            while done < len(moves) and (end := used + len(moves[done].data)) <= len(stage.memory):
                slot = self._pools[moves[done].component][moves[done].slot].view(torch.uint8)
                host = torch.frombuffer(moves[done].data, dtype=torch.uint8)
                views.append((slot, stage.memory[used:end].view(slot.shape), host.view(slot.shape)))
                done, used = done + 1, end
            slots, staged, hosts = zip(*views, strict=True)
            yield stage, slots, staged, hosts

    def _take_turn(
        self, stream: Any, stage: _Stage, sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
    ) -> Copy:
        stage.released.wait(stream)
        with self._api.stream(stream):
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)
        stage.released = self._mark(stream)
        return _Copy(stage.released)

    def _mark(self, stream: Any) -> Any:
        event = self._api.Event()
        event.record(stream)
        return event
