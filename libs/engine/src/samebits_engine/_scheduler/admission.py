"""The decision to start a sequence.

Waiting sequences are considered in the order of `FairQueue`, and start if `Room` has a slot and pages for them. A
sequence gets pages for the tokens that it has, never for `max_tokens`. Others may overtake one that waits for a
prefetch, a shared prefix, an adapter slot or pages. Each claims the cached prefix that it will reuse, which is then
evicted last.

The queue is scanned only after an event that could change the result, and only so far, so a long queue
adds little to a step.
"""

import math
import time
from collections import abc
from collections.abc import Iterator

import attrs

from samebits_chunking import Anchor, place_anchors
from samebits_radix import Match, Node

from .._api.events import CacheReport
from .._api.reasons import CAUSES
from .._api.stats import Counters
from .._cache.allocator import SlotAllocator
from .._cache.misses import PrefetchResult, Seen, report
from .._cache.prefix_cache import PrefixCache
from .._config import EngineConfig
from .adapter_slots import AdapterSlots
from .prefetcher import Prefetcher
from .queue import FairQueue
from .room import Patience, Room
from .sequence import RunningState, Sequence
from .shared_prefixes import SharedPrefixes

_LOOKAHEAD, _LOOKAHEAD_BY_SIZE = 32, 4
"""A scan passes this many blocked sequences in their order, and then this many of the smallest that are left."""
_WITHOUT_ADAPTER_SLOT = 256
"""Each of those two also ends once it has passed this many that wait for an adapter slot."""
_SCORED_ENDINGS = (32, 128)
"""Multiple-choice prompts differ in an ending of unknown length, so a scored one has anchors this far from its end."""

_Starts = Iterator[tuple[Sequence, int | None]]


@attrs.define
class _Scan:
    """One pass over the queue."""

    forced: bool
    """Nothing is running, so the first sequence that fits starts, whatever it evicts."""
    seen: set[Sequence] = attrs.field(factory=set)
    blocked: int = 0
    without_adapter_slot: int = 0
    ended: bool = False
    pages_beside: float = math.inf
    """What is left for overtakers, beside the overdue sequences that it has passed."""

    def goes_on(self, most_blocked: int) -> bool:
        return not self.ended and self.blocked < most_blocked and self.without_adapter_slot < _WITHOUT_ADAPTER_SLOT


