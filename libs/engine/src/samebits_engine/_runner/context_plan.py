"""Plans one step's attention for context-parallel ranks, each of which holds some of the KV pages.

Attention cuts a sequence's keys into *splits*, and merges their *partials* in ascending order. Every rank makes the
same plan, which moves whichever is smaller:

- For a few rows, as in decode, the rank that holds a split computes its partials and sends those.
- For many rows, as in prefill, the ranks gather the pages, one *window* at a time, and merge as they go.

A split's pages may lie on several ranks, as when it begins with the end of a system prompt that many sequences share.
The rank of its last page then *borrows* copies of the others, which are sent once for all sequences. If there is no
room for those, the whole split is gathered. So where a page lies affects speed, and never a bit.

The tables are those of the kernels `attend_splits` and `merge_partials`, in which a *slot* holds one row's partials.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from samebits_row_kernels import PAGE_TOKENS

from .._backend import ScheduledChunk

Ints = NDArray[np.int64]

_DECODE_ROWS = 16  # A token and its drafts.
_ROWS, _START, _STOP, _FIRST_PAGE, _FIRST_SLOT, _CONTINUES = 1, 3, 4, 5, 6, 7  # Columns of the items.


@attrs.frozen(eq=False)
class Work:
    """The arguments of `attend_splits`."""

    items: Ints
    pages: Ints

    @functools.cached_property
    def launches(self) -> list[tuple[Ints, int]]:
        """The items, and the most rows of any. A GPU gives each item programs for that many, so decodes go apart.

        There is always one, so that a CPU's warm-up compiles the kernel on every rank.
        """
        decodes = self.items[:, _ROWS] <= _DECODE_ROWS
        groups = [each for each in (self.items[decodes], self.items[~decodes]) if len(each)] or [self.items]
        return [(each, int(each[:, _ROWS].max(initial=1))) for each in groups]


@attrs.frozen(eq=False)
class SentPages:
    """Pages that every rank receives."""

    counts: list[int]
    """How many come from each rank, in that order."""
    own: list[int]
    """Those that come from this rank, as numbered here."""


@attrs.frozen(eq=False)
class Window:
    pages: SentPages
    work: Work


@attrs.frozen(eq=False)
class Round:
    """All that some rows need: as much as the buffers hold. Most steps have one."""

    counts: list[int]
    """How many slots come from each rank, in that order. Those of the windows follow."""
    borrowed: SentPages
    own_work: Work
    """On this rank's pages, which the borrowed ones follow in its pool. Its slots are numbered from 0."""
    windows: list[Window]
    starts: Ints
    slots: Ints
    """These two are the arguments of `merge_partials`."""


@attrs.frozen(eq=False)
class _Rows:
    """Consecutive rows of one sequence."""

    first: int
    count: int
    position: int
    table: Sequence[int]
    gathers: bool
    """Whether their pages are moved, and not their partials."""

    def halves(self) -> list["_Rows"]:
        half = self.count // 2
        later = attrs.evolve(self, first=self.first + half, count=self.count - half, position=self.position + half)
        return [attrs.evolve(self, count=half), later]


