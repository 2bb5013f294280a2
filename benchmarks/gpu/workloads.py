"""Requests whose steps are timed as a client of the engine sees them."""

import itertools
import statistics
import threading
import time

import attrs
from engines import GREEDY, ask, prompt

from samebits_engine import Finished, Generated


@attrs.frozen
class Workload:
    name: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    sampling: dict = GREEDY
    target: float | None = None
    """For the ratio of its time to the floor."""

    @property
    def decodes(self):
        return self.output_tokens > 1


@attrs.frozen
class Run:
    """The steps that count: those in which all requests decoded, or else the whole prefill."""

    stamps: list[int]
    """The borders of the steps, in nanoseconds on the clock that the profiler uses too."""
    kv_tokens: float
    """The mean sum of the requests' lengths."""

    @property
    def milliseconds(self):
        return statistics.median(end - start for start, end in itertools.pairwise(self.stamps)) / 1e6


def run(engine, model, workload):
    """On new prompts. Returns None if the requests never ran all at once."""
    prompts = [prompt(model, workload.prompt_tokens) for _ in range(workload.requests)]
    requests = [ask(each, workload.output_tokens, workload.sampling) for each in prompts]
    arrivals, unfinished, done = [], {*range(len(requests))}, threading.Event()

    def listen(events):
        arrivals.append((time.time_ns(), events))
        unfinished.difference_update(event.request for event in events if isinstance(event, Finished))
        if not unfinished:
            done.set()

    engine.flush_cache()
    began = time.time_ns()
    engine.submit(requests, listen)
    done.wait()

    stamps, lengths, length = [], [], workload.requests * workload.prompt_tokens
    for stamp, events in arrivals:
        if errors := [event.error for event in events if isinstance(event, Finished) and event.error]:
            raise RuntimeError(f"a request failed: {errors[0]}")
        generated = [event.request for event in events if isinstance(event, Generated)]
        length += len(generated)
        if len({*generated}) == len(requests):
            stamps.append(stamp)
            lengths.append(length)
    if not workload.decodes:
        return Run([began, stamps[0]], length)
    return Run(stamps, statistics.mean(lengths)) if len(stamps) > 1 else None
