"""What the prefix cache keeps when its pools are full: joins `Forecast` to `Eviction`, sequence by sequence.

Take the second turn of a chat. Its `Visit` follows it through these calls:

1. `arrive` recognises the entry that the first turn left, and counts a hit at that entry's age.
2. `claim` protects the first turn's snapshot while the second is queued.
3. `start` lets go of that, and `expect` opens entries for its anchors, such as the end of the system prompt.
4. `reach` credits its claim and entries to each snapshot that it saves. The first turn's is then worth little.
5. `leave` opens the entry for the third turn.

What concerns the tree as a whole, such as the next leaf to trim, is asked of `eviction` directly. Nothing here frees
memory or changes the tree, so a wrong forecast costs time and never a bit.
"""

import math
from array import array
from collections.abc import Collection, Iterable

from samebits_radix import Node

from .._config import EngineConfig
from .eviction import NOWHERE, Eviction
from .forecast import Forecast, Visit
from .hit_rates import HitRates
from .namespace import Namespace
from .write_through import Tokens


class Retention:
    def __init__(self, config: EngineConfig) -> None:
        self._hybrid = config.info.snapshot_bytes > 0
        self._rates = HitRates()
        self.eviction = Eviction(self._rates, hybrid=self._hybrid, tiered=config.tiered)
        self._forecast = Forecast(config.grid, self._rates, self.eviction)

    def arrive(self, prompt: "array[int]", namespace: Namespace, fork: int, limit: int) -> Visit:
        return self._forecast.arrive(prompt, namespace, fork, limit)

    def claim(self, visit: Visit, node: Node) -> None:
        """A queued sequence would start from this node."""
        self.eviction.place(visit.claim, self.eviction.add(node), queued=True)

    def start(self, visit: Visit, node: Node, *, pin: bool) -> None:
        """It starts from this node. With `pin`, its claim keeps the weight of a queued one."""
        self.eviction.add(node)
        self.eviction.place(visit.claim, self.eviction.at_or_above(node, visit.fork), queued=pin)

    def expect(self, visit: Visit, known: int, hints: Iterable[int], spares: Iterable[int]) -> None:
        self._forecast.start(visit, known, hints, spares)

    def reach(self, visit: Visit | None, node: Node) -> None:
        """This node has become a resume point."""
        point = self.eviction.add(node)
        if visit is not None:
            self._forecast.reach(visit, point)

    def leave(self, visit: Visit, tokens: Tokens, node: Node | None) -> Node | None:
        """It has ended, at `node` if it was running. Returns the point that its next turn can count on."""
        kept = self.eviction.node(visit.claim.point)
        end, end_point = (0, NOWHERE) if node is None else (node.end, self.eviction.at_or_above(node))
        self._forecast.leave(visit, tokens, end, end_point)
        self.eviction.place(visit.claim, NOWHERE, queued=False)
        return kept

    def replaced_by_anchor(
        self, visit: Visit | None, node: Node, position: int, reserved: Collection[int]
    ) -> Node | None:
        """The snapshot to evict for one at `position`, below `node` and beside those at the `reserved` positions.

        None if the new one is worth less than all. Without a visit, a queued sequence is waiting for it.
        """
        if visit is None:
            return self._replaced(node, position, math.inf)
        rate = self._forecast.rate_at(visit, position)
        if position != visit.fork:
            return self._replaced(node, position, rate, reserved=reserved)
        rate = math.inf if visit.claim.queued else rate + self.eviction.running_rate()
        return self._replaced(node, position, rate, visit.claim.point)

    def replaced_by_rolling(self, visit: Visit | None, node: Node) -> Node | None:
        """As `replaced_by_anchor`, for the last state of a sequence, which is at `node`.

        Without a visit, the sequence is preempted and sure to be back.
        """
        if visit is None:
            return self._replaced(node, node.end, 1.0)
        rate = self._rates.when_new(visit.kind)
        if node.end <= visit.fork:
            return self._replaced(node, node.end, rate, visit.claim.point)
        share = self._rates.end_share
        replaced = self._replaced(node, node.end, rate * share)
        if replaced is not None and replaced is self.eviction.node(visit.claim.point):
            # The same next turn would use one of the two, so only the chances of each decide.
            return replaced if node.end * share > replaced.end else None
        return replaced

    def _replaced(
        self, node: Node, position: int, rate: float, relieved: int = NOWHERE, reserved: Collection[int] = ()
    ) -> Node | None:
        above = self.eviction.position(self.eviction.at_or_above(node, position - 1))
        start = max((at for at in (above, *reserved) if at < position), default=0)
        return self.eviction.replaceable(start, position, rate, relieved)
