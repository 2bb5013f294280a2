"""The prefix cache: a radix tree of KV pages and state snapshots, and the leases of the sequences that use it.

A page is free, or the tree's, or private to one lease. A lease writes only its private pages, and locks the tree's path
to those that it shares. A snapshot slot is free, or the tree's, or reserved by a lease for the current step, or a
lease's rolling slot, which holds its state at the latest grid point. The tree's and the reserved slots count against
the `snapshots` option. Rolling slots come on top, so a running sequence never has to find room for one.

Only the cache changes a lease. `commit` tells it what a step has written, and it refuses to publish anything else: a
snapshot at the wrong position would give wrong answers to every later request, and would be stored.

`Retention` chooses what to evict. The lower tiers hear of every prefix that enters or leaves the tree.
"""

import functools
import logging
import math
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set

import attrs

from samebits_hicache import Chain, Tiers
from samebits_radix import Match, Node, Pages, Snapshots, Tree, require

from .._api.stats import Counters
from .._backend import KV, SNAPSHOT
from .._config import EngineConfig
from .allocator import SlotAllocator
from .forecast import Visit
from .misses import PromptHistory
from .namespace import Namespace
from .page_allocator import page_allocator
from .retention import Retention
from .scores import PromptScores
from .write_through import Tokens, WriteThrough


@attrs.define(eq=False)
class Lease:
    """The pages and snapshot slots of one running sequence, or of one fetch. Only `PrefixCache` uses its fields."""

    _namespace: Namespace
    _node: Node
    """Locked. The pages up to its end are the tree's, and the rest are private."""
    _pages: "array[int]"
    _write_through: WriteThrough | None
    _computed: int
    """How many tokens have their KV in the pages."""
    _reserved: dict[int, int] = attrs.field(factory=dict)
    """The snapshot slots that the current step is to write, by position."""
    _rolling_slot: int | None = None
    _written: dict[int, int] = attrs.field(factory=dict)
    """For each of its snapshot slots that has been written, the position of the state in it."""
    _visit: Visit | None = None

    @property
    def pages(self) -> Sequence[int]:
        """The page table. It is an array, since a long list would be slow to copy to the device at every step."""
        return self._pages


