"""Counters, which are always on, and the snapshot of them that other threads read.

The first event of a notable kind is logged, then the tenth, the hundredth and so on. That needs no clock.
"""

import logging
from collections import Counter
from collections.abc import Mapping

import attrs

from ._events import FinishReason
from ._misses import REASONS, TIERS

_log = logging.getLogger(__package__)


@attrs.frozen(kw_only=True)
class Stats:
    """The engine after its latest step. Fields from `steps` on count up from its start."""

    running: int
    waiting: int
    """These two count choices."""
    pages_total: int
    pages_used: int
    """Held by running requests or by the cache."""
    pages_evictable: int
    """Held by the cache alone."""
    snapshots_total: int
    snapshots_used: int
    """Cached snapshots, without the rolling ones of running requests."""

    steps: int = 0
    failed_steps: int = 0
    prompt_tokens: int = 0
    """Of each choice that has started, reused tokens included."""
    generated_tokens: int = 0
    computed_tokens: int = 0
    """Rows that went through the model."""
    preemptions: int = 0
    preempted_tokens: int = 0
    """Tokens that had to be computed again after a preemption."""
    prefill_cuts: int = 0
    shared_heads: int = 0
    """Times that a choice waited for another to compute their common head."""
    pages_evicted: int = 0
    snapshots_evicted: int = 0
    snapshots_attempted: int = 0
    snapshots_refused: int = 0
    """Attempts that found every cached snapshot in use."""
    reused: Mapping[str, int]
    """Prompt tokens by tier."""
    recomputed: Mapping[str, int]
    """Prompt tokens by reason."""
    finished: Mapping[str, int]
    """Choices by finish reason."""


class Tally:
    """The counters of `Stats`, as the engine's thread keeps them."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.reused = Counter(dict.fromkeys(TIERS, 0))
        self.recomputed = Counter(dict.fromkeys(REASONS, 0))
        self.finished = Counter({reason.value: 0 for reason in FinishReason})
        self._notices: Counter[str] = Counter()

    def notice(self, level: int, message: str) -> None:
        self._notices[message] += 1
        times = self._notices[message]
        if str(times).rstrip("0") == "1":
            _log.log(level, "%s (%d so far)", message, times)

    def freeze(self, **gauges: int) -> Stats:
        return Stats(
            **gauges,
            **self.counts,
            reused=dict(self.reused),
            recomputed=dict(self.recomputed),
            finished=dict(self.finished),
        )
