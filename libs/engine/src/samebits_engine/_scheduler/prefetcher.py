"""Before a sequence starts: fetch its prefix from the host cache or the store, and hand a long rest to a prefiller.

A fetch has a lease of its own, on all the KV that the radix tree matched and on pages for the rest. What it restores
goes into the tree, from which the sequence starts like any other. A fetch takes no running slot, yields its pages to a
running sequence that needs them, and ends by a deadline. A handoff holds no memory. Other sequences may overtake one
that waits here.
"""

import logging
from collections import Counter
from concurrent.futures import Future

import attrs

from samebits_hicache import Block, Fetch, Prefetch, Restored, Tiers
from samebits_radix import Match, common_prefix

from .._api.events import Published
from .._api.handoff import Handoff, HandoffError, Prefiller
from .._api.requests import Request, Sampling
from .._api.stats import Counters
from .._cache.misses import PrefetchResult
from .._cache.prefix_cache import Lease, PrefixCache
from .._cache.write_through import WriteThrough
from .._config import EngineConfig
from .sequence import Sequence


@attrs.define
class _Attempts:
    """What has been tried for a waiting sequence."""

    restored: Restored | None = None
    """The latest result. None while a fetch is due."""
    tiers: Counter[str] = attrs.field(factory=Counter)
    refetched: bool = False
    handoff: Handoff | None = None
    computed_elsewhere: int = 0
    expected: bool = False


