"""Turns each sequence's life into expected uses of its prefixes, and recognises those uses when they come.

A sequence that ends leaves an entry for its chat's next turn, which may resume at its fork or at the end of its output.
Its other anchors leave entries of their own. Entries are found by a checksum of their prefix, so a prompt is recognised
even if all of it was evicted. A collision can only cause a poor eviction.
"""

import math
import zlib
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator

import attrs

from samebits_chunking import Grid

from .eviction import Claim, Eviction
from .hit_rates import ENTRIES, HitRates, Kind, turn_kind
from .namespace import Namespace
from .write_through import Tokens

_Key = tuple[int, int, bool]
"""A position, the checksum of the namespace and the tokens before it, and whether the entry is a turn."""

_SHORTEST_BRANCH = 32
"""A next turn that repeats fewer tokens than this beyond its chat's fork or end has not branched."""
_EXPECTED_CHOICES = 16
"""The later choices of a request leave no entries, or their sum would outweigh every other prefix."""


@attrs.frozen
class _Mark:
    entry: int
    kind: int
    prompt_tokens: int = 0
    """Of a turn. Only a longer prompt continues it."""
    at_end: bool | None = None
    """Which of a turn's two positions this is. None if it has only one."""
    pace: float | None = None


@attrs.define(eq=False)
class Visit:
    """One sequence as eviction sees it, from its arrival to its end."""

    namespace: Namespace
    prompt: "array[int]"
    fork: int
    """The request's fork rounded down to the grid, or else the last grid point that a repeat could reuse."""
    fork_checksum: int
    passed: list[int]
    """The last few positions in its prompt at which earlier sequences have left entries."""
    continued_at: int | None
    """Where it continues an earlier turn, if it does."""
    pace: float | None
    """The moving geometric mean of its chat's reuse distances."""
    choice: int = 0
    called_tool: bool = False
    """Its output so far ends with a tool call."""
    claim: Claim = attrs.field(factory=Claim)
    marks: dict[int, _Mark] = attrs.field(factory=dict)
    """The entries that it has opened for its anchors, by position."""

    def sibling(self, choice: int) -> "Visit":
        """For another choice of the same request."""
        return attrs.evolve(self, choice=choice, claim=Claim(), marks={})

    @property
    def kind(self) -> int:
        return turn_kind(self.pace, called_tool=self.called_tool)


