"""Prefetch: restores one prefix from the host and storage tiers to the device.

A length is restorable if every cumulative block before it and every state block at it is in some tier. A shorter
length need not be restorable, so after a failure the longest one that remains is tried. Blocks stream through the
staging buffer in order of position, the state last, so a prefix may be far larger than that buffer.

The steps are generators that yield whenever they would block.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeVar

import attrs

from ._device import Buffer, Copied, Copy, DeviceTier
from ._host import HostTier
from ._io_queue import Operation, size_of
from ._keys import Block, Chain
from ._stats import Counters, Prefetch, Write
from ._storage_reader import ReadResult, StorageReader

T = TypeVar("T")
_Steps = Generator[None, None, T]

Place = Callable[[Block], int | None]
_TIERS = ("device", "host", "storage")


@attrs.frozen(kw_only=True)
class Restored:
    length: int
    """The number of tokens for which the device holds every block."""
    tiers: Mapping[str, int]
    """Those tokens by source tier. The last block counts for the state's tier, if that is slower."""
    promised: int
    """The longest length that the lookup found restorable. If it exceeds `length`, `outcome` says why."""
    reach: int
    """How far the lookup found cumulative blocks, with or without a state."""
    outcome: Prefetch


@attrs.frozen
class Sources:
    device: DeviceTier
    host: HostTier
    reader: StorageReader | None
    failed_writes: Mapping[Block, Write]
    counters: Counters


@attrs.frozen
class FetchRequest:
    chain: Chain
    start: int
    held: int
    limit: int
    expected: bool


class _Failure(Exception):
    def __init__(self, outcome: Prefetch, detail: str) -> None:
        self.outcome = outcome
        self.detail = detail


