"""The component for snapshots of recurrent state. A snapshot is the state at the end of one node.

A split leaves the snapshot with the child, and evicting a snapshot leaves the node. A pin protects one snapshot, and
its node must stay locked while it is pinned.

Superseded snapshots are evicted first. Among the others, the victim has the highest ratio of age to benefit. Benefit is
the logarithm of the tokens that it saves over the nearest ancestor's snapshot. There is one LRU queue for each benefit,
so choosing a victim compares only their oldest entries, however many snapshots there are.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Set

import attrs

from ._audit import require
from ._component import Component
from ._node import Node

_SUPERSEDED = 0


@attrs.define
class _Snapshot:
    slot: int
    lasting: bool
    benefit: int = _SUPERSEDED
    last_used: int = 0
    hits: int = 0
    pins: int = 0


class Snapshots(Component):
    """At most one slot number for each node. Refuses with `no_snapshot`."""

    def __init__(self, free: Callable[[int], None]) -> None:
        self._free = free
        self._held: dict[Node, _Snapshot] = {}
        self._queues: defaultdict[int, OrderedDict[Node, _Snapshot]] = defaultdict(OrderedDict)
        self._clock = 0

    def __len__(self) -> int:
        return len(self._held)

    def __iter__(self) -> Iterator[int]:
        return (snapshot.slot for snapshot in self._held.values())

    def attach(self, node: Node, slot: int, *, lasting: bool = False) -> None:
        """Hand over the state at the end of `node`. If the node has one already, that is kept and `slot` is freed.

        A `lasting` snapshot is shared by many chats, like one after a system prompt, and is never superseded.
        """
        if node.parent is None:
            raise ValueError("the root stands for no tokens, and takes no snapshot")
        if node in self._held:
            self._free(slot)
        self._held.setdefault(node, _Snapshot(slot, lasting)).lasting |= lasting
        self._refresh(node)

    def use(self, node: Node) -> int:
        """Record a hit at `node` and return its slot. Ancestors are not refreshed. A second hit makes it lasting."""
        snapshot = self._held[node]
        snapshot.hits += 1
        snapshot.lasting |= snapshot.hits > 1
        self._refresh(node)
        return snapshot.slot

    def supersede_above(self, node: Node, keep: Iterable[int] = ()) -> None:
        """A chat has advanced to `node`, so mark its earlier snapshots for eviction first.

        `keep` lists positions that it may branch from later: the last snapshot at or before each becomes lasting.
        """
        wanted = [position for position in keep if position < node.end]
        for ancestor in self._ancestors_with_snapshots(node):
            snapshot = self._held[ancestor]
            if any(position >= ancestor.end for position in wanted):
                wanted = [position for position in wanted if position < ancestor.end]
                snapshot.lasting = True
                if snapshot.benefit == _SUPERSEDED:
                    self._refresh(ancestor)
            elif not snapshot.lasting and snapshot.benefit != _SUPERSEDED:
                self._enqueue(ancestor, _SUPERSEDED)

    def pin(self, node: Node) -> None:
        """Keep the snapshot at a locked node from eviction."""
        if not node.locks:
            raise ValueError("lock a node before pinning its snapshot")
        snapshot = self._held[node]
        snapshot.pins += 1
        self._queues[snapshot.benefit].pop(node, None)

    def unpin(self, node: Node) -> None:
        snapshot = self._held[node]
        if not snapshot.pins:
            raise ValueError("the snapshot is not pinned")
        snapshot.pins -= 1
        self._refresh(node)

    def evict(self) -> Node | None:
        """Free the least useful snapshot that is not pinned, and return its node; None if there is none."""
        victim = next(iter(self._queues[_SUPERSEDED]), None) or self._choose_victim()
        if victim is not None:
            self.remove(victim)
        return victim

    def _choose_victim(self) -> Node | None:
        while oldest := [next(iter(queue)) for queue in self._queues.values() if queue]:
            node = max(oldest, key=self._eviction_score)
            benefit = self._benefit(node)
            if benefit <= self._held[node].benefit:
                return node
            # An ancestor's snapshot was evicted, so this one saves more than when it was queued.
            self._enqueue(node, benefit)
            self._queues[benefit].move_to_end(node, last=False)
        return None

    def _eviction_score(self, node: Node) -> float:
        snapshot = self._held[node]
        return (self._clock - snapshot.last_used + 1) / snapshot.benefit

    def _ancestors_with_snapshots(self, node: Node) -> Iterator[Node]:
        return (ancestor for ancestor in node.path() if ancestor is not node and ancestor in self._held)

    def _benefit(self, node: Node) -> int:
        fallback = next(self._ancestors_with_snapshots(node), None)
        return (node.end - (fallback.end if fallback else 0)).bit_length()

    def _refresh(self, node: Node) -> None:
        self._clock += 1
        self._held[node].last_used = self._clock
        self._enqueue(node, self._benefit(node))

    def _enqueue(self, node: Node, benefit: int) -> None:
        snapshot = self._held[node]
        self._queues[snapshot.benefit].pop(node, None)
        snapshot.benefit = benefit
        if not snapshot.pins:
            self._queues[benefit][node] = snapshot

    def refusal(self, node: Node) -> str | None:
        return None if node in self._held else "no_snapshot"

    def remove(self, leaf: Node) -> None:
        if (snapshot := self._held.get(leaf)) is None:
            return
        if snapshot.pins:
            raise ValueError("a node was unlocked while its snapshot was pinned")
        del self._held[leaf], self._queues[snapshot.benefit][leaf]
        self._free(snapshot.slot)

    def audit(self, nodes: Set[Node]) -> None:
        require(self._held.keys() <= nodes, "snapshots belong to nodes of the tree")
        require(len(set(self)) == len(self), "no snapshot slot is held twice")
        require(all(node.locks for node, held in self._held.items() if held.pins), "a pinned snapshot's node is locked")
        queued = {(benefit, node) for benefit, queue in self._queues.items() for node in queue}
        unpinned = {(held.benefit, node) for node, held in self._held.items() if not held.pins}
        require(queued == unpinned, "exactly the unpinned snapshots are queued, each under its benefit")