class Admission:
    def __init__(
        self,
        config: EngineConfig,
        cache: PrefixCache,
        prefetcher: Prefetcher,
        slots: SlotAllocator,
        adapter_slots: AdapterSlots,
        counters: Counters,
        patience: Patience,
    ) -> None:
        self._config = config
        self._cache = cache
        self._prefetcher = prefetcher
        self._slots = slots
        self._adapter_slots = adapter_slots
        self._counters = counters
        self.waiting = FairQueue()
        self._room = Room(config, cache, self.waiting, slots, patience)
        self.prefixes = SharedPrefixes(config, counters, lambda seq: self._match(seq).usable)
        self._woken = False
        self.to_preempt: list[Sequence] = []
        """The running sequences that must give way to a waiting one, as of the latest scan."""

    @property
    def needs_review(self) -> bool:
        return self._woken or self._room.review_is_due(self._counters.counts["steps"])

    def add(self, seqs: abc.Sequence[Sequence]) -> None:
        """Queue sequences that were submitted together."""
        retention, first, node = self._cache.retention, None, None
        for seq in seqs:
            if first is not None and node is not None and seq.prompt is first.prompt:
                seq.visit = first.visit.sibling(seq.index)
                seq.uncached = first.uncached
                retention.claim(seq.visit, node)
            else:
                fork = self._config.grid.floor(seq.expected_reuse)
                self._look_up_scores(seq)
                seq.visit = retention.arrive(seq.prompt, seq.namespace, fork, self._limit(seq))
                first, node = seq, self._match(seq).node
        self.waiting.add(seqs)
        self.wake()

    def preempted(self, seq: Sequence) -> None:
        self._match(seq)
        self.waiting.preempt(seq)
        self.wake()

    def remove(self, seq: Sequence, end: Node | None = None) -> None:
        """A sequence has ended. If it was running, what it has cached ends at `end`."""
        self.waiting.remove(seq)
        self._prefetcher.drop(seq)
        self.prefixes.forget(seq)
        self._room.forget(seq)
        kept = self._cache.retention.leave(seq.visit, seq.tokens, end)
        if kept is not None and seq.visit.continued_at is not None:
            self._room.released(kept, self._counters.counts["steps"])
        self.wake()

    def wake(self) -> None:
        """Scan the queue at the next step: a sequence has arrived, left or passed an anchor."""
        self._woken = True

    def admit(self, running: dict[Sequence, RunningState]) -> _Starts:
        """Move every sequence that can start from the queue to `running`, and yield it with its starting snapshot.

        Copy each snapshot before asking for the next sequence, whose prefetch may take the snapshot's slot.
        """
        if not self.needs_review:
            return
        self._woken, self.to_preempt = False, []
        self._room.begin_review(self._counters.counts["steps"])
        yield from self._scan(running, _Scan(forced=False))
        if not running:
            yield from self._scan(running, _Scan(forced=True))

    def _scan(self, running: dict[Sequence, RunningState], scan: _Scan) -> _Starts:
        self._adapter_slots.begin_scan()
        yield from self._consider(self.waiting.in_order(), running, scan, _LOOKAHEAD)
        if not scan.goes_on(_LOOKAHEAD):
            scan.without_adapter_slot = 0
            rest = (seq for seq in self.waiting.smallest_first() if seq not in scan.seen)
            yield from self._consider(rest, running, scan, _LOOKAHEAD + _LOOKAHEAD_BY_SIZE)

    def _consider(
        self, seqs: Iterator[Sequence], running: dict[Sequence, RunningState], scan: _Scan, most_blocked: int
    ) -> _Starts:
        while scan.goes_on(most_blocked) and (seq := next(seqs, None)) is not None:
            scan.seen.add(seq)
            if self._room.is_past_grace(seq) and self._prefetcher.leases:
                scan.ended = True  # Every fetch ends by a deadline, and wakes the queue.
                return
            if self._waits_for_prefetch(seq) or self.prefixes.waits(seq, running):
                continue
            if not self._adapter_slots.promise(seq):
                self._ask_to_preempt(self._adapter_slots.to_preempt(seq), scan)
                scan.without_adapter_slot += 1
                continue
            if scan.blocked and not self._slots.free and not self._room.may_preempt(seq, running):
                scan.blocked += 1
                continue
            match = self._match(seq)
            if (pages := self._cache.pages_for(seq.length)) > scan.pages_beside and not self._room.is_short(seq):
                scan.blocked += 1
                continue
            has_pages = self._room.has_pages(seq, match, running, forced=scan.forced and not running)
            if has_pages and self._config.tiered and (self._slots.free or not scan.blocked):
                if not self._prefetch(seq, match, scan, spare_pages=len(running)):
                    continue
                match = self._match(seq)
            if has_pages and self._slots.free and (state := self._start(seq, match, spare_pages=len(running))):
                running[seq] = state
                scan.pages_beside -= pages
                yield seq, self._resume(seq, state, match)
                continue
            if not has_pages or not scan.blocked:
                self._room.delay(seq)
            self._ask_to_preempt(self._room.to_preempt(seq, match, running), scan)
            scan.pages_beside = min(scan.pages_beside, self._room.pages_beside(seq, running))
            scan.blocked += 1

    def _ask_to_preempt(self, yielding: list[Sequence], scan: _Scan) -> None:
        """If any running sequences must give way, the scan ends, and begins again once they have."""
        self.to_preempt, scan.ended = yielding, bool(yielding)
        self._woken |= scan.ended

    def _waits_for_prefetch(self, seq: Sequence) -> bool:
        if not self._prefetcher.busy:
            return False
        return self._prefetcher.waits(seq) or self._prefetcher.waits_for_other(seq, self._match(seq).usable)

    def _prefetch(self, seq: Sequence, match: Match, scan: _Scan, spare_pages: int) -> bool:
        """Ask the lower tiers and then the prefiller, unless that was done. False if it must wait, for them or room."""
        free = self._slots.free
        due = self._prefetcher.is_due(seq, match, free)
        if due and not self._prefetcher.fetch(seq, match, self._limit(seq), free, spare_pages):
            scan.blocked += 1
            return False
        self._prefetcher.hand_off(seq, self._match(seq) if due else match)
        if self._prefetcher.waits(seq):
            scan.ended = self._room.is_past_grace(seq) and bool(self._prefetcher.leases)
            return False
        return True

    def _look_up_scores(self, seq: Sequence) -> None:
        if seq.scoring:
            alternatives = seq.request.sampling.top_logprobs
            seq.scores += self._cache.scores.lookup(seq.prompt, seq.namespace, alternatives, len(seq.scores) + 1)

    def _match(self, seq: Sequence) -> Match:
        """Look up a waiting sequence's prefix, and claim it."""
        self._look_up_scores(seq)
        match = self._cache.match(seq.tokens(0, self._limit(seq)), seq.namespace)
        self._cache.retention.claim(seq.visit, match.node)
        seq.uncached = seq.length - match.usable
        return match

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

    def _start(self, seq: Sequence, match: Match, spare_pages: int) -> RunningState | None:
        lease = self._cache.lease(match.node, seq.namespace, seq.length, spare_pages, seq.images.keys)
        if lease is None:
            return None
        self.waiting.start(seq)
        self._room.started(seq)
        self.prefixes.forget(seq)
        return RunningState(
            slot=self._slots.take(),
            adapter_slot=self._adapter_slots.take(seq),
            lease=lease,
            resumed_at=match.usable,
            computed=match.usable,
            prefill_end=seq.length if self._config.info.decode_equals_prefill else len(seq.prompt),
            anchors={},
            started_at=self._counters.counts["steps"],
        )

    def _resume(self, seq: Sequence, state: RunningState, match: Match) -> int | None:
        """Account for what a sequence reuses, and plan its snapshots."""
        snapshot = self._cache.resume(state.lease, seq.visit, pin=seq.request.publish)
        prefetched = self._prefetcher.take_result(seq, match.usable)
        seen = self._cache.history.seen(seq.prompt, seq.namespace)
        if self._config.options.prefix_cache:
            repeated = self._config.grid.floor(min(seen.under_same_weights, self._limit(seq)))
            known = max(match.matched, prefetched.reach, repeated)
            self._place_anchors(seq, state, known)
        if seq.report is None:
            seq.report = self._explain(seq, match, prefetched, seen)
            seq.admitted_at = time.monotonic()
            for reason, cause in CAUSES.items():
                self._counters.prefilled_twice(cause, seq.report.recomputed.get(reason, 0))
        preempted = max(0, seq.preempted_at - match.usable)
        self._counters.counts["preempted_tokens"] += preempted
        self._counters.prefilled_twice("preemption", preempted)
        return snapshot

    def _explain(self, seq: Sequence, match: Match, prefetched: PrefetchResult, seen: Seen) -> CacheReport:
        if not self._config.options.prefix_cache:
            return report(seq.request, 0, prefetched, cache_disabled=len(seq.prompt))
        unscored_from = len(seq.scores) if seq.scoring else None
        return self._cache.history.explain(seq.request, match, prefetched, seen, unscored_from)

    def _place_anchors(self, seq: Sequence, state: RunningState, known: int) -> None:
        """Earlier prompts had the same tokens up to `known`."""
        grid, length = self._config.grid, len(seq.prompt)
        hints = list(seq.request.anchors)
        if seq.scoring:  # Rollouts that are scored branch where they were sampled.
            hints += [*seq.visit.passed, *(length - back for back in _SCORED_ENDINGS if back < length)]
        state.anchors = place_anchors(
            grid,
            length,
            start=state.computed,
            fork=seq.fork,
            branch=known,
            hints=hints,
            most_periodic=self._config.cached_snapshots // 4,
        )
        if seq.report is None and seq.index == 0:
            spares = [at for at, anchor in state.anchors.items() if anchor is Anchor.PERIODIC]
            hinted = {grid.floor(min(hint, length - 1)) for hint in hints}
            self._cache.retention.expect(seq.visit, known, hinted, spares)
