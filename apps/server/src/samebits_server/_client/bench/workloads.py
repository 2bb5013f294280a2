"""Prefill and decode, timed at the client. Prompts are fresh random token ids, so no cache can help."""

import itertools
import math
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import attrs

from ..api_client import ApiClient, RefusedError

Figures = dict[str, float]
"""Keyed by a label that ends with the unit."""

_IDS = range(40, 250)  # In every vocabulary, and never a control token.
_SHORT_PROMPT = 100
_DECODED = 96
_PACED_STREAMS, _PACED_PROMPT = 4, 4096


@attrs.frozen
class _Timing:
    sent: float
    arrivals: list[float]
    """The arrival times of the events that carry output. A server may put several tokens in one."""
    tokens: int

    def rate_between(self, start: float, end: float) -> float:
        inside = [arrival for arrival in self.arrivals if start <= arrival <= end]
        if len(inside) < 2 or inside[0] == inside[-1]:
            raise RefusedError("the server did not stream its answers side by side, so no rate can be taken")
        return (len(inside) - 1) * self.tokens / len(self.arrivals) / (inside[-1] - inside[0])


def _generate(
    server: ApiClient, prompt_tokens: int, tokens: int, keep_reading: Callable[[], bool] = lambda: True
) -> _Timing:
    prompt, sent, arrivals, generated = random.choices(_IDS, k=prompt_tokens), time.perf_counter(), [], tokens
    for arrival, event in server.stream(
        "/v1/completions", prompt=prompt, max_tokens=tokens, temperature=0, ignore_eos=True
    ):
        generated = (event.get("usage") or {}).get("completion_tokens", generated)
        # Some servers send the finish reason in a separate event, which holds no token.
        if any(choice.get("text") or not choice.get("finish_reason") for choice in event.get("choices") or ()):
            arrivals.append(arrival)
        if not keep_reading():
            break
    if generated != tokens:
        raise RefusedError(f"the server gave {generated} tokens instead of {tokens}: is ignore_eos unsupported?")
    return _Timing(sent, arrivals or [time.perf_counter()], tokens)


def _prefill_figure(timing: _Timing, tokens: int) -> Figures:
    return {f"Prefill of {tokens:,} tokens (tokens/s)": tokens / (timing.arrivals[0] - timing.sent)}


def prefill(server: ApiClient, tokens: int) -> Figures:
    return _prefill_figure(_generate(server, tokens, 1), tokens)


def decode(server: ApiClient, streams: int) -> Figures:
    """Counts only the time during which every stream is decoding."""
    with ThreadPoolExecutor(streams) as pool:
        timings = list(pool.map(lambda _: _generate(server, _SHORT_PROMPT, _DECODED), range(streams)))
    start, end = max(timing.arrivals[0] for timing in timings), min(timing.arrivals[-1] for timing in timings)
    label = f"Decode at {_SHORT_PROMPT} tokens" if streams == 1 else f"Decode, {streams} at once"
    return {f"{label} (tokens/s)": sum(timing.rate_between(start, end) for timing in timings)}


def long_context(server: ApiClient, tokens: int) -> Figures:
    timing = _generate(server, tokens, _DECODED)
    return _prefill_figure(timing, tokens) | {
        f"Decode at {tokens:,} tokens (tokens/s)": timing.rate_between(0, math.inf)
    }


def pace(server: ApiClient) -> Figures:
    """The inter-token latency of running streams during the prefill of a long prompt."""
    running, done = [threading.Event() for _ in range(_PACED_STREAMS)], threading.Event()

    def stream(started: threading.Event) -> _Timing:
        def keep_reading() -> bool:
            started.set()
            return not done.is_set()

        try:
            return _generate(server, _SHORT_PROMPT, _PACED_PROMPT, keep_reading)
        finally:
            started.set()

    with ThreadPoolExecutor(_PACED_STREAMS) as pool:
        streams = pool.map(stream, running)
        try:
            for started in running:
                started.wait()
            long = _generate(server, _PACED_PROMPT, 1)
        finally:
            done.set()
        pairs = [pair for timing in streams for pair in itertools.pairwise(timing.arrivals)]
    gaps = sorted(later - earlier for earlier, later in pairs if later > long.sent and earlier < long.arrivals[0])
    if not gaps:
        raise RefusedError("no stream was running while the long prompt was read")
    return {
        f"Gap between tokens beside a {_PACED_PROMPT:,}-token prefill, p99 (ms)": 1000
        * gaps[math.ceil(0.99 * len(gaps)) - 1],
        "That prefill (tokens/s)": _PACED_PROMPT / (long.arrivals[0] - long.sent),
    }
