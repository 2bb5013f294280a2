"""`Tiers`, the cache controller: moves blocks between the device, the host and the store.

One thread owns a `Tiers`, and calls `poll` often while it is `busy`, and a few times a second otherwise. Only `close`
blocks on the store, and the constructor for half a second at most. The caller manages the device's memory: it offers a
slot once that holds a block, and releases the slot before reusing it.
"""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence, Set

from ._backends.store import Store
from ._device import Device, DeviceTier
from ._format import HEADER_BYTES, stored_size
from ._host import HostTier
from ._io_queue import IOQueue, batches, size_of
from ._keys import Block, Chain, Schema
from ._loose_blocks import Lookup, LooseBlocks
from ._options import TierOptions
from ._prefetch import Fetch, FetchRequest, Place, Sources
from ._stats import Counters, TierStats, Write
from ._storage_reader import StorageReader
from ._storage_writer import Receipt, StorageWriter
from ._store_monitor import StoreMonitor

_log = logging.getLogger(__package__)

_READING_THREADS = 2


class Tiers:
    """Takes over `store`, and closes it. Raises `ValueError` if the largest block would fit nowhere."""

    def __init__(
        self, schema: Schema, device: Device, store: Store | None = None, options: TierOptions | None = None
    ) -> None:
        options = options or TierOptions()
        largest = max(schema.components, key=lambda component: component.size)
        size = HEADER_BYTES + largest.size
        staging = options.staging_bytes(largest.size)
        if staging < 2 * size:
            raise ValueError(f"staging is {staging} bytes, but needs {2 * size} for a {largest.name} block each way")
        if 0 < options.host_cache < size:
            _log.warning("The host tier of %d bytes cannot hold one %s of %d", options.host_cache, largest.name, size)

        self.schema = schema
        self._store = store
        self._write_through = options.write_policy == "through"
        self._device = DeviceTier(device)
        self._host = HostTier(options.host_cache)
        self._counters = Counters()
        self._fetches: list[Fetch] = []
        self._clearing = self._closed = False
        self._io_queues: list[IOQueue] = []
        self._writer: StorageWriter | None = None
        self._monitor: StoreMonitor | None = None
        self._loose: LooseBlocks | None = None
        reader = None
        if store is not None:
            self._io_queues = [
                reading := IOQueue("samebits-read", _READING_THREADS, staging // 2, options.prefetch_timeout),
                writing := IOQueue("samebits-write", 1, staging // 2, options.write_timeout),
                checking := IOQueue("samebits-check", 1, 0, options.write_timeout),
            ]
            reader = StorageReader(store, reading, self._device, options)
            self._loose = LooseBlocks(store, reading, writing, self._counters)
            self._writer = StorageWriter(store, writing, self._device, self._host, self._counters)
            self._monitor = StoreMonitor(
                store,
                checking,
                self._writer,
                self._device,
                self._host,
                self._counters,
                write_through=self._write_through,
            )
            if store.usage is not None and store.usage[1] < size:
                _log.warning("The store of %d bytes cannot hold one %s of %d", store.usage[1], largest.name, size)
        failed_writes = {} if self._writer is None else self._writer.failed_writes
        self._sources = Sources(self._device, self._host, reader, failed_writes, self._counters)

    @property
    def busy(self) -> bool:
        """Whether `poll` has anything to wait for. This turns false even while the store stays down or hangs."""
        reader = self._sources.reader
        reading = reader is not None and reader.io_queue.busy and not reader.io_queue.stalled
        reading |= self._loose is not None and self._loose.reading
        return bool(self._fetches or reading or any(part and part.busy for part in (self._writer, self._monitor)))

    def serve(self, fingerprints: Set[str]) -> None:
        """Chains may differ from `schema` in their fingerprint. The host tier evicts those of all but these first."""
        self._host.serve(frozenset(fingerprints))

    def offer(self, blocks: Sequence[Block], slots: Sequence[int], *, restored: bool = False) -> None:
        """These slots hold these blocks until they are released. `restored` blocks came from a fetch."""
        new = [block for block, slot in zip(blocks, slots, strict=True) if self._device.add(block, slot)]
        if restored:
            return
        if self._writer is not None:
            self._writer.add(new, write_now=self._write_through)
        if self._write_through:
            self._copy_to_host(new, leaving=False)

    def release(self, component: str, slots: Sequence[int]) -> None:
        """These slots, in order of position, are about to be reused. Those that were not offered are ignored."""
        with self._device.removing(component, slots) as blocks:
            if not self._clearing:
                self._host.rotation.record_offload(blocks)
                self._copy_to_host(blocks, leaving=True)
            if self._writer is not None:
                last_copies = [block for block in blocks if block not in self._host]
                self._writer.write_before_eviction(last_copies, self._device.copy_out, retry=not self._clearing)

    def fetch(
        self,
        chain: Chain,
        place: Place,
        *,
        start: int = 0,
        held: int = 0,
        limit: int | None = None,
        expected: bool = False,
    ) -> Fetch:
        """Restore the longest prefix of `chain` that is longer than `start`, and no longer than `limit`.

        The device can already resume at `start`, and has cumulative blocks up to `held`, which must stay there until
        the fetch ends. `place` returns the slot for a verified block, or None to decline it. It may be called for more
        blocks than end up restored. An `expected` prefix bypasses the prefetch threshold and rate limit.
        """
        request = FetchRequest(chain, start, max(start, held), len(chain) if limit is None else limit, expected)
        fetch = Fetch(request, place, self._sources)
        fetch._advance()
        if fetch.result is None:
            self._fetches.append(fetch)
        return fetch

    def keep(self, blocks: Sequence[Block]) -> None:
        """A prefix was used: mark its blocks, given in order of position, as recent in the host tier and the store."""
        self._host.refresh(blocks)
        if self._host.capacity:
            self._host.demote(self._host.rotation.record_use(blocks))
        if self._writer is not None:
            self._writer.ensure_stored(
                [block for block in blocks if block in self._device], write_now=self._write_through
            )

    def publish(self, blocks: Sequence[Block]) -> Receipt:
        """Write these blocks to the store whatever the write policy, and confirm that they are all there."""
        return Receipt(Write.MISSING) if self._writer is None else self._writer.ensure_stored(blocks, write_now=True)

    def put(self, block: Block, payload: bytes) -> None:
        """Store a block that belongs to no prefix, or mark it as used if it is there. A failure is only counted."""
        if len(payload) != block.component.size:
            raise ValueError(f"a {block.component.name} block has {block.component.size} bytes, not {len(payload)}")
        if self._loose is not None:
            self._loose.put(block, payload)

    def get(self, block: Block) -> Lookup:
        """Read back a block that was `put`. The lookup is done by a deadline, in a later `poll`."""
        return Lookup(done=True) if self._loose is None else self._loose.get(block)

    def sync(self) -> Receipt:
        """Write every block that is unwritten now, or that the store has lost although it has room.

        The outcome is `stored` only if that succeeds, and no block has been lost since the last `sync`.
        """
        if self._writer is None or self._monitor is None:
            return Receipt(Write.STORED)
        return self._writer.sync(self._monitor.survey())

    def poll(self) -> None:
        """Collect finished operations, start those for which staging has room, and retry and check when due."""
        for io_queue in self._io_queues:
            io_queue.reap()
        if self._loose is not None:
            self._loose.poll()
        for fetch in self._fetches:
            fetch._advance()
        self._fetches = [fetch for fetch in self._fetches if fetch.result is None]
        if self._writer is not None and self._monitor is not None:
            self._monitor.poll()
            self._writer.poll()

    @contextlib.contextmanager
    def clearing(self) -> Iterator[None]:
        """Empty the host tier. Slots that are released within this context are not copied there.

        Call `sync` first: blocks whose writes have failed get no further attempt, and count as lost.
        """
        self._clearing = True
        try:
            self._evict_from_host(self._host.capacity)
            yield
        finally:
            self._clearing = False

    def stats(self) -> TierStats:
        usage = self._store.usage if self._store is not None else None
        return TierStats(
            host_used=self._host.used,
            host_capacity=self._host.capacity,
            staging_used=sum(io_queue.used for io_queue in self._io_queues),
            staging_capacity=sum(io_queue.capacity for io_queue in self._io_queues),
            store_used=None if usage is None else usage[0],
            store_capacity=None if usage is None else usage[1],
            device_slots=len(self._device),
            unwritten_blocks=0 if self._writer is None else self._writer.unwritten_count,
            store_error=self._store_error(),
            host_evictions=self._counters.host_evictions,
            read_bytes=self._counters.read_bytes,
            written_bytes=self._counters.written_bytes,
            prefetches=dict(self._counters.prefetches),
            writes=dict(self._counters.writes),
            lost_blocks=self._counters.lost_blocks,
        )

    def close(self) -> Write:
        """Cancel fetches and `sync`. What that cannot write is lost, and the outcome says why.

        Earlier losses do not affect the outcome. The device must still be usable.
        """
        for fetch in self._fetches:
            fetch.cancel()
        if self._store is None or self._writer is None or self._closed:
            return Write.STORED
        self._closed = True
        lost_earlier, self._writer.unreported_loss = self._counters.lost_blocks, None
        try:
            receipt = self.sync()
            while receipt.outcome is None or (self._loose is not None and self._loose.writing):
                time.sleep(0.001)
                self.poll()
        finally:
            self._writer.abandon()
            if lost := self._counters.lost_blocks - lost_earlier:
                _log.error("%d blocks were lost at closing: %s", lost, self._store_error() or "they were not written")
            if lost_earlier:
                _log.warning("%d blocks had been lost before closing", lost_earlier)
        for io_queue in self._io_queues:
            io_queue.close()
        self._store.close()
        return receipt.outcome

    def _store_error(self) -> str | None:
        if self._store is None or self._writer is None or self._monitor is None:
            return None
        if any(io_queue.stalled for io_queue in self._io_queues):
            return f"{self._store.name} does not answer"
        error = self._monitor.error or self._writer.error
        return error and f"{self._store.name}: {error}"

    def _copy_to_host(self, blocks: Sequence[Block], *, leaving: bool) -> None:
        """Blocks go in from last to first, so a prefix that does not fit keeps its start. Some may be declined."""
        capacity = self._host.capacity
        self._host.refresh(blocks)
        absent = [block for block in blocks if block not in self._host and stored_size(block) <= capacity]
        for batch in filter(self._host.takes, batches(reversed(absent), capacity)):
            admitted = self._admit(batch, leaving=leaving)
            self._host.add(admitted, self._device.copy_out(admitted))
        self._host.refresh(blocks)
        if leaving:
            self._host.demote(filter(self._host.rotation.is_dropped, blocks))

    def _admit(self, batch: list[Block], *, leaving: bool) -> list[Block]:
        """Make room, and return the blocks that get it. Only those leaving the device displace any that are due."""
        host, size = self._host, size_of(batch)
        while True:
            self._counters.host_evictions += self._evict_from_host(size, spare_due=True)
            if host.used + size <= host.capacity:
                return batch
            if not leaving:
                return []
            if any(map(host.rotation.is_dropped, batch)):
                batch = [block for block in batch if not host.rotation.is_dropped(block)]
                size = size_of(batch)
            else:
                host.demote(host.rotation.drop_latest())

    def _evict_from_host(self, room: int, *, spare_due: bool = False) -> int:
        evicted = self._host.make_room(room, spare_due=spare_due)
        if self._writer is not None:
            last_copies = [block for block in evicted if block not in self._device]
            self._writer.write_before_eviction(
                last_copies, lambda blocks: [evicted[block] for block in blocks], retry=not self._clearing
            )
        return len(evicted)
