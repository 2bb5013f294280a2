"""Pauses the scheduler, and changes the weights and adapters under it. Like the scheduler, it has no thread.

While it is paused, new sequences are held here, so the scheduler has only those that came before the pause.

The back end tries an update first, with every sequence left as it is. Only if the fingerprint has then changed are
they taken out of the scheduler, and what they computed is cached under the weights that computed it. A job that has
reported nothing is queued again, in its old order and with its seeds, unless that has happened too often. Any other
ends: no job mixes two weights.
"""

import itertools
import logging
from collections import Counter, abc
from pathlib import Path
from typing import Any

import attrs

from .._api.events import FinishReason
from .._api.stats import Stats
from .._backend import Adapter, Backend
from .._checkpoint.files import CheckpointError
from .scheduler import Scheduler
from .sequence import Sequence
from .served import Served

_log = logging.getLogger(__package__)

PAUSE_MODES = ("keep", "wait", "abort")


class Control:
    def __init__(self, scheduler: Scheduler, backend: Backend) -> None:
        self._scheduler, self._backend = scheduler, backend
        self.paused = False
        self._draining = False
        """It is paused, but goes on until the scheduler's sequences have ended."""
        self._held: dict[Sequence, None] = {}
        self._counts = Counter[str]()

    @property
    def served(self) -> Served:
        return self._scheduler.served

    @property
    def halted(self) -> bool:
        """Whether a pause has taken effect: nothing is computed until `resume`."""
        return self.paused and not self._draining

    @property
    def busy(self) -> bool:
        return self._scheduler.transferring if self.halted else self._scheduler.busy

    @property
    def runnable(self) -> bool:
        return not self.halted and self._scheduler.runnable

    def add(self, seqs: abc.Sequence[Sequence]) -> None:
        for seq in seqs:
            self._scheduler.reporter.accept(seq)
        if self.paused:
            self._held.update(dict.fromkeys(seqs))
        else:
            self._scheduler.add(seqs)

    def finish(self, seqs: abc.Iterable[Sequence], reason: FinishReason) -> None:
        for seq in seqs:
            if seq in self._held:
                del self._held[seq]
                self._scheduler.reporter.end(seq, reason)
            else:
                self._scheduler.finish(seq, reason)

    def step(self) -> None:
        """Compute a batch if there is one to compute, and else only advance the transfers."""
        if self.halted or not self._scheduler.busy:
            self._scheduler.poll()
        else:
            self._scheduler.step()
        if self._draining and not self._scheduler.has_requests:
            self._scheduler.settle()
            self._draining = False

    def pause(self, mode: str) -> None:
        """`keep` does not cut short a `wait` that is under way, whose caller was promised that all would finish."""
        self.paused = True
        self._scheduler.settle()
        if mode == "abort":
            self.finish([*self._scheduler.sequences(), *self._held], FinishReason.ABORTED)
        self._draining = (self._draining or mode == "wait") and self._scheduler.has_requests

    def resume(self) -> None:
        held, self._held = self._held, {}
        self.paused = self._draining = False
        self._queue(held)

    def update_weights(self, weights: Path | abc.Mapping[str, Any]) -> str:
        """After any exception but `CheckpointError`, the weights are lost and no step may run."""
        self._scheduler.settle()
        try:
            self._backend.update_weights(weights)
        except CheckpointError:
            self._counts["weight_updates_refused"] += 1
            raise
        info = self._backend.info
        changed = (info.fingerprint, info.vision) != (self.served.info.fingerprint, self.served.info.vision)
        self._scheduler.serve(attrs.evolve(self.served, info=info))
        if changed:
            self._queue(self._leave_old_weights())
        return info.fingerprint

    def load_adapter(self, name: str, adapter: Adapter, *, replace: bool) -> str:
        """It goes to an idle slot at once, if there is one, so that a lack of memory fails this call and no request."""
        self.served.check_name(name, replace=replace)
        served = self.served.with_adapter(name, adapter)
        self._scheduler.settle()
        self._scheduler.adapter_slots.preload(served.adapter(name))
        self._scheduler.serve(served)
        return served.info.fingerprint_with(adapter)

    def unload_adapter(self, name: str) -> None:
        """The sequences that were accepted with it keep it alive."""
        self._scheduler.settle()
        self._scheduler.serve(self.served.without_adapter(name))

    def stats(self) -> Stats:
        fields: dict[str, Any] = {"paused": self.paused, "adapters_loaded": len(self.served.adapters), **self._counts}
        if accepted := self._scheduler.reporter.open_by_adapter:
            running = Counter(str(seq.request.adapter) for seq in self._scheduler.adapter_slots.users())
            fields["running_adapters"] = tuple(sorted(running))
            fields["waiting_adapters"] = tuple(sorted(accepted - running))
        return self._scheduler.stats(held=len(self._held), **fields)

    def _leave_old_weights(self) -> list[Sequence]:
        """Empty the scheduler, and return the sequences that are to start again."""
        seqs = self._scheduler.sequences()
        for submission in {seq.submission for seq in seqs if seq.submission.started or seq.report is not None}:
            submission.setbacks += 1
        ended = [seq for seq in seqs if seq.submission.started or not seq.submission.restartable]
        self.finish(ended, FinishReason.WEIGHTS_UPDATED)
        again = self._scheduler.sequences()
        self._counts.update(weight_updates=1, restarts=sum(seq.report is not None for seq in again))
        for seq in again:
            self._scheduler.withdraw(seq)
        for seq in again:  # Not earlier: the choices of a request share their scores, which `withdraw` caches.
            seq.forget_progress()
        _log.info("The weights have changed: %d choices end, and %d start again", len(ended), len(again))
        return again

    def _queue(self, seqs: abc.Iterable[Sequence]) -> None:
        for _, together in itertools.groupby(seqs, key=lambda seq: seq.submission):
            self._scheduler.add(together)
