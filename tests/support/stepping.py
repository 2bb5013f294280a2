"""The scheduler without its thread, so that a test decides what arrives before which step."""

import random
import time
from pathlib import Path

from samebits_engine import EngineOptions, Finished, FinishReason, Request, Sampling
from samebits_engine._api.completion import gather
from samebits_engine._config import resolve_config
from samebits_engine._scheduler.control import Control
from samebits_engine._scheduler.scheduler import Scheduler
from samebits_engine._scheduler.sequence import make_sequences


def text(seed, length):
    """Token ids that any test model has, none of them an end token. Different seeds differ in the first."""
    chance = random.Random(seed)
    return [10 + seed % 90, *(chance.randrange(10, 100) for _ in range(length - 1))]


def request(prompt, max_tokens=4, *, sampling=None, **fields):
    """A greedy request that runs to `max_tokens`."""
    settings = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "seed": 0} | (sampling or {})
    return Request(prompt, Sampling(**settings), **fields)


def bits(completions):
    """All of an answer that must not depend on how it was computed."""
    return [(each.tokens, each.prompt_scores, each.finish_reason) for each in completions]


def account(completion):
    """The non-zero entries of a cache report."""
    report = completion.cache_report
    return {name: count for name, count in {**report.reused, **report.recomputed}.items() if count}


class Ticket:
    """Requests that arrived together, and their events so far."""

    def __init__(self, choices):
        self.choices = choices
        self.events = []
        self.ended = 0

    @property
    def requests(self):
        return [choice.request for choice in self.choices if choice.index == 0]

    @property
    def completions(self):
        return gather(self.events)

    @property
    def finished(self):
        return self.ended == len(self.choices)


class Stepper:
    """Audits every ledger after each step. Keyword arguments are engine options."""

    def __init__(self, backend, patience=None, **options):
        self.backend = backend
        self.config = resolve_config(backend.info, EngineOptions(**options), backend.free_bytes())
        backend.allocate(self.config.pools)
        self.scheduler = Scheduler(backend, self.config, patience)
        self.control = Control(self.scheduler, backend)
        self._tickets = {}

    @property
    def stats(self):
        return self.control.stats()

    def submit(self, *requests):
        ticket = Ticket(make_sequences(requests, self.config, self.control.served))
        self._tickets |= dict.fromkeys(ticket.choices, ticket)
        self.control.add(ticket.choices)
        return ticket

    def cancel(self, ticket):
        self.control.finish(ticket.choices, FinishReason.CANCELLED)
        self.collect()

    def pause(self, mode="keep"):
        self.control.pause(mode)
        self.collect()

    def update(self, weights):
        try:
            return self.control.update_weights(Path(weights))
        finally:
            self.collect()

    def load(self, name, source):
        try:
            return self.control.load_adapter(name, self.backend.read_adapter(Path(source)), replace=True)
        finally:
            self.collect()

    def step(self, times=1):
        for _ in range(times):
            self.control.step()
            self.collect()

    def drain(self):
        """Each step must compute or finish something, but for those that fill a pipeline or wait for the tiers."""
        deadline = time.monotonic() + 30
        while self.control.busy:
            before = self._progress()
            self.step()
            if self._progress() == before:
                assert self.config.tiered, "stalled"
                assert time.monotonic() < deadline, "stalled"
                time.sleep(0.0001)

    def flush(self):
        self.scheduler.flush()
        self.drain()

    def run(self, *requests):
        ticket = self.submit(*requests)
        self.drain()
        return ticket.completions

    def one(self, request):
        (completion,) = self.run(request)
        return completion

    def collect(self):
        self.scheduler.audit()
        for choice, event in self.scheduler.take_events():
            self._tickets[choice].events.append(event)
            self._tickets[choice].ended += isinstance(event, Finished)

    def _progress(self):
        counters = self.scheduler._counters
        return counters.counts["steps"], counters.counts["computed_tokens"], counters.finished.total()