@attrs.frozen(kw_only=True, eq=False)
class ContextPlanner:
    rank: int
    ranks: int
    rank_pages: int
    """Rank r holds the pages from r times this on."""
    most_borrowed: int
    split_starts: Ints
    partial_bytes: int
    """What a rank receives for one row and split."""
    token_bytes: int
    """What it receives for one token that is gathered."""
    rank_slots: int
    """The most slots that come from one rank in a round: at least as many as one row can have splits there."""
    all_slots: int
    """The most in a round, with those of the windows."""
    window_pages: int
    """At least those of the largest split."""

    def plan(self, chunks: Sequence[ScheduledChunk], batch_rows: int) -> list[Round]:
        """`batch_rows` includes those that pad the batch."""
        firsts = itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        parts = [
            _Rows(first, len(chunk.tokens), chunk.start, chunk.pages, self._gathers(chunk))
            for first, chunk in zip(firsts, chunks, strict=False)
        ]
        return list(self._rounds(parts, batch_rows)) if parts else []

    def _gathers(self, chunk: ScheduledChunk) -> bool:
        if (rows := len(chunk.tokens)) <= _DECODE_ROWS:
            return False
        partials = rows * int(np.searchsorted(self.split_starts, chunk.end))
        return partials * self.partial_bytes > chunk.end * self.token_bytes

    def _rounds(self, parts: list[_Rows], batch_rows: int) -> Iterator[Round]:
        """Rows do not depend on each other, so a batch that overflows the buffers is halved."""
        if whole := self._round(parts, batch_rows):
            yield whole
            return
        if len(parts) == 1:
            assert parts[0].count > 1, "the buffers hold the partials of one row"
            parts = parts[0].halves()
        yield from self._rounds(parts[: len(parts) // 2], batch_rows)
        yield from self._rounds(parts[len(parts) // 2 :], batch_rows)

    def _round(self, parts: list[_Rows], batch_rows: int) -> Round | None:
        # For each part.
        first, rows, position, gathers = np.array([(p.first, p.count, p.position, p.gathers) for p in parts]).T
        end = position + rows
        lengths, splits = -(-end // PAGE_TOKENS), np.searchsorted(self.split_starts, end)
        if (rows * np.where(gathers, 1, splits)).sum() > self.all_slots:
            return None
        pages = np.concatenate([np.asarray(p.table[:length]) for p, length in zip(parts, lengths, strict=True)])

        # For each split. The `rank` of one that is gathered is the number after the last rank's.
        part, split = _members(splits)
        start, stop = self.split_starts[split], np.minimum(self.split_starts[split + 1], end[part])
        first_page = _offsets(lengths)[part] + start // PAGE_TOKENS
        rank, borrowing = self._assign(pages, first_page, gathers[part] != 0)
        continues = gathers[part] * (split > 0)  # All splits of such rows are merged into the first one's slots.
        new_slots = rows[part] * (1 - continues)
        counts = np.bincount(rank, new_slots, self.ranks + 1).astype(np.int64)
        if counts[:-1].max() > self.rank_slots:
            return None
        order, first_slot = np.argsort(rank, kind="stable"), np.empty_like(split)
        first_slot[order] = np.cumsum(new_slots[order]) - rows[part][order]
        items = np.stack([first[part], rows[part], position[part], start, stop, first_page, first_slot, continues], 1)

        # For each row, and then for each slot that it merges.
        row_part, within = _members(rows)
        seen = np.searchsorted(self.split_starts, position[row_part] + within, side="right")
        merged = np.zeros(batch_rows + 1, np.int64)
        merged[first[row_part] + within + 1] = listed = np.where(gathers[row_part], 1, seen)
        row, nth = _members(listed)
        slots = first_slot[_offsets(splits)[row_part[row]] + nth] + within[row]

        own = items[rank == self.rank]
        own[:, _FIRST_SLOT] -= counts[: self.rank].sum()
        borrowed, places = np.unique(pages[borrowing], return_inverse=True)
        local = pages - self.rank * self.rank_pages
        local[borrowing] = self.rank_pages + places
        windows = list(self._windows(items[rank == self.ranks], pages))
        return Round(counts[:-1].tolist(), self._sent(borrowed), Work(own, local), windows, np.cumsum(merged), slots)

    def _assign(self, pages: Ints, first_page: Ints, gathered: NDArray[np.bool_]) -> tuple[Ints, Ints]:
        """The rank that computes each split, and the indices in `pages` of those that it borrows."""
        lengths = np.diff(first_page, append=len(pages))
        rank = np.where(gathered, self.ranks, pages[first_page + lengths - 1] // self.rank_pages)
        lowest, highest = (each.reduceat(pages, first_page) // self.rank_pages for each in (np.minimum, np.maximum))
        spread = np.flatnonzero((lowest != highest) & ~gathered)

        # For each page that lies on another rank than its split's. Those that the most splits need are borrowed.
        which, nth = _members(lengths[spread])
        split, index = spread[which], first_page[spread[which]] + nth
        elsewhere = pages[index] // self.rank_pages != rank[split]
        split, index = split[elsewhere], index[elsewhere]
        wanted, uses = np.unique(pages[index], return_counts=True)
        left_out = wanted[np.argsort(-uses, kind="stable")[self.most_borrowed :]]
        rank[split[np.isin(pages[index], left_out)]] = self.ranks
        return rank, index[rank[split] != self.ranks]

    def _windows(self, items: Ints, pages: Ints) -> Iterator[Window]:
        """Takes an item for each split."""
        while len(items):
            lengths = -(-(items[:, _STOP] - items[:, _START]) // PAGE_TOKENS)
            count = int(np.searchsorted(np.cumsum(lengths), self.window_pages, side="right"))
            assert count, "a window holds the largest split"
            yield self._window(items[:count].copy(), lengths[:count], pages)
            items = items[count:]

    def _window(self, items: Ints, lengths: Ints, pages: Ints) -> Window:
        item, nth = _members(lengths)
        wanted, places = np.unique(pages[items[item, _FIRST_PAGE] + nth], return_inverse=True)
        items[:, _FIRST_PAGE] = _offsets(lengths)

        # Splits that are merged into one slot must be taken in order, so they become one item.
        begins = np.union1d(0, np.flatnonzero(items[:, _CONTINUES] == 0))
        joined = items[begins]
        joined[:, _STOP] = np.maximum.reduceat(items[:, _STOP], begins)
        return Window(self._sent(wanted), Work(joined, places))

    def _sent(self, ascending: Ints) -> SentPages:
        rank, local = np.divmod(ascending, self.rank_pages)
        return SentPages(np.bincount(rank, minlength=self.ranks).tolist(), local[rank == self.rank].tolist())


def _offsets(sizes: Ints) -> Ints:
    return np.cumsum(sizes) - sizes


def _members(sizes: Ints) -> tuple[Ints, Ints]:
    """For each member of groups that have these sizes, its group and its index there."""
    group = np.arange(len(sizes)).repeat(sizes)
    return group, np.arange(len(group)) - _offsets(sizes)[group]
