"""Chooses which KV pages and snapshots to evict, and whether a new snapshot is worth a slot.

A resume point is a node from which a sequence can start: one with a snapshot or, in a model without recurrent state,
any that was expected to be used. Each expected use is credited to the deepest point on its way, and passes to the next
one above when that is evicted. Its rate comes from `HitRates`.

- The state of weights that are no longer served is stale. It goes before all else, oldest first.
- KV that leads to no point goes next, oldest first. Then goes the leaf with the lowest rate.
- A snapshot is worth its rate times the tokens that it saves over the point above. A new one is kept only if it is
  worth more than the one that it would replace, so a pool that is too small keeps a steady set.
- What queued requests will reuse goes last, from the back of the queue. Their snapshots are replaced only if
  a lower tier can give them back.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Set
from typing import cast

import attrs
import numpy as np

from samebits_radix import Component, Node, require

from .hit_rates import Floats, HitRates
from .namespace import Namespace

NOWHERE = 0
"""The number of the root, which stands for no point."""

_POINT = np.dtype(
    [
        *[("saving", float), ("used_at", float), ("queued", int), ("queued_at", int), ("running", int)],
        *[("leaf", bool), ("stale", bool)],
    ],
    align=True,
)
_UNEXPECTED_RATE = 1e-9
"""Divided by its age, the rate of a point with no expected use. It orders such points as LRU does."""
_QUEUED_RATE = 1e15
_LENGTH_DISCOUNT = 0.5
"""Tokens saved are divided by this power of the chat's length, so that dead long chats soon yield to short ones."""


@attrs.define(eq=False)
class Claim:
    """A sequence's interest in a resume point: to start from it while queued, and for its next turn while running."""

    point: int = NOWHERE
    queued: bool = True


