"""The waiting queue, and the decision to start a sequence.

Sequences start in order of arrival, preempted ones first, and none overtakes one that is waiting for memory. A sequence
gets pages for the tokens that it has, never for `max_tokens`. Others may overtake a sequence that waits for a prefetch
or for a shared prefix: if a running prefill is about to compute its prefix, it asks for a snapshot at the end of that
prefix, and starts from there.

The queue is scanned only after an event that could change the result, so a blocked queue adds no time to a step.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping

import attrs

from samebits_chunking import Anchor, place_anchors
from samebits_radix import Match, common_prefix

from .._api.events import CacheReport
from .._api.reasons import CAUSES
from .._api.stats import Counters
from .._cache.allocator import SlotAllocator
from .._cache.misses import PrefetchResult, report
from .._cache.prefix_cache import PrefixCache
from .._config import EngineConfig
from .prefetcher import Prefetcher
from .sequence import RunningState, Sequence

_LOOKAHEAD = 32
"""How many blocked sequences may still ask a running prefill for a snapshot at their shared prefix."""
_SHORTEST_SHARED_PREFIX = 32
"""Fewer tokens than this are not worth a snapshot of their own."""


@attrs.frozen
class _Wait:
    """A sequence waits until `leader`'s prefill has reached `position`."""

    leader: Sequence
    state: RunningState
    position: int


