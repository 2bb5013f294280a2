"""The outcomes of prefetches and writes, and their counters.

The first event of each kind is logged, and after that at most one every ten seconds, so every burst shows in the log.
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
    """The outcome of a prefetch."""

    HIT = "hit"
    NO_STORE = "no_store"
    BELOW_THRESHOLD = "below_threshold"
    RATE_LIMITED = "rate_limited"
    COLD = "cold"
    NO_SNAPSHOT = "no_snapshot"
    """The KV is there, but no state snapshot to resume from."""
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
    """This and the two before it: a block is missing because its write ended with that outcome."""


class Write(enum.StrEnum):
    """The outcome of a write."""

    STORED = "stored"
    STAGING_FULL = "staging_full"
    STORE_FULL = "store_full"
    WRITE_FAILED = "write_failed"
    TIMEOUT = "timeout"
    """The wait timed out. The blocks may still be stored later."""
    MISSING = "missing"
    """A block to be published is in no tier, or the store dropped it at once."""


@attrs.frozen(kw_only=True)
class TierStats:
    """Sizes are in bytes. The fields from `host_evictions` on are running totals."""

    host_used: int
    host_capacity: int
    staging_used: int
    staging_capacity: int
    store_used: int | None
    store_capacity: int | None
    """This and `store_used` are None unless the store reports them."""
    device_slots: int
    """Offered and not yet released."""
    unwritten_blocks: int
    """Queued, being written, waiting for a retry or, under write-back, waiting for their eviction."""
    store_error: str | None = None
    """Why the store is failing now, or None while it works. It holds no credential and nothing from a request."""

    host_evictions: int
    read_bytes: int
    written_bytes: int
    prefetches: Mapping[str, int]
    """Fetches by outcome."""
    writes: Mapping[str, int]
    """Blocks by the outcome of each attempt; `timeout` and `missing` count prefixes."""
    lost_blocks: int = 0
    """Blocks that left memory before they could be written to the store."""


class Counters:
    def __init__(self) -> None:
        self.host_evictions = 0
        self.read_bytes = 0
        self.written_bytes = 0
        self.lost_blocks = 0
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

    def record_loss(self, blocks: int, reason: Write) -> None:
        self.lost_blocks += blocks
        self.log(logging.ERROR, "Blocks were lost", f"they left memory unwritten ({reason})", self.lost_blocks)

    def log(self, level: int, event: str, detail: str, count: int | None = None) -> None:
        now = time.monotonic()
        if now - self._logged_at.get(event, -math.inf) >= _LOG_INTERVAL_SECONDS:
            self._logged_at[event] = now
            _log.log(level, "%s%s%s", event, "" if count is None else f" ({count} so far)", detail and f": {detail}")
