"""Watches the store: whether it answers, how full it is, and whether it still has what was written to it.

A check runs every second, on a thread of its own, and looks up a few blocks that should be in the store. If one is
missing, after an outage, and at each `sync`, a survey looks up all the blocks in memory and queues the missing ones.
So a store that comes back empty is filled again.

A block may also be missing because the store evicted it. Writing it again would evict another, and two servers could
go on so for ever. A survey therefore uses only free room, and stops a tenth short of the capacity. A store that does
not report its usage is surveyed only after an outage.
"""

import concurrent.futures
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from ._backends.store import Store
from ._backoff import Backoff
from ._device import DeviceTier
from ._format import stored_size
from ._host import HostTier
from ._io_queue import IOQueue, Operation, size_of
from ._keys import Block
from ._stats import Counters, Write
from ._storage_writer import Receipt, StorageWriter

T = TypeVar("T")

_CHECK_SECONDS = 1.0
_FIRST_CHECK_WAIT_SECONDS = 0.5
_LONGEST_SURVEY_PAUSE_SECONDS = 600.0
_SAMPLED_BLOCKS = 4
_SURVEY_BATCH = 1024
_REFILLED_SHARE = 0.9


class _Unreachable(Exception):
    pass


class StoreMonitor:
    """Waits briefly for the first check, so that the store's usage or error is known from the start."""

    def __init__(
        self,
        store: Store,
        io_queue: IOQueue,
        writer: StorageWriter,
        device: DeviceTier,
        host: HostTier,
        counters: Counters,
        *,
        write_through: bool,
    ) -> None:
        self._store = store
        self._io = io_queue
        self._writer = writer
        self._device = device
        self._host = host
        self._counters = counters
        self._write_through = write_through
        self._check: Generator[None, None, None] | None = None
        self._operation: Operation[Any] | None = None
        self._next_check = -math.inf
        self._survey_backoff = Backoff(_CHECK_SECONDS, _LONGEST_SURVEY_PAUSE_SECONDS)
        """For a store that keeps dropping blocks although it has room."""
        self._surveying = False
        self._receipts: list[Receipt] = []
        self.error: str | None = None
        """Why the latest check failed."""
        self.poll()
        if self._operation is not None:
            concurrent.futures.wait([self._operation.future], _FIRST_CHECK_WAIT_SECONDS)
            self.poll()

    @property
    def busy(self) -> bool:
        """A routine check does not count: nobody waits for it."""
        return bool(self._receipts or (self._surveying and not self._io.stalled))

    def survey(self) -> Receipt:
        """Queue the blocks in memory that the store has lost by now, as far as it has room for them."""
        self._receipts.append(Receipt())
        return self._receipts[-1]

    def poll(self) -> None:
        if self._check is None and (self._receipts or time.monotonic() >= self._next_check):
            self._check = self._run(list(self._receipts))
        if self._check is not None:
            next(self._check, None)
        if self._receipts and self._io.stalled:
            self._answer(list(self._receipts), Write.TIMEOUT)

    def _run(self, receipts: list[Receipt]) -> Generator[None, None, None]:
        try:
            yield from self._check_and_survey(asked=bool(receipts))
        except _Unreachable as error:
            if self.error is None:
                self._counters.log(logging.WARNING, f"The store {self._store.name} is down", str(error))
            self.error = str(error)
        self._answer(receipts, Write.STORED if self.error is None else Write.WRITE_FAILED)
        self._check, self._surveying, self._next_check = None, False, time.monotonic() + _CHECK_SECONDS

    def _answer(self, receipts: list[Receipt], outcome: Write) -> None:
        for receipt in receipts:
            receipt.outcome = receipt.outcome or outcome
        self._receipts = [receipt for receipt in self._receipts if receipt.outcome is None]

    def _check_and_survey(self, *, asked: bool) -> Generator[None, None, None]:
        store, writer = self._store, self._writer
        ends = (order(tier) for tier in (self._device, self._host) for order in (iter, reversed))
        sample = self._written(block for end in ends for block in itertools.islice(end, _SAMPLED_BLOCKS))
        present = yield from self._call(lambda: _measure_and_look_up(store, sample), len(sample))
        if self.error is not None:
            self._counters.log(logging.INFO, f"The store {store.name} answers again", "")
            self.error, writer.in_doubt = None, True
            self._survey_backoff.clear()
            writer.retry_now()
        if store.usage is None:
            wanted = writer.in_doubt or (asked and writer.error is not None)
        else:
            wanted = writer.in_doubt or asked or not all(present)
        if not wanted or self._room() <= 0:
            writer.in_doubt = False
            self._survey_backoff.clear()
        elif asked or self._survey_backoff.due:
            writer.in_doubt, self._surveying = False, True
            yield from self._survey()
            self._survey_backoff.lengthen()

    def _survey(self) -> Generator[None, None, None]:
        """If not all fit, the device's blocks come first, and then the host's most recent ones."""
        room = self._room() - size_of(self._writer.unwritten)
        held, found = [*self._device, *reversed(self._host)], 0
        for start in range(0, len(held), _SURVEY_BATCH):
            batch = self._written(held[start : start + _SURVEY_BATCH])
            keys = [block.key for block in batch]
            present = yield from self._call(functools.partial(self._store.contains, keys), len(keys))
            for block in self._written(block for block, there in zip(batch, present, strict=True) if not there):
                if stored_size(block) <= room:
                    room, found = room - stored_size(block), found + 1
                    self._writer.add([block], write_now=self._write_through)
        if found:
            detail = f"{found} that are still in memory will be written again"
            self._counters.log(logging.WARNING, f"Blocks are gone from the store {self._store.name}", detail)

    def _room(self) -> float:
        usage = self._store.usage
        return math.inf if usage is None else _REFILLED_SHARE * usage[1] - usage[0]

    def _written(self, blocks: Iterable[Block]) -> list[Block]:
        """Those that are in memory, and should be in the store too."""
        return [
            each for each in dict.fromkeys(blocks) if self._writer.holds(each) and not self._writer.is_unwritten(each)
        ]

    def _call(self, work: Callable[[], T], keys: int) -> Generator[None, None, T]:
        self._operation = op = self._io.submit(work, keys=keys)
        while not op.future.done():
            yield
        self._io.retire(op)
        if (error := op.future.exception()) is not None:
            raise _Unreachable(str(error) or type(error).__name__)
        return op.future.result()


def _measure_and_look_up(store: Store, blocks: list[Block]) -> list[bool]:
    """Runs on the I/O queue's thread."""
    if (measure := getattr(store, "measure", None)) is not None:
        measure()
    return store.contains([block.key for block in blocks])
