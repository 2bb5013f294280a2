"""The name of every outcome, and its count.

The first event of a kind is logged, and after that one in ten seconds, so each wave of them is in the log.
"""

import enum
import logging
import math
import time
from collections import Counter
from collections.abc import Mapping

import attrs

_log = logging.getLogger(__package__)

_LOG_INTERVAL_SECONDS = 10.0


class Prefetch(enum.StrEnum):
    """What became of a search of the store."""

    HIT = "hit"
    NO_STORE = "no_store"
    BELOW_THRESHOLD = "below_threshold"
    RATE_LIMITED = "rate_limited"
    COLD = "cold"
    NO_SNAPSHOT = "no_snapshot"
    """The cumulative components are there, but no state from which to go on."""
    CORRUPT = "corrupt"
    VANISHED = "vanished"
    """A block was evicted between the search and the read."""
    TIMEOUT = "timeout"
    STORE_DOWN = "store_down"
    DECLINED = "declined"
    """The caller had no slot for a block, or cancelled."""
    STAGING_FULL = "staging_full"
    STORE_FULL = "store_full"
    WRITE_FAILED = "write_failed"
    """These three: a block is missing because its write had that outcome."""


class Write(enum.StrEnum):
    """What became of a write."""

    STORED = "stored"
    STAGING_FULL = "staging_full"
    STORE_FULL = "store_full"
    WRITE_FAILED = "write_failed"
    TIMEOUT = "timeout"
    """Waiting was given up. The blocks may yet be stored."""
    MISSING = "missing"
    """A block to be published is in no tier, or the store dropped it at once."""


@attrs.frozen(kw_only=True)
class TierStats:
    """Sizes are in bytes. Fields from `host_evictions` on count up from the start."""

    host_used: int
    host_capacity: int
    staging_used: int
    staging_capacity: int
    store_used: int | None
    store_capacity: int | None
    """These two are None unless the store has told them."""
    device_slots: int
    """Offered and not yet released."""
    unwritten_blocks: int
    """On their way to the store, or under write-back waiting for their eviction."""

    host_evictions: int
    read_bytes: int
    written_bytes: int
    prefetches: Mapping[str, int]
    """Fetches by outcome."""
    writes: Mapping[str, int]
    """Blocks by outcome; `timeout` and `missing` count prefixes."""


class Counters:
    def __init__(self) -> None:
        self.host_evictions = 0
        self.read_bytes = 0
        self.written_bytes = 0
        self.prefetches = Counter({outcome.value: 0 for outcome in Prefetch})
        self.writes = Counter({outcome.value: 0 for outcome in Write})
        self._logged_at: dict[str, float] = {}

    def record_prefetch(self, outcome: Prefetch, detail: str) -> None:
        self.prefetches[outcome] += 1
        if outcome not in (Prefetch.HIT, Prefetch.NO_STORE):
            level = logging.WARNING if detail else logging.INFO
            self.log(level, f"A prefetch ended with {outcome}", detail, self.prefetches[outcome])

    def record_write(self, outcome: Write, blocks: int, detail: str = "") -> None:
        self.writes[outcome] += blocks
        if outcome is not Write.STORED:
            self.log(logging.WARNING, f"Blocks were not stored, for the reason {outcome}", detail, self.writes[outcome])

    def log(self, level: int, event: str, detail: str, count: int | None = None) -> None:
        now = time.monotonic()
        if now - self._logged_at.get(event, -math.inf) >= _LOG_INTERVAL_SECONDS:
            self._logged_at[event] = now
            _log.log(level, "%s%s%s", event, "" if count is None else f" ({count} so far)", detail and f": {detail}")
