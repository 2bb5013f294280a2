"""The engine's thread, which runs the scheduler in a loop.

Other threads reach the scheduler only through commands, which run in order between steps. Every accepted sequence gets
its `Finished` event, even if the engine is closed or its thread dies or hangs, so no caller waits for ever. The same
holds for a call that waits for its command: it is answered after the events that the command caused were delivered.
"""

import atexit
import contextlib
import logging
import os
import threading
import weakref
from collections import abc, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import attrs

from samebits_hicache import Write

from .._api.errors import UnknownAdapterError
from .._api.events import ErrorKind, Event, Finished, FinishReason
from .._api.handoff import Prefiller
from .._api.stats import Stats
from .._backend import Adapter, Backend
from .._checkpoint.files import CheckpointError
from .._config import EngineConfig
from .commands import CommandQueue
from .control import Control
from .recovery import Prober, Watchdog
from .scheduler import Scheduler
from .sequence import Sequence, fresh_copies
from .served import Served

_log = logging.getLogger(__package__)

T = TypeVar("T")
Listener = Callable[[abc.Sequence[Event]], None]

_SECONDS_TO_CLOSE_AT_EXIT = 30
_POLL_SECONDS = 0.002
_IDLE_POLL_SECONDS = 0.25
"""An idle engine still retries writes, checks its store, and probes itself while it is unhealthy."""


class Job:
    """The requests of one call of `Engine.submit`."""

    def __init__(self, core: "EngineCore", seqs: abc.Sequence[Sequence], listener: Listener) -> None:
        self._core = core
        self._choices = seqs
        self._listener: Listener | None = listener

    def cancel(self, request: int | None = None, choice: int | None = None) -> None:
        """End the choices with these indices before the next step; None stands for all. Safe from any thread."""
        self._core.cancel(
            [each for each in self._choices if request in (None, each.request_index) and choice in (None, each.index)]
        )

    @property
    def restartable(self) -> bool:
        """False once new weights have undone its work more than 8 times, over all of its resubmissions."""
        return all(each.submission.restartable for each in self._choices[:1])

    def resubmit(self, listener: Listener) -> "Job":
        """Submit the same requests again, as after `FinishReason.WEIGHTS_UPDATED`. This job is left as it is.

        They keep the seeds that they drew and the adapters that they were accepted with, even unloaded ones.
        """
        return self._core.submit(fresh_copies(self._choices), listener)

    def _deliver(self, events: abc.Sequence[Event]) -> None:
        if self._listener is None:
            return
        try:
            self._listener(events)
        except BaseException:
            _log.exception("A listener failed; its requests are cancelled")
            self._listener = None
            self.cancel()


@attrs.frozen
class _Answer:
    future: Future[Any]
    result: Any = None
    error: Exception | None = None