class Forecast:
    def __init__(self, grid: Grid, rates: HitRates, eviction: Eviction) -> None:
        self._grid, self._rates, self._eviction = grid, rates, eviction
        self._marks: dict[_Key, _Mark] = {}
        self._positions: Counter[int] = Counter()
        self._by_age: deque[tuple[_Key, _Mark]] = deque()

    def arrive(self, prompt: "array[int]", namespace: Namespace, fork: int, limit: int) -> Visit:
        """Count a hit for the deepest entry that this prompt passes, among the `limit` tokens that it may reuse."""
        positions = (at for at in range(0, len(prompt), self._grid.step) if at in self._positions)
        continued_at = pace = None
        found = [
            (position, checksum)
            for position, checksum in _checksums(prompt, namespace, positions)
            if (position, checksum, True) in self._marks or (position, checksum, False) in self._marks
        ]
        for position, checksum in (each for each in reversed(found) if each[0] <= limit):
            turn, other = (self._open_mark((position, checksum, is_turn)) for is_turn in (True, False))
            if turn is not None and turn.prompt_tokens < len(prompt):
                pause = 1 + self._rates.close(turn.entry, hit=True)
                pace = math.sqrt(pause * (turn.pace or pause))
                if turn.at_end is not None:
                    self._rates.count_return(at_end=turn.at_end)
                continued_at = position
            elif other is not None and not _is_shared(other):  # A branch is counted at the start, when it is renewed.
                self._rates.close(other.entry, hit=True)
            if turn is not None or other is not None:
                break
        self._rates.tick()
        [(_, fork_checksum)] = _checksums(prompt, namespace, [fork])
        return Visit(
            namespace, prompt, fork, fork_checksum, [position for position, _ in found[-3:]], continued_at, pace
        )

    def start(self, visit: Visit, known: int, hints: Iterable[int], spares: Iterable[int]) -> None:
        """Open entries for a sequence's anchors. Earlier prompts had the same tokens up to `known`."""
        kinds = dict.fromkeys(spares, Kind.SPARE) | dict.fromkeys(hints, Kind.HINT)
        if visit.continued_at is not None:
            kinds.setdefault(visit.continued_at, Kind.SPARE)
        if visit.continued_at is None or known >= visit.continued_at + _SHORTEST_BRANCH:
            kinds[known] = Kind.BRANCH
        for position, checksum in _checksums(visit.prompt, visit.namespace, sorted(filter(None, kinds))):
            kind, old = kinds[position], self._open_mark(key := (position, checksum, False))
            if old is not None and (kind is Kind.SPARE or (kind is Kind.HINT and _is_shared(old))):
                visit.marks[position] = old
                continue
            if old is not None:
                self._rates.close(old.entry, hit=kind is Kind.BRANCH)
            kind = Kind.SHARED if _is_shared(old) else kind
            visit.marks[position] = self._remember(key, _Mark(self._rates.open(kind, self._at(visit, position)), kind))

    def reach(self, visit: Visit, point: int) -> None:
        """A running sequence has made a resume point, which now serves its entries from there on."""
        position = self._eviction.position(point)
        if self._eviction.position(visit.claim.point) < position <= visit.fork:
            self._eviction.place(visit.claim, point, queued=visit.claim.queued)
        for at, mark in visit.marks.items():
            if at >= position:
                self._eviction.credit(mark.entry, point)

    def rate_at(self, visit: Visit, position: int) -> float:
        """The rate of the entry that a sequence has opened at this position."""
        return self._rates.when_new(visit.marks[position].kind if position in visit.marks else Kind.SPARE)

    def leave(self, visit: Visit, tokens: Tokens, end: int, end_point: int) -> None:
        """Expect the next turn. `end` is the last grid point that was computed."""
        fork_key, fork_point = (visit.fork, visit.fork_checksum, True), visit.claim.point
        if (turn := self._open_mark(fork_key)) is None or turn.prompt_tokens != len(visit.prompt):
            if turn is not None:  # No return could find it any more.
                self._rates.close(turn.entry, hit=False)
            entry = self._rates.open(visit.kind, fork_point, end_point or fork_point)
            mark = _Mark(entry, visit.kind, len(visit.prompt), False if end > visit.fork else None, visit.pace)
            if visit.fork:
                self._remember(fork_key, mark)
        elif end > visit.fork and visit.choice < _EXPECTED_CHOICES:
            mark = _Mark(self._rates.open(Kind.SIBLING, end_point), Kind.SIBLING, len(visit.prompt), pace=visit.pace)
        else:
            return
        if end > visit.fork:
            checksum = zlib.crc32(array("I", tokens(visit.fork, end)), visit.fork_checksum)
            self._remember((end, checksum, True), attrs.evolve(mark, at_end=True))

    def _at(self, visit: Visit, position: int) -> int:
        node = self._eviction.node(visit.claim.point)
        return visit.claim.point if node is None else self._eviction.at_or_above(node, position)

    def _open_mark(self, key: _Key) -> _Mark | None:
        mark = self._marks.get(key)
        return mark if mark is not None and self._rates.is_open(mark.entry) else None

    def _remember(self, key: _Key, mark: _Mark) -> _Mark:
        self._marks[key] = mark
        self._positions[key[0]] += 1
        self._by_age.append((key, mark))
        while self._by_age[0][1].entry + ENTRIES < self._rates.opened:
            old_key, old = self._by_age.popleft()
            if self._marks.get(old_key) is old:
                del self._marks[old_key]
            self._positions[old_key[0]] -= 1
            if not self._positions[old_key[0]]:
                del self._positions[old_key[0]]
        return mark


def _is_shared(mark: _Mark | None) -> bool:
    return mark is not None and mark.kind in (Kind.BRANCH, Kind.SHARED)


def _checksums(tokens: "array[int]", namespace: Namespace, positions: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Each of the rising positions, with the checksum of the namespace and the tokens before it."""
    checksum, start = zlib.crc32(" ".join(namespace).encode(errors="surrogatepass")), 0
    for position in positions:
        checksum, start = zlib.crc32(tokens[start:position], checksum), position
        yield position, checksum
