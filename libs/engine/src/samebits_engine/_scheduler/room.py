"""Decides whether there is room for a waiting sequence: a running slot, and pages for the tokens that it has.

If more chats take turns than the KV pool can hold, each would evict the next one's history and none would ever hit. So
a sequence that adds much to the pool leaves alone what queued sequences will reuse, and what has just been released by
chats that are likely to return. It is overtaken meanwhile. That ends when it is overdue:

1. It may then evict anything, and is overtaken only by sequences that are short or would fit beside it.
2. Once those that overtook it are all that keeps it out, only short sequences still overtake it.
3. After a grace period, it preempts them. From then on nothing overtakes it while a prefetch holds pages.

So a short sequence is never made to wait for a large one, and a large one waits long only for those that came first.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping

import attrs

from samebits_radix import Match, Node

from .._cache.allocator import SlotAllocator
from .._cache.prefix_cache import PrefixCache
from .._config import EngineConfig
from .queue import FairQueue
from .sequence import RunningState, Sequence

Running = Mapping[Sequence, RunningState]

_FEW_PAGES = 4


@attrs.frozen(kw_only=True)
class Patience:
    """The bounds on waiting, in steps."""

    overdue: int = 1024
    """A sequence is overdue after this many, or once twice as many sequences as are running have overtaken it."""
    grace: int = 256
    """Also the longest that a finished turn's pages are kept for its chat's return, and an adapter's turn."""
    review: int = 32
    """The queue is looked at this often while a sequence is held up."""


@attrs.define
class _Delay:
    step: int
    starts: int
    overdue: bool = False
    draining: bool = False
    """Only its overtakers keep it out."""
    grace_ends: float = math.inf
    """The step from which it preempts them. It is set once, when it first drains."""
    has_preempted: bool = False


