"""An I/O queue: worker threads for reads, writes or checks, and their share of the staging buffer.

The owning thread submits operations and polls them; it never blocks on one. An operation keeps its staging bytes until
it is retired, its worker has finished and its device copy has completed. The workers are daemon threads, so a store
that hangs cannot keep the process alive.
"""

import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import attrs

from ._device import Copied, Copy
from ._format import stored_size
from ._keys import Block

T = TypeVar("T")

_SLOWEST_BYTES_PER_SECOND = 32 * 2**20
_SECONDS_PER_KEY = 0.001
_BATCH_BYTES = 8 * 2**20
_BATCH_BLOCKS = 128


@attrs.define(eq=False)
class Operation(Generic[T]):
    size: int
    timeout: float
    """The seconds that it may run once a worker has started it."""
    deadline: float
    """When the caller stops waiting. It includes time for the operations queued ahead."""
    future: Future[T] = attrs.field(factory=Future)
    began: float | None = None
    copy: Copy = attrs.field(factory=Copied)

    @property
    def late(self) -> bool:
        return not self.future.done() and time.monotonic() > self.deadline

    @property
    def stuck(self) -> bool:
        return self.began is not None and not self.future.done() and time.monotonic() > self.began + self.timeout


class IOQueue:
    def __init__(self, name: str, threads: int, capacity: int, timeout: float) -> None:
        self.capacity = capacity
        self.used = 0
        self.timeout = timeout
        self._active: set[Operation[Any]] = set()
        self._retired: set[Operation[Any]] = set()
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = [threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    @property
    def stalled(self) -> bool:
        """Whether an operation is still running after its timeout."""
        return any(op.stuck for op in self._active | self._retired)

    @property
    def busy(self) -> bool:
        return bool(self._active or self._retired)

    def has_room(self, size: int) -> bool:
        return self.used + size <= self.capacity

    def batches(self, blocks: Iterable[Block]) -> Iterator[list[Block]]:
        """One batch for each operation, small enough that its device copy overlaps the next one's I/O."""
        return batches(blocks, min(_BATCH_BYTES, self.capacity))

    def submit(self, work: Callable[[], T], *, size: int = 0, keys: int = 0, unstaged: int = 0) -> Operation[T]:
        """It moves `size` bytes through the staging buffer, and `unstaged` bytes that lie elsewhere."""
        timeout = self.timeout + (size + unstaged) / _SLOWEST_BYTES_PER_SECOND + keys * _SECONDS_PER_KEY
        op = Operation[T](size, timeout, time.monotonic() + timeout + self.used / _SLOWEST_BYTES_PER_SECOND)
        self.used += size
        self._active.add(op)
        self._tasks.put(functools.partial(_execute, op, work))
        return op

    def retire(self, op: Operation[Any]) -> None:
        """Discard an operation's result. If it has not started, it is cancelled."""
        op.future.cancel()
        self._active.remove(op)
        self._retired.add(op)
        self.reap()

    def reap(self) -> None:
        for op in [op for op in self._retired if op.future.done() and op.copy.done()]:
            self._retired.remove(op)
            self.used -= op.size

    def close(self) -> None:
        for op in self._active | self._retired:
            op.future.cancel()
            op.copy.wait()
        for _ in self._threads:
            self._tasks.put(None)

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
            del task  # Or its buffers would live until the next operation.


def _execute(op: Operation[T], work: Callable[[], T]) -> None:
    if op.future.set_running_or_notify_cancel():
        op.began = time.monotonic()
        try:
            op.future.set_result(work())
        except Exception as error:
            error.__cause__ = error.__context__ = None  # Their tracebacks would keep the operation's buffers alive.
            op.future.set_exception(error.with_traceback(None))


def size_of(blocks: Iterable[Block]) -> int:
    return sum(map(stored_size, blocks))


def batches(blocks: Iterable[Block], most_bytes: int) -> Iterator[list[Block]]:
    """Consecutive groups of at most `most_bytes`, or of one block that is larger."""
    batch: list[Block] = []
    size = 0
    for block in blocks:
        if batch and (size + stored_size(block) > most_bytes or len(batch) == _BATCH_BLOCKS):
            yield batch
            batch, size = [], 0
        batch.append(block)
        size += stored_size(block)
    if batch:
        yield batch
