"""What the operator sees: one log line for each request, and the metrics.

A request's line holds none of its text, and no label's value is chosen by a client.
"""

import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping

import attrs
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from samebits_engine import CacheReport, Engine, Finished, Handoff, Stats

from ._errors import ApiError
from ._reply import Reply

_log = logging.getLogger("samebits.requests")

_RECENT_REQUESTS = 100
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_GAUGES = {
    "running": "Choices that are being computed",
    "waiting": "Choices that wait for room",
    "pages_total": "The size of the KV pool, in pages",
    "pages_used": "KV pages held by running requests or by the cache",
    "pages_evictable": "KV pages that only the cache holds",
    "snapshots_total": "The size of the snapshot pool",
    "snapshots_used": "Snapshot slots in use",
}
_COUNTERS = {
    "steps": "Steps of the engine",
    "failed_steps": "Steps that raised an error",
    "prompt_tokens": "Tokens of prompts, reused or not",
    "generated_tokens": "Tokens generated",
    "computed_tokens": "Rows run through the model",
    "draft_tokens": "Draft tokens that were verified",
    "draft_tokens_accepted": "Draft tokens that were the token sampled in their place",
    "preemptions": "Choices that gave up their room and were queued again",
    "preempted_tokens": "Tokens computed again after a preemption",
    "prefill_cuts": "Times that a prefill was cut and continued in a later step",
    "shared_heads": "Times that a request waited for another to compute their common head",
    "pages_evicted": "KV pages evicted from the cache",
    "snapshots_evicted": "Snapshots evicted from the cache",
    "snapshots_attempted": "Snapshots that were wanted",
    "snapshots_refused": "Snapshots that were wanted and found no slot",
}
_LABELLED_COUNTERS = {
    "reused": ("reused_tokens", "tier", "Prompt tokens reused"),
    "recomputed": ("recomputed_tokens", "reason", "Prompt tokens computed"),
    "finished": ("finished_choices", "reason", "Choices that the engine has finished"),
    "prefilled_twice": ("prefilled_twice_tokens", "cause", "Tokens prefilled although they had been computed before"),
}
_TIER_GAUGES = {
    "host_used": ("host_cache_used_bytes", "KV and snapshots in the host tier"),
    "host_capacity": ("host_cache_capacity_bytes", "The budget of the host tier"),
    "staging_used": ("staging_used_bytes", "Blocks on their way to or from the store"),
    "staging_capacity": ("staging_capacity_bytes", "The size of the staging area"),
    "store_used": ("store_used_bytes", "What the store held at this server's latest write"),
    "store_capacity": ("store_capacity_bytes", "The size of the store"),
    "unwritten_blocks": ("unwritten_blocks", "Blocks that have yet to be written to the store"),
}
_TIER_COUNTERS = {
    "host_evictions": ("host_cache_evicted_blocks", "Blocks evicted from the host tier"),
    "read_bytes": ("store_read_bytes", "Bytes read from the store and verified"),
    "written_bytes": ("store_written_bytes", "Bytes written to the store"),
}


@attrs.frozen
class Record:
    """A request that has ended, as the page shows it. Its line in the log has the same numbers."""

    route: str
    outcome: str
    cache_report: CacheReport | None
    seconds: float
    id: str | None = None
    output_tokens: int = 0
    first_token_seconds: float | None = None
    ended_at: float = attrs.field(factory=time.time)


