"""The free list of KV pages, which under context parallelism also chooses each page's rank.

Decode is fastest if all pages of one split of attention's keys lie on one rank. A sequence's splits go to the ranks in
turn, unless that would leave one rank much fuller than another. For the same reason a sequence may change ranks within
a split, where it branches from a prefix that others share. All this is only a preference: any page can serve at any
position, so the pool has room as long as any rank has, and the scheduler need not know of ranks.
"""

import bisect
from array import array
from collections.abc import Callable, Iterable, Sequence

from samebits_radix import require

from .._backend import BackendInfo, PoolSizes, pages_per_rank
from .allocator import SlotAllocator

Evict = Callable[[int], bool]
"""Frees up to about this many cached pages. False if none can be spared."""

_MOST_IDLE = 1 / 8
"""To keep a split on one rank, pages are evicted early, but not once this much of the pool is free."""
_MOST_UNEVEN = 1 / 32
"""A rank loses its turn if it is fuller than another by this much of its pages."""
_EVICTED_AT_ONCE = 16


class PageAllocator(SlotAllocator):
    def extend(self, table: "array[int]", count: int, evict: Evict, *, branches: bool) -> None:
        """Add pages to a page table. That many must be free. If it `branches`, others go on from its last page too."""
        table.extend(self.take() for _ in range(count))


class RankedPageAllocator:
    def __init__(self, pools: PoolSizes, info: BackendInfo) -> None:
        self.total, self.used = pools.pages, 0
        self._rank_pages = size = pages_per_rank(pools, info.context_ranks)
        self._ranks = [SlotAllocator(len(range(pools.pages)[r * size :][:size])) for r in range(info.context_ranks)]
        self._first_pages = [start // info.page_tokens for start in info.split_starts]

    @property
    def free(self) -> int:
        return self.total - self.used

    def extend(self, table: "array[int]", count: int, evict: Evict, *, branches: bool) -> None:
        for added in range(count):
            rank = self._rank_for(table, branches and not added)
            while not self._ranks[rank].free and (short := int(_MOST_IDLE * self.total) - self.free) > 0:
                if not evict(min(short, _EVICTED_AT_ONCE)):
                    break
            if not self._ranks[rank].free:
                rank = self._emptiest()
            table.append(rank * self._rank_pages + self._ranks[rank].take())
            self.used += 1

    def give_all(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            rank, local = divmod(page, self._rank_pages)
            self._ranks[rank].give(local)
        self.used -= len(pages)

    def audit(self, held: Iterable[int], kind: str) -> None:
        places = [divmod(page, self._rank_pages) for page in held]
        require(len(places) == self.used, f"each {kind} is counted")
        for number, rank in enumerate(self._ranks):
            rank.audit([local for each, local in places if each == number], kind)

    def _rank_for(self, table: Sequence[int], branches: bool) -> int:
        """Of the page that is to follow these."""
        split = bisect.bisect_right(self._first_pages, len(table)) - 1
        begins = len(table) == self._first_pages[split]
        rank = split % len(self._ranks) if begins else table[-1] // self._rank_pages
        if not (begins or branches):
            return rank
        lead = self._ranks[emptiest := self._emptiest()].free - self._ranks[rank].free
        return emptiest if lead > _MOST_UNEVEN * self._rank_pages else rank

    def _emptiest(self) -> int:
        return max(range(len(self._ranks)), key=lambda rank: self._ranks[rank].free)


def page_allocator(pools: PoolSizes, info: BackendInfo) -> PageAllocator | RankedPageAllocator:
    return RankedPageAllocator(pools, info) if info.context_ranks > 1 else PageAllocator(pools.pages)
