"""A log line, a dashboard record and Prometheus metrics for each request.

A request's log line holds none of its text, and the only names in any metric's labels are those of the model and its
adapters, which their operator has chosen.
"""

import contextlib
import logging
import time
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from samebits_engine import CacheReport, Finished, FinishReason, Request

from .._errors import ApiError
from .._generation.generation import Generation
from .._generation.output_processor import StopReason
from .._generation.service import ModelService
from .activity import Activity, RequestRecord
from .causes import cause_of, cause_of_prefill, known_route
from .engine_metrics import EngineCollector
from .load import Load
from .timeline import Timeline
from .vllm_engine import VllmEngineCollector, vllm_labels
from .vllm_requests import Ending, VllmRequestMetrics

_log = logging.getLogger("samebits.requests")

_LOGGED_CHARACTERS = 300
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_VLLM_REASONS: dict[StopReason | None, str] = {
    **dict.fromkeys((StopReason.END_TURN, StopReason.TOOL_CALLS, StopReason.STOP_STRING), "stop"),
    **dict.fromkeys((StopReason.ABORTED, StopReason.WEIGHTS_UPDATED), "abort"),
    StopReason.LENGTH: "length",
}
_VLLM_PREFILL_REASONS = {FinishReason.STOP: "stop", FinishReason.LENGTH: "length", FinishReason.ERROR: "error"}


class RequestMonitor:
    def __init__(self, service: ModelService) -> None:
        self.activity, self.load = Activity(), Load()
        self._registry = registry = CollectorRegistry()
        registry.register(EngineCollector(service))
        labels = vllm_labels(service.name)
        registry.register(VllmEngineCollector(service.engine, self.load, labels))
        self._vllm = VllmRequestMetrics(labels, service.engine.context_limit)
        self._requests = Counter("samebits_requests", "Generating requests", ["route", "outcome"], registry=registry)
        self._refusals = Counter("samebits_refusals", "Requests refused at once", ["status"], registry=registry)
        self._restarts = Counter(
            "samebits_restarted_replies", "Times that a reply began again under new weights", registry=registry
        )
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
        return generate_latest(self._registry) + self._vllm.exposition(busy=self.load.requests > 0)

    def arrival(self) -> contextlib.AbstractContextManager[Timeline]:
        """Enter this as a generating request arrives. It counts towards the load until its reply has ended."""
        return self.load.counting(self._vllm.timeline())

    def refused(self, path: str, error: ApiError) -> None:
        self._refusals.labels(error.status).inc()
        self.activity.add_refusal(known_route(path), cause_of(error))
        _log.warning("%s refused with %d: %s", _one_line(path), error.status, _one_line(str(error)))

    def ended(
        self, route: str, reply_id: str, generation: Generation, timeline: Timeline, error: ApiError | None
    ) -> None:
        arrived = timeline.arrived_at
        seconds = time.monotonic() - arrived
        if error is not None:
            outcome, ending = "failed", f"failed: {_one_line(str(error))}"
        elif not generation.finished:
            outcome, ending = "cancelled", "cancelled by the client"
        else:
            reasons = {choice.stop_reason for choice in generation.choices}
            outcome = "interrupted" if reasons & {StopReason.ABORTED, StopReason.WEIGHTS_UPDATED} else "completed"
            ending = ", ".join(sorted(map(str, reasons)))
        if generation.restarts:
            self._restarts.inc(generation.restarts)
            ending += f", restarts under new weights: {generation.restarts}"
        timing = f"{seconds:.2f} s"
        first_token = None if generation.first_output_at is None else generation.first_output_at - arrived
        if first_token is not None:
            self._first_token.observe(first_token)
            timing += f", first token at {first_token:.2f} s"
        self._requests.labels(route, outcome).inc()
        self._duration.observe(seconds)
        report, prompts = generation.cache_report, generation.request.engine_requests
        unfinished, n = None if error is None else "error", generation.request.sampling.n
        endings = [
            Ending(_VLLM_REASONS.get(each.stop_reason, unfinished), len(each.tokens)) for each in generation.choices
        ]
        for index, request in enumerate(prompts):
            self._vllm.record(timeline, index, request, endings[index * n : (index + 1) * n])
        record = RequestRecord(
            route,
            outcome,
            report,
            seconds,
            id=reply_id,
            output_tokens=generation.output_tokens,
            first_token_seconds=first_token,
            cause=None if error is None else cause_of(error),
            prompts=len(prompts),
            choices=sum(prompt.sampling.n for prompt in prompts),
            priority=prompts[0].priority if prompts else 0,
            fingerprint=generation.fingerprint,
            restarts=generation.restarts,
        )
        self.activity.add_request(record)
        prompt = f"prompt {generation.request.prompt_tokens} {_cache_summary(report)}"
        _log.info("%s %s: %s; output %d, %s; %s", route, reply_id, prompt, generation.output_tokens, ending, timing)

    def prefilled(
        self, route: str, request: Request, report: CacheReport | None, finished: Finished | None, timeline: Timeline
    ) -> None:
        """Record a prefill for a decode server. `finished` is None if that server disconnected."""
        cause = None
        if finished is None:
            outcome, ending = "cancelled", "cancelled by the decode server"
        elif finished.error is not None or finished.published is None:
            outcome, ending = "failed", f"failed: {_one_line(finished.error or finished.reason)}"
            cause = cause_of_prefill(finished)
        else:
            outcome, ending = "completed", f"stored up to {finished.published.position}"
        self._requests.labels(route, outcome).inc()
        if finished is not None:
            self._vllm.record(timeline, 0, request, [Ending(_VLLM_PREFILL_REASONS.get(finished.reason, "abort"))])
        seconds = time.monotonic() - timeline.arrived_at
        self.activity.add_request(RequestRecord(route, outcome, report, seconds, cause=cause))
        _log.info("%s: prompt %s; %s; %.2f s", route, _cache_summary(report), ending, seconds)


def _cache_summary(report: CacheReport | None) -> str:
    if report is None:
        return "not read"
    outcomes = f"prefetch {report.prefetch}" + (f", handoff {report.handoff}" if report.handoff else "")
    if report.images:
        outcomes += f", images {report.images} (encoded {report.encoded_images})"
    if divergence := report.divergence:
        where = f" in {divergence.field}" if divergence.field not in (None, divergence.cause) else ""
        outcomes += f", diverged at {divergence.position} ({divergence.cause}{where})"
    return f"= reused {_terms(report.reused)} + computed {_terms(report.recomputed)}, {outcomes}"


def _terms(counts: Mapping[str, int]) -> str:
    terms = ", ".join(f"{name} {count}" for name, count in counts.items() if count)
    return f"{sum(counts.values())} ({terms})" if terms else "0"


def _one_line(text: str) -> str:
    """Paths and field names come from clients, so escape what could forge a log line or control a terminal."""
    cut = text[:_LOGGED_CHARACTERS] + ("..." if len(text) > _LOGGED_CHARACTERS else "")
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in cut)