class EngineCore:
    def __init__(self, backend: Backend, config: EngineConfig) -> None:
        self._backend = backend
        self._scheduler = Scheduler(backend, config)
        self._control = Control(self._scheduler, backend)
        self._has_store = config.options.store is not None
        self._prober = Prober(self._scheduler, config)
        self._submitted = self._added = 0
        """How many sequences callers have submitted, and how many of them the engine's thread has taken over."""
        self._refresh_stats()
        self._commands = CommandQueue()
        self._jobs: dict[Sequence, Job] = {}
        """The sequences that have not finished."""
        self._flushes: list[Future[Write]] = []
        self._calls: set[Future[Any]] = set()
        """The other calls that wait for the engine's thread."""
        self._answers: list[_Answer] = []
        self._pausing: list[Future[None]] = []
        self.failure: Future[str] = Future()
        self._open = True
        self._lock = threading.Lock()
        """Makes sure that nothing joins `_jobs`, `_flushes` or `_calls` once `_open` is false."""
        self._ended = threading.Event()
        """Set when the thread has released the back end, or has been given up as hung."""
        self._watchdog = Watchdog(self._give_up)
        self._thread = threading.Thread(target=self._run, name="samebits-engine", daemon=True)
        self._thread.start()
        _cores.add(self)

    @property
    def healthy(self) -> bool:
        return self._open and not self._watchdog.overdue and not self._prober.failing

    @property
    def served(self) -> Served:
        return self._control.served

    @property
    def paused(self) -> bool:
        return self._control.paused

    @property
    def stats(self) -> Stats:
        stats, added = self._latest
        return attrs.evolve(stats, arriving=self._submitted - added)

    def submit(self, seqs: abc.Sequence[Sequence], listener: Listener) -> Job:
        def add() -> None:
            self._added += len(seqs)
            self._control.add(seqs)

        job = Job(self, seqs, listener)
        with self._lock:
            self._require_open()
            self._jobs.update(dict.fromkeys(seqs, job))
            self._submitted += len(seqs)
            self._commands.put(add)
        return job

    def cancel(self, seqs: abc.Sequence[Sequence]) -> None:
        self._commands.put(lambda: self._control.finish(seqs, FinishReason.CANCELLED))

    def pause(self, mode: str) -> None:
        def command(done: Future[None]) -> None:
            self._control.pause(mode)
            self._pausing.append(done)

        self._wait_for(command)

    def resume(self) -> None:
        def resume() -> None:
            self._answer_pauses()
            self._control.resume()

        self._call(resume)

    def update_weights(self, weights: Path | abc.Mapping[str, Any]) -> str:
        def update() -> str:
            with self._watchdog.updating():
                return self._control.update_weights(weights)

        return self._call(update, refusals=CheckpointError)

    def load_adapter(self, name: str, adapter: Adapter, *, replace: bool) -> str:
        def load() -> str:
            return self._control.load_adapter(name, adapter, replace=replace)

        return self._call(load, refusals=Exception)

    def unload_adapter(self, name: str) -> None:
        self._call(lambda: self._control.unload_adapter(name), refusals=UnknownAdapterError)

    def use_prefiller(self, prefiller: Prefiller, threshold: int) -> None:
        self._commands.put(lambda: self._scheduler.prefetcher.use_prefiller(prefiller, threshold))

    def flush(self) -> Write:
        self.refuse_own_thread("flush_cache")
        done: Future[Write] = Future()

        def flushed(outcome: Write) -> None:
            self._refresh_stats()
            self._answer_flushes(outcome, only=done)

        with self._lock:
            self._require_open()
            self._flushes.append(done)
            self._commands.put(lambda: self._scheduler.flush(flushed))
        return done.result()

    def stop(self, error: Exception) -> None:
        """Stop the engine after a failure from which the back end cannot recover."""

        def command() -> None:
            raise error

        self._commands.put(command)

    def close(self, timeout: float | None = None) -> None:
        with self._lock:
            self._open = False
        self._commands.put(lambda: None)
        if self._is_own_thread():
            return
        if self._ended.wait(timeout) and not self._watchdog.gave_up:
            self._thread.join()

    def refuse_own_thread(self, call: str) -> None:
        if self._is_own_thread():
            raise RuntimeError(f"{call} waits for the engine's thread, so a listener or a constraint cannot call it")

    def check_call(self, call: str) -> None:
        """Raises `RuntimeError` if the caller could not wait for the engine's thread."""
        self.refuse_own_thread(call)
        self._require_open()

    def _call(self, work: Callable[[], T], refusals: type[Exception] | tuple[()] = ()) -> T:
        """Do this on the engine's thread, with nothing in flight. Any exception but a refusal stops the engine."""

        def command(done: Future[T]) -> None:
            self._scheduler.settle()
            try:
                self._answers.append(_Answer(done, work()))
            except refusals as error:
                self._answers.append(_Answer(done, error=error))

        return self._wait_for(command)

    def _wait_for(self, command: Callable[[Future[T]], None]) -> T:
        done: Future[T] = Future()
        with self._lock:
            self._require_open()
            self._calls.add(done)
            self._commands.put(lambda: command(done) if self._open else None)
        return done.result()

    def _answer_pauses(self) -> None:
        self._answers += map(_Answer, self._pausing)
        self._pausing.clear()

    def _send_answers(self, answers: abc.Iterable[_Answer]) -> None:
        with self._lock:
            for answer in answers:
                if answer.future in self._calls:  # Otherwise the watchdog has answered it.
                    self._calls.remove(answer.future)
                    if answer.error is None:
                        answer.future.set_result(answer.result)
                    else:
                        answer.future.set_exception(answer.error)

    def _is_own_thread(self) -> bool:
        """Listeners run on the engine's thread, and on the watchdog's if that one hangs."""
        return threading.current_thread() in (self._thread, self._watchdog.thread)

    def _require_open(self) -> None:
        if not self._open:
            raise RuntimeError("the engine is closed")

    def _run(self) -> None:
        try:
            while self._open:
                self._iterate()
        except BaseException as error:
            _log.critical("The engine stopped", exc_info=error)
            if not self._watchdog.gave_up:
                cause = f"the engine stopped: {type(error).__name__}: {error}"
                self._end_requests(cause, self._scheduler.take_events())
                self.failure.set_result(cause)
        else:
            self._end_requests("the engine was closed")
        self._release()

    def _iterate(self) -> None:
        commands = self._commands.take_all(self._longest_wait())
        with self._watchdog:
            for command in commands:
                command()
        if self._answers or self._pausing:
            self._report()
        with self._watchdog:
            if self._open:
                self._control.step()
                self._prober.poll(has_requests=bool(self._jobs))
        self._report()

    def _report(self) -> None:
        self._refresh_stats()
        self._deliver(self._scheduler.take_events())
        if self._control.halted:
            self._answer_pauses()
        if self._answers:
            answers, self._answers = self._answers, []
            self._send_answers(answers)

    def _longest_wait(self) -> float | None:
        if self._control.runnable:
            return 0
        if self._control.busy:
            return _POLL_SECONDS
        return _IDLE_POLL_SECONDS if self._has_store or self._prober.failing else None

    def _refresh_stats(self) -> None:
        self._latest = self._prober.without_probes(self._control.stats()), self._added

    def _deliver(self, events: abc.Sequence[tuple[Sequence, Event]]) -> None:
        by_job: defaultdict[Job, list[Event]] = defaultdict(list)
        for seq, event in events:
            if seq in self._jobs:  # A probe has no job, and nor has a request that was ended while its step hung.
                by_job[self._jobs.pop(seq) if isinstance(event, Finished) else self._jobs[seq]].append(event)
        for job, own in by_job.items():
            job._deliver(own)

    def _end_requests(self, cause: str, last_events: abc.Sequence[tuple[Sequence, Event]] = ()) -> None:
        with self._lock:
            self._open = False
        self._deliver(last_events)
        stopped = ErrorKind.ENGINE_STOPPED
        self._deliver(
            [
                (each, Finished(each.request_index, each.index, FinishReason.ERROR, cause, error_kind=stopped))
                for each in self._jobs
            ]
        )
        self._send_answers([*self._answers, *(_Answer(done, error=RuntimeError(cause)) for done in list(self._calls))])

    def _answer_flushes(self, outcome: Write, only: Future[Write] | None = None) -> None:
        with self._lock:
            for done in [done for done in self._flushes if only in (None, done)]:
                self._flushes.remove(done)
                done.set_result(outcome)

    def _give_up(self, reason: str) -> None:
        """Runs on the watchdog's thread. The hung thread releases the back end if it ever wakes."""
        cause, tiers = f"the engine stopped: {reason}", self.stats.tiers
        _log.critical("The engine stopped: %s", reason)
        lost = attrs.evolve(tiers, unwritten_blocks=0, lost_blocks=tiers.lost_blocks + tiers.unwritten_blocks)
        self._latest = attrs.evolve(self.stats, tiers=lost), self._submitted
        if tiers.unwritten_blocks:
            _log.error("%d blocks were lost: they cannot be copied from a device that hangs", tiers.unwritten_blocks)
        self._end_requests(cause)
        self._answer_flushes(Write.TIMEOUT)
        self.failure.set_result(cause)
        self._ended.set()

    def _release(self) -> None:
        self._watchdog.close()
        outcome = Write.WRITE_FAILED
        with contextlib.ExitStack() as last:
            last.callback(self._ended.set)
            last.callback(self._backend.close)
            last.callback(lambda: self._answer_flushes(outcome))
            last.callback(self._refresh_stats)
            try:
                outcome = self._scheduler.close()
            except Exception:
                _log.exception("The last writes to the store failed")


_cores = weakref.WeakSet[EngineCore]()
os.register_at_fork(after_in_child=_cores.clear)  # The child has no engine thread, and may inherit a lock that is held.


@atexit.register
def _close_engines() -> None:
    """Python ends daemon threads wherever they are when it exits. If one is inside torch, the process aborts.

    The wait is limited, since a listener may be blocked on a thread that has already ended.
    """
    for core in list(_cores):
        core.close(_SECONDS_TO_CLOSE_AT_EXIT)