class Admission:
    def __init__(
        self, config: EngineConfig, cache: PrefixCache, prefetcher: Prefetcher, slots: SlotAllocator, counters: Counters
    ) -> None:
        self._config = config
        self._cache = cache
        self._prefetcher = prefetcher
        self._slots = slots
        self._counters = counters
        self.waiting: OrderedDict[Sequence, _Wait | None] = OrderedDict()
        self.needs_review = False

    def enqueue(self, seq: Sequence, *, first: bool = False) -> None:
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=not first)
        self.wake()

    def wake(self) -> None:
        """Scan the queue at the next step: a sequence has arrived, left or passed an anchor."""
        self.needs_review = True

    def admit(self, running: dict[Sequence, RunningState]) -> Iterator[tuple[Sequence, int | None]]:
        """Move every sequence that can start from the queue to `running`, and yield it with its starting snapshot.

        Copy each snapshot before asking for the next sequence, whose prefetch may take the snapshot's slot.
        """
        if not self.needs_review:
            return
        self.needs_review = False
        started = []
        blocked = 0
        for seq in self.waiting:
            if self._waits_for_prefetch(seq) or self._waits_for_prefix(seq, running):
                continue
            if not blocked and self._prefetch(seq, spare_pages=len(running)):
                if self._prefetcher.waits(seq):
                    continue
                if state := self._start(seq, spare_pages=len(running)):
                    running[seq] = state
                    started.append(seq)
                    yield seq, self._resume(seq, state)
                    continue
            if (blocked := blocked + 1) > _LOOKAHEAD:
                break
        for seq in started:
            del self.waiting[seq]

    def remove(self, seq: Sequence) -> None:
        del self.waiting[seq]
        self._prefetcher.drop(seq)
        self.wake()

    def _waits_for_prefetch(self, seq: Sequence) -> bool:
        if not self._prefetcher.busy:
            return False
        return self._prefetcher.waits(seq) or self._prefetcher.waits_for_other(seq, self._match(seq).usable)

    def _prefetch(self, seq: Sequence, spare_pages: int) -> bool:
        """Ask the lower tiers and then the prefiller, unless that was done. False if there is no room to fetch into."""
        if not self._config.tiered:
            return True
        match, free = self._match(seq), self._slots.free
        due = self._prefetcher.is_due(seq, match, free)
        if due and not self._prefetcher.fetch(seq, match, self._limit(seq), free, spare_pages):
            return False
        self._prefetcher.hand_off(seq, self._match(seq) if due else match)
        return True

    def _match(self, seq: Sequence) -> Match:
        return self._cache.match(seq.tokens(0, self._limit(seq)), seq.request.cache_salt)

    def _limit(self, seq: Sequence) -> int:
        """The longest prefix that may be reused. One token is left to compute, since the cache holds no logits."""
        limit = seq.length - 1
        if not self._config.options.prefix_cache:
            limit = 0
        elif seq.scoring:
            limit = len(seq.scores)
        elif not self._config.info.decode_equals_prefill:
            limit = min(limit, len(seq.prompt))
        return limit

    def _waits_for_prefix(self, seq: Sequence, running: Mapping[Sequence, RunningState]) -> bool:
        served = 0
        if (last := self.waiting[seq]) is not None:
            if last.state.computed >= last.position:
                served = last.position
            elif running.get(last.leader) is last.state:
                return True
        # A prefix is waited for only once, even if its snapshot was refused, so that every wait ends.
        wait = self._find_shared_prefix(seq, running) if self._config.reuses else None
        if wait is None or wait.position <= served:
            return False
        self.waiting[seq] = wait
        self._counters.counts["shared_heads"] += 1
        return True

    def _find_shared_prefix(self, seq: Sequence, running: Mapping[Sequence, RunningState]) -> _Wait | None:
        """The longest prefix that a running prefill will compute for this sequence. Its end becomes an anchor."""
        waits = [
            _Wait(leader, state, shared)
            for leader, state in running.items()
            if state.computed < len(leader.prompt) and (shared := self._shared_prefix(seq, leader)) > state.computed
        ]
        if not waits:
            return None
        wait = max(waits, key=lambda wait: wait.position)
        if seq.scoring:
            return wait
        usable = self._match(seq).usable
        if wait.position - usable >= _SHORTEST_SHARED_PREFIX:
            anchors = wait.state.anchors
            anchors[wait.position] = min(Anchor.BRANCH, anchors.get(wait.position, Anchor.BRANCH))
            return wait
        planned = [position for position in wait.state.anchors if usable < position <= wait.position]
        return attrs.evolve(wait, position=max(planned)) if planned else None

    def _shared_prefix(self, seq: Sequence, leader: Sequence) -> int:
        if seq.scoring:
            # Only another sequence of the same request delivers the scores.
            return len(seq.prompt) if leader.scores is seq.scores else 0
        if leader.request.cache_salt != seq.request.cache_salt:
            return 0
        return self._config.grid.floor(min(common_prefix(seq.prompt, leader.prompt), len(seq.prompt) - 1))

    def _start(self, seq: Sequence, spare_pages: int) -> RunningState | None:
        """Take a slot and pages. One spare page for each running sequence prevents an immediate preemption."""
        if not self._slots.free:
            return None
        match = self._match(seq)
        lease = self._cache.lease(match.node, seq.request.cache_salt, seq.length, spare_pages)
        if lease is None:
            return None
        prefetched = self._prefetcher.take_result(seq, match.usable)
        self._record_miss_reasons(seq, match, prefetched)
        return RunningState(
            slot=self._slots.take(),
            lease=lease,
            resumed_at=match.usable,
            computed=match.usable,
            prefill_end=seq.length if self._config.info.decode_equals_prefill else len(seq.prompt),
            anchors=self._anchors(seq, match.usable, branch=max(match.matched, prefetched.reach)),
        )

    def _resume(self, seq: Sequence, state: RunningState) -> int | None:
        snapshot = self._cache.resume(state.lease)
        if state.computed == self._config.grid.floor(seq.expected_reuse):
            self._cache.pin(state.lease)
        elif state.computed < seq.expected_reuse and not seq.preempted_at:
            self._cache.supersede(state.lease, keep=seq.request.anchors)
        return snapshot

    def _record_miss_reasons(self, seq: Sequence, match: Match, prefetched: PrefetchResult) -> None:
        if seq.report is None:
            seq.report = self._explain(seq, match, prefetched)
            for reason, cause in CAUSES.items():
                self._counters.prefilled_twice(cause, seq.report.recomputed.get(reason, 0))
        preempted = max(0, seq.preempted_at - match.usable)
        self._counters.counts["preempted_tokens"] += preempted
        self._counters.prefilled_twice("preemption", preempted)

    def _explain(self, seq: Sequence, match: Match, prefetched: PrefetchResult) -> CacheReport:
        if not self._config.options.prefix_cache:
            return report(0, prefetched, cache_disabled=len(seq.prompt))
        if seq.scoring:
            return report(match.usable, prefetched, scoring=len(seq.prompt) - match.usable)
        return self._cache.explain(seq.request, match, prefetched)

    def _anchors(self, seq: Sequence, start: int, branch: int) -> dict[int, Anchor]:
        if not self._config.options.prefix_cache:
            return {}
        return place_anchors(
            self._config.grid,
            len(seq.prompt),
            start=start,
            fork=seq.fork,
            branch=branch,
            hints=seq.request.anchors,
            most_periodic=self._config.cached_snapshots // 4,
        )
