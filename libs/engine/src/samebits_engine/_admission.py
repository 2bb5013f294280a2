"""The queue, and the decision to start a choice.

Choices start in order of arrival, preempted ones first, and none overtakes one that lacks room. A choice gets pages
for the tokens that it has, never for `max_tokens`. Others may overtake a choice that waits for the lower tiers, or
for a common head: one whose head a running prefill is about to compute asks for a snapshot there, and starts from it.

The queue is looked at only after something that could change the answer, so a blocked queue costs a step nothing.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping

import attrs

from samebits_chunking import Anchor, place_anchors
from samebits_radix import Match, common_prefix

from ._cache import PrefixCache
from ._choice import Choice, Run
from ._events import CacheReport
from ._layout import Layout
from ._misses import CAUSES, Retrieved, report
from ._retrieval import Retrieval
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


class Admission:
    def __init__(self, layout: Layout, cache: PrefixCache, retrieval: Retrieval, slots: Slots, tally: Tally) -> None:
        self._layout = layout
        self._cache = cache
        self._retrieval = retrieval
        self._slots = slots
        self._tally = tally
        self.waiting: OrderedDict[Choice, _Wait | None] = OrderedDict()
        self.worth_a_look = False

    def enqueue(self, choice: Choice, *, first: bool = False) -> None:
        self.waiting[choice] = None
        self.waiting.move_to_end(choice, last=not first)
        self.wake()

    def wake(self) -> None:
        """Something has arrived, left or passed an anchor."""
        self.worth_a_look = True

    def admit(self, running: dict[Choice, Run]) -> Iterator[tuple[Choice, int | None]]:
        """Move every choice that can start from the queue to `running`, and yield the snapshot that it starts from.

        Copy each snapshot before asking for the next choice, whose fetch may take its slot.
        """
        if not self.worth_a_look:
            return
        self.worth_a_look = False
        started = []
        blocked = 0
        for choice in self.waiting:
            if self._waits_for_retrieval(choice) or self._waits_for_head(choice, running):
                continue
            if not blocked and self._retrieve(choice, spare_pages=len(running)):
                if self._retrieval.waits(choice):
                    continue
                if run := self._start(choice, spare_pages=len(running)):
                    running[choice] = run
                    started.append(choice)
                    yield choice, self._resume(choice, run)
                    continue
            if (blocked := blocked + 1) > _LOOKAHEAD:
                break
        for choice in started:
            del self.waiting[choice]

    def remove(self, choice: Choice) -> None:
        del self.waiting[choice]
        self._retrieval.drop(choice)
        self.wake()

    def _waits_for_retrieval(self, choice: Choice) -> bool:
        if not self._retrieval.busy:
            return False
        return self._retrieval.waits(choice) or self._retrieval.follows(choice, self._match(choice).usable)

    def _retrieve(self, choice: Choice, spare_pages: int) -> bool:
        """Turn to the lower tiers and then to the prefiller, if they have yet to be asked. False for lack of room."""
        if not self._layout.tiered:
            return True
        match, free = self._match(choice), self._slots.free
        due = self._retrieval.is_due(choice, match, free)
        if due and not self._retrieval.fetch(choice, match, self._limit(choice), free, spare_pages):
            return False
        self._retrieval.hand_off(choice, self._match(choice) if due else match)
        return True

    def _match(self, choice: Choice) -> Match:
        return self._cache.match(choice.tokens(0, self._limit(choice)), choice.request.cache_salt)

    def _limit(self, choice: Choice) -> int:
        """How much a choice may skip. It leaves a token to compute, since the cache holds no logits."""
        limit = choice.length - 1
        if not self._layout.options.prefix_cache:
            limit = 0
        elif choice.scoring:
            limit = len(choice.scores)
        elif not self._layout.traits.decode_equals_prefill:
            limit = min(limit, len(choice.prompt))
        return limit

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
        retrieved = self._retrieval.conclude(choice, match.usable)
        self._account(choice, match, retrieved)
        return Run(
            slot=self._slots.take(),
            lease=lease,
            resumed_at=match.usable,
            computed=match.usable,
            prefill_end=choice.length if self._layout.traits.decode_equals_prefill else len(choice.prompt),
            anchors=self._anchors(choice, match.usable, branch=max(match.matched, retrieved.reach)),
        )

    def _resume(self, choice: Choice, run: Run) -> int | None:
        snapshot = self._cache.resume(run.lease)
        if run.computed == self._layout.grid.floor(choice.next_turn):
            self._cache.pin(run.lease)
        elif run.computed < choice.next_turn and not choice.reached:
            self._cache.supersede(run.lease, keep=choice.request.anchors)
        return snapshot

    def _account(self, choice: Choice, match: Match, retrieved: Retrieved) -> None:
        if choice.report is None:
            choice.report = self._explain(choice, match, retrieved)
            for reason, cause in CAUSES.items():
                self._tally.prefilled_twice(cause, choice.report.recomputed.get(reason, 0))
        preempted = max(0, choice.reached - match.usable)
        self._tally.counts["preempted_tokens"] += preempted
        self._tally.prefilled_twice("preemption", preempted)

    def _explain(self, choice: Choice, match: Match, retrieved: Retrieved) -> CacheReport:
        if not self._layout.options.prefix_cache:
            return report(0, retrieved, cache_disabled=len(choice.prompt))
        if choice.scoring:
            return report(match.usable, retrieved, scoring=len(choice.prompt) - match.usable)
        return self._cache.explain(choice.prompt, choice.request.cache_salt, match, retrieved)

    def _anchors(self, choice: Choice, start: int, branch: int) -> dict[int, Anchor]:
        if not self._layout.options.prefix_cache:
            return {}
        return place_anchors(
            self._layout.grid,
            len(choice.prompt),
            start=start,
            fork=choice.fork,
            branch=branch,
            hints=choice.request.anchors,
            most_periodic=self._layout.cached_snapshots // 4,
        )
