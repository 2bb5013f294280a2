"""The engine's thread, which runs the scheduler in a loop.

Other threads reach the scheduler only through commands, which run in order between steps. Every accepted sequence gets
its `Finished` event, even if the engine is closed or its thread dies, so no caller waits for ever.
"""

import atexit
import contextlib
import logging
import os
import threading
import time
import weakref
from collections import abc, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue

from samebits_hicache import Write

from .._api.events import ErrorKind, Event, Finished, FinishReason
from .._api.handoff import Prefiller
from .._backend import Backend
from .._config import EngineConfig
from .scheduler import Scheduler
from .sequence import Sequence

_log = logging.getLogger(__package__)

Listener = Callable[[abc.Sequence[Event]], None]

_FAILURES_UNTIL_UNHEALTHY = 3
_SECONDS_UNTIL_HUNG = 300
_SECONDS_TO_CLOSE_AT_EXIT = 30
_POLL_SECONDS = 0.002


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

    def _deliver(self, events: abc.Sequence[Event]) -> None:
        if self._listener is None:
            return
        try:
            self._listener(events)
        except BaseException:
            _log.exception("A listener failed; its requests are cancelled")
            self._listener = None
            self.cancel()


class EngineCore:
    def __init__(self, backend: Backend, config: EngineConfig) -> None:
        self._backend = backend
        self._scheduler = Scheduler(backend, config)
        self.stats = self._scheduler.stats()
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._jobs: dict[Sequence, Job] = {}
        """The sequences that have not finished."""
        self._flushes: list[Future[Write]] = []
        self.failure: Future[str] = Future()
        self._open = True
        self._step_began: float | None = None
        self._lock = threading.Lock()
        """Makes sure that nothing joins `_jobs` or `_flushes` once `_open` is false."""
        self._thread = threading.Thread(target=self._run, name="samebits-engine", daemon=True)
        self._thread.start()
        _cores.add(self)

    @property
    def healthy(self) -> bool:
        began = self._step_began
        hung = began is not None and time.monotonic() - began > _SECONDS_UNTIL_HUNG
        return self._open and not hung and self._scheduler.failures_in_a_row < _FAILURES_UNTIL_UNHEALTHY

    def submit(self, seqs: abc.Sequence[Sequence], listener: Listener) -> Job:
        job = Job(self, seqs, listener)
        with self._lock:
            self._require_open()
            self._jobs.update(dict.fromkeys(seqs, job))
            self._commands.put(lambda: self._scheduler.add(seqs))
        return job

    def cancel(self, seqs: abc.Sequence[Sequence]) -> None:
        def command() -> None:
            for seq in seqs:
                self._scheduler.finish(seq, FinishReason.CANCELLED)

        self._commands.put(command)

    def use_prefiller(self, prefiller: Prefiller, threshold: int) -> None:
        self._commands.put(lambda: self._scheduler.prefetcher.use_prefiller(prefiller, threshold))

    def flush(self) -> Write:
        self.refuse_own_thread("flush_cache")
        done: Future[Write] = Future()

        def flushed(outcome: Write) -> None:
            self.stats = self._scheduler.stats()
            self._flushes.remove(done)
            done.set_result(outcome)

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
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def refuse_own_thread(self, call: str) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError(f"{call} waits for the engine's thread, so a listener or a constraint cannot call it")

    def _require_open(self) -> None:
        if not self._open:
            raise RuntimeError("the engine is closed")

    def _run(self) -> None:
        try:
            while self._open:
                self._iterate()
        except BaseException as error:
            _log.critical("The engine stopped", exc_info=error)
            self._end_requests(cause := f"the engine stopped: {type(error).__name__}: {error}")
            self.failure.set_result(cause)
        else:
            self._end_requests("the engine was closed")
        self._release()

    def _iterate(self) -> None:
        if not self._scheduler.runnable:
            with contextlib.suppress(Empty):
                self._commands.get(timeout=_POLL_SECONDS if self._scheduler.busy else None)()
        for _ in range(self._commands.qsize()):
            self._commands.get()()
        if self._scheduler.busy and self._open:
            self._step_began = time.monotonic()
            self._scheduler.step()
            self._step_began = None
        self.stats = self._scheduler.stats()
        self._deliver(self._scheduler.take_events())

    def _deliver(self, events: abc.Sequence[tuple[Sequence, Event]]) -> None:
        by_job: defaultdict[Job, list[Event]] = defaultdict(list)
        for seq, event in events:
            by_job[self._jobs.pop(seq) if isinstance(event, Finished) else self._jobs[seq]].append(event)
        for job, own in by_job.items():
            job._deliver(own)

    def _end_requests(self, cause: str) -> None:
        with self._lock:
            self._open = False
        self._deliver(self._scheduler.take_events())
        stopped = ErrorKind.ENGINE_STOPPED
        self._deliver(
            [
                (each, Finished(each.request_index, each.index, FinishReason.ERROR, cause, error_kind=stopped))
                for each in self._jobs
            ]
        )

    def _release(self) -> None:
        outcome = Write.WRITE_FAILED
        try:
            outcome = self._scheduler.close()
        except Exception:
            _log.exception("The last writes to the store failed")
        finally:
            for done in self._flushes:
                done.set_result(outcome)
            self._backend.close()


_cores = weakref.WeakSet[EngineCore]()
os.register_at_fork(after_in_child=_cores.clear)  # The child has no engine thread, and may inherit a lock that is held.


@atexit.register
def _close_engines() -> None:
    """Python ends daemon threads wherever they are when it exits. If one is inside torch, the process aborts.

    The wait is limited, since a listener may be blocked on a thread that has already ended.
    """
    for core in list(_cores):
        core.close(_SECONDS_TO_CLOSE_AT_EXIT)
