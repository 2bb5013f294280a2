"""Copies between the pools and the lower tiers. They are done when they return.

A stored page or snapshot is laid out as `Footprint` says, whatever the size of the pools.
"""

import collections
import functools
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from samebits_hicache import Copied, Copy, Move

from ..._backend import KV, SNAPSHOT

_Bytes = NDArray[np.uint8]
_LARGE = 1 << 20
_SPARE_BYTES = 192 << 20


class Transfers:
    """The back end's side of `samebits_hicache.Device`."""

    kv: torch.Tensor
    states: torch.Tensor
    _running: int

    def host_buffer(self, size: int) -> memoryview:
        """Large buffers come back when they are dropped: the first touch of new memory costs more than the copy."""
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
        pools = {KV: np.moveaxis(_as_bytes(self.kv), 3, 0), SNAPSHOT: _as_bytes(self.states)[self._running :]}
        for move in moves:
            slot = pools[move.component][move.slot]
            yield slot, np.frombuffer(move.data, np.uint8).reshape(slot.shape)


def _as_bytes(pool: torch.Tensor) -> _Bytes:
    return pool.view(torch.uint8).numpy() if pool.numel() else np.empty(pool.shape, np.uint8)
