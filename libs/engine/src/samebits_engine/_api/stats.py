"""Counters, which are always on, and the frozen copy of them that other threads read."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from time import monotonic
from typing import Any

import attrs

from samebits_hicache import TierStats

from .events import FinishReason
from .handoff import Handoff
from .reasons import CAUSES, REASONS, TIERS

_log = logging.getLogger(__package__)

_QUIET_SECONDS = 10.0


@attrs.frozen(kw_only=True)
class Stats:
    """The engine after its latest step. Fields from `steps` on count up from its start."""

    running: int
    waiting: int
    arriving: int = 0
    """Submitted since that step, and so not yet among the waiting. These three count choices."""
    pages_total: int
    pages_used: int
    """Held by running requests or by the cache."""
    pages_evictable: int
    """Held by the cache alone."""
    snapshots_total: int
    snapshots_used: int
    """Cached snapshots, without the rolling ones of running requests."""
    states_total: int = 0
    """The slots for recurrent state, of which each running choice holds one. 0 if the model has no such state."""
    tiers: TierStats
    """The gauges and counters of the host cache and the store."""
    paused: bool = False
    adapters_loaded: int = 0
    running_adapters: tuple[str, ...] = ()
    waiting_adapters: tuple[str, ...] = ()
    """The names of the adapters that running and waiting choices use."""

    steps: int = 0
    failed_steps: int = 0
    prompt_tokens: int = 0
    """Of each choice that has started, reused tokens included."""
    generated_tokens: int = 0
    computed_tokens: int = 0
    """Tokens that went through the model."""
    drafts: int = 0
    """Times that a choice had draft tokens verified."""
    draft_tokens: int = 0
    """Those that were verified. They count among the computed tokens, accepted or not."""
    draft_tokens_accepted: int = 0
    preemptions: int = 0
    preempted_tokens: int = 0
    """Tokens that had to be computed again after a preemption."""
    prefill_cuts: int = 0
    shared_heads: int = 0
    """Times that a choice waited for another to compute their shared prefix."""
    pages_evicted: int = 0
    snapshots_evicted: int = 0
    snapshots_attempted: int = 0
    snapshots_refused: int = 0
    """Attempts that found every cached snapshot in use."""
    weight_updates: int = 0
    """Those that changed the fingerprint."""
    weight_updates_refused: int = 0
    restarts: int = 0
    """Choices that had begun, and silently began again under new weights."""
    adapter_swaps: int = 0
    """Times that an adapter was copied to the device."""
    encoded_images: int = 0
    """Runs of the vision tower."""
    encoder_cache_hits: int = 0
    """Times that a prefill needed an image, and took its embeddings from memory, the store or another's encoding."""
    reused: Mapping[str, int]
    """Prompt tokens by tier."""
    recomputed: Mapping[str, int]
    """Prompt tokens by reason."""
    finished: Mapping[str, int]
    """Choices by finish reason."""
    prefilled_twice: Mapping[str, int]
    """Tokens that had been computed before, here or elsewhere, by cause."""
    handoffs: Mapping[str, int]
    """Choices by the outcome of their handoff."""


class Counters:
    """The counters of `Stats`, as the engine's thread keeps them."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.reused = Counter(dict.fromkeys(TIERS, 0))
        self.recomputed = Counter(dict.fromkeys(REASONS, 0))
        self.finished = Counter({reason.value: 0 for reason in FinishReason})
        self.handoffs = Counter({outcome.value: 0 for outcome in Handoff})
        self._twice = Counter(dict.fromkeys(("preemption", *CAUSES.values()), 0))
        self._occurrences: Counter[str] = Counter()
        self._logged_at: dict[str, float] = {}

    def log_sampled(self, level: int, message: str) -> None:
        """Log the first occurrence of a message, then the tenth, the hundredth and so on."""
        self._occurrences[message] += 1
        times = self._occurrences[message]
        if str(times).rstrip("0") == "1":
            _log.log(level, "%s (%d so far)", message, times)

    def log_throttled(self, level: int, event: str, detail: str) -> None:
        """Log an event at most once in ten seconds, so that every burst of it shows in the log."""
        now = monotonic()
        if now - self._logged_at.get(event, -math.inf) >= _QUIET_SECONDS:
            self._logged_at[event] = now
            _log.log(level, "%s: %s", event, detail)

    def prefilled_twice(self, cause: str, tokens: int) -> None:
        if tokens > 0:
            self._twice[cause] += tokens
            amounts = f"{tokens} now, {self._twice[cause]} so far"
            self.log_throttled(logging.INFO, f"Tokens are prefilled twice, for the cause {cause}", amounts)

    def freeze(self, tiers: TierStats, **gauges: Any) -> Stats:
        gauges.update(self.counts)
        return Stats(
            tiers=tiers,
            **gauges,
            reused=dict(self.reused),
            recomputed=dict(self.recomputed),
            finished=dict(self.finished),
            prefilled_twice=dict(self._twice),
            handoffs=dict(self.handoffs),
        )