class Fetch:
    """A prefetch in progress. `result` is None until `Tiers.poll` has completed it."""

    def __init__(self, request: FetchRequest, place: Place, sources: Sources) -> None:
        self.result: Restored | None = None
        self._request = request
        self._place = place
        self._sources = sources
        self._path = request.chain.path(request.held, request.limit)
        self._stored: set[Block] = set()
        self._placed: dict[Block, str] = {}
        self._last_copy: Copy = Copied()
        self._failure: _Failure | None = None
        self._promised = self._reach = request.start
        self._steps = self._run()

    def cancel(self) -> None:
        """End with nothing restored. No further slot is written, and those that were may be reused at once."""
        if self.result is None:
            self._steps.close()
            self._finish(self._request.start, Prefetch.DECLINED, "")

    def _advance(self) -> None:
        next(self._steps, None)

    def _run(self) -> _Steps[None]:
        request, host = self._request, self._sources.host
        length, self._reach = self._restorable()
        host.refresh(self._needed(length))
        skip_reason = yield from self._search(len(request.chain) - length)
        self._promised, self._reach = self._restorable()
        length = self._promised
        while length > request.start:
            try:
                yield from self._load([block for block in self._needed(length) if block not in self._placed])
                break
            except _Failure as failure:
                self._failure = self._failure or failure.with_traceback(None)
                length = request.start if failure.outcome is Prefetch.DECLINED else self._restorable()[0]
        while not self._last_copy.done():
            yield
        if self._failure is not None:
            self._finish(length, self._failure.outcome, self._failure.detail)
        else:
            self._finish(length, skip_reason or self._search_outcome(length), "")

    def _available(self, block: Block) -> bool:
        return block in self._placed or block in self._sources.host or block in self._stored

    def _ends(self, reach: int) -> range:
        """The grid points beyond what the device already has, longest first."""
        grid = self._request.chain.schema.grid
        return range(reach - reach % grid, self._request.start, -grid)

    def _restorable(self) -> tuple[int, int]:
        """The longest restorable length, and how far the cumulative blocks go."""
        chain = self._request.chain
        gap = next(itertools.filterfalse(self._available, self._path), None)
        reach = self._request.limit if gap is None else gap.position - chain.schema.block_tokens
        reach -= reach % chain.schema.grid
        restorable = (end for end in self._ends(reach) if all(map(self._available, chain.state(end))))
        return next(restorable, self._request.start), reach

    def _needed(self, length: int) -> list[Block]:
        if length == self._request.start:
            return []
        return [
            *itertools.takewhile(lambda block: block.position <= length, self._path),
            *self._request.chain.state(length),
        ]

    def _search(self, unmatched: int) -> _Steps[Prefetch | None]:
        """Look up which blocks the store has, or return why the lookup was skipped."""
        request, reader = self._request, self._sources.reader
        if reader is None:
            return Prefetch.NO_STORE
        if (skip_reason := reader.skip_reason(unmatched, expected=request.expected)) is not None:
            return skip_reason
        local = {block for block in self._path if block in self._sources.host}
        op = reader.search(request.chain, self._path, local, self._ends(request.limit))
        try:
            while not op.future.done() and not op.late:
                yield
            self._stored = self._result_of(op, reader)
        except _Failure as failure:
            self._failure = failure.with_traceback(None)
        finally:
            reader.io_queue.retire(op)
        return None

    def _result_of(self, op: Operation[T], reader: StorageReader) -> T:
        """The result of an operation that is done or late. A store that fails is not asked again for this prefix."""
        if not op.future.done():
            self._stored.clear()
            raise _Failure(Prefetch.TIMEOUT, f"{reader.store.name} did not answer in {op.timeout:.1f} s")
        if (error := op.future.exception()) is not None:
            self._stored.clear()
            raise _Failure(Prefetch.STORE_DOWN, f"{reader.store.name}: {error}")
        return op.future.result()

    def _load(self, blocks: Sequence[Block]) -> _Steps[None]:
        """Load the state last: allocating its slot may evict another state, so all else is verified first."""
        host, reader = self._sources.host, self._sources.reader
        if reader is not None and (remote := [block for block in blocks if block not in host]):
            self._copy_from_host([block for block in blocks if block.component.cumulative and block in host])
            yield from self._stream(remote, reader)
        self._copy_from_host([block for block in blocks if block not in self._placed])

    def _copy_from_host(self, blocks: Sequence[Block]) -> None:
        host = self._sources.host
        if not all(block in host for block in blocks):
            raise _Failure(Prefetch.VANISHED, "the host tier evicted a state while its prefix was read")
        self._copy_in(blocks, [host[block] for block in blocks], "host")

    def _stream(self, blocks: Sequence[Block], reader: StorageReader) -> _Steps[None]:
        io_queue = reader.io_queue
        waiting = deque(io_queue.batches(blocks))
        reading: deque[tuple[list[Block], Operation[ReadResult]]] = deque()
        try:
            while waiting or reading:
                while waiting and io_queue.has_room(size_of(waiting[0])):
                    batch = waiting.popleft()
                    reading.append((batch, reader.read(batch)))
                if reading and (reading[0][1].future.done() or reading[0][1].late):
                    self._receive(*reading[0], reader)
                    io_queue.retire(reading.popleft()[1])
                elif not reading and io_queue.stalled:
                    self._stored.clear()
                    raise _Failure(Prefetch.STORE_DOWN, f"{reader.store.name} does not answer")
                else:
                    yield
        finally:
            for _, op in reading:
                io_queue.retire(op)

    def _receive(self, blocks: list[Block], op: Operation[ReadResult], reader: StorageReader) -> None:
        read = self._result_of(op, reader)
        verified = blocks[: len(read.buffers)]
        self._sources.counters.read_bytes += size_of(verified)
        self._copy_in(verified, read.buffers, "storage")
        op.copy = self._last_copy
        if read.failure is not None:
            self._stored.discard(blocks[len(verified)])
            raise _Failure(read.failure, read.detail)

    def _copy_in(self, blocks: Sequence[Block], buffers: Sequence[Buffer], tier: str) -> None:
        slots = [slot for slot in map(self._place, blocks) if slot is not None]
        if len(slots) < len(blocks):
            raise _Failure(Prefetch.DECLINED, "the device has no slot for a block that was fetched")
        if blocks:
            self._last_copy = self._sources.device.copy_in(blocks, slots, buffers)
            self._placed.update(dict.fromkeys(blocks, tier))

    def _search_outcome(self, length: int) -> Prefetch:
        """The outcome of a search in which nothing went wrong."""
        if "storage" in self._placed.values():
            return Prefetch.HIT
        failed_writes = self._sources.failed_writes
        if failed_writes:
            gap = list(itertools.islice(itertools.filterfalse(self._available, self._path), 1))
            states = [
                block for end in self._ends(self._reach) if end > length for block in self._request.chain.state(end)
            ]
            if (lost := next((block for block in gap + states if block in failed_writes), None)) is not None:
                return Prefetch(failed_writes[lost].value)
        return Prefetch.NO_SNAPSHOT if self._reach > length else Prefetch.COLD

    def _finish(self, length: int, outcome: Prefetch, detail: str) -> None:
        slowest: dict[int, str] = {}
        for block in self._needed(length):
            slowest[block.position] = max(slowest.get(block.position, "device"), self._placed[block], key=_TIERS.index)
        counts = Counter(slowest.values())
        step = self._request.chain.schema.block_tokens
        tiers = {"device": length - len(slowest) * step} | {tier: counts[tier] * step for tier in _TIERS[1:]}
        self._sources.counters.record_prefetch(outcome, detail)
        self.result = Restored(length=length, tiers=tiers, promised=self._promised, reach=self._reach, outcome=outcome)
