"""The queue, and the decision to start a choice.

Choices start in order of arrival, preempted ones first, and none overtakes one that lacks room. A choice gets pages
for the tokens that it has, never for `max_tokens`. The only wait that others may overtake is for a common head: a
choice whose head a running prefill is about to compute asks for a snapshot there, and starts from it.

The queue is looked at only after something that could change the answer, so a blocked queue costs a step nothing.
"""

from collections import OrderedDict
from collections.abc import Mapping

import attrs

from samebits_chunking import Anchor, place_anchors
from samebits_radix import Match, common_prefix

from ._cache import PrefixCache
from ._choice import Choice, Run
from ._events import CacheReport
from ._layout import Layout
from ._misses import report
from ._slots import Slots
from ._stats import Tally

_LOOKAHEAD = 32
"""How many choices that cannot start yet may still ask for a snapshot at a common head."""
_SHORTEST_HEAD = 32
"""Fewer tokens than this are not worth a snapshot of their own."""


@attrs.frozen
class _Wait:
    """A choice waits until `leader`'s prefill has reached `position`."""

    leader: Choice
    run: Run
    position: int


@attrs.frozen
class Begin:
    """Set a running slot to a snapshot, or to the state before any token."""

    slot: int
    snapshot: int | None


class Admission:
    def __init__(self, layout: Layout, cache: PrefixCache, slots: Slots, tally: Tally) -> None:
        self._layout = layout
        self._cache = cache
        self._slots = slots
        self._tally = tally
        self.waiting: OrderedDict[Choice, _Wait | None] = OrderedDict()
        self._worth_a_look = False

    def enqueue(self, choice: Choice, *, first: bool = False) -> None:
        self.waiting[choice] = None
        self.waiting.move_to_end(choice, last=not first)
        self.wake()

    def wake(self) -> None:
        """Something has arrived, left or passed an anchor."""
        self._worth_a_look = True

    def admit(self, running: dict[Choice, Run]) -> list[Begin]:
        """Move every choice that can start from the queue to `running`."""
        if not self._worth_a_look:
            return []
        self._worth_a_look = False
        begins: dict[Choice, Begin] = {}
        blocked = 0
        for choice in self.waiting:
            if self._waits_for_head(choice, running):
                continue
            if not blocked and (run := self._start(choice, spare_pages=len(running))):
                running[choice] = run
                begins[choice] = Begin(run.slot, self._resume(choice, run))
            elif (blocked := blocked + 1) > _LOOKAHEAD:
                break
        for choice in begins:
            del self.waiting[choice]
        return list(begins.values())

    def _match(self, choice: Choice) -> Match:
        """The cached prefix that a choice may skip. It leaves a token to compute, since the cache holds no logits."""
        limit = choice.length - 1
        if not self._layout.options.prefix_cache:
            limit = 0
        elif choice.scoring:
            limit = len(choice.scores)
        elif not self._layout.traits.decode_equals_prefill:
            limit = min(limit, len(choice.prompt))
        return self._cache.match(choice.tokens(0, limit), choice.request.cache_salt)

    def _waits_for_head(self, choice: Choice, running: Mapping[Choice, Run]) -> bool:
        served = 0
        if (last := self.waiting[choice]) is not None:
            if last.run.computed >= last.position:
                served = last.position
            elif running.get(last.leader) is last.run:
                return True
        # A head is waited for only once, even if its snapshot was refused, so that every wait ends.
        wait = self._find_head(choice, running) if self._layout.reuses else None
        if wait is None or wait.position <= served:
            return False
        self.waiting[choice] = wait
        self._tally.counts["shared_heads"] += 1
        return True

    def _find_head(self, choice: Choice, running: Mapping[Choice, Run]) -> _Wait | None:
        """The deepest position that a running prefill can compute for this choice, which then gets an anchor."""
        heads = [
            _Wait(leader, run, head)
            for leader, run in running.items()
            if run.computed < len(leader.prompt) and (head := self._common_head(choice, leader)) > run.computed
        ]
        if not heads:
            return None
        wait = max(heads, key=lambda wait: wait.position)
        if choice.scoring:
            return wait
        usable = self._match(choice).usable
        if wait.position - usable >= _SHORTEST_HEAD:
            anchors = wait.run.anchors
            anchors[wait.position] = min(Anchor.BRANCH, anchors.get(wait.position, Anchor.BRANCH))
            return wait
        planned = [position for position in wait.run.anchors if usable < position <= wait.position]
        return attrs.evolve(wait, position=max(planned)) if planned else None

    def _common_head(self, choice: Choice, leader: Choice) -> int:
        if choice.scoring:
            # Only another choice of the same request delivers the scores.
            return len(choice.prompt) if leader.scores is choice.scores else 0
        if leader.request.cache_salt != choice.request.cache_salt:
            return 0
        return self._layout.grid.floor(min(common_prefix(choice.prompt, leader.prompt), len(choice.prompt) - 1))

    def _start(self, choice: Choice, spare_pages: int) -> Run | None:
        """Take a slot and pages. A spare page for each running choice keeps it from being preempted at once."""
        if not self._slots.free:
            return None
        match = self._match(choice)
        lease = self._cache.lease(match.node, choice.request.cache_salt, choice.length, spare_pages)
        if lease is None:
            return None
        choice.report = choice.report or self._explain(choice, match)
        self._tally.counts["preempted_tokens"] += max(0, choice.reached - match.usable)
        return Run(
            slot=self._slots.take(),
            lease=lease,
            computed=match.usable,
            prefill_end=choice.length if self._layout.traits.decode_equals_prefill else len(choice.prompt),
            anchors=self._anchors(choice, match),
        )

    def _resume(self, choice: Choice, run: Run) -> int | None:
        snapshot = self._cache.resume(run.lease)
        if run.computed == self._layout.grid.floor(choice.next_turn):
            self._cache.pin(run.lease)
        elif run.computed < choice.next_turn and not choice.reached:
            self._cache.supersede(run.lease, keep=choice.request.anchors)
        return snapshot

    def _explain(self, choice: Choice, match: Match) -> CacheReport:
        if not self._layout.options.prefix_cache:
            return report(0, cache_disabled=len(choice.prompt))
        if choice.scoring:
            return report(match.usable, scoring=len(choice.prompt) - match.usable)
        return self._cache.explain(choice.prompt, choice.request.cache_salt, match)

    def _anchors(self, choice: Choice, match: Match) -> dict[int, Anchor]:
        if not self._layout.options.prefix_cache:
            return {}
        return place_anchors(
            self._layout.grid,
            len(choice.prompt),
            start=match.usable,
            fork=choice.fork,
            branch=match.matched,
            hints=choice.request.anchors,
            most_periodic=self._layout.cached_snapshots // 4,
        )
