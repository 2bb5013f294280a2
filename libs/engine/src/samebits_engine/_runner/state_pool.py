"""Which row of the pool holds which recurrent state.

A recurrent state cannot be rewound, so the forward pass also writes the state before each draft token to a spare row.
Rolling back swaps that row with the running slot's, and copies nothing. A snapshot that falls among draft tokens is
copied afterwards, if the tokens before it were accepted.

With a chunked delta rule, a row holds that rule's state at the last multiple of 16 tokens. The tokens since are in the
running slot's open chunks, which need no rolling back: the next step overwrites the rejected ones.
"""

from collections.abc import Sequence

import torch

from .._backend import PoolSizes, ScheduledChunk
from .._layers.device import Device


class StatePool:
    def __init__(self, pools: PoolSizes, size: int, device: Device) -> None:
        self._device, self._first_snapshot = device, pools.running
        first_spare = pools.running + pools.snapshots
        self.pool: torch.Tensor = device.zeros((first_spare + pools.drafts, size))
        """The running slots at first, then the snapshots, then the spares."""
        self._rows = list(range(pools.running))
        self._spares = list(reversed(range(first_spare, len(self.pool))))
        self._before_drafts: dict[int, list[int]] = {}

    def row_of(self, slot: int) -> int:
        return self._rows[slot]

    def begin(self, slot: int, snapshot: int | None) -> None:
        source = None if snapshot is None else self.pool[self._first_snapshot + snapshot]
        self._device.assign(self.pool[self._rows[slot]], source)

    def save(self, slot: int, snapshot: int) -> None:
        self._device.assign(self.pool[self._first_snapshot + snapshot], self.pool[self._rows[slot]])

    def abandon(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Take back the spares of a step that failed."""
        for chunk in chunks:
            self._spares += self._before_drafts.pop(chunk.slot, ())

    def intermediate_states(self, chunk: ScheduledChunk) -> list[tuple[int, int]]:
        """(row of the chunk, row of the pool) for each state that is to be written during the pass."""
        if not chunk.verify:
            return [(position - 1 - chunk.start, self._first_snapshot + slot) for position, slot in chunk.snapshots]
        if chunk.slot not in self._before_drafts:
            self._before_drafts[chunk.slot] = [self._spares.pop() for _ in chunk.verify]
        return list(enumerate(self._before_drafts[chunk.slot]))

    def roll_back(self, chunk: ScheduledChunk, accepted: int) -> None:
        """Leave the state after the drafts that were accepted."""
        if not chunk.verify:
            return
        after_row = [*self._before_drafts.pop(chunk.slot), self._rows[chunk.slot]]
        for position, slot in chunk.snapshots:
            if (row := position - 1 - chunk.start) <= accepted:
                self._device.assign(self.pool[self._first_snapshot + slot], self.pool[after_row[row]])
        self._rows[chunk.slot] = after_row.pop(accepted)
        self._spares += after_row
