"""Writes to the store, for both write-through and write-back.

Each block of each component is tracked on its own. An unwritten block stays on the device or the host until the
staging buffer has room. If its write fails, it waits there to be retried: one batch at a time with growing pauses, and
all the rest once a batch succeeds. A block is lost only if it leaves its last tier unwritten. Each failure is counted
and remembered, so that a later miss can report it as its reason. A store may evict, so when a prefix is used again
its blocks are checked there, and the missing ones are written again.
"""

import contextlib
import functools
import hashlib
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Sequence

import attrs

from ._backends.store import Store, StoreError, StoreFullError
from ._backoff import Backoff
from ._device import Buffer, DeviceTier
from ._format import write_header
from ._host import HostTier
from ._io_queue import IOQueue, Operation, size_of
from ._keys import Block
from ._stats import Counters, Write

_REMEMBERED_FAILURES = 2**16
_FIRST_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 8.0
_TEST_KEY = hashlib.sha256(b"samebits test write").digest()

_Steps = Generator[None, None, Write]


@attrs.define(eq=False)
class Receipt:
    """`outcome` is None until the blocks are in the store, or it is known why they are not."""

    outcome: Write | None = None


@attrs.frozen
class _Result:
    """How a write ended. If it failed, `stored` holds the blocks that arrived nevertheless."""

    outcome: Write = Write.STORED
    error: str = ""
    stored: frozenset[Block] = frozenset()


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
        self._to_retry: OrderedDict[Block, Write] = OrderedDict()
        """An unwritten block is in exactly one of these four. Unless it is in flight, the device or the host has it."""
        self._operations: dict[Operation[_Result], list[Block]] = {}
        self._receipts: dict[Receipt, tuple[_Steps, float]] = {}
        """Each with the time at which it was issued."""
        self._retry: Operation[_Result] | None = None
        self._backoff = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        self._failure: _Result | None = None
        """The latest, until a write succeeds and leaves nothing to retry."""
        self._failed_size = 0
        self._succeeded_at = time.monotonic()
        self.failed_writes: OrderedDict[Block, Write] = OrderedDict()
        self.unreported_loss: Write | None = None
        """Why blocks were lost since the last `sync` ended."""
        self.in_doubt = False
        """There are signs that the store no longer has what was written to it."""

    @property
    def unwritten(self) -> list[Block]:
        return [*self._in_flight, *self._queued, *self._to_retry, *self._write_back]

    @property
    def unwritten_count(self) -> int:
        return len(self._in_flight) + len(self._queued) + len(self._to_retry) + len(self._write_back)

    @property
    def busy(self) -> bool:
        """Neither the pause before a retry counts, nor a write that is past its timeout: both may last for ever."""
        return bool(self._receipts or ((self._queued or self._io.busy) and not self._io.stalled))

    @property
    def error(self) -> str | None:
        return None if self._failure is None else self._failure.error

    def holds(self, block: Block) -> bool:
        return block in self._device or block in self._host

    def is_unwritten(self, block: Block) -> bool:
        return block in self._in_flight or self._waits(block)

    def add(self, blocks: Iterable[Block], *, write_now: bool) -> None:
        """Queue blocks that are on the device or the host, and are not known to be in the store."""
        for block in blocks:
            if write_now and block not in self._in_flight and block not in self._queued:
                self._unqueue([block])
                self._queued[block] = None
            elif not self.is_unwritten(block):
                self._write_back[block] = None

    def retry_now(self) -> None:
        self.add(list(self._to_retry), write_now=True)
        self._backoff.reset()

    def write_before_eviction(
        self, blocks: Sequence[Block], buffers: Callable[[Sequence[Block]], list[Buffer]], *, retry: bool
    ) -> None:
        """These blocks are leaving their last tier. Unwritten ones are sent if staging has room, and else lost.

        Without `retry`, those that have failed are given up. That is for after a `sync`, which has reported them.
        """
        if not retry:
            self._lose([block for block in blocks if block in self._to_retry], reported=True)
        for batch in self._io.batches([block for block in blocks if self._waits(block)]):
            if not self._io.has_room(size_of(batch)):
                self._collect()
            if self._io.has_room(size_of(batch)):
                self._send(batch, buffers(batch))
            elif untried := [block for block in batch if block not in self._to_retry]:
                self._record(untried, Write.STAGING_FULL, "they were evicted while the staging area was full")
        self._lose([block for block in blocks if self._waits(block)])

    def ensure_stored(self, blocks: Sequence[Block], *, write_now: bool) -> Receipt:
        """Mark a prefix as used in the store, and write again what the store lacks."""
        return self._start(
            self._ensure_stored(blocks) if write_now else self._touch_and_requeue(blocks, write_now=False)
        )

    def sync(self, survey: Receipt) -> Receipt:
        """Write all that is unwritten now, and all that `survey` finds missing."""
        return self._start(self._sync([survey, *self._receipts]))

    def poll(self) -> None:
        self._collect()
        for receipt in list(self._receipts):
            self._advance(receipt)
        if self._failure is not None and self._retry is None and self._backoff.due:
            self._start_retry()
        while batch := next(self._io.batches(self._queued), None):
            if not self._io.has_room(size_of(batch)):
                break
            self._send(batch, self._buffers(batch))

    def abandon(self) -> None:
        """Count all that is unwritten as lost. Nothing else may be called afterwards."""
        self._counters.lost_blocks += self.unwritten_count
        for blocks in (self._in_flight, self._queued, self._to_retry, self._write_back, self._operations):
            blocks.clear()

    def _waits(self, block: Block) -> bool:
        return block in self._queued or block in self._write_back or block in self._to_retry

    def _start_retry(self) -> None:
        if (batch := next(self._io.batches(self._to_retry), None)) is not None:
            if self._io.has_room(size_of(batch)):
                self._retry = self._send(batch, self._buffers(batch))
        elif not (self._queued or self._in_flight) and self._io.has_room(size := self._failed_size):
            # No block is left to show whether the store works again.
            self._retry = self._io.submit(functools.partial(_test_write, self._store, size), size=size)
            self._operations[self._retry] = []

    def _buffers(self, blocks: Sequence[Block]) -> list[Buffer]:
        copied = iter(self._device.copy_out([block for block in blocks if block not in self._host]))
        return [self._host[block] if block in self._host else next(copied) for block in blocks]

    def _send(self, blocks: list[Block], buffers: list[Buffer]) -> Operation[_Result]:
        self._unqueue(blocks)
        self._in_flight.update(blocks)
        work = functools.partial(_write, self._store, self._device, blocks, buffers)
        op = self._io.submit(work, size=size_of(blocks), keys=len(blocks))
        self._operations[op] = blocks
        return op

    def _unqueue(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            self._queued.pop(block, None)
            self._write_back.pop(block, None)
            self._to_retry.pop(block, None)

    def _collect(self) -> None:
        self._io.reap()
        for op in [op for op in self._operations if op.future.done()]:
            blocks = self._operations.pop(op)
            self._in_flight.difference_update(blocks)
            self._io.retire(op)
            result = op.future.result() if (error := op.future.exception()) is None else _failed(error)
            stored = blocks if result.outcome is Write.STORED else [each for each in blocks if each in result.stored]
            self._counters.written_bytes += size_of(stored)
            self._record(stored, Write.STORED)
            if op is self._retry:
                self._retry = None
                if stored or result.outcome is Write.STORED:
                    self.retry_now()
                else:
                    self._backoff.lengthen()
            if result.outcome is Write.STORED:
                self._note_success()
            else:
                self._note_failure([block for block in blocks if block not in result.stored], result)

    def _note_success(self) -> None:
        self._succeeded_at = time.monotonic()
        if self._failure is not None and not self._to_retry:
            self.in_doubt |= self._failure.outcome is Write.WRITE_FAILED
            self._failure = None
            self._counters.log(logging.INFO, f"The store {self._store.name} takes writes again", "")

    def _note_failure(self, blocks: Sequence[Block], result: _Result) -> None:
        if self._failure is None:
            self._backoff.reset()
        self._failure = result
        if blocks:
            self._failed_size = min(size_of([block]) for block in blocks)
            self._record(blocks, result.outcome, f"{self._store.name}: {result.error}")
            self._to_retry.update(dict.fromkeys(blocks, result.outcome))
            self._lose([block for block in blocks if not self.holds(block)])

    def _lose(self, blocks: Sequence[Block], *, reported: bool = False) -> None:
        if blocks:
            reason = self.failed_writes.get(blocks[0], Write.WRITE_FAILED)
            self._unqueue(blocks)
            self._counters.record_loss(len(blocks), reason)
            if not reported:
                self.unreported_loss = self.unreported_loss or reason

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
        self._receipts[receipt] = steps, time.monotonic()
        self._advance(receipt)
        return receipt

    def _advance(self, receipt: Receipt) -> None:
        steps, issued = self._receipts[receipt]
        try:
            next(steps)
        except StopIteration as end:
            receipt.outcome = end.value
        else:
            if self._io.stalled:
                receipt.outcome = Write.TIMEOUT
                self._counters.record_write(Write.TIMEOUT, 1, f"{self._store.name} does not answer")
            elif self._failure is not None and time.monotonic() - max(issued, self._succeeded_at) > self._io.timeout:
                receipt.outcome = (
                    self._failure.outcome
                )  # A store that is slow to fail would take as long for each batch.
            else:
                return
            steps.close()
        del self._receipts[receipt]

    def _sync(self, earlier: list[Receipt]) -> _Steps:
        """The second round is for blocks that failed in the first, and for those that `earlier` has queued."""
        blocks = yield from self._write_all()
        while any(receipt.outcome is None for receipt in earlier):
            yield
        blocks += yield from self._write_all()
        loss, self.unreported_loss = self.unreported_loss, None
        return self._first_failure(blocks) or next(iter(self._to_retry.values()), loss) or Write.STORED

    def _write_all(self) -> Generator[None, None, list[Block]]:
        self.add(blocks := self.unwritten, write_now=True)
        yield from self._written(blocks)
        return blocks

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
        held = [block for block in reversed(missing) if self.holds(block)]
        self.in_doubt |= self._store.usage is not None and not all(map(self.is_unwritten, held))
        self.add(held, write_now=write_now)
        return Write.MISSING if missing else Write.STORED

    def _written(self, blocks: Sequence[Block]) -> Generator[None, None, None]:
        for block in blocks:
            while block in self._queued or block in self._in_flight:
                yield

    def _first_failure(self, blocks: Sequence[Block]) -> Write | None:
        return next((self.failed_writes[block] for block in blocks if block in self.failed_writes), None)


def _write(store: Store, device: DeviceTier, blocks: list[Block], buffers: list[Buffer]) -> _Result:
    """Runs on the I/O queue's thread."""
    keys = [block.key for block in blocks]
    try:
        values = list(map(device.contiguous, blocks, buffers))
        for block, buffer, value in zip(blocks, buffers, values, strict=True):
            buffer.copy.wait()
            buffer.gather(value)
            write_header(block, value)
        store.write(keys, values)
    except StoreFullError as error:
        present = [False] * len(keys)
        with contextlib.suppress(StoreError):
            present = store.contains(keys)  # The pages beside a snapshot that is too large may well have fitted.
        return _Result() if all(present) else _failed(error, itertools.compress(blocks, present))
    finally:
        buffers.clear()  # Their room in the staging area is free as soon as this returns.
    return _Result()


def _test_write(store: Store, size: int) -> _Result:
    store.write([_TEST_KEY], [memoryview(bytes(size))])
    store.delete([_TEST_KEY])
    return _Result()


def _failed(error: BaseException, stored: Iterable[Block] = ()) -> _Result:
    outcome = Write.STORE_FULL if isinstance(error, StoreFullError) else Write.WRITE_FAILED
    return _Result(outcome, str(error) or type(error).__name__, frozenset(stored))
