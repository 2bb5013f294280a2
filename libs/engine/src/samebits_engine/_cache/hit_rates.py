"""Learns how soon cached prefixes are used again, from the reuse distances of recent requests.

An entry stands for one expected use of a prefix. Time is counted in requests that have arrived. For each kind of entry,
the chance of a hit at each age is estimated from the recent entries, whether or not their prefixes stayed cached. An
entry's rate is then its hits per unit of time if it is kept for the best while from now on: its hit density, as in LHD
(Beckmann et al., 2018).

So where chats take turns, the one that was just served has the lowest rate. Where they come back at once or never,
the oldest has. With no evidence the rate falls with age, which gives LRU.
"""

import bisect
import enum
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

ENTRIES = 8192
"""How many are remembered. An older one has the rate 0."""


class Kind(enum.IntEnum):
    """The kinds of entries other than turns, which `turn_kind` numbers after these."""

    HINT = 0
    """A position that the caller named, such as the end of the system prompt."""
    BRANCH = 1
    """A position where a prompt has left an earlier one."""
    SHARED = 2
    """A branch that was taken again."""
    SPARE = 3
    """Any other snapshot, such as one that a later turn has superseded."""
    SIBLING = 4
    """The end of one more reply to a prompt that has a turn's entry already."""


_PACES = (2, 4, 8, 16, 32, 64, 128, 256, 512)
_HISTORIES = len(_PACES) + 2
_TURNS = slice(len(Kind), None)
_EDGES = np.concatenate([[0], np.unique(np.geomspace(1, ENTRIES, 44).round().astype(int))])
_WIDTHS = np.diff(_EDGES)
_BUCKETS = np.repeat(np.arange(len(_WIDTHS)), _WIDTHS)
"""The bucket of each age. They grow by about a quarter."""
_PRIOR = np.array([0.02, 0.1, 0.2, 0.0005, 0.01, *[0.15] * 2 * _HISTORIES])[:, None] / _EDGES[1:]
"""For each kind and bucket, the assumed chance of a hit at each tick. It is one number for each kind, divided by
the age. Those numbers only have to put the kinds in a sensible order until there is evidence."""
_USUAL_PAUSES = np.array([*_PACES, 2 * _PACES[-1]])[:, None] / np.sqrt(2)
_PACE_PRIOR = 0.5 * np.exp(-(np.log(_EDGES[1:] / _USUAL_PAUSES) ** 2)) / _EDGES[1:]
"""For each pace, the chance that a chat keeps to it. So a chat is expected back even if no other was ever like it."""
_IDLE_SECONDS_PER_TICK = 10
_PRIOR_ENTRIES = 6
"""A prior weighs as much as this many entries."""


def turn_kind(pace: float | None, *, called_tool: bool) -> int:
    """The kind of entry for a chat's next turn. `pace` is its usual reuse distance, or None after a first turn."""
    history = 0 if pace is None else 1 + bisect.bisect(_PACES, pace)
    return len(Kind) + called_tool * _HISTORIES + history


