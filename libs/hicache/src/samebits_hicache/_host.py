"""The host tier: a cache in host memory, with one budget for the blocks of all components.

Blocks are evicted from the front of one queue. That is in LRU order, but for those that `Rotation` moves to the front.
Before all of them go the stale blocks, whose fingerprint is no longer served.

Eviction comes before allocation, so the budget holds at every moment. A payload never changes once it is copied.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence, Set

from ._device import Buffer
from ._format import stored_size
from ._keys import Block
from ._rotation import Rotation


class HostTier:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._buffers: OrderedDict[Block, Buffer] = OrderedDict()
        self._served: Set[str] | None = None
        self._stale: OrderedDict[Block, None] = OrderedDict()
        self._stale_bytes = 0
        self.rotation = Rotation(capacity)

    def __contains__(self, block: Block) -> bool:
        return block in self._buffers

    def __getitem__(self, block: Block) -> Buffer:
        return self._buffers[block]

    def __iter__(self) -> Iterator[Block]:
        """In the order of the queue."""
        return iter(self._buffers)

    def __reversed__(self) -> Iterator[Block]:
        return reversed(self._buffers)

    def serve(self, fingerprints: Set[str]) -> None:
        self._served = fingerprints
        self._stale = OrderedDict.fromkeys(filter(self._is_stale, self._buffers))
        self._stale_bytes = sum(map(stored_size, self._stale))

    def takes(self, blocks: Sequence[Block]) -> bool:
        """Stale blocks may displace only others that are."""
        stale = sum(stored_size(block) for block in blocks if self._is_stale(block))
        return stale <= self.capacity - self.used + self._stale_bytes

    def refresh(self, blocks: Sequence[Block]) -> None:
        """Mark a prefix as used. Its last blocks are evicted first, since they are useless without the earlier ones."""
        for block in reversed(blocks):
            if block in self._buffers:
                self._buffers.move_to_end(block)
                if self._is_stale(block):
                    self._stale.move_to_end(block)

    def demote(self, blocks: Iterable[Block]) -> None:
        """Evict these next, the last of them first."""
        for block in blocks:
            if block in self._buffers:
                self._buffers.move_to_end(block, last=False)

    def make_room(self, size: int, *, spare_due: bool) -> dict[Block, Buffer]:
        """Evict until `size` more bytes fit, and return what was evicted. `spare_due` stops at a block that is due."""
        evicted = {}
        while self.used + size > self.capacity:
            if self._stale:
                block, _ = self._stale.popitem(last=False)
                self._stale_bytes -= stored_size(block)
            else:
                block = next(iter(self._buffers))
                if spare_due and self.rotation.is_due(block):
                    break
            buffer = self._buffers.pop(block)
            buffer.copy.wait()
            self.used -= stored_size(block)
            evicted[block] = buffer
        return evicted

    def add(self, blocks: Iterable[Block], buffers: Iterable[Buffer]) -> None:
        for block, buffer in zip(blocks, buffers, strict=True):
            self._buffers[block] = buffer
            self.used += stored_size(block)
            if self._is_stale(block):
                self._stale[block] = None
                self._stale_bytes += stored_size(block)

    def _is_stale(self, block: Block) -> bool:
        return self._served is not None and block.fingerprint not in self._served
