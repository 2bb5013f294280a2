"""The prefix cache: who owns each KV page and each snapshot slot.

A page is free, or the tree's, or private to one lease. A lease writes only its private pages and locks the path of
those that it shares. A snapshot slot is free, or the tree's, or reserved by a lease for the current step, or a lease's
rolling slot. The tree's and the reserved ones count against the `snapshots` option; rolling slots are beside it, so a
running request never has to find room for one.

Every prefix enters through `publish` and leaves through the `remove` of the tree's components, and the lower tiers
hear of both. A prefix that they have restored enters through `adopt`.
"""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import attrs

from samebits_hicache import Tiers
from samebits_radix import AuditError, Match, Node, Pages, Snapshots, Tree

from .._api.events import CacheReport
from .._api.stats import Counters
from .._backend import KV, SNAPSHOT
from .._config import EngineConfig
from .allocator import SlotAllocator
from .misses import PrefetchResult, PromptHistory
from .write_through import Tokens, WriteThrough


@attrs.define(eq=False)
class Lease:
    """What one running choice holds, or one fetch."""

    salt: str
    node: Node
    """Locked. The pages up to its end are the tree's, and the rest are private."""
    pages: list[int]
    write_through: WriteThrough | None
    reserved: dict[int, int] = attrs.field(factory=dict)
    """Snapshot slots that the current step writes, by position."""
    rolling_slot: int | None = None
    rolling_position: int = 0
    pinned: Node | None = None