class Monitor:
    def __init__(self, engine: Engine) -> None:
        self.recent: deque[Record] = deque(maxlen=_RECENT_REQUESTS)
        """Used on the event loop alone."""
        self._registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))
        self._requests = Counter("samebits_requests", "Generating requests", ["route", "outcome"], registry=registry)
        self._refusals = Counter("samebits_refusals", "Requests refused at once", ["status"], registry=registry)
        self._first_token = Histogram(
            "samebits_time_to_first_token_seconds",
            "From arrival to the first token",
            buckets=_SECONDS,
            registry=registry,
        )
        self._duration = Histogram(
            "samebits_request_seconds", "From arrival to the end of the reply", buckets=_SECONDS, registry=registry
        )

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def refused(self, path: str, error: ApiError) -> None:
        self._refusals.labels(error.status).inc()
        _log.warning("%s refused with %d: %s", _one_line(path), error.status, _one_line(str(error)))

    def ended(self, route: str, reply: Reply, arrived: float, error: ApiError | None) -> None:
        generation, seconds = reply.generation, time.monotonic() - arrived
        if error is not None:
            outcome, ending = "failed", f"failed: {_one_line(str(error))}"
        elif not generation.finished:
            outcome, ending = "cancelled", "cancelled by the client"
        else:
            outcome, ending = "completed", ", ".join(sorted({str(choice.ending) for choice in generation.choices}))
        timing = f"{seconds:.2f} s"
        first_token = None if generation.first_output_at is None else generation.first_output_at - arrived
        if first_token is not None:
            self._first_token.observe(first_token)
            timing += f", first token at {first_token:.2f} s"
        self._requests.labels(route, outcome).inc()
        self._duration.observe(seconds)
        report = generation.cache_report
        self.recent.append(Record(route, outcome, report, seconds, reply.id, generation.output_tokens, first_token))
        prompt = f"prompt {reply.order.prompt_tokens} {_account(report)}"
        _log.info("%s %s: %s; output %d, %s; %s", route, reply.id, prompt, generation.output_tokens, ending, timing)

    def prefilled(self, route: str, report: CacheReport | None, finished: Finished | None, arrived: float) -> None:
        """A prefill for a decode server has ended; with no `finished`, because that server hung up."""
        if finished is None:
            outcome, ending = "cancelled", "cancelled by the decode server"
        elif finished.error is not None or finished.published is None:
            outcome, ending = "failed", f"failed: {_one_line(str(finished.error))}"
        else:
            outcome, ending = "completed", f"stored up to {finished.published.position}"
        self._requests.labels(route, outcome).inc()
        seconds = time.monotonic() - arrived
        self.recent.append(Record(route, outcome, report, seconds))
        _log.info("%s: prompt %s; %s; %.2f s", route, _account(report), ending, seconds)


@attrs.frozen
class _EngineCollector(Collector):
    engine: Engine

    def collect(self) -> Iterator[Metric]:
        stats = self.engine.stats()
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"samebits_{name.replace('_total', '_capacity')}", meaning, getattr(stats, name))
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"samebits_{name}", meaning, getattr(stats, name))
        for field, (name, label, meaning) in _LABELLED_COUNTERS.items():
            yield _labelled(name, label, meaning, getattr(stats, field))
        yield from _tier_metrics(stats)


def _tier_metrics(stats: Stats) -> Iterator[Metric]:
    """A size that was never observed is left out."""
    for family, table in ((GaugeMetricFamily, _TIER_GAUGES), (CounterMetricFamily, _TIER_COUNTERS)):
        for field, (name, meaning) in table.items():
            if (value := getattr(stats.tiers, field)) is not None:
                yield family(f"samebits_{name}", meaning, value)
    yield _labelled("prefetches", "outcome", "Searches of the tiers below the device", stats.tiers.prefetches)
    yield _labelled("store_writes", "outcome", "Blocks that were to be written to the store", stats.tiers.writes)
    local = dict(stats.handoffs)
    yield CounterMetricFamily("samebits_handoffs", "Prompts prefilled elsewhere", local.pop(Handoff.COMPLETE))
    yield _labelled("local_prefills", "reason", "Prompts that a decode server computed itself", local)


def _labelled(name: str, label: str, meaning: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"samebits_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _account(report: CacheReport | None) -> str:
    if report is None:
        return "not read"
    gates = f"prefetch {report.prefetch}" + (f", handoff {report.handoff}" if report.handoff else "")
    return f"= reused {_terms(report.reused)} + computed {_terms(report.recomputed)}, {gates}"


def _terms(counts: Mapping[str, int]) -> str:
    terms = ", ".join(f"{name} {count}" for name, count in counts.items() if count)
    return f"{sum(counts.values())} ({terms})" if terms else "0"


def _one_line(text: str) -> str:
    """A path or a field's name is a client's text: it must not forge a line or steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text[:300])