class Room:
    def __init__(
        self, config: EngineConfig, cache: PrefixCache, queue: FairQueue, slots: SlotAllocator, patience: Patience
    ) -> None:
        self._config, self._cache, self._queue, self._slots, self._patience = config, cache, queue, slots, patience
        self._small_pages = max(config.pools.pages // (4 * config.pools.running), _FEW_PAGES)
        """Sequences that add no more than this cannot fill a quarter of the pool, even in every slot."""
        self._delays: dict[Sequence, _Delay] = {}
        self._released: deque[tuple[int, Node]] = deque()
        self._starts = 0
        self._step = 0
        self._unclaimed: dict[float, int] = {}

    def begin_review(self, step: int) -> None:
        self._step, self._unclaimed = step, {}
        while self._released and self._released[0][0] < step - self._patience.grace:
            self._released.popleft()

    def review_is_due(self, step: int) -> bool:
        return bool(self._delays) and step >= self._step + self._patience.review

    def delay(self, seq: Sequence) -> None:
        """Start the clock of a sequence that found no room."""
        if seq not in self._delays:
            self._delays[seq] = _Delay(self._step, self._starts)

    def forget(self, seq: Sequence) -> None:
        self._delays.pop(seq, None)

    def started(self, seq: Sequence) -> None:
        self.forget(seq)
        self._starts += 1
        self._unclaimed = {}

    def released(self, node: Node, step: int) -> None:
        """A chat that is likely to return has ended a turn, and will resume from this node."""
        self._released.append((step, node))

    def is_short(self, seq: Sequence) -> bool:
        small = self._cache.pages_for(seq.uncached) <= self._small_pages
        return small or seq.uncached <= self._config.options.chunk_tokens

    def is_past_grace(self, seq: Sequence) -> bool:
        return seq in self._delays and self._delays[seq].grace_ends <= self._step

    def pages_beside(self, seq: Sequence, running: Running) -> float:
        """How many more pages may go to those that overtake a blocked sequence, unless they are short."""
        if not self._is_overdue(seq, running):
            return math.inf
        if self._delays[seq].draining:
            return 0
        place = self._queue.place(seq)
        taken = sum(len(state.lease.pages) for other, state in running.items() if self._queue.place(other) > place)
        return self._config.pools.pages - self._cache.pages_for(seq.length) - taken

    def has_pages(self, seq: Sequence, match: Match, running: Running, *, forced: bool) -> bool:
        """One spare page for each running sequence prevents an immediate preemption. `forced` ignores all claims."""
        if (needed := self._needed(seq, match, running)) > self._cache.available_pages([match.node]):
            return False
        if forced or seq.preempted_at or self._adds_little(seq, match) or self._is_overdue(seq, running):
            return True
        if seq in self._delays and self._delays[seq].has_preempted:
            return True
        if running and all(seq.request.priority < other.request.priority for other in running):
            return True
        # A chat that has lost its history shows that the pool is too small, as does any sequence that is held up.
        since = 0 if match.usable < (seq.visit.continued_at or 0) else self._first_delay()
        if since not in self._unclaimed:
            eviction = self._cache.retention.eviction
            recent = (node for step, node in self._released if step >= since and not eviction.is_stale(node))
            claimed = eviction.claimed_by_queue()
            self._unclaimed[since] = self._cache.available_pages(itertools.chain(claimed, recent))
        return needed <= self._unclaimed[since]

    def may_preempt(self, seq: Sequence, running: Running) -> bool:
        """A quick test that `to_preempt` could find anything, which needs no look at the cache."""
        return seq in self._delays or self._queue.outranks_any(seq, running)

    def to_preempt(self, seq: Sequence, match: Match, running: Running) -> list[Sequence]:
        """The fewest running sequences that must give way for this one to fit. Empty if they would not be enough."""
        lacking = self._needed(seq, match, running) - self._cache.available_pages([match.node])
        if lacking <= 0 and self._slots.free:
            return []
        overdue, fair = self._is_overdue(seq, running), self._queue.yielding_to(seq, running, overtakers=False)
        modest = self.is_short(seq) or 4 * self._cache.pages_for(seq.uncached) <= self._config.pools.pages
        if lacking > 0 and not overdue and not modest:
            # Pages that are taken from others must be computed again, so fairness alone does not take so many at once.
            fair = itertools.takewhile(lambda other: other.request.priority > seq.request.priority, fair)
        chosen = self._enough(fair, lacking, match, running)
        if not chosen and overdue and not self._queue.group(seq).running:
            delay = self._delays[seq]
            chosen = self._enough(self._queue.yielding_to(seq, running, overtakers=True), lacking, match, running)
            delay.draining = bool(chosen)
            if chosen:
                delay.grace_ends = min(delay.grace_ends, self._step + self._patience.grace)
            if not self.is_past_grace(seq):
                return []
        if chosen:
            self.delay(seq)
            self._delays[seq].has_preempted = True
        return chosen

    def _enough(self, yielding: Iterator[Sequence], lacking: int, match: Match, running: Running) -> list[Sequence]:
        chosen: list[Sequence] = []
        for_leases, candidates = itertools.tee(yielding)
        freed = self._cache.pages_freed((running[other].lease for other in for_leases), match.node)
        for other, pages in zip(candidates, freed, strict=True):
            chosen.append(other)
            if (lacking := lacking - pages - 1) <= 0:  # Its spare page is not needed either.
                return chosen
        return []

    def _is_overdue(self, seq: Sequence, running: Running) -> bool:
        if (delay := self._delays.get(seq)) is None:
            return False
        overtaken = self._starts - delay.starts >= 2 * max(len(running), 2)
        delay.overdue |= overtaken or self._step - delay.step >= self._patience.overdue
        return delay.overdue

    def _first_delay(self) -> float:
        return next((delay.step for delay in self._delays.values()), math.inf)

    def _needed(self, seq: Sequence, match: Match, running: Running) -> int:
        return self._cache.pages_for(seq.length - match.usable) + len(running)

    def _adds_little(self, seq: Sequence, match: Match) -> bool:
        new = seq.length - match.usable
        return new <= match.usable // 2 or self._cache.pages_for(new) <= self._small_pages
