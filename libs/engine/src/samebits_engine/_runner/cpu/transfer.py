"""Copies between the pools and host buffers. They are done when they return."""

import collections
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from samebits_hicache import HEADER_BYTES, Copied, Copy, Move

_Bytes = NDArray[np.uint8]
_LARGE = 1 << 20
_SPARE_BYTES = 192 << 20


def spare_bytes(payloads: Sequence[int]) -> int:
    """The most memory that `host_buffer` keeps for reuse, for blocks with payloads of these sizes."""
    return sum(_SPARE_BYTES for payload in set(payloads) if _LARGE <= HEADER_BYTES + payload <= _SPARE_BYTES)


class Transfers:
    """The back end's side of `samebits_hicache.Device`."""

    def attach(self, blocks: Mapping[str, Sequence[torch.Tensor]]) -> None:
        """Takes `MemoryPool.blocks`."""
        self._blocks = {
            component: [part.view(torch.uint8).numpy() for part in parts if part.numel()]
            for component, parts in blocks.items()
        }

    def host_buffer(self, size: int) -> memoryview:
        """Large buffers are reused once dropped, since the first touch of new memory costs more than the copy."""
        if size < _LARGE:
            return np.empty(size, np.uint8).data
        spares = self._spares.setdefault(size, collections.deque(maxlen=_SPARE_BYTES // size))
        try:
            memory = spares.pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        lent = memory[:]
        weakref.finalize(lent, spares.append, memory)
        return lent.data

    @functools.cached_property
    def _spares(self) -> dict[int, collections.deque[_Bytes]]:
        return {}

    def copy_out(self, moves: Sequence[Move]) -> Copy:
        for slot, data in self._pairs(moves):
            data[...] = slot
        return Copied()

    def copy_in(self, moves: Sequence[Move]) -> Copy:
        for slot, data in self._pairs(moves):
            slot[...] = data
        return Copied()

    def _pairs(self, moves: Sequence[Move]) -> Iterator[tuple[_Bytes, _Bytes]]:
        for move in moves:
            data = np.frombuffer(move.data, np.uint8)
            for part in self._blocks[move.component]:
                slot = part[move.slot]
                yield slot, data[: slot.size].reshape(slot.shape)
                data = data[slot.size :]
