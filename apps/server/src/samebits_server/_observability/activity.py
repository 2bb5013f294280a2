"""What the dashboard remembers of requests. It holds no text from a client or from the model.

Refusals cost a client nothing, so they are kept apart and can never displace a request that ran. Those of clients that
have no right to use the server are only counted. Only the event loop uses this.
"""

import itertools
import time
from collections import Counter, deque

import attrs

from samebits_engine import CacheReport

from .._http.responses import Json
from .causes import Cause, Kind

_KEPT_REQUESTS = 100
_KEPT_REFUSALS = 20


@attrs.frozen
class RequestRecord:
    """A finished request. Its log line has the same numbers."""

    route: str
    outcome: str
    cache_report: CacheReport | None
    seconds: float
    id: str | None = None
    output_tokens: int = 0
    first_token_seconds: float | None = None
    ended_at: float = attrs.field(factory=time.time)
    cause: Cause | None = None
    """Why it failed."""
    prompts: int = 1
    choices: int = 1
    priority: int = 0
    fingerprint: str | None = None
    restarts: int = 0
    """How often it began again, because the weights had changed."""


@attrs.define
class _Refusal:
    """Equal refusals, with no request that ran between them."""

    route: str | None
    cause: Cause
    serial: int
    count: int = 1
    ended_at: float = attrs.field(factory=time.time)


class Activity:
    def __init__(self) -> None:
        self._started_at = time.time()
        self._serials = itertools.count()
        """Requests and refusals are numbered together, in the order in which they ended."""
        self._requests: deque[tuple[int, RequestRecord]] = deque(maxlen=_KEPT_REQUESTS)
        self._refusals: deque[_Refusal] = deque(maxlen=_KEPT_REFUSALS)
        self._turned_away = Counter[str]()
        self._reused, self._recomputed = Counter[str](), Counter[str]()
        """Each prompt counts once, as in its reply. The engine's own totals count it once for each choice."""

    def add_request(self, record: RequestRecord) -> None:
        self._requests.append((next(self._serials), record))
        if record.cache_report is not None:
            self._reused.update(record.cache_report.reused)
            self._recomputed.update(record.cache_report.recomputed)

    def add_refusal(self, route: str | None, cause: Cause) -> None:
        if cause.kind in (Kind.NO_KEY, Kind.FOREIGN_ORIGIN):
            if route != "/activity":  # That is how the dashboard learns that it needs the key.
                self._turned_away[cause.kind] += 1
            return
        latest_request = self._requests[-1][0] if self._requests else -1
        for earlier in self._refusals:
            if earlier.serial > latest_request and (earlier.route, earlier.cause) == (route, cause):
                earlier.count, earlier.ended_at = earlier.count + 1, time.time()
                return
        self._refusals.append(_Refusal(route, cause, next(self._serials)))

    def describe(self) -> Json:
        """The lists are newest first."""
        return {
            "started_at": self._started_at,
            "totals": {"reused": dict(self._reused), "recomputed": dict(self._recomputed)},
            "requests": [attrs.asdict(record) | {"serial": serial} for serial, record in reversed(self._requests)],
            "refusals": [attrs.asdict(refusal) for refusal in reversed(self._refusals)],
            "turned_away": dict(self._turned_away),
        }
