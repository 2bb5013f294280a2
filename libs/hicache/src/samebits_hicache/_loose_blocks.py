"""Blocks that belong to no prefix, and that the caller holds in its own memory: an image's embeddings, say.

They go straight to the store and back, in the format of all blocks. The caller can compute them again, so a write that
fails is counted and not retried. Putting a block at each use repairs that, and keeps it recent in the store.
"""

import contextlib
import functools
import logging

import attrs

from ._backends.store import Store, StoreError, StoreFullError
from ._format import HEADER_BYTES, find_corruption, stored_size, write_header
from ._io_queue import IOQueue, Operation
from ._keys import Block
from ._stats import Counters, Write


@attrs.define(eq=False)
class Lookup:
    done: bool = False
    payload: bytes | None = None
    """None if the store lacks the block, has damaged it, or did not answer in time."""


class LooseBlocks:
    def __init__(self, store: Store, reading: IOQueue, writing: IOQueue, counters: Counters) -> None:
        self._store, self._reading, self._writing, self._counters = store, reading, writing, counters
        self._reads: dict[Lookup, Operation[bytes | None]] = {}
        self._writes: dict[Block, Operation[bool]] = {}

    @property
    def reading(self) -> bool:
        return bool(self._reads)

    @property
    def writing(self) -> bool:
        """A write that is past its timeout does not count."""
        return bool(self._writes) and not self._writing.stalled

    def get(self, block: Block) -> Lookup:
        lookup = Lookup(done=self._reading.stalled)
        if not lookup.done:
            read = functools.partial(_read, self._store, block)
            self._reads[lookup] = self._reading.submit(read, unstaged=stored_size(block))
        return lookup

    def put(self, block: Block, payload: bytes) -> None:
        """The queue has one thread, so this write ends before any that is issued later."""
        if block in self._writes:
            return
        if sum(map(stored_size, self._writes)) >= self._writing.capacity:
            self._counters.record_write(Write.STAGING_FULL, 1, f"too many {block.component.name} blocks were waiting")
            return
        write = functools.partial(_write_unless_stored, self._store, block, payload)
        self._writes[block] = self._writing.submit(write, unstaged=stored_size(block))

    def poll(self) -> None:
        for lookup, read in list(self._reads.items()):
            if (ended := read.future.done()) or read.late:
                error = read.future.exception() if ended else "it did not answer in time"
                lookup.done, lookup.payload = True, None if error else read.future.result()
                self._counters.read_bytes += HEADER_BYTES + len(lookup.payload) if lookup.payload else 0
                if error:
                    self._counters.log(logging.WARNING, f"A block was not read from {self._store.name}", str(error))
                self._reading.retire(self._reads.pop(lookup))
        for block in [block for block, write in self._writes.items() if write.future.done()]:
            self._writing.retire(write := self._writes.pop(block))
            if failure := write.future.exception():
                outcome = Write.STORE_FULL if isinstance(failure, StoreFullError) else Write.WRITE_FAILED
                self._counters.record_write(outcome, 1, f"{self._store.name}: {failure}")
            elif write.future.result():
                self._counters.record_write(Write.STORED, 1)
                self._counters.written_bytes += stored_size(block)


def _read(store: Store, block: Block) -> bytes | None:
    data = memoryview(bytearray(stored_size(block)))
    (length,) = store.read([block.key], [data])
    if length is None:
        return None
    if (problem := find_corruption(block, data, length)) is not None:
        with contextlib.suppress(StoreError):
            store.delete([block.key])
        raise StoreError(f"the {block.component.name} block {block.key.hex()} is corrupt: {problem}")
    return bytes(data[HEADER_BYTES:])


def _write_unless_stored(store: Store, block: Block, payload: bytes) -> bool:
    if store.touch([block.key])[0]:
        return False
    data = memoryview(bytearray(HEADER_BYTES) + payload)
    write_header(block, data)
    store.write([block.key], [data])
    return True