class Prefetcher:
    def __init__(self, config: EngineConfig, cache: PrefixCache, tiers: Tiers, counters: Counters) -> None:
        self._config = config
        self._cache = cache
        self._tiers = tiers
        self._counters = counters
        self._attempts: dict[Sequence, _Attempts] = {}
        self._fetches: dict[Sequence, tuple[Lease, Fetch]] = {}
        self._handoffs: dict[Sequence, tuple[Published, Future[Published]]] = {}
        self._prefiller: Prefiller | None = None
        self._handoff_threshold = 0

    @property
    def busy(self) -> bool:
        return bool(self._fetches or self._handoffs)

    @property
    def leases(self) -> list[Lease]:
        return [lease for lease, _ in self._fetches.values()]

    def use_prefiller(self, prefiller: Prefiller, threshold: int) -> None:
        self._prefiller, self._handoff_threshold = prefiller, threshold

    def waits(self, seq: Sequence) -> bool:
        """Whether this sequence's own fetch or handoff is in flight."""
        return seq in self._fetches or seq in self._handoffs

    def waits_for_other(self, seq: Sequence, usable: int) -> bool:
        """Whether another's fetch may restore more of this prefix, or another's handoff covers all of this one's."""
        needs = dict.fromkeys(self._fetches, usable + self._config.grid.step)
        if (cut := self._cut(seq)) > usable:
            needs |= dict.fromkeys(self._handoffs, cut)
        return any(
            leader.namespace == seq.namespace and common_prefix(seq.prompt, leader.prompt) >= need
            for leader, need in needs.items()
        )

    def is_due(self, seq: Sequence, match: Match, free_slots: int) -> bool:
        """Whether to fetch. A prefix that was evicted while its sequence waited for a slot is fetched once more."""
        if not self._config.tiered or (seq.scoring and not seq.scores):
            return False
        record = self._attempts.setdefault(seq, _Attempts())
        if record.restored and match.usable < record.restored.length and free_slots and not record.refetched:
            record.restored, record.tiers, record.refetched = None, Counter(), True
        return record.restored is None

    def fetch(self, seq: Sequence, match: Match, limit: int, free_slots: int, spare_pages: int) -> bool:
        """Begin a fetch, which may end at once. False if there is no room, or as many fetches as free slots."""
        long = seq.length - match.usable >= self._config.options.tiers.prefetch_threshold
        if long and len(self._fetches) >= max(free_slots, 1):
            return False
        lease = self._cache.lease_for_prefetch(
            seq.tokens, seq.namespace, match.matched, seq.length, spare_pages, seq.images.keys
        )
        if lease is None:
            return False

        def place(block: Block) -> int | None:
            if block.component.cumulative:
                self._cache.grow(lease, seq.length)
                return lease.pages[block.position // self._config.info.page_tokens - 1]
            return self._cache.reserve(lease, block.position)

        chain, expected = self._cache.block_keys(lease, seq.tokens, seq.length), self._attempts[seq].expected
        fetch = self._tiers.fetch(chain, place, start=match.usable, held=match.matched, limit=limit, expected=expected)
        self._fetches[seq] = lease, fetch
        if fetch.result is None:
            self._cache.grow(lease, seq.length)  # Not earlier: it could evict blocks that the fetch would have used.
        else:
            self._end_fetch(seq, fetch.result)
        return True

    def hand_off(self, seq: Sequence, match: Match) -> None:
        """Send the prompt to the prefiller, if there is one and this sequence has not been considered for it."""
        record = self._attempts.get(seq)
        if self._prefiller is None or record is None or record.restored is None or record.handoff or seq.report:
            return
        if seq.request.score_prompt:  # The prefiller sends no scores.
            return
        cut = self._cut(seq)
        if len(seq.prompt) - match.usable < self._handoff_threshold or cut <= match.usable:
            record.handoff = Handoff.BELOW_THRESHOLD
        elif record.restored.outcome in (Prefetch.STORE_DOWN, Prefetch.TIMEOUT):
            record.handoff = Handoff.STORE_DOWN
        else:
            length = max([cut + 1, *(placed.end for placed in seq.images.within(cut, cut + 1))])
            request = Request(
                seq.request.prompt[:length],
                Sampling(max_tokens=0),
                fork=cut,
                anchors=[anchor for anchor in seq.request.anchors if anchor < cut],
                cache_salt=seq.request.cache_salt,
                publish=True,
                priority=seq.request.priority,
                adapter=seq.request.adapter,
                images={placed.start: placed.image for placed in seq.images.within(0, length)},
            )
            chain = WriteThrough(self._tiers, seq.namespace, seq.images.keys).chain(seq.tokens, cut)
            asked = Published(cut, chain.digest(cut).hex())
            self._handoffs[seq] = asked, self._prefiller(request)

    def poll(self) -> bool:
        """Collect the fetches and handoffs that have ended, and say whether there were any."""
        fetched = {seq: fetch.result for seq, (_, fetch) in self._fetches.items() if fetch.result is not None}
        for seq, result in fetched.items():
            self._end_fetch(seq, result)
        answered = [seq for seq, (_, future) in self._handoffs.items() if future.done()]
        for seq in answered:
            self._end_handoff(seq)
        return bool(fetched or answered)

    def yield_pages(self) -> bool:
        """Free the pages of the newest fetch, which begins again when there is room. False if there is none."""
        if not self._fetches:
            return False
        self._cancel_fetch(next(reversed(self._fetches)))
        return True

    def drop(self, seq: Sequence) -> None:
        """Cancel the fetch and the handoff of a sequence that has ended."""
        if seq in self._fetches:
            self._cancel_fetch(seq)
        if seq in self._handoffs:
            self._handoffs.pop(seq)[1].cancel()
        self._attempts.pop(seq, None)

    def take_result(self, seq: Sequence, usable: int) -> PrefetchResult:
        """What the tiers and the prefiller contributed, for a sequence that starts with `usable` tokens cached."""
        record = self._attempts.pop(seq, None)
        if record is None or record.restored is None:
            return PrefetchResult(prefetch="no_store" if self._config.options.store is None else "not_asked")
        restored, handoff = record.restored, record.handoff
        if handoff is Handoff.COMPLETE and usable < record.computed_elsewhere:
            handoff = Handoff.NOT_RESTORED
            self._counters.log_throttled(
                logging.WARNING, f"A handoff ended with {handoff}", f"its prefetch ended with {restored.outcome}"
            )
        if handoff is not None:
            self._counters.handoffs[handoff] += 1
        storage = min(record.tiers["storage"], usable)
        return PrefetchResult(
            prefetch=(Prefetch.DECLINED if usable < restored.length else restored.outcome).value,
            host=min(record.tiers["host"], usable - storage),
            storage=storage,
            promised=restored.promised,
            reach=restored.reach,
            handoff=None if handoff is None else handoff.value,
            computed_elsewhere=record.computed_elsewhere,
        )

    def _cut(self, seq: Sequence) -> int:
        return self._config.grid.floor(seq.expected_reuse)

    def _end_fetch(self, seq: Sequence, result: Restored) -> None:
        lease, _ = self._fetches.pop(seq)
        self._cache.publish_restored(lease, seq.tokens, result.length)
        self._cache.release(lease)
        self._attempts[seq].restored = result
        self._attempts[seq].tiers.update(result.tiers)

    def _cancel_fetch(self, seq: Sequence) -> None:
        lease, fetch = self._fetches.pop(seq)
        fetch.cancel()
        self._cache.release(lease)

    def _end_handoff(self, seq: Sequence) -> None:
        asked, future = self._handoffs.pop(seq)
        record = self._attempts[seq]
        # Even a prefill that failed may have stored some of its anchors.
        record.restored, record.expected = None, True
        try:
            if (answer := future.result()) != asked:
                raise HandoffError(Handoff.MISMATCH, f"asked for {asked}, but the prefiller stored {answer}")
            record.handoff = Handoff.COMPLETE
        except Exception as error:
            record.handoff = error.outcome if isinstance(error, HandoffError) else Handoff.PREFILL_FAILED
            self._counters.log_throttled(logging.WARNING, f"A handoff ended with {record.handoff}", str(error))
        if record.handoff in (Handoff.COMPLETE, Handoff.NOT_STORED):
            record.computed_elsewhere = asked.position
