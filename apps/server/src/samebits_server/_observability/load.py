"""How much work the server has, as routers and autoscalers see it. Only the event loop uses this.

Whatever has arrived and does not run is waiting: a request that is being read or prepared, one that the engine has not
seen yet because a step is under way, and all in the engine's queue. Requests that only render or tokenize do not count.
"""

import contextlib
from collections.abc import Iterator

from samebits_engine import Stats

from .timeline import Timeline


class Load:
    def __init__(self) -> None:
        self._open: set[Timeline] = set()

    @property
    def requests(self) -> int:
        """The generating requests whose replies have not ended."""
        return len(self._open)

    @contextlib.contextmanager
    def counting(self, timeline: Timeline) -> Iterator[Timeline]:
        self._open.add(timeline)
        try:
            yield timeline
        finally:
            self._open.remove(timeline)

    def waiting(self, stats: Stats) -> int:
        """In choices. A request counts as one until its body has told how many it has."""
        return sum(each.submitted_at is None for each in self._open) + stats.arriving + stats.waiting
