"""Before a choice starts: bring back what the lower tiers have, and have a long remainder prefilled elsewhere.

A fetch has a lease of its own, on all the KV that the tree has matched and on room for the rest. What it brings goes
into the tree, from which the choice starts like any other. It takes no running slot, gives way to a running choice that
needs its pages, and ends by a deadline. A handoff holds nothing at all. Others may overtake a choice that waits here.
"""

import logging
from collections import Counter
from concurrent.futures import Future

import attrs

from samebits_hicache import Block, Chain, Fetch, Prefetch, Restored, Tiers
from samebits_radix import Match, common_prefix

from ._cache import Lease, PrefixCache
from ._choice import Choice
from ._events import Published
from ._handoff import Handoff, HandoffError, Prefiller
from ._layout import Layout
from ._misses import Retrieved
from ._requests import Request, Sampling
from ._stats import Tally


@attrs.define
class _Record:
    """What has been tried for a waiting choice."""

    restored: Restored | None = None
    """The latest result. None while a fetch is due."""
    tiers: Counter[str] = attrs.field(factory=Counter)
    refetched: bool = False
    handoff: Handoff | None = None
    computed_elsewhere: int = 0
    expected: bool = False


class Retrieval:
    def __init__(self, layout: Layout, cache: PrefixCache, tiers: Tiers, tally: Tally) -> None:
        self._layout = layout
        self._cache = cache
        self._tiers = tiers
        self._tally = tally
        self._records: dict[Choice, _Record] = {}
        self._fetches: dict[Choice, tuple[Lease, Fetch]] = {}
        self._handoffs: dict[Choice, tuple[Published, Future[Published]]] = {}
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

    def waits(self, choice: Choice) -> bool:
        """Whether this choice's own fetch or handoff is under way."""
        return choice in self._fetches or choice in self._handoffs

    def follows(self, choice: Choice, usable: int) -> bool:
        """Whether another's fetch may bring this choice a head, or another's handoff all that its own would."""
        needs = dict.fromkeys(self._fetches, usable + self._layout.grid.step)
        if (cut := self._cut(choice)) > usable:
            needs |= dict.fromkeys(self._handoffs, cut)
        return any(
            leader.request.cache_salt == choice.request.cache_salt
            and common_prefix(choice.prompt, leader.prompt) >= need
            for leader, need in needs.items()
        )

    def is_due(self, choice: Choice, match: Match, free_slots: int) -> bool:
        """Whether to fetch. A prefix that was evicted while its choice had no slot is fetched once more."""
        if not self._layout.tiered or choice.scoring:
            return False
        record = self._records.setdefault(choice, _Record())
        if record.restored and match.usable < record.restored.length and free_slots and not record.refetched:
            record.restored, record.tiers, record.refetched = None, Counter(), True
        return record.restored is None

    def fetch(self, choice: Choice, match: Match, limit: int, free_slots: int, spare_pages: int) -> bool:
        """Begin a fetch, which may end at once. False if there is no room, or too many could not start anyway."""
        long = choice.length - match.usable >= self._layout.options.tiers.prefetch_threshold
        if long and len(self._fetches) >= max(free_slots, 1):
            return False
        lease = self._cache.hold(choice.tokens, choice.request.cache_salt, match.matched, choice.length, spare_pages)
        if lease is None:
            return False

        def place(block: Block) -> int | None:
            if block.component.cumulative:
                self._cache.grow(lease, choice.length)
                return lease.pages[block.position // self._layout.traits.page_tokens - 1]
            self._cache.reserve(lease, block.position)
            return lease.reserved.get(block.position)

        assert lease.backing is not None
        chain, expected = lease.backing.chain(choice.tokens, choice.length), self._records[choice].expected
        fetch = self._tiers.fetch(chain, place, start=match.usable, held=match.matched, limit=limit, expected=expected)
        self._fetches[choice] = lease, fetch
        if fetch.result is None:
            self._cache.grow(lease, choice.length)  # Only now, so that nothing is evicted that the fetch has not seen.
        else:
            self._end_fetch(choice, fetch.result)
        return True

    def hand_off(self, choice: Choice, match: Match) -> None:
        """Send the prompt to the prefiller, if there is one and that is still to be decided."""
        record = self._records.get(choice)
        if self._prefiller is None or record is None or record.restored is None or record.handoff or choice.report:
            return
        cut = self._cut(choice)
        if len(choice.prompt) - match.usable < self._handoff_threshold or cut <= match.usable:
            record.handoff = Handoff.BELOW_THRESHOLD
        elif record.restored.outcome in (Prefetch.STORE_DOWN, Prefetch.TIMEOUT):
            record.handoff = Handoff.STORE_DOWN
        else:
            request = Request(
                choice.request.prompt[: cut + 1],
                Sampling(max_tokens=0),
                fork=cut,
                anchors=[anchor for anchor in choice.request.anchors if anchor < cut],
                cache_salt=choice.request.cache_salt,
                publish=True,
            )
            asked = Published(cut, Chain(self._tiers.schema, request.prompt, request.cache_salt).digest(cut).hex())
            self._handoffs[choice] = asked, self._prefiller(request)

    def poll(self) -> bool:
        """Take in what has ended, and say whether anything has."""
        fetched = {choice: fetch.result for choice, (_, fetch) in self._fetches.items() if fetch.result is not None}
        for choice, result in fetched.items():
            self._end_fetch(choice, result)
        answered = [choice for choice, (_, future) in self._handoffs.items() if future.done()]
        for choice in answered:
            self._end_handoff(choice)
        return bool(fetched or answered)

    def give_way(self) -> bool:
        """Free the pages of the youngest fetch, which begins again when there is room. False if there is none."""
        if not self._fetches:
            return False
        self._cancel_fetch(next(reversed(self._fetches)))
        return True

    def drop(self, choice: Choice) -> None:
        """The choice has ended."""
        if choice in self._fetches:
            self._cancel_fetch(choice)
        if choice in self._handoffs:
            self._handoffs.pop(choice)[1].cancel()
        self._records.pop(choice, None)

    def conclude(self, choice: Choice, usable: int) -> Retrieved:
        """The choice starts at `usable`: what the tiers and the prefiller had to do with that."""
        record = self._records.pop(choice, None)
        if record is None or record.restored is None:
            return Retrieved(prefetch="no_store" if self._layout.options.store is None else "not_asked")
        restored, handoff = record.restored, record.handoff
        if handoff is Handoff.COMPLETE and usable < record.computed_elsewhere:
            handoff = Handoff.NOT_RESTORED
            self._tally.note_wave(
                logging.WARNING, f"A handoff ended with {handoff}", f"its prefetch ended with {restored.outcome}"
            )
        if handoff is not None:
            self._tally.handoffs[handoff] += 1
        storage = min(record.tiers["storage"], usable)
        return Retrieved(
            prefetch=(Prefetch.DECLINED if usable < restored.length else restored.outcome).value,
            host=min(record.tiers["host"], usable - storage),
            storage=storage,
            promised=restored.promised,
            reach=restored.reach,
            handoff=None if handoff is None else handoff.value,
            computed_elsewhere=record.computed_elsewhere,
        )

    def _cut(self, choice: Choice) -> int:
        return self._layout.grid.floor(choice.next_turn)

    def _end_fetch(self, choice: Choice, result: Restored) -> None:
        lease, _ = self._fetches.pop(choice)
        self._cache.adopt(lease, choice.tokens, result.length)
        self._cache.release(lease)
        self._records[choice].restored = result
        self._records[choice].tiers.update(result.tiers)

    def _cancel_fetch(self, choice: Choice) -> None:
        lease, fetch = self._fetches.pop(choice)
        fetch.cancel()
        self._cache.release(lease)

    def _end_handoff(self, choice: Choice) -> None:
        asked, future = self._handoffs.pop(choice)
        record = self._records[choice]
        # Even a prefill that failed may have stored some of its anchors.
        record.restored, record.expected = None, True
        try:
            if (answer := future.result()) != asked:
                raise HandoffError(Handoff.MISMATCH, f"asked for {asked}, but the prefiller stored {answer}")
            record.handoff = Handoff.COMPLETE
        except Exception as error:
            record.handoff = error.outcome if isinstance(error, HandoffError) else Handoff.PREFILL_FAILED
            self._tally.note_wave(logging.WARNING, f"A handoff ended with {record.handoff}", str(error))
        if record.handoff in (Handoff.COMPLETE, Handoff.NOT_STORED):
            record.computed_elsewhere = asked.position
