"""What the operator sees: one log line for each request, and the metrics.

A request's line holds none of its text, and no label's value is chosen by a client.
"""

import logging
import time
from collections.abc import Iterator, Mapping

import attrs
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from samebits_engine import CacheReport, Engine

from ._errors import ApiError
from ._reply import Reply

_log = logging.getLogger("samebits.requests")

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
}


class Monitor:
    def __init__(self, engine: Engine) -> None:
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
        if generation.first_output_at is not None:
            self._first_token.observe(generation.first_output_at - arrived)
            timing += f", first token at {generation.first_output_at - arrived:.2f} s"
        self._requests.labels(route, outcome).inc()
        self._duration.observe(seconds)
        prompt = f"prompt {reply.order.prompt_tokens} {_account(generation.cache_report)}"
        _log.info("%s %s: %s; output %d, %s; %s", route, reply.id, prompt, generation.output_tokens, ending, timing)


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
            family = CounterMetricFamily(f"samebits_{name}", meaning, labels=[label])
            for value, count in getattr(stats, field).items():
                family.add_metric([value], count)
            yield family


def _account(report: CacheReport | None) -> str:
    if report is None:
        return "not read"
    return f"= reused {_terms(report.reused)} + computed {_terms(report.recomputed)}, prefetch {report.prefetch}"


def _terms(counts: Mapping[str, int]) -> str:
    terms = ", ".join(f"{name} {count}" for name, count in counts.items() if count)
    return f"{sum(counts.values())} ({terms})" if terms else "0"


def _one_line(text: str) -> str:
    """A path or a field's name is a client's text: it must not forge a line or steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text[:300])
