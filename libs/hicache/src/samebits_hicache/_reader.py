"""The way from the store: its gates, and the calls that run on the lane's threads.

No byte leaves here unverified. A block that fails is deleted, so that it costs one miss and not one for each request.
"""

import contextlib
import time
from collections.abc import Sequence, Set

import attrs

from ._device import Buffer, DeviceTier
from ._format import fault
from ._keys import Block, Chain
from ._lane import Call, Lane, size_of
from ._ledger import Prefetch
from ._options import TierOptions
from ._store import Store, StoreError

_FIRST_PROBE = 16


@attrs.frozen
class Read:
    """The blocks of a batch up to the first that could not be had, and why it could not."""

    buffers: list[Buffer]
    failure: Prefetch | None = None
    detail: str = ""


class Reader:
    def __init__(self, store: Store, lane: Lane, device: DeviceTier, options: TierOptions) -> None:
        self.store = store
        self.lane = lane
        self._device = device
        self._options = options
        self._searches = self._burst = max(options.prefetch_rate, 1)
        self._refilled_at = time.monotonic()

    def refusal(self, unmatched: int, *, expected: bool) -> Prefetch | None:
        """Why the store may not be searched now. An `expected` prefix is subject to no threshold and no rate."""
        if not expected and unmatched < self._options.prefetch_threshold:
            return Prefetch.BELOW_THRESHOLD
        if self.lane.stalled:
            return Prefetch.STORE_DOWN
        return None if expected or self._take_search() else Prefetch.RATE_LIMITED

    def search(self, chain: Chain, path: Sequence[Block], local: Set[Block], ends: range) -> Call[set[Block]]:
        """Which blocks the store has: of `path` up to the first that is not `local` either, and of states before it."""
        return self.lane.submit(lambda: self._search(chain, path, local, ends), keys=len(path) + len(ends))

    def read(self, blocks: Sequence[Block]) -> Call[Read]:
        return self.lane.submit(lambda: self._read(blocks), size=size_of(blocks), keys=len(blocks))

    def _take_search(self) -> bool:
        now = time.monotonic()
        self._searches = min(self._burst, self._searches + (now - self._refilled_at) * self._options.prefetch_rate)
        self._refilled_at = now
        if self._searches < 1:
            return False
        self._searches -= 1
        return True

    def _search(self, chain: Chain, path: Sequence[Block], local: Set[Block], ends: range) -> set[Block]:
        """Probes double in size, so a cold store is asked for a few keys however long the prompt is."""
        found: set[Block] = set()
        gap, asked = None, 0
        while gap is None and (probe := path[asked : 2 * asked + _FIRST_PROBE]):
            found |= self._present(probe)
            gap = next((block.position for block in probe if block not in found and block not in local), None)
            asked += len(probe)
        return found | self._present([block for end in ends if gap is None or end < gap for block in chain.state(end)])

    def _present(self, blocks: Sequence[Block]) -> set[Block]:
        answers = self.store.contains([block.key for block in blocks])
        return {block for block, present in zip(blocks, answers, strict=True) if present}

    def _read(self, blocks: Sequence[Block]) -> Read:
        buffers = [self._device.buffer(block) for block in blocks]
        lengths = self.store.read([block.key for block in blocks], [buffer.data for buffer in buffers])
        for index, (block, buffer, length) in enumerate(zip(blocks, buffers, lengths, strict=True)):
            name = f"the {block.component.name} block {block.key.hex()} at position {block.position}"
            if length is None:
                return Read(buffers[:index], Prefetch.VANISHED, f"{name} is gone")
            if (problem := fault(block, buffer.data, length)) is not None:
                with contextlib.suppress(StoreError):
                    self.store.delete([block.key])
                return Read(buffers[:index], Prefetch.CORRUPT, f"{name}: {problem}")
        return Read(buffers)