class HitRates:
    """Entries are numbered as they are opened. Each is credited to a resume point, and a turn to two."""

    def __init__(self) -> None:
        self.now = 0
        self._ticked_at = time.monotonic()
        self.opened = 0
        self._kinds = np.zeros(ENTRIES, np.intp)
        self._born = np.zeros(ENTRIES, np.intp)
        self._lifetimes = np.zeros(ENTRIES, np.intp)
        """-1 while the entry is open."""
        self._hit = np.zeros(ENTRIES, bool)
        self._points = np.zeros((2, ENTRIES), np.intp)
        self._at_end, self._at_either = 0.25, 1.0
        self._rates: Floats | None = None
        self._estimated_at = 0
        self._recent_turns = np.zeros(len(_PRIOR))
        self._recent_turns[_TURNS] = 1e-6

    @property
    def end_share(self) -> float:
        """How often a next turn repeats the last reply too, and does not leave it at the fork."""
        return self._at_end / self._at_either

    def tick(self) -> None:
        """A request has arrived. Idle time counts a little too, so that yesterday's chats are old today."""
        last, self._ticked_at = self._ticked_at, time.monotonic()
        self.now += 1 + int((self._ticked_at - last) / _IDLE_SECONDS_PER_TICK)
        if self.now - self._estimated_at > min(self.opened, ENTRIES) // 256:
            self._rates = None

    def open(self, kind: int, point: int, end_point: int | None = None) -> int:
        row = self.opened % ENTRIES
        self._kinds[row], self._born[row], self._lifetimes[row], self._hit[row] = kind, self.now, -1, False
        self._points[:, row] = point, point if end_point is None else end_point
        if kind >= len(Kind):
            self._recent_turns *= 0.98
            self._recent_turns[kind] += 1
        self.opened += 1
        return self.opened - 1

    def is_open(self, entry: int) -> bool:
        return self.opened - entry <= ENTRIES and self._lifetimes[entry % ENTRIES] < 0

    def close(self, entry: int, *, hit: bool) -> int:
        """End an open entry, because it was used or another takes its place. Returns its age."""
        row = entry % ENTRIES
        self._lifetimes[row], self._hit[row] = self.now - self._born[row], hit
        return int(self._lifetimes[row])

    def count_return(self, *, at_end: bool) -> None:
        self._at_end, self._at_either = 0.99 * self._at_end + at_end, 0.99 * self._at_either + 1

    def credit(self, entry: int, point: int) -> None:
        if self.is_open(entry):
            self._points[:, entry % ENTRIES] = point

    def move(self, source: int, target: int) -> None:
        points = self._points[:, : self.opened]
        points[points == source] = target

    def when_new(self, kind: int) -> float:
        return float(self._table()[kind, 0])

    def of_new_turn(self) -> float:
        """The rate of a turn whose kind is not known yet."""
        return float(self._table()[:, 0] @ self._recent_turns / self._recent_turns.sum())

    def by_point(self, points: int) -> Floats:
        """For each resume point, the sum of the rates of its open entries."""
        rows = np.flatnonzero(self._lifetimes[: self.opened] < 0)
        rates = self._table()[self._kinds[rows], _BUCKETS.take(self.now - self._born[rows], mode="clip")]
        forks, ends = (np.bincount(column[rows], rates, points) for column in self._points)
        return (1 - self.end_share) * forks + self.end_share * ends

    def _table(self) -> Floats:
        if self._rates is None:
            self._rates, self._estimated_at = _hit_densities(self._hazards()), self.now
        return self._rates

    def _hazards(self) -> Floats:
        """For each kind and bucket, the hits divided by the ticks that entries spent there."""
        used = slice(self.opened)
        lifetimes, hit = self._lifetimes[used], self._hit[used]
        ages = np.where(lifetimes < 0, self.now - self._born[used], lifetimes).clip(max=ENTRIES - 1)
        cells = self._kinds[used] * len(_WIDTHS) + (buckets := _BUCKETS[ages])
        ended, hits, last_ticks = (
            np.bincount(cells, weights, _PRIOR.size).reshape(_PRIOR.shape)
            for weights in (None, hit, ages - _EDGES[buckets] + hit)
        )
        ticks = (ended.sum(1, keepdims=True) - ended.cumsum(1)) * _WIDTHS + last_ticks
        hazards = _smoothed(hits, ticks, _PRIOR)
        if not hits[_TURNS].any():  # The oldest would look best, since none has yet failed to hit at its age.
            hazards[_TURNS] = _PRIOR[_TURNS]
            return hazards
        # From all turns, to those that called a tool or did not, to each kind: each is the prior of the next.
        hits, ticks = (counts[_TURNS].reshape(2, _HISTORIES, -1) for counts in (hits, ticks))
        turns = _smoothed(hits.sum((0, 1)), ticks.sum((0, 1)), _PRIOR[-1])
        turns = _smoothed(hits.sum(1, keepdims=True), ticks.sum(1, keepdims=True), turns)
        turns = np.repeat(turns, _HISTORIES, axis=1)
        turns[:, 1:] = np.maximum(turns[:, 1:], _PACE_PRIOR)
        hazards[_TURNS] = _smoothed(hits, ticks, turns).reshape(2 * _HISTORIES, -1)
        return hazards


def _smoothed(hits: NDArray[Any], ticks: NDArray[Any], prior: Floats) -> Floats:
    hazards: Floats = (hits + _PRIOR_ENTRIES * _WIDTHS * prior) / (ticks + _PRIOR_ENTRIES * _WIDTHS)
    return hazards


def _hit_densities(hazards: Floats) -> Floats:
    """For each starting bucket, the best ratio of expected hits to expected time, over all later buckets to stop at."""
    decay = -np.log1p(-hazards) * _WIDTHS
    before = decay.cumsum(1) - decay
    reached = np.triu(np.exp(np.minimum(before[:, :, None] - before[:, None, :], 0)))
    hits = reached * -np.expm1(-decay)[:, None, :]
    ticks = hits / hazards[:, None, :]
    densities: Floats = (hits.cumsum(2) / np.maximum(ticks.cumsum(2), 1e-9)).max(2)
    return densities
