"""What an RL trainer does to the simulation's engine: it pauses it, updates its weights, and loads adapters.

There are few weights and few adapters, so that they often come back, and more adapters than slots.
"""

import contextlib

import attrs

from fake_backend import FakeAdapter, FakeBackend
from samebits_engine import CheckpointError, Generated, Started
from simulated_traffic import InjectedError
from stepping import Stepper

_WEIGHTS = ("fake", "second", "third", "damaged")
_NAMES = ("a", "b", "c")
_ADAPTERS = ("w", "x", "y", "z")


class Trainer:
    """It keeps its own record of what is served, against which the engine's answers are checked."""

    def __init__(self, chance, stepper, prefiller):
        self._chance, self._stepper, self._prefiller = chance, stepper, prefiller
        self._weights, self._adapters = "fake", {}
        self._accepted_with, self._computed_under, self._heard = {}, {}, {}
        stepper.backend.before_load = self._sometimes_fail
        for name in chance.sample(_NAMES, chance.choice([0, 3, 3])):
            self._load(name)

    def submit(self, requests):
        """Most requests get an adapter, and those of one submission need not have the same."""
        names = [None, *self._adapters]
        usual = self._chance.choice(names)
        requests = [attrs.evolve(each, adapter=self._chance.choice([usual, usual, *names])) for each in requests]
        ticket = self._stepper.submit(*requests)
        self._accepted_with[ticket] = [self._adapters.get(each.adapter) for each in requests]
        self._heard[ticket] = 0
        return ticket

    def act(self):
        action, stepper = self._chance.random(), self._stepper
        if action < 0.025:
            self._update(self._chance.choice(_WEIGHTS))
        elif action < 0.05:
            stepper.pause(self._chance.choice(["keep", "keep", "wait", "abort"]))
        elif action < 0.07:
            self._load(self._chance.choice(_NAMES))
        elif action < 0.075 and self._adapters:
            del self._adapters[name := self._chance.choice(sorted(self._adapters))]
            stepper.control.unload_adapter(name)
        elif action < 0.2 and stepper.control.paused:
            stepper.control.resume()
        elif stepper.control.halted:
            before = stepper.stats
            stepper.step()
            assert (stepper.stats.steps, stepper.stats.computed_tokens) == (before.steps, before.computed_tokens)

    def end(self):
        self._stepper.control.resume()
        self._stepper.drain()
        self._note_weights()
        stats = self._stepper.stats
        assert (stats.waiting, stats.running_adapters, stats.waiting_adapters) == (0, (), ())

    def cold_run(self, ticket, info):
        """The answers of an engine that has only ever had the weights and adapters that this ticket is due."""
        backend = FakeBackend(**info, fingerprint=self._computed_under.get(ticket, "fake"))
        cold = Stepper(backend, prefix_cache=False, max_running=1, async_scheduling=False)
        cold.scheduler.audit = lambda: None
        requests = []
        for request, adapter in zip(ticket.requests, self._accepted_with[ticket], strict=True):
            requests.append(attrs.evolve(request, adapter=adapter))
            if adapter is not None:
                cold.control.load_adapter(adapter, FakeAdapter(adapter, 8), replace=True)
        return cold.run(*requests)

    def _note_weights(self):
        """All that a ticket has reported since the last update is of the present weights, and so must all before."""
        for ticket, heard in self._heard.items():
            if any(isinstance(event, Started | Generated) for event in ticket.events[heard:]):
                assert self._computed_under.setdefault(ticket, self._weights) == self._weights
            self._heard[ticket] = len(ticket.events)

    def _update(self, weights):
        cut_short = self._stepper.stats.finished["weights_updated"], self._stepper.stats.restarts
        with contextlib.suppress(CheckpointError):
            self._stepper.update(weights)
        self._note_weights()
        if weights in ("damaged", self._weights):
            assert cut_short == (self._stepper.stats.finished["weights_updated"], self._stepper.stats.restarts)
            return
        self._weights = weights
        if self._prefiller is not None and self._chance.random() < 0.8:
            self._prefiller.update(weights)

    def _load(self, name):
        adapter = self._chance.choice(_ADAPTERS)
        with contextlib.suppress(InjectedError):
            self._stepper.load(name, adapter)
            self._adapters[name] = adapter
        if self._prefiller is not None and self._chance.random() < 0.8:
            self._prefiller.load(name, adapter)

    def _sometimes_fail(self, adapter):
        if self._chance.random() < 0.02:
            raise InjectedError
