"""The order in which waiting sequences are considered, and in which running ones give way.

The sequences that were submitted together with one priority are a group, which shares the running slots equally with
the other groups. A lower priority value always goes first. Then goes the group with the fewest running sequences, and
then the one with the earliest place in line. A group gets a new place whenever one of its sequences starts, so groups
take turns. A sequence keeps the place at which it started, even when it is preempted.
"""

import bisect
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator

import attrs

from .sequence import Sequence


@attrs.define(eq=False)
class Group:
    priority: int
    place: int
    waiting: OrderedDict[Sequence, None] = attrs.field(factory=OrderedDict)
    running: int = 0
    listed: "tuple[_Listing, _Listing] | None" = None
    """Its items in the queue's two sorted lists, while it has a waiting sequence."""


_Listing = tuple[tuple[int, ...], Group]
"""No two places are equal, so the groups are never compared."""


class FairQueue:
    """Knows every sequence that is waiting or running. `len` and `in` are about the waiting ones."""

    def __init__(self) -> None:
        self._groups: dict[Sequence, Group] = {}
        self._waiting: dict[Sequence, Group] = {}
        self._in_line: list[_Listing] = []
        self._by_size: list[_Listing] = []
        self._places: dict[Sequence, int] = {}
        self._counter = itertools.count()

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, seq: Sequence) -> bool:
        return seq in self._waiting

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    def everyone(self) -> list[Sequence]:
        """The waiting and the running sequences, in order of arrival."""
        return list(self._groups)

    def is_open(self, seq: Sequence) -> bool:
        """Whether it is waiting or running."""
        return seq in self._groups

    def group(self, seq: Sequence) -> Group:
        return self._groups[seq]

    def place(self, seq: Sequence) -> int:
        return self._places.get(seq, self._groups[seq].place)

    def add(self, seqs: Iterable[Sequence]) -> None:
        groups: dict[int, Group] = {}
        for seq in seqs:
            if (priority := seq.request.priority) not in groups:
                groups[priority] = Group(priority, next(self._counter))
            self._groups[seq] = self._waiting[seq] = groups[priority]
            groups[priority].waiting[seq] = None
        for group in groups.values():
            self._relist(group)

    def start(self, seq: Sequence) -> None:
        group = self._waiting.pop(seq)
        del group.waiting[seq]
        group.running += 1
        if seq not in self._places:
            self._places[seq], group.place = group.place, next(self._counter)
        self._relist(group)

    def preempt(self, seq: Sequence) -> None:
        group = self._waiting[seq] = self._groups[seq]
        group.running -= 1
        preempted = [seq, *itertools.takewhile(self._places.__contains__, group.waiting)]
        group.waiting[seq] = None
        for each in sorted(preempted, key=self._places.__getitem__, reverse=True):
            group.waiting.move_to_end(each, last=False)
        self._relist(group)

    def remove(self, seq: Sequence) -> None:
        group = self._groups.pop(seq)
        if self._waiting.pop(seq, None):
            del group.waiting[seq]
        else:
            group.running -= 1
        self._places.pop(seq, None)
        self._relist(group)

    def in_order(self) -> Iterator[Sequence]:
        """The waiting sequences, each once. The caller may start them meanwhile."""
        heap = self._in_line.copy()
        rests: dict[Group, list[Sequence]] = {}
        while heap:
            _, group = heapq.heappop(heap)
            if group not in rests:
                rests[group] = list(reversed(group.waiting))
            yield (rest := rests[group]).pop()
            if rest:
                heapq.heappush(heap, (self._rank(rest[-1]), group))

    def smallest_first(self) -> Iterator[Sequence]:
        """Each group's next sequence. Among groups with equal rights, those with the least to compute come first."""
        return (next(iter(group.waiting)) for _, group in self._by_size.copy())

    def last(self, running: Iterable[Sequence]) -> Sequence:
        """The running sequence to preempt. The earliest of the best priority is last only when it is alone."""
        return max(running, key=self._rank)

    def outranks_any(self, seq: Sequence, running: Iterable[Sequence]) -> bool:
        """Whether `yielding_to` has any without `overtakers`."""
        own = self._groups[seq]
        least = own.priority, own.running + 1
        return any((group.priority, group.running) > least for group in map(self._groups.__getitem__, running))

    def yielding_to(self, seq: Sequence, running: Collection[Sequence], *, overtakers: bool) -> Iterator[Sequence]:
        """The running sequences that must give way to a waiting one, in the order in which they do.

        Those are all of a worse priority, and those of groups that would still have as many running as its own.
        With `overtakers`, they are also all that have a later place.
        """
        if not overtakers and not self.outranks_any(seq, running):
            return
        own, place = self._groups[seq], self.place(seq)
        # Within a group, the newest goes first. Each stands where its group would when its turn comes.
        left = {group: group.running for group in map(self.group, running)}
        ranked = []
        for other in sorted(running, key=self._places.__getitem__, reverse=True):
            group = self._groups[other]
            outranked = (group.priority, left[group]) > (own.priority, own.running + 1)
            if outranked or (overtakers and group.priority == own.priority and self._places[other] > place):
                ranked.append((group.priority, left[group], self._places[other], other))
                left[group] -= 1
        yield from (other for *_, other in sorted(ranked, reverse=True))

    def _rank(self, seq: Sequence) -> tuple[int, int, int]:
        group = self._groups[seq]
        return group.priority, group.running, self.place(seq)

    def _relist(self, group: Group) -> None:
        lists = self._in_line, self._by_size
        for sorted_list, item in zip(lists, group.listed or (), strict=False):
            del sorted_list[bisect.bisect_left(sorted_list, item)]
        group.listed = None
        if (seq := next(iter(group.waiting), None)) is not None:
            priority, running, place = rank = self._rank(seq)
            group.listed = (rank, group), ((priority, running, seq.uncached, place), group)
            for sorted_list, item in zip(lists, group.listed, strict=True):
                bisect.insort(sorted_list, item)