class Eviction(Component):
    def __init__(self, rates: HitRates, *, hybrid: bool, tiered: bool) -> None:
        self._rates = rates
        self._hybrid, self._tiered = hybrid, tiered
        self._numbers: dict[Node, int] = {}
        self._nodes: dict[int, Node] = {}
        self._unused: list[int] = []
        self._points = np.zeros(1, _POINT)
        self._claims: defaultdict[int, set[Claim]] = defaultdict(set)
        self._bare: OrderedDict[Node, None] = OrderedDict()
        """Leaves that are no points. This and a point's `leaf` may be outdated, and are checked when used."""
        self._weights: dict[int, str] = {}
        """Those that computed each point."""
        self._served: Set[str] | None = None
        """None until the weights first change."""
        self._clock = 0
        self._expected: Floats | None = None
        self._expected_at = (0, 0)

    def serve(self, weights: Set[str]) -> None:
        """The state of all other weights is stale from now on."""
        self._served = weights
        self._points["stale"][list(self._weights)] = [each not in weights for each in self._weights.values()]
        for leaf in reversed([leaf for leaf in self._bare if self.is_stale(leaf)]):
            self._bare.move_to_end(leaf, last=False)

    def is_stale(self, node: Node) -> bool:
        return self._served is not None and node.parent is not None and _weights_of(node) not in self._served

    def add(self, node: Node) -> int:
        """Make a node a resume point, if it is none yet, and return its number."""
        if node.parent is None:
            return NOWHERE
        if (point := self._numbers.get(node)) is None:
            if not self._unused:
                self._unused += reversed(range(size := len(self._points), 2 * size))
                self._points, self._expected = np.concatenate([self._points, np.zeros(size, _POINT)]), None
            point = self._numbers[node] = self._unused.pop()
            self._nodes[point] = node
            above = self.at_or_above(node.parent)
            self._weights[point] = self._weights[above] if above else _weights_of(node)
            self._points["stale"][point] = self._points["stale"][above] if above else self.is_stale(node)
            self._points["saving"][point] = _saving(self.position(above), node.end)
            self.unlocked(node)
        self._points["used_at"][point] = self._tick()
        return point

    def discard(self, node: Node) -> None:
        """The node is no longer a resume point."""
        if (point := self._numbers.get(node)) is None:
            return
        assert node.parent is not None
        heir = self.at_or_above(node.parent) if self._hybrid else self._inherit(node.parent, point)
        for claim in list(self._claims.get(point, ())):
            self.place(claim, heir, queued=claim.queued)
        self._rates.move(point, heir)
        if self._expected is not None:
            self._expected[heir] += self._expected[point]
            self._expected[point] = 0
        del self._numbers[node], self._nodes[point], self._weights[point]
        self._points[point] = np.zeros((), _POINT)
        self._unused.append(point)
        self.unlocked(node)

    def at_or_above(self, node: Node, limit: float = math.inf) -> int:
        """The deepest point on the path to `node` that ends at `limit` or before."""
        points = (self._numbers.get(each) for each in node.path() if each.end <= limit)
        return next(filter(None, points), NOWHERE)

    def node(self, point: int) -> Node | None:
        return self._nodes.get(point)

    def position(self, point: int) -> int:
        return self._nodes[point].end if point else 0

    def place(self, claim: Claim, point: int, *, queued: bool) -> None:
        """Move a claim. One on `NOWHERE` holds nothing, and can be forgotten."""
        if (claim.point, claim.queued) == (point, queued):
            return
        if claim.point:
            self._points["queued" if claim.queued else "running"][claim.point] -= 1
            self._claims[claim.point].remove(claim)
        claim.point, claim.queued = point, queued
        if point:
            if queued and not self._points["queued"][point]:
                self._points["queued_at"][point] = self._tick()
            self._points["queued" if queued else "running"][point] += 1
            self._claims[point].add(claim)

    def credit(self, entry: int, point: int) -> None:
        self._rates.credit(entry, point)
        self._expected = None

    def nodes(self) -> list[Node]:
        return list(self._numbers)

    def claimed_by_queue(self) -> Iterator[Node]:
        return (self._nodes[point] for point in np.flatnonzero(self._points["queued"]).tolist())

    def unlocked(self, node: Node) -> None:
        """The node may have become an unlocked leaf."""
        if (point := self._numbers.get(node)) is not None:
            self._points["leaf"][point] = True
        elif _is_free_leaf(node):
            self._bare[node] = None
            self._bare.move_to_end(node, last=not self.is_stale(node))

    def next_leaf(self) -> Node:
        """The leaf to trim. There must be an unlocked one."""
        bare = self._first_bare()
        if bare is not None and self.is_stale(bare):
            return bare
        if (first := self._oldest_stale_leaf() or bare) is not None:
            return first
        points = self._points
        rates = np.where(points["queued"], _QUEUED_RATE - points["queued_at"], self._point_rates())
        rates[~points["leaf"]] = math.inf
        while not _is_free_leaf(leaf := self._nodes[point := int(rates.argmin())]):
            points["leaf"][point], rates[point] = False, math.inf
        return leaf

    def running_rate(self) -> float:
        """The rate of a running sequence's claim. A next turn that repeats the reply can use the rolling snapshot."""
        return self._rates.of_new_turn() * (1 - self._rates.end_share)

    def replaceable(self, start: int, position: int, rate: float, relieved: int = NOWHERE) -> Node | None:
        """The snapshot to evict for one at `position` that would save the tokens from `start`, at this rate.

        It would take over one running sequence's claim on `relieved`. None if every snapshot is worth more.
        With lower tiers one always gives way, since a snapshot can reach them or come back only through a slot.
        """
        if stale := self._oldest_stale_point():
            return self._nodes[stale]
        rates, savings = self._point_rates(), self._points["saving"]
        if relieved:
            rates[relieved] = max(rates[relieved] - self.running_rate(), 0)
        queued = self._points["queued"] > 0
        worth = np.where(savings > 0, rates * savings, math.inf)
        worth[queued] = _QUEUED_RATE - self._points["queued_at"][queued] if self._tiered else math.inf
        gain = math.inf if self._tiered else rate * _saving(start, position)
        while worth[point := int(worth.argmin())] < gain:
            node = self._nodes[point]
            assert node.parent is not None
            saving = _saving(self.position(self.at_or_above(node.parent)), node.end)
            if saving <= savings[point] or queued[point]:
                return node
            # The point above it has been evicted, so it saves more than it did.
            savings[point], worth[point] = saving, rates[point] * saving
        return None

    def remove(self, leaf: Node) -> None:
        self.discard(leaf)
        self._bare.pop(leaf, None)
        parent = leaf.parent
        assert parent is not None
        if parent in self._numbers:
            self.unlocked(parent)
        elif parent.parent is not None and len(parent.children) == 1:
            self._bare[parent] = None
            self._bare.move_to_end(parent, last=False)

    def audit(self, nodes: Set[Node]) -> None:
        flagged = {node for node, point in self._numbers.items() if self._points["leaf"][point]}
        listed = flagged | (self._bare.keys() - self._numbers.keys())
        claims = self._points["queued"] + self._points["running"]
        invariants = {
            "resume points are nodes of the tree": self._numbers.keys() | self._bare.keys() <= nodes,
            "every unlocked leaf can be chosen": all(node in listed for node in nodes if _is_free_leaf(node)),
            "stale points are marked": all(
                self._points["stale"][point] == self.is_stale(node) for node, point in self._numbers.items()
            ),
            "claims are counted": all(claims[point] == len(held) for point, held in self._claims.items()),
            "claims are on resume points": all(point in self._nodes for point, held in self._claims.items() if held),
        }
        for invariant, holds in invariants.items():
            require(holds, invariant)

    def _oldest_stale_point(self, *, leaf: bool = False) -> int:
        """Without those that a queued sequence claims: it may still have an adapter that was unloaded."""
        if self._served is None:
            return NOWHERE
        points = self._points
        stale = np.flatnonzero(points["stale"] & (points["queued"] == 0) & (points["leaf"] | (not leaf)))
        return int(stale[points["used_at"][stale].argmin()]) if len(stale) else NOWHERE

    def _oldest_stale_leaf(self) -> Node | None:
        while point := self._oldest_stale_point(leaf=True):
            if _is_free_leaf(leaf := self._nodes[point]):
                return leaf
            self._points["leaf"][point] = False
        return None

    def _first_bare(self) -> Node | None:
        while self._bare:
            if _is_free_leaf(leaf := next(iter(self._bare))) and leaf not in self._numbers:
                return leaf
            del self._bare[leaf]
        return None

    def _tick(self) -> int:
        self._clock += 1
        return self._clock

    def _inherit(self, parent: Node, point: int) -> int:
        """Without recurrent state, what is left of a leaf serves its users. That does not count as a use."""
        used_at = self._points["used_at"][[point, self._numbers.get(parent, point)]].max()
        heir = self.add(parent)
        self._points["used_at"][heir] = used_at
        return heir

    def _point_rates(self) -> Floats:
        moment = self._rates.now, self._rates.opened
        if self._expected is None or self._expected_at != moment:
            self._expected, self._expected_at = self._rates.by_point(len(self._points)), moment
        unexpected = _UNEXPECTED_RATE / (self._clock + 1 - self._points["used_at"])
        rates: Floats = self._expected + unexpected + self._points["running"] * self.running_rate()
        return rates


def _saving(start: int, position: int) -> float:
    return (position - start) / math.pow(position, _LENGTH_DISCOUNT)


def _weights_of(node: Node) -> str:
    *_, first = node.path()
    namespace, _ = cast(tuple[Namespace, bytes], first.label)
    return namespace.weights


def _is_free_leaf(node: Node) -> bool:
    return node.parent is not None and not node.children and not node.locks
