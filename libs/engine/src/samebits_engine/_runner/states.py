"""Which row of the pool holds which recurrent state.

A state cannot be rewound, so the state before each draft is written in passing to a spare row. Rolling back swaps that
row with the running slot's, and copies nothing. A snapshot among drafts is copied afterwards, if it was reached.
"""

from collections.abc import Sequence

import torch

from .._backend import Pools, Span
from .._model import Device


class States:
    def __init__(self, pools: Pools, size: int, device: Device) -> None:
        self._device, self._first_snapshot = device, pools.running
        first_spare = pools.running + pools.snapshots
        self.pool: torch.Tensor = device.zeros((first_spare + pools.drafts, size))
        """The running slots at first, then the snapshots, then the spares."""
        self._homes = list(range(pools.running))
        self._spares = list(reversed(range(first_spare, len(self.pool))))
        self._before_drafts: dict[int, list[int]] = {}

    def home(self, slot: int) -> int:
        return self._homes[slot]

    def begin(self, slot: int, snapshot: int | None) -> None:
        source = None if snapshot is None else self.pool[self._first_snapshot + snapshot]
        self._device.assign(self.pool[self._homes[slot]], source)

    def abandon(self, spans: Sequence[Span]) -> None:
        """Take back the spares of a step that failed."""
        for span in spans:
            self._spares += self._before_drafts.pop(span.slot, ())

    def in_passing(self, span: Span) -> list[tuple[int, int]]:
        """(row of the span, row of the pool) for each state that is to be written during the pass."""
        if not span.checks:
            return [(position - 1 - span.start, self._first_snapshot + slot) for position, slot in span.snapshots]
        if span.slot not in self._before_drafts:
            self._before_drafts[span.slot] = [self._spares.pop() for _ in span.checks]
        return list(enumerate(self._before_drafts[span.slot]))

    def settle(self, span: Span, accepted: int) -> None:
        """Leave the state after the drafts that were accepted."""
        if not span.checks:
            return
        after_row = [*self._before_drafts.pop(span.slot), self._homes[span.slot]]
        for position, slot in span.snapshots:
            if (row := position - 1 - span.start) <= accepted:
                self._device.assign(self.pool[self._first_snapshot + slot], self.pool[after_row[row]])
        self._homes[span.slot] = after_row.pop(accepted)
        self._spares += after_row