class PrefixCache:
    def __init__(self, config: EngineConfig, tiers: Tiers, counters: Counters) -> None:
        self._config = config
        self._tiers = tiers
        self._counters = counters
        self._page_tokens = config.info.page_tokens
        self._hybrid = config.info.snapshot_bytes > 0
        self._page_slots = SlotAllocator(config.pools.pages)
        self._snapshot_slots = SlotAllocator(config.pools.snapshots)
        self._rolling = 0
        self._pages = Pages(self._page_tokens, self._free_pages)
        self._snapshots = Snapshots(self._free_snapshot)
        self._tree = Tree(config.grid.step, [self._pages, self._snapshots] if self._hybrid else [self._pages])
        self._history = PromptHistory(config.grid)

    def match(self, tokens: Sequence[int], salt: str) -> Match:
        return self._tree.match(tokens, salt)

    def explain(self, prompt: Sequence[int], salt: str, match: Match, prefetched: PrefetchResult) -> CacheReport:
        return self._history.explain(prompt, salt, match, prefetched)

    def record_history(self, tokens: Sequence[int], salt: str) -> None:
        """Note that these tokens were computed, so that a later miss on them is not called new."""
        self._history.record(tokens, salt)

    def lease(self, node: Node, salt: str, tokens: int, spare_pages: int) -> Lease | None:
        """Share the pages up to `node` and add private ones up to `tokens`, if that leaves `spare_pages` to be had."""
        self._tree.lock(node)
        if self._pages_for(tokens - node.end) + spare_pages > self._obtainable_pages():
            self._tree.unlock(node)
            return None
        lease = Lease(
            salt, node, self._pages.table(node), WriteThrough(self._tiers, salt) if self._config.tiered else None
        )
        self.grow(lease, tokens)
        return lease

    def lease_for_prefetch(
        self, tokens: Tokens, salt: str, matched: int, length: int, spare_pages: int
    ) -> Lease | None:
        """Share the `matched` tokens' pages, usable or not, if the lease could grow to `length` at once."""
        node = self._tree.insert(tokens(0, matched), salt)
        return self.lease(node, salt, matched, self._pages_for(length - matched) + spare_pages)

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Add pages until the lease covers `tokens`, evicting if need be. False if they cannot be had."""
        missing = self._pages_for(tokens) - len(lease.pages)
        if missing <= 0:
            return True
        if missing > self._obtainable_pages():
            return False
        if missing > self._page_slots.free:
            snapshots = len(self._snapshots)
            evicted = self._tree.evict((missing - self._page_slots.free) * self._page_tokens)
            self._counters.counts["pages_evicted"] += evicted // self._page_tokens
            self._counters.counts["snapshots_evicted"] += snapshots - len(self._snapshots)
        lease.pages += [self._page_slots.take() for _ in range(missing)]
        return True

    def resume(self, lease: Lease) -> int | None:
        """The snapshot from which a new lease starts, if it needs one. Copy it before the step writes any."""
        return self._snapshots.use(lease.node) if self._has_snapshot(lease) else None

    def supersede(self, lease: Lease, keep: Iterable[int]) -> None:
        """The lease is a later turn of a chat, whose snapshots before the one that it resumes are now spare."""
        self._snapshots.supersede_above(lease.node, keep)

    def pin(self, lease: Lease) -> None:
        """Keep the snapshot at the lease's node, if there is one, until the lease ends."""
        if self._has_snapshot(lease):
            self._snapshots.pin(lease.node)
            lease.pinned = lease.node

    def reserve(self, lease: Lease, position: int) -> None:
        """Find a slot for the snapshot at `position`, unless all are in use."""
        if self._hybrid and self._make_room_for_snapshot():
            lease.reserved[position] = self._snapshot_slots.take()

    def roll(self, lease: Lease) -> int | None:
        """The slot for the lease's rolling snapshot, if snapshots are kept. Set its position once it is written."""
        if lease.rolling_slot is None and self._config.cached_snapshots:
            lease.rolling_slot = self._snapshot_slots.take()
            self._rolling += 1
        return lease.rolling_slot

    def publish(self, lease: Lease, tokens: Tokens, position: int, *, lasting: bool = False) -> None:
        """Give the tree the pages up to the grid point `position`, and the snapshot that was reserved there."""
        self._attach_pages(lease, tokens, position)
        if position in lease.reserved:
            self._attach_snapshot(lease, tokens, lease.node, lease.reserved.pop(position), lasting=lasting)

    def publish_restored(self, lease: Lease, tokens: Tokens, position: int) -> None:
        """As `publish`, for what a fetch has brought. Its snapshot may lie within the KV that the lease shares."""
        self._attach_pages(lease, tokens, position, restored=True)
        if position in lease.reserved:
            node = self._tree.insert(tokens(0, position), lease.salt)
            self._attach_snapshot(lease, tokens, node, lease.reserved.pop(position), restored=True)

    def publish_rolling(self, lease: Lease, tokens: Tokens) -> None:
        """Move the rolling snapshot into the tree, unless it has one there already or has no room."""
        if lease.rolling_slot is None or not lease.rolling_position:
            return
        self.publish(lease, tokens, lease.rolling_position)
        if not self._has_snapshot(lease) and self._make_room_for_snapshot():
            self._attach_snapshot(lease, tokens, lease.node, lease.rolling_slot)
            lease.rolling_slot = None
            self._rolling -= 1

    def release(self, lease: Lease) -> None:
        """Free all that the lease has not published."""
        self._page_slots.give_all(lease.pages[lease.node.end // self._page_tokens :])
        self._snapshot_slots.give_all(list(lease.reserved.values()))
        if lease.rolling_slot is not None:
            self._snapshot_slots.give(lease.rolling_slot)
            self._rolling -= 1
        if lease.pinned is not None:
            self._snapshots.unpin(lease.pinned)
        self._tree.unlock(lease.node)

    def flush(self) -> None:
        """Empty the host tier, and forget everything but the KV and the pinned snapshots of running requests."""
        with self._tiers.clearing():
            self._tree.evict(self._tree.tokens)
            while self._snapshots.evict():
                pass
        self._history = PromptHistory(self._config.grid)

    def gauges(self) -> dict[str, int]:
        return {
            "pages_total": self._page_slots.total,
            "pages_used": self._page_slots.used,
            "pages_evictable": self._tree.evictable_tokens // self._page_tokens,
            "snapshots_total": self._config.cached_snapshots,
            "snapshots_used": len(self._snapshots),
        }

    def audit(self, leases: Collection[Lease]) -> None:
        """Recount every ledger, given all the leases. Raises `AuditError` on a difference."""
        self._tree.audit()
        private = [page for lease in leases for page in lease.pages[lease.node.end // self._page_tokens :]]
        self._page_slots.audit([*self._pages, *private], "page")
        rolling = [lease.rolling_slot for lease in leases if lease.rolling_slot is not None]
        reserved = [slot for lease in leases for slot in lease.reserved.values()]
        self._snapshot_slots.audit([*self._snapshots, *rolling, *reserved], "snapshot slot")

        locks = Counter(node for lease in leases for node in lease.node.path())
        locked_tokens = sum(node.end - node.start for node in locks)
        tables = [(lease.pages, self._pages.table(lease.node)) for lease in leases]
        cached = len(self._snapshots) + len(reserved)
        offered = self._tree.tokens // self._page_tokens + len(self._snapshots) if self._config.tiered else 0
        invariants = {
            "the lower tiers know the tree's slots and no others": self._tiers.stats().device_slots == offered,
            "the count of rolling slots is right": self._rolling == len(rolling),
            "cached snapshots keep to their limit": cached <= self._config.cached_snapshots,
            "leases read the tree's pages": all(pages[: len(shared)] == shared for pages, shared in tables),
            "each lease holds one lock": all(node.locks == count for node, count in locks.items()),
            "only leases hold locks": locked_tokens == self._tree.tokens - self._tree.evictable_tokens,
        }
        for invariant, holds in invariants.items():
            if not holds:
                raise AuditError(f"broken invariant: {invariant}")

    def _attach_pages(self, lease: Lease, tokens: Tokens, position: int, *, restored: bool = False) -> None:
        if position <= (start := lease.node.end):
            return
        node = self._tree.insert(tokens(start, position), lease.salt, after=lease.node)
        self._tree.lock(node, instead_of=lease.node)
        self._pages.attach(node, lease.pages)
        lease.node = node
        if lease.write_through is not None:
            lease.write_through.offer_pages(tokens, start, position, lease.pages, restored=restored)

    def _attach_snapshot(
        self, lease: Lease, tokens: Tokens, node: Node, slot: int, *, lasting: bool = False, restored: bool = False
    ) -> None:
        if lease.write_through is not None and self._snapshots.refusal(node):
            lease.write_through.offer_snapshot(tokens, node.end, slot, restored=restored)
        self._snapshots.attach(node, slot, lasting=lasting)

    def _free_pages(self, pages: Sequence[int]) -> None:
        if self._config.tiered:
            self._tiers.release(KV, pages)
        self._page_slots.give_all(pages)

    def _free_snapshot(self, slot: int) -> None:
        if self._config.tiered:
            self._tiers.release(SNAPSHOT, [slot])
        self._snapshot_slots.give(slot)

    def _has_snapshot(self, lease: Lease) -> bool:
        return self._snapshots.refusal(lease.node) is None

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def _obtainable_pages(self) -> int:
        return self._page_slots.free + self._tree.evictable_tokens // self._page_tokens

    def _make_room_for_snapshot(self) -> bool:
        self._counters.counts["snapshots_attempted"] += 1
        if self._snapshot_slots.used - self._rolling < self._config.cached_snapshots:
            return True
        if self._snapshots.evict():
            self._counters.counts["snapshots_evicted"] += 1
            return True
        self._counters.counts["snapshots_refused"] += 1
        self._counters.log_sampled(logging.WARNING, "A snapshot was not kept: running requests hold every slot for one")
        return False
