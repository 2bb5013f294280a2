"""Reads from the store: decides whether a lookup may run, and runs lookups and reads on the I/O queue's threads.

Every block is verified before it is returned. A corrupt one is deleted, so it costs one miss and not one per request.
"""

import contextlib
import time
from collections.abc import Sequence, Set

import attrs

from ._backends.store import Store, StoreError
from ._device import Buffer, DeviceTier
from ._format import find_corruption
from ._io_queue import IOQueue, Operation, size_of
from ._keys import Block, Chain
from ._options import TierOptions
from ._stats import Prefetch

_FIRST_PROBE = 16


@attrs.frozen
class ReadResult:
    """The blocks of a batch up to the first that failed, and why that one failed."""

    buffers: list[Buffer]
    failure: Prefetch | None = None
    detail: str = ""


class StorageReader:
    def __init__(self, store: Store, io_queue: IOQueue, device: DeviceTier, options: TierOptions) -> None:
        self.store = store
        self.io_queue = io_queue
        self._device = device
        self._options = options
        self._rate_tokens = self._burst = max(options.prefetch_rate, 1)
        self._refilled_at = time.monotonic()

    def skip_reason(self, unmatched: int, *, expected: bool) -> Prefetch | None:
        """Why the store may not be searched now. An `expected` prefix bypasses the threshold and the rate limit."""
        if not expected and unmatched < self._options.prefetch_threshold:
            return Prefetch.BELOW_THRESHOLD
        if self.io_queue.stalled:
            return Prefetch.STORE_DOWN
        return None if expected or self._take_rate_token() else Prefetch.RATE_LIMITED

    def search(self, chain: Chain, path: Sequence[Block], local: Set[Block], ends: range) -> Operation[set[Block]]:
        """Look up `path` as far as its first block that is neither stored nor `local`, and the states before that."""
        return self.io_queue.submit(lambda: self._search(chain, path, local, ends), keys=len(path) + len(ends))

    def read(self, blocks: Sequence[Block]) -> Operation[ReadResult]:
        return self.io_queue.submit(lambda: self._read(blocks), size=size_of(blocks), keys=len(blocks))

    def _take_rate_token(self) -> bool:
        now = time.monotonic()
        self._rate_tokens = min(
            self._burst, self._rate_tokens + (now - self._refilled_at) * self._options.prefetch_rate
        )
        self._refilled_at = now
        if self._rate_tokens < 1:
            return False
        self._rate_tokens -= 1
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

    def _read(self, blocks: Sequence[Block]) -> ReadResult:
        buffers = [self._device.buffer(block) for block in blocks]
        values = list(map(self._device.contiguous, blocks, buffers))
        lengths = self.store.read([block.key for block in blocks], values)
        for index, (block, value, length) in enumerate(zip(blocks, values, lengths, strict=True)):
            name = f"the {block.component.name} block {block.key.hex()} at position {block.position}"
            if length is None:
                return ReadResult(buffers[:index], Prefetch.VANISHED, f"{name} is gone")
            if (problem := find_corruption(block, value, length)) is not None:
                with contextlib.suppress(StoreError):
                    self.store.delete([block.key])
                return ReadResult(buffers[:index], Prefetch.CORRUPT, f"{name}: {problem}")
            buffers[index].scatter(value)
        return ReadResult(buffers)
