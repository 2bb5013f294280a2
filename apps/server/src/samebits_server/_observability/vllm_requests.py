"""vLLM's metrics of single requests: their latencies, sizes and finish reasons, with its names, labels and buckets.

As in vLLM, each choice of each prompt is a request, and one that its client has cancelled is not recorded at its end.
"""

import math
import time
from collections.abc import Sequence

import attrs
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from samebits_engine import Request

from .timeline import ChoiceTimes, Timeline

_FINISH_REASONS = ("stop", "length", "abort", "error")
_REUSED_SECONDS = 1.0

_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160)
_PER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_PHASE = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_HISTOGRAMS: dict[str, tuple[str, Sequence[float] | None]] = {
    "time_to_first_token_seconds": ("From arrival to the first token", (*_FIRST_TOKEN, 640, 2560)),
    "inter_token_latency_seconds": ("From each step that gave a choice tokens to the next", _PER_TOKEN),
    "request_time_per_output_token_seconds": ("A choice's mean time for each token after its first", _PER_TOKEN),
    "e2e_request_latency_seconds": ("From arrival to the end of the choice", _PHASE),
    "request_queue_time_seconds": ("From reaching the engine to first running", _PHASE),
    "request_prefill_time_seconds": ("From first running to the first token", _PHASE),
    "request_decode_time_seconds": ("From the first token to the last", _PHASE),
    "request_inference_time_seconds": ("From first running to the last token", _PHASE),
    "request_prompt_tokens": ("The length of a choice's prompt", None),
    "request_prefill_kv_computed_tokens": ("The tokens of a choice's prompt that were not reused", None),
    "request_generation_tokens": ("The length of a choice's output", None),
    "request_max_num_generation_tokens": ("The longest output among the choices of a prompt", None),
    "request_params_max_tokens": ("A choice's output limit, within the context", None),
    "request_params_n": ("The number of choices of a prompt", (1, 2, 5, 10, 20)),
}
"""Those without buckets count tokens, and get 1, 2, 5, 10 and so on, up to the context."""


@attrs.frozen
class Ending:
    """How a choice has ended."""

    reason: str | None
    """One of `_FINISH_REASONS`, or None if its client has left before."""
    tokens: int = 0


class VllmRequestMetrics:
    def __init__(self, labels: dict[str, str], context: int) -> None:
        self._context = context
        self._registry = registry = CollectorRegistry()
        self._text, self._written_at = b"", -math.inf
        sizes = [size for power in range(10) for digit in (1, 2, 5) if (size := digit * 10**power) <= context]
        self._observe = {
            name: Histogram(f"vllm:{name}", meaning, labels, buckets=buckets or sizes, registry=registry)
            .labels(**labels)
            .observe
            for name, (meaning, buckets) in _HISTOGRAMS.items()
        }
        ended = Counter(
            "vllm:request_success", "Choices that have ended", [*labels, "finished_reason"], registry=registry
        )
        self._ended = {reason: ended.labels(**labels, finished_reason=reason) for reason in _FINISH_REASONS}

    def exposition(self, *, busy: bool) -> bytes:
        """A gateway scrapes many times a second for the gauges, and these buckets are most of a scrape's work.

        That work holds the GIL, which the engine's thread needs, so a busy server does it only once a second.
        """
        if not busy or time.monotonic() - self._written_at >= _REUSED_SECONDS:
            self._text, self._written_at = generate_latest(self._registry), time.monotonic()
        return self._text

    def timeline(self) -> Timeline:
        """For a request that arrives now. Its tokens are recorded as they come."""
        return Timeline(self._observe["time_to_first_token_seconds"], self._observe["inter_token_latency_seconds"])

    def record(self, timeline: Timeline, index: int, request: Request, endings: Sequence[Ending]) -> None:
        """`request` is the one with this index in the timeline, and `endings` has each of its choices."""
        for choice, ending in enumerate(endings):
            if ending.reason is not None:
                self._ended[ending.reason].inc()
                if times := timeline.choices.get((index, choice)):
                    self._record_times(timeline, times)
                    self._record_sizes(request, times, ending)
        if all(ending.reason for ending in endings):
            self._observe["request_params_n"](len(endings))
            self._observe["request_max_num_generation_tokens"](max(ending.tokens for ending in endings))

    def _record_times(self, timeline: Timeline, times: ChoiceTimes) -> None:
        """A choice that has met a stop string may not have ended in the engine yet."""
        admitted_at, decode = times.started.admitted_at, times.last_token_at - times.first_token_at
        self._observe["e2e_request_latency_seconds"]((times.ended_at or time.monotonic()) - timeline.arrived_at)
        self._observe["request_queue_time_seconds"](admitted_at - (timeline.submitted_at or admitted_at))
        self._observe["request_prefill_time_seconds"](times.first_token_at - admitted_at)
        self._observe["request_decode_time_seconds"](decode)
        self._observe["request_inference_time_seconds"](times.last_token_at - admitted_at)
        self._observe["request_time_per_output_token_seconds"](decode / max(times.tokens - 1, 1))

    def _record_sizes(self, request: Request, times: ChoiceTimes, ending: Ending) -> None:
        prompt, limit = len(request.prompt), request.sampling.max_tokens
        self._observe["request_prompt_tokens"](prompt)
        self._observe["request_prefill_kv_computed_tokens"](prompt - times.started.cache_report.cached_tokens)
        self._observe["request_generation_tokens"](ending.tokens)
        if limit != 0:
            self._observe["request_params_max_tokens"](min(limit or self._context, self._context - prompt))
