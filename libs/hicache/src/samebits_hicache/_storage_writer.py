"""Writes to the store, for both write-through and write-back.

Each block of each component is tracked on its own. An unwritten block stays on the device or the host until the
staging buffer has room, and is lost only if it is evicted from its last tier before that. Each failed write is counted
and remembered, so that a later miss can report it as its reason. A store may evict, so when a prefix is used again
its blocks are checked there, and the missing ones are written again.
"""

import functools
import logging
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Sequence

import attrs

from ._backends.store import Store, StoreFullError
from ._device import Buffer, DeviceTier
from ._format import write_header
from ._host import HostTier
from ._io_queue import IOQueue, Operation, size_of
from ._keys import Block
from ._stats import Counters, Write

_REMEMBERED_FAILURES = 2**16

_Steps = Generator[None, None, Write]


@attrs.define(eq=False)
class Receipt:
    """`outcome` is None until the blocks are in the store, or it is known why they are not."""

    outcome: Write | None = None


class StorageWriter:
    def __init__(self, store: Store, io_queue: IOQueue, device: DeviceTier, host: HostTier, counters: Counters) -> None:
        self._store = store
        self._io = io_queue
        self._device = device
        self._host = host
        self._counters = counters
        self._write_back: dict[Block, None] = {}
        """Blocks that are written only when they are evicted."""
        self._queued: OrderedDict[Block, None] = OrderedDict()
        self._in_flight: set[Block] = set()
        self._operations: dict[Operation[None], list[Block]] = {}
        self._receipts: dict[Receipt, _Steps] = {}
        self.failed_writes: OrderedDict[Block, Write] = OrderedDict()

    @property
    def unwritten(self) -> int:
        return len(self._write_back) + len(self._queued) + len(self._in_flight)

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._receipts or self._io.busy)

    def add(self, blocks: Iterable[Block], *, write_now: bool) -> None:
        """Queue blocks that are on the device or the host, and are not known to be in the store."""
        for block in blocks:
            if block not in self._in_flight and block not in self._queued:
                self._write_back.pop(block, None)
                (self._queued if write_now else self._write_back)[block] = None

    def write_before_eviction(
        self, blocks: Iterable[Block], buffers: Callable[[Sequence[Block]], list[Buffer]]
    ) -> None:
        """These blocks are leaving their last tier. Unwritten ones are sent if staging has room, and else lost."""
        for batch in self._io.batches(
            [block for block in blocks if block in self._queued or block in self._write_back]
        ):
            if not self._io.has_room(size_of(batch)):
                self._collect()
            if self._io.has_room(size_of(batch)):
                self._send(batch, buffers(batch))
            else:
                self._unqueue(batch)
                self._record(batch, Write.STAGING_FULL, "they were evicted while the staging area was full")

    def ensure_stored(self, blocks: Sequence[Block], *, write_now: bool) -> Receipt:
        """Mark a prefix as used in the store, and write again what the store lacks."""
        return self._start(
            self._ensure_stored(blocks) if write_now else self._touch_and_requeue(blocks, write_now=False)
        )

    def sync(self) -> Receipt:
        """Write all that is unwritten now."""
        self.add(list(self._write_back), write_now=True)
        return self._start(self._sync([*self._in_flight, *self._queued], list(self._receipts)))

    def poll(self) -> None:
        self._collect()
        for receipt in list(self._receipts):
            self._advance(receipt)
        while batch := next(self._io.batches(self._queued), None):
            if not self._io.has_room(size_of(batch)):
                break
            self._send(batch, self._buffers(batch))

    def _buffers(self, blocks: Sequence[Block]) -> list[Buffer]:
        copied = iter(self._device.copy_out([block for block in blocks if block not in self._host]))
        return [self._host[block] if block in self._host else next(copied) for block in blocks]

    def _send(self, blocks: list[Block], buffers: list[Buffer]) -> None:
        self._unqueue(blocks)
        self._in_flight.update(blocks)
        work = functools.partial(_write, self._store, self._device, blocks, buffers)
        self._operations[self._io.submit(work, size=size_of(blocks), keys=len(blocks))] = blocks

    def _unqueue(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            self._queued.pop(block, None)
            self._write_back.pop(block, None)

    def _collect(self) -> None:
        self._io.reap()
        for op in [op for op in self._operations if op.future.done()]:
            blocks = self._operations.pop(op)
            self._in_flight.difference_update(blocks)
            self._io.retire(op)
            if (error := op.future.exception()) is None:
                self._counters.written_bytes += op.size
                self._record(blocks, Write.STORED)
            else:
                outcome = Write.STORE_FULL if isinstance(error, StoreFullError) else Write.WRITE_FAILED
                self._record(blocks, outcome, f"{self._store.name}: {error}")

    def _record(self, blocks: Sequence[Block], outcome: Write, detail: str = "") -> None:
        self._counters.record_write(outcome, len(blocks), detail)
        for block in blocks:
            self.failed_writes.pop(block, None)
            if outcome is not Write.STORED:
                self.failed_writes[block] = outcome
        while len(self.failed_writes) > _REMEMBERED_FAILURES:
            self.failed_writes.popitem(last=False)

    def _start(self, steps: _Steps) -> Receipt:
        receipt = Receipt()
        self._receipts[receipt] = steps
        self._advance(receipt)
        return receipt

    def _advance(self, receipt: Receipt) -> None:
        steps = self._receipts[receipt]
        try:
            next(steps)
        except StopIteration as end:
            receipt.outcome = end.value
        else:
            if not self._io.stalled:
                return
            steps.close()
            receipt.outcome = Write.TIMEOUT
            self._counters.record_write(Write.TIMEOUT, 1, f"{self._store.name} does not answer")
        del self._receipts[receipt]

    def _sync(self, blocks: list[Block], earlier: list[Receipt]) -> _Steps:
        yield from self._written(blocks)
        while any(receipt.outcome is None for receipt in earlier):
            yield
        return self._first_failure(blocks) or Write.STORED

    def _ensure_stored(self, blocks: Sequence[Block]) -> _Steps:
        self.add([block for block in blocks if block in self._write_back], write_now=True)
        yield from self._written(blocks)
        if (outcome := (yield from self._touch_and_requeue(blocks, write_now=True))) is not Write.MISSING:
            return outcome
        yield from self._written(blocks)
        if (outcome := (yield from self._touch_and_requeue(blocks, write_now=False))) is not Write.MISSING:
            return outcome
        if failure := self._first_failure(blocks):
            return failure
        self._counters.record_write(
            Write.MISSING, 1, f"{self._store.name} does not hold all of a prefix that was just written"
        )
        return Write.MISSING

    def _touch_and_requeue(self, blocks: Sequence[Block], *, write_now: bool) -> _Steps:
        """Touch the blocks from last to first, and queue those that the store lacks and another tier has."""
        last_first = blocks[::-1]
        op = self._io.submit(lambda: self._store.touch([block.key for block in last_first]), keys=len(blocks))
        try:
            while not op.future.done():
                yield
        finally:
            self._io.retire(op)
        if (error := op.future.exception()) is not None:
            self._counters.log(logging.WARNING, f"The store {self._store.name} is down", str(error))
            return Write.WRITE_FAILED
        missing = [block for block, stored in zip(last_first, op.future.result(), strict=True) if not stored]
        self.add(
            (block for block in reversed(missing) if block in self._device or block in self._host), write_now=write_now
        )
        return Write.MISSING if missing else Write.STORED

    def _written(self, blocks: Sequence[Block]) -> Generator[None, None, None]:
        for block in blocks:
            while block in self._queued or block in self._in_flight:
                yield

    def _first_failure(self, blocks: Sequence[Block]) -> Write | None:
        return next((self.failed_writes[block] for block in blocks if block in self.failed_writes), None)


def _write(store: Store, device: DeviceTier, blocks: list[Block], buffers: list[Buffer]) -> None:
    """Runs on the I/O queue's thread."""
    try:
        values = list(map(device.contiguous, blocks, buffers))
        for block, buffer, value in zip(blocks, buffers, values, strict=True):
            buffer.copy.wait()
            buffer.gather(value)
            write_header(block, value)
        store.write([block.key for block in blocks], values)
    finally:
        buffers.clear()  # Their room in the staging area is free as soon as this returns.
