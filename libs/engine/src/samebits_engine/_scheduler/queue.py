"""The order in which waiting sequences are considered, and in which running ones give way.

The sequences that were submitted together with one priority are a group, which shares the running slots equally with
the other groups. A lower priority value always goes first. Then goes the group with the fewest running sequences, and
then the one with the earliest place in line. A group gets a new place whenever one of its sequences starts, so groups
take turns. A sequence keeps the place at which it started, even when it is preempted.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Collection, Container, Iterable, Iterator

import attrs

from .sequence import Sequence


@attrs.define(eq=False)
class Group:
    priority: int
    place: int
    waiting: OrderedDict[Sequence, None] = attrs.field(factory=OrderedDict)
    running: int = 0


class FairQueue:
    """Knows every sequence that is waiting or running. `len` and `in` are about the waiting ones."""

    def __init__(self) -> None:
        self._groups: dict[Sequence, Group] = {}
        self._waiting: dict[Sequence, Group] = {}
        self._waiting_groups: dict[Group, None] = {}
        self._places: dict[Sequence, int] = {}
        self._counter = itertools.count()

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, seq: Sequence) -> bool:
        return seq in self._waiting

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    def group(self, seq: Sequence) -> Group:
        return self._groups[seq]

    def place(self, seq: Sequence) -> int:
        return self._places.get(seq, self._groups[seq].place)

    def add(self, seqs: Iterable[Sequence]) -> None:
        groups: dict[int, Group] = {}
        for seq in seqs:
            if (priority := seq.request.priority) not in groups:
                groups[priority] = Group(priority, next(self._counter))
            self._groups[seq] = groups[priority]
            self._wait(seq)

    def start(self, seq: Sequence) -> None:
        group = self._stop_waiting(seq)
        group.running += 1
        if seq not in self._places:
            self._places[seq], group.place = group.place, next(self._counter)

    def preempt(self, seq: Sequence) -> None:
        self._groups[seq].running -= 1
        self._wait(seq).waiting.move_to_end(seq, last=False)

    def remove(self, seq: Sequence) -> None:
        if seq in self._waiting:
            self._stop_waiting(seq)
        else:
            self._groups[seq].running -= 1
        del self._groups[seq]
        self._places.pop(seq, None)

    def in_order(self, skipped: Container[Group]) -> Iterator[Sequence]:
        """The waiting sequences, each once. Meanwhile the caller may start them, and add groups to `skipped`."""
        rests = {group: list(reversed(group.waiting)) for group in self._waiting_groups}
        heap = [(self._rank(rest[-1]), group) for group, rest in rests.items()]
        heapq.heapify(heap)  # No two places are equal, so groups are never compared.
        while heap:
            _, group = heapq.heappop(heap)
            yield (rest := rests[group]).pop()
            if rest and group not in skipped:
                heapq.heappush(heap, (self._rank(rest[-1]), group))

    def last(self, running: Iterable[Sequence]) -> Sequence:
        """The running sequence to preempt. It is never the earliest of the best priority, unless that is alone."""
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
        left = {group: group.running for group in map(self.group, running)}
        others = {each for each in running if self._groups[each].priority >= own.priority}
        while others:
            other = max(others, key=lambda each: (each.request.priority, left[self._groups[each]], self._places[each]))
            others.remove(other)
            group = self._groups[other]
            surplus = left[group] > own.running + 1
            if group.priority > own.priority or surplus or (overtakers and self._places[other] > place):
                left[group] -= 1
                yield other
            elif not overtakers:
                return

    def _rank(self, seq: Sequence) -> tuple[int, int, int]:
        group = self._groups[seq]
        return group.priority, group.running, self.place(seq)

    def _wait(self, seq: Sequence) -> Group:
        group = self._waiting[seq] = self._groups[seq]
        group.waiting[seq] = self._waiting_groups[group] = None
        return group

    def _stop_waiting(self, seq: Sequence) -> Group:
        group = self._waiting.pop(seq)
        del group.waiting[seq]
        if not group.waiting:
            del self._waiting_groups[group]
        return group