class PrefixCache:
    def __init__(self, config: EngineConfig, tiers: Tiers, counters: Counters) -> None:
        self._config = config
        self._tiers = tiers
        self._counters = counters
        self._page_tokens = config.info.page_tokens
        self._hybrid = config.info.snapshot_bytes > 0
        self._page_slots = page_allocator(config.pools, config.info)
        self._snapshot_slots = SlotAllocator(config.pools.snapshots)
        self._rolling = 0
        self._pages = Pages(self._page_tokens, self._free_pages)
        self._snapshots = Snapshots(self._free_snapshot)
        self.retention = Retention(config)
        self._eviction = self.retention.eviction
        stored = [self._pages, self._snapshots] if self._hybrid else [self._pages]
        self._tree = Tree(config.grid.step, [*stored, self._eviction])
        self.history = PromptHistory(config.grid)
        self.scores = PromptScores()

    def match(self, tokens: Sequence[int], namespace: Namespace) -> Match:
        return self._tree.match(tokens, namespace)

    def serve(self, weights: Set[str]) -> None:
        """New requests use only these weights. The state of all others is kept, but is the first to be evicted."""
        self._eviction.serve(weights)
        self._tiers.serve(weights)

    def available_pages(self, kept: Iterable[Node] = ()) -> int:
        """The pages that are free or can be evicted, leaving out the paths to the `kept` nodes."""
        spared: set[Node] = set()
        for node in kept:
            for ancestor in node.path():
                if ancestor.locks or ancestor in spared:
                    break
                spared.add(ancestor)
        return self._page_slots.free + (self._tree.evictable_tokens - _tokens_in(spared)) // self._page_tokens

    def pages_freed(self, leases: Iterable[Lease], kept: Node) -> Iterator[int]:
        """For each lease in turn, the pages that ending it would make available, leaving out the path to `kept`."""
        unlocks, spared = Counter[Node](), set(kept.path())
        for lease in leases:
            unlocks.update(path := [node for node in lease._node.path() if node not in spared])
            shared = lease._node.end - _tokens_in(node for node in path if unlocks[node] == node.locks)
            yield len(lease._pages) - shared // self._page_tokens

    @property
    def free_snapshots(self) -> float:
        """How many more snapshots can be kept without a choice between them."""
        return self._config.cached_snapshots - self._snapshot_slots.used + self._rolling if self._hybrid else math.inf

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def lease(
        self,
        node: Node,
        namespace: Namespace,
        tokens: int,
        spare_pages: int,
        image_keys: Mapping[int, str] | None = None,
    ) -> Lease | None:
        """Share the pages up to `node` and add private ones up to `tokens`. None unless `spare_pages` remain."""
        self._tree.lock(node)
        if self.pages_for(tokens - node.end) + spare_pages > self.available_pages():
            self._tree.unlock(node)
            return None
        write_through = WriteThrough(self._tiers, namespace, image_keys or {}) if self._config.tiered else None
        lease = Lease(namespace, node, array("i", self._pages.table(node)), write_through, computed=node.end)
        self.grow(lease, tokens)
        return lease

    def lease_for_prefetch(
        self,
        tokens: Tokens,
        namespace: Namespace,
        matched: int,
        length: int,
        spare_pages: int,
        image_keys: Mapping[int, str] | None = None,
    ) -> Lease | None:
        """Share the `matched` tokens' pages, with or without a snapshot, if the lease could grow to `length`."""
        node = self._tree.insert(tokens(0, matched), namespace)
        return self.lease(node, namespace, matched, self.pages_for(length - matched) + spare_pages, image_keys)

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Add pages until the lease covers `tokens`, evicting if need be. False if there are too few."""
        missing = self.pages_for(tokens) - len(lease._pages)
        if missing <= 0:
            return True
        if missing > self.available_pages():
            return False
        while (short := missing - self._page_slots.free) > 0:
            self._trim(self._eviction.next_leaf(), short)
        node = lease._node
        branches = len(lease._pages) * self._page_tokens == node.end and max(node.locks, len(node.children)) > 1
        self._page_slots.extend(lease._pages, missing, self._evict_early, branches=branches)
        return True

    def resume(self, lease: Lease, visit: Visit, *, pin: bool) -> int | None:
        """The snapshot from which a new lease starts, if it needs one. Copy it before the step writes any.

        With `pin`, the snapshot at its fork is the last to be evicted until it ends.
        """
        lease._visit = visit
        self.retention.start(visit, lease._node, pin=pin)
        return self._snapshots.use(lease._node) if self._has_snapshot(lease) else None

    def reserve(self, lease: Lease, position: int, *, awaited: bool = False) -> int | None:
        """A slot for the snapshot at `position`, unless all hold better ones. A queued sequence may await it."""
        if position not in lease._reserved and self._hybrid:
            visit = None if awaited else lease._visit
            replaced = functools.partial(
                self.retention.replaced_by_anchor, visit, lease._node, position, lease._reserved
            )
            if self._make_room_for_snapshot(replaced):
                lease._reserved[position] = self._snapshot_slots.take()
        return lease._reserved.get(position)

    def rolling_slot(self, lease: Lease) -> int | None:
        """The slot for the lease's rolling snapshot, if snapshots are kept at all."""
        if lease._rolling_slot is None and self._config.cached_snapshots:
            lease._rolling_slot = self._snapshot_slots.take()
            self._rolling += 1
        return lease._rolling_slot

    def commit(self, lease: Lease, computed: int, snapshots: Iterable[tuple[int, int]] = ()) -> None:
        """A step has written the KV of `computed` tokens, and those of the (position, slot) pairs that it reached."""
        require(computed <= len(lease._pages) * self._page_tokens, "a lease has pages for all that it computes")
        lease._computed = computed
        for position, slot in snapshots:
            own = slot in (lease._rolling_slot, lease._reserved.get(position))
            require(own, "a snapshot is written to the slot that was reserved for it")
            if position <= computed:
                lease._written[slot] = position

    def publish(self, lease: Lease, tokens: Tokens, position: int, *, anchor: bool = False) -> None:
        """Insert the pages up to the grid point `position` into the tree, with the snapshot reserved there."""
        self._attach_pages(lease, tokens, position)
        if position in lease._reserved:
            self._attach_snapshot(lease, tokens, lease._node, lease._reserved.pop(position))
        elif anchor and not self._hybrid:
            self.retention.reach(lease._visit, lease._node)

    def publish_restored(self, lease: Lease, tokens: Tokens, position: int) -> None:
        """As `commit` and `publish`, for what a fetch restored. Its snapshot may lie within the shared pages."""
        slot = lease._reserved.get(position)
        self.commit(lease, position, [] if slot is None else [(position, slot)])
        self._attach_pages(lease, tokens, position, restored=True)
        if slot is not None:
            node = self._tree.insert(tokens(0, position), lease._namespace)
            self._attach_snapshot(lease, tokens, node, lease._reserved.pop(position), restored=True)

    def publish_rolling(self, lease: Lease, tokens: Tokens, *, awaited: bool = False) -> None:
        """Move the rolling snapshot into the tree, unless the tree has one there already or has no room."""
        if (slot := lease._rolling_slot) is None or lease._written.get(slot, -1) < lease._node.end:
            return
        self.publish(lease, tokens, lease._written[slot])
        replaced = functools.partial(self.retention.replaced_by_rolling, None if awaited else lease._visit, lease._node)
        if not self._has_snapshot(lease) and self._make_room_for_snapshot(replaced):
            self._attach_snapshot(lease, tokens, lease._node, slot)
            lease._rolling_slot = None
            self._rolling -= 1

    def block_keys(self, lease: Lease, tokens: Tokens, stop: int) -> Chain:
        """The keys under which the lower tiers know the lease's tokens up to `stop`. There must be such a tier."""
        assert lease._write_through is not None
        return lease._write_through.chain(tokens, stop)

    def touch_lower_tiers(self, lease: Lease, tokens: Tokens, snapshots: Iterable[int]) -> None:
        """Mark the lease's published pages, and its snapshots at these positions, as recently used there."""
        if lease._write_through is not None:
            lease._write_through.keep(tokens, lease._node.end, snapshots)

    def release(self, lease: Lease) -> Node:
        """Free all that the lease has not published, and return the node at which the rest ends."""
        self._page_slots.give_all(lease._pages[lease._node.end // self._page_tokens :])
        self._snapshot_slots.give_all(list(lease._reserved.values()))
        if lease._rolling_slot is not None:
            self._snapshot_slots.give(lease._rolling_slot)
            self._rolling -= 1
        self._tree.unlock(lease._node)
        self._eviction.unlocked(lease._node)
        return lease._node

    def flush(self, leases: Iterable[Lease]) -> None:
        """Empty the host tier, and forget everything but the KV of these leases and the snapshots at their forks."""
        forks = {self._eviction.node(lease._visit.claim.point) for lease in leases if lease._visit is not None}
        with self._tiers.clearing():
            self._tree.evict(self._tree.tokens)
            for node in self._eviction.nodes():
                if self._hybrid and node not in forks:
                    self._evict_snapshot(node)
        self.history, self.scores = PromptHistory(self._config.grid), PromptScores()

    def gauges(self) -> dict[str, int]:
        return {
            "pages_total": self._page_slots.total,
            "pages_used": self._page_slots.used,
            "pages_evictable": self._tree.evictable_tokens // self._page_tokens,
            "snapshots_total": self._config.cached_snapshots,
            "snapshots_used": len(self._snapshots),
        }

    def audit(self, leases: Collection[Lease]) -> None:
        """Check the ownership of every page and slot, given all the leases. Raises `AuditError` on a mismatch."""
        self._tree.audit()
        private = [page for lease in leases for page in lease._pages[lease._node.end // self._page_tokens :]]
        self._page_slots.audit([*self._pages, *private], "page")
        rolling = [lease._rolling_slot for lease in leases if lease._rolling_slot is not None]
        reserved = [slot for lease in leases for slot in lease._reserved.values()]
        self._snapshot_slots.audit([*self._snapshots, *rolling, *reserved], "snapshot slot")

        locks = Counter(node for lease in leases for node in lease._node.path())
        locked_tokens = sum(node.end - node.start for node in locks)
        tables = [(lease._pages.tolist(), self._pages.table(lease._node)) for lease in leases]
        cached = len(self._snapshots) + len(reserved)
        offered = self._tree.tokens // self._page_tokens + len(self._snapshots) if self._config.tiered else 0
        points = self._eviction.nodes()
        invariants = {
            "the lower tiers know the tree's slots and no others": self._tiers.stats().device_slots == offered,
            "the count of rolling slots is right": self._rolling == len(rolling),
            "cached snapshots keep to their limit": cached <= self._config.cached_snapshots,
            "leases read the tree's pages": all(pages[: len(shared)] == shared for pages, shared in tables),
            "each snapshot is a resume point": not self._hybrid or len(points) == len(self._snapshots),
            "each lease holds one lock": all(node.locks == count for node, count in locks.items()),
            "only leases hold locks": locked_tokens == self._tree.tokens - self._tree.evictable_tokens,
        }
        for invariant, holds in invariants.items():
            require(holds, invariant)

    def _attach_pages(self, lease: Lease, tokens: Tokens, position: int, *, restored: bool = False) -> None:
        if position <= (start := lease._node.end):
            return
        require(position <= lease._computed, "only computed pages are published")
        node = self._tree.insert(tokens(start, position), lease._namespace, after=lease._node)
        self._tree.lock(node, instead_of=lease._node)
        self._pages.attach(node, table := lease._pages.tolist())
        lease._pages[:] = array("i", table)
        lease._node = node
        if lease._write_through is not None:
            lease._write_through.offer_pages(tokens, start, position, lease._pages, restored=restored)

    def _attach_snapshot(self, lease: Lease, tokens: Tokens, node: Node, slot: int, *, restored: bool = False) -> None:
        require(lease._written.pop(slot, None) == node.end, "a snapshot is attached at the position of its state")
        if lease._write_through is not None and self._snapshots.refusal(node):
            lease._write_through.offer_snapshot(tokens, node.end, slot, restored=restored)
        self._snapshots.attach(node, slot)
        self.retention.reach(lease._visit, node)

    def _evict_early(self, pages: int) -> bool:
        """This only saves time, so it spares what a queued sequence will reuse. False if nothing else is left."""
        if not self._tree.evictable_tokens or (leaf := self._eviction.next_leaf()) in self._eviction.claimed_by_queue():
            return False
        self._trim(leaf, pages)
        return True

    def _trim(self, leaf: Node, pages: int) -> None:
        """Evict up to that many pages from the leaf's end."""
        snapshots = len(self._snapshots)
        evicted = self._tree.trim(leaf, pages * self._page_tokens)
        self._counters.counts["pages_evicted"] += evicted // self._page_tokens
        self._counters.counts["snapshots_evicted"] += snapshots - len(self._snapshots)

    def _free_pages(self, pages: Sequence[int]) -> None:
        if self._config.tiered:
            self._tiers.release(KV, pages)
        self._page_slots.give_all(pages)

    def _free_snapshot(self, slot: int) -> None:
        if self._config.tiered:
            self._tiers.release(SNAPSHOT, [slot])
        self._snapshot_slots.give(slot)

    def _has_snapshot(self, lease: Lease) -> bool:
        return self._snapshots.refusal(lease._node) is None

    def _make_room_for_snapshot(self, replaced: Callable[[], Node | None]) -> bool:
        self._counters.counts["snapshots_attempted"] += 1
        if self.free_snapshots > 0:
            return True
        if (node := replaced()) is not None:
            self._evict_snapshot(node)
            self._counters.counts["snapshots_evicted"] += 1
            return True
        self._counters.counts["snapshots_refused"] += 1
        self._counters.log_sampled(logging.INFO, "A snapshot was not kept: every slot holds a more useful one")
        return False

    def _evict_snapshot(self, node: Node) -> None:
        self._snapshots.remove(node)
        self._eviction.discard(node)


def _tokens_in(nodes: Iterable[Node]) -> int:
    return sum(node.end - node.start for node in nodes)
