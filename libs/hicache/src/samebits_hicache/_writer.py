"""The way to the store.

Whether a block is backed up is known for each block of each component. An unwritten block waits where it is, on the
device or the host, until the staging area has room, and is lost only if it must leave its last tier before that. Each
loss is counted and remembered, so that a later miss can name it. A store may drop what it has, so a prefix that is
used again is looked for there, and what is missing is written again.
"""

import functools
import logging
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Sequence

import attrs

from ._device import Buffer, DeviceTier
from ._format import seal
from ._host import HostTier
from ._keys import Block
from ._lane import Call, Lane, size_of
from ._ledger import Ledger, Write
from ._store import Store, StoreFullError

_REMEMBERED_LOSSES = 2**16

_Steps = Generator[None, None, Write]


@attrs.define(eq=False)
class Receipt:
    """`outcome` is None until the blocks are in the store, or it is known why they are not."""

    outcome: Write | None = None


class Writer:
    def __init__(self, store: Store, lane: Lane, device: DeviceTier, host: HostTier, ledger: Ledger) -> None:
        self._store = store
        self._lane = lane
        self._device = device
        self._host = host
        self._ledger = ledger
        self._deferred: dict[Block, None] = {}
        """Unwritten until they are evicted."""
        self._due: OrderedDict[Block, None] = OrderedDict()
        self._sending: set[Block] = set()
        self._calls: dict[Call[None], list[Block]] = {}
        self._receipts: dict[Receipt, _Steps] = {}
        self.losses: OrderedDict[Block, Write] = OrderedDict()

    @property
    def unwritten(self) -> int:
        return len(self._deferred) + len(self._due) + len(self._sending)

    @property
    def busy(self) -> bool:
        return bool(self._due or self._receipts or self._lane.busy)

    def add(self, blocks: Iterable[Block], *, urgent: bool) -> None:
        """These blocks are on the device or the host, and are not known to be in the store."""
        for block in blocks:
            if block not in self._sending and block not in self._due:
                self._deferred.pop(block, None)
                (self._due if urgent else self._deferred)[block] = None

    def rescue(self, blocks: Iterable[Block], buffers: Callable[[Sequence[Block]], list[Buffer]]) -> None:
        """These blocks are leaving their last tier: send the unwritten ones now or never."""
        for batch in self._lane.batches([block for block in blocks if block in self._due or block in self._deferred]):
            if not self._lane.has_room(size_of(batch)):
                self._collect()
            if self._lane.has_room(size_of(batch)):
                self._send(batch, buffers(batch))
            else:
                self._unqueue(batch)
                self._settle(batch, Write.STAGING_FULL, "they were evicted while the staging area was full")

    def secure(self, blocks: Sequence[Block], *, urgent: bool) -> Receipt:
        """Mark a prefix as used in the store, and write again what the store lacks."""
        return self._start(self._secure(blocks) if urgent else self._review(blocks, urgent=False))

    def sync(self) -> Receipt:
        """Write all that is unwritten now."""
        self.add(list(self._deferred), urgent=True)
        return self._start(self._sync([*self._sending, *self._due], list(self._receipts)))

    def poll(self) -> None:
        self._collect()
        for receipt in list(self._receipts):
            self._advance(receipt)
        while batch := next(self._lane.batches(self._due), None):
            if not self._lane.has_room(size_of(batch)):
                break
            self._send(batch, self._buffers(batch))

    def _buffers(self, blocks: Sequence[Block]) -> list[Buffer]:
        copied = iter(self._device.copy_out([block for block in blocks if block not in self._host]))
        return [self._host[block] if block in self._host else next(copied) for block in blocks]

    def _send(self, blocks: list[Block], buffers: list[Buffer]) -> None:
        self._unqueue(blocks)
        self._sending.update(blocks)
        work = functools.partial(_write, self._store, blocks, buffers)
        self._calls[self._lane.submit(work, size=size_of(blocks), keys=len(blocks))] = blocks

    def _unqueue(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            self._due.pop(block, None)
            self._deferred.pop(block, None)

    def _collect(self) -> None:
        self._lane.reap()
        for call in [call for call in self._calls if call.future.done()]:
            blocks = self._calls.pop(call)
            self._sending.difference_update(blocks)
            self._lane.retire(call)
            if (error := call.future.exception()) is None:
                self._ledger.written_bytes += call.size
                self._settle(blocks, Write.STORED)
            else:
                outcome = Write.STORE_FULL if isinstance(error, StoreFullError) else Write.WRITE_FAILED
                self._settle(blocks, outcome, f"{self._store.name}: {error}")

    def _settle(self, blocks: Sequence[Block], outcome: Write, detail: str = "") -> None:
        self._ledger.wrote(outcome, len(blocks), detail)
        for block in blocks:
            self.losses.pop(block, None)
            if outcome is not Write.STORED:
                self.losses[block] = outcome
        while len(self.losses) > _REMEMBERED_LOSSES:
            self.losses.popitem(last=False)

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
            if not self._lane.stalled:
                return
            steps.close()
            receipt.outcome = Write.TIMEOUT
            self._ledger.wrote(Write.TIMEOUT, 1, f"{self._store.name} does not answer")
        del self._receipts[receipt]

    def _sync(self, blocks: list[Block], earlier: list[Receipt]) -> _Steps:
        yield from self._written(blocks)
        while any(receipt.outcome is None for receipt in earlier):
            yield
        return self._loss(blocks) or Write.STORED

    def _secure(self, blocks: Sequence[Block]) -> _Steps:
        self.add([block for block in blocks if block in self._deferred], urgent=True)
        yield from self._written(blocks)
        if (outcome := (yield from self._review(blocks, urgent=True))) is not Write.MISSING:
            return outcome
        yield from self._written(blocks)
        if (outcome := (yield from self._review(blocks, urgent=False))) is not Write.MISSING:
            return outcome
        if loss := self._loss(blocks):
            return loss
        self._ledger.wrote(Write.MISSING, 1, f"{self._store.name} does not hold all of a prefix that was just written")
        return Write.MISSING

    def _review(self, blocks: Sequence[Block], *, urgent: bool) -> _Steps:
        """Touch the blocks, the head last, and queue those that the store lacks and another tier has."""
        last_first = blocks[::-1]
        call = self._lane.submit(lambda: self._store.touch([block.key for block in last_first]), keys=len(blocks))
        try:
            while not call.future.done():
                yield
        finally:
            self._lane.retire(call)
        if (error := call.future.exception()) is not None:
            self._ledger.notice(logging.WARNING, f"The store {self._store.name} is down", str(error))
            return Write.WRITE_FAILED
        missing = [block for block, stored in zip(last_first, call.future.result(), strict=True) if not stored]
        self.add((block for block in reversed(missing) if block in self._device or block in self._host), urgent=urgent)
        return Write.MISSING if missing else Write.STORED

    def _written(self, blocks: Sequence[Block]) -> Generator[None, None, None]:
        for block in blocks:
            while block in self._due or block in self._sending:
                yield

    def _loss(self, blocks: Sequence[Block]) -> Write | None:
        return next((self.losses[block] for block in blocks if block in self.losses), None)


def _write(store: Store, blocks: list[Block], buffers: list[Buffer]) -> None:
    """Runs on the lane's thread."""
    try:
        for block, buffer in zip(blocks, buffers, strict=True):
            buffer.copy.wait()
            seal(block, buffer.data)
        store.write([block.key for block in blocks], [buffer.data for buffer in buffers])
    finally:
        buffers.clear()  # Their room in the staging area is free as soon as this returns.
