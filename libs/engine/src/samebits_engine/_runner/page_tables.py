"""The page tables on the device, kept up to date with work that does not depend on their length.

Each running slot has a table, to which a decode step adds only its new pages. The kernels read a second set, in the
order of the batch. The device copies a table there when it has changed, or has moved to another place in the batch.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits_row_kernels import PAGE_TOKENS

from .._backend import ScheduledChunk
from .._layers.device import Device


class KnownPages:
    """How much of each running slot's page table has been read, and cannot have changed since.

    It follows the rule of `ScheduledChunk.pages`: from a slot's second decode chunk on, its table only grows.
    """

    def __init__(self) -> None:
        self._decodes = Counter[int]()
        self._known: dict[int, int] = {}

    def forget(self, slot: int) -> None:
        self._decodes[slot] = self._known[slot] = 0

    def count_step(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Call it once for each step, before `advance`."""
        for chunk in chunks:
            if chunk.decode:
                self._decodes[chunk.slot] += 1
            else:
                self.forget(chunk.slot)

    def advance(self, slot: int, length: int) -> int:
        """How many pages were known. The caller is to read the rest, up to `length`."""
        known = self._known.get(slot, 0)
        if self._decodes[slot] >= 2:
            self._known[slot] = max(known, length)
        return known


class PageTables:
    def __init__(
        self, slots: int, context: int, device: Device, local_pages: Callable[[Any], NDArray[Any]] = np.asarray
    ) -> None:
        """`local_pages` turns the scheduler's page numbers into those of this rank's pool."""
        self._device, self._local_pages, self.known = device, local_pages, KnownPages()
        self._by_slot = device.table(slots, -(-context // PAGE_TOKENS))
        self.in_batch_order = device.zeros(self._by_slot.host.shape, self._by_slot.device.dtype)
        self._copied: dict[int, int] = {}
        """For each row of `in_batch_order` that is up to date, its slot."""

    def load(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Make row i of `in_batch_order` the table of chunk i."""
        copied, self._copied = self._copied, {}  # It stays empty if this fails.
        cells, stale, width = [], [], 0
        for row, chunk in enumerate(chunks):
            length = -(-chunk.end // PAGE_TOKENS)
            if (known := self.known.advance(chunk.slot, length)) < length:
                cells.append(self._write(chunk.slot, known, chunk.pages[known:length]))
            if known < length or copied.get(row) != chunk.slot:
                stale.append(row)
                width = max(width, known, length)
        if cells:
            self._send(np.concatenate(cells))
        if stale:
            slots = [chunks[row].slot for row in stale]
            self._device.copy(self._by_slot.device[:, :width], slots, self.in_batch_order[:, :width], stale)
        self._copied = {row: chunk.slot for row, chunk in enumerate(chunks)}

    def _send(self, cells: NDArray[np.intp]) -> None:
        try:
            self._device.send_cells(self._by_slot, cells)
        except BaseException:
            self._by_slot.host.put(cells, -1)  # Or a later step would take them for sent.
            raise

    def _write(self, slot: int, first: int, pages: Sequence[int]) -> NDArray[np.intp]:
        """Returns the cells that have changed. A prefill chunk brings its whole table, little of which is new."""
        table, new = self._by_slot.host, self._local_pages(np.asarray(pages, np.int32))
        old = table[slot, first : first + len(new)]
        changed = np.flatnonzero(old != new)
        old[:] = new
        return changed + int(slot * table.shape[1] + first)
