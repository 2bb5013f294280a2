"""What becomes of an engine whose steps fail or hang: it recovers, or it stops so that it can be restarted.

A load balancer sends nothing to an unhealthy server, so no request would ever show that the fault has passed. The
engine therefore sends itself a probe: a prompt of one token, which fills no page and so leaves nothing in any cache.
A probe runs alone, and what it adds to the counters of requests is taken out of `Stats` again.
"""

import contextlib
import logging
import secrets
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from .._api.events import Finished
from .._api.requests import Request, Sampling
from .._api.stats import Stats
from .._config import EngineConfig
from .scheduler import Scheduler
from .sequence import make_sequences

_log = logging.getLogger(__package__)

_FAILURES_UNTIL_UNHEALTHY = 3
_PAUSES_BEFORE_PROBES = (1.0, 2.0, 4.0, 8.0, 16.0)
_POLL_SECONDS = 0.002
_SECONDS_UNTIL_UNHEALTHY = 300
_SECONDS_UNTIL_STOPPED = 600
_SECONDS_FOR_AN_UPDATE = 3600
_WATCH_SECONDS = 5.0

_TOTALS = ("prompt_tokens", "generated_tokens", "computed_tokens")
_LABELLED = ("reused", "recomputed", "finished", "handoffs")


class Prober:
    """Used by the engine's thread, except for `failing`."""

    def __init__(self, scheduler: Scheduler, config: EngineConfig) -> None:
        self._scheduler = scheduler
        self._config = config
        self._attempts = 0
        self._due: float | None = None
        self._failures_seen = 0
        self._cause = "the steps of all requests failed"
        self._totals: Counter[str] = Counter()
        self._labelled: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """These two hold what the probes have counted."""

    @property
    def failing(self) -> bool:
        return self._scheduler.failures_in_a_row >= _FAILURES_UNTIL_UNHEALTHY

    def poll(self, *, has_requests: bool) -> None:
        """Probe if it is time to, unless requests test the engine anyway. Raises once the last attempt has failed."""
        if self.failing and self._due is not None and time.monotonic() >= self._due:
            if not has_requests:
                self._probe()
            if self._scheduler.failures_in_a_row > self._failures_seen:
                self._attempts, self._due = self._attempts + 1, None
        if not self.failing:
            if self._failures_seen:
                _log.info("A step succeeded, so the engine is healthy again")
            self._attempts, self._due, self._failures_seen = 0, None, 0
        elif self._attempts == len(_PAUSES_BEFORE_PROBES):
            seconds = sum(_PAUSES_BEFORE_PROBES)
            raise RuntimeError(f"no step has succeeded for {seconds:g} s: {self._cause}")
        elif self._due is None:
            pause = _PAUSES_BEFORE_PROBES[self._attempts]
            self._due, self._failures_seen = time.monotonic() + pause, self._scheduler.failures_in_a_row
            _log.warning("The last %d steps failed. The engine will test itself in %g s", self._failures_seen, pause)

    def without_probes(self, stats: Stats) -> Stats:
        if not self._labelled:
            return stats
        changes: dict[str, Any] = {name: getattr(stats, name) - self._totals[name] for name in _TOTALS}
        for name, counts in _labelled(stats).items():
            changes[name] = {label: count - self._labelled[name][label] for label, count in counts.items()}
        tiers = attrs.evolve(stats.tiers, prefetches=changes.pop("prefetches"))
        return attrs.evolve(stats, tiers=tiers, **changes)

    def _probe(self) -> None:
        scheduler, before = self._scheduler, self._scheduler.stats()
        scheduler.add(
            make_sequences([Request([0], Sampling(max_tokens=1), cache_salt=secrets.token_hex())], self._config)
        )
        ends: list[Finished] = []
        while not ends:
            if not scheduler.runnable:
                time.sleep(_POLL_SECONDS)
            scheduler.step()
            ends = [event for _, event in scheduler.take_events() if isinstance(event, Finished)]
        self._cause = ends[0].error or self._cause
        after = scheduler.stats()
        self._totals.update({name: getattr(after, name) - getattr(before, name) for name in _TOTALS})
        for name, counts in _labelled(after).items():
            self._labelled[name].update(counts)
            self._labelled[name].subtract(_labelled(before)[name])


def _labelled(stats: Stats) -> dict[str, Mapping[str, int]]:
    return {name: getattr(stats, name) for name in _LABELLED} | {"prefetches": stats.tiers.prefetches}


class Watchdog:
    """Times what runs inside its `with` block. From a thread of its own, it gives up on a block that never ends."""

    def __init__(self, give_up: Callable[[str], None]) -> None:
        self._give_up = give_up
        self._began: float | None = None
        self._updating = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.gave_up = False
        """If this is false after the block, `give_up` is not called for it."""
        self.thread = threading.Thread(target=self._watch, name="samebits-watchdog", daemon=True)
        self.thread.start()

    @property
    def overdue(self) -> bool:
        began = self._began
        return began is not None and not self._updating and time.monotonic() - began > _SECONDS_UNTIL_UNHEALTHY

    def close(self) -> None:
        self._closed.set()
        self.thread.join()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Within the block, time an update of the weights, which may take far longer than a step."""
        with self._lock:
            self._began, self._updating = time.monotonic(), True
        try:
            yield
        finally:
            with self._lock:
                self._began, self._updating = time.monotonic(), False

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, *exception: object) -> None:
        with self._lock:  # Waits for `give_up` to return.
            self._began = None

    def _watch(self) -> None:
        """It counts its own waits, since the clock runs on while the whole process is suspended."""
        watched, seconds = None, 0.0
        while not self.gave_up and not self._closed.wait(_WATCH_SECONDS):
            with self._lock:
                same = self._began is not None and self._began == watched
                watched, seconds = self._began, seconds + _WATCH_SECONDS if same else 0.0
                work, limit = "a step", _SECONDS_UNTIL_STOPPED
                if self._updating:
                    work, limit = "an update of the weights", _SECONDS_FOR_AN_UPDATE
                if seconds >= limit:
                    self.gave_up = True
                    self._give_up(f"{work} has not ended in {limit:g} s")
