"""The threads that prepare requests: they parse, render, tokenize and decode images and compile grammars.

Bodies of different sizes have lanes of their own, so a request waits only behind others of about its size, and few
large ones are in work at once. A small body that turns out to need slow work starts again in a lane for that.
One that needs the network gives up its thread while it waits, and then starts again.

Code that runs in a lane reaches its own `Work` through the functions below. Outside a lane they do nothing.
"""

import asyncio
import contextlib
import contextvars
import traceback
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import attrs

from .._errors import ApiError
from .._heap import release_freed_memory
from .._limits import BODY_CLASSES
from .memory import Holding

T = TypeVar("T")

_THREADS = (2, 2, 2, 1, 1)
"""For each of `BODY_CLASSES`. They share the GIL, so more would only slow the event loop and the engine."""
_SLOW_THREADS = 2
_LAST_QUICK_CLASS, _FIRST_TRIMMED_CLASS = 1, 3


@attrs.define
class Work:
    """The preparation of one request."""

    hang_up: "asyncio.Future[Any]"
    """It is done once the client has left."""
    memory: Holding
    retained: int = 0
    """About how many bytes of what has been prepared stay in memory until the reply ends."""
    quick: bool = False
    awaited: object = None
    """The result that `wait_for` has waited for."""


class MustWaitError(Exception):
    def __init__(self, download: Callable[[Holding], Coroutine[Any, Any, object]]) -> None:
        self.download = download


class _NotQuickError(Exception):
    pass


_current = contextvars.ContextVar[Work | None]("work", default=None)


def check_client() -> None:
    """Stop if the client has left. Call this between the steps of anything long."""
    if (work := _current.get()) and work.hang_up.done():
        raise _client_left()


def expect_slow_work() -> None:
    """Call this before work that takes long however small the body is. All that came before may be run again."""
    if (work := _current.get()) and work.quick:
        raise _NotQuickError


def may_run_again() -> bool:
    return bool((work := _current.get()) and work.quick)


def retain(size: int) -> None:
    if work := _current.get():
        work.retained += size


def reserve(size: int) -> None:
    """Like `retain`, for memory that is about to be filled: it is refused now. Call `expect_slow_work` first."""
    if work := _current.get():
        work.memory.admit(size)


@contextlib.contextmanager
def borrowing(size: int) -> Iterator[None]:
    """Reserves memory for a while."""
    reserve(size)
    try:
        yield
    finally:
        if work := _current.get():
            work.memory.release(size)


def wait_for(download: Callable[[Holding], Coroutine[Any, Any, T]]) -> T:
    """Run this on the event loop, once for a request, and only from a lane. All that came before is run again."""
    work = _current.get()
    assert work is not None
    if work.awaited is None:
        raise MustWaitError(download)
    return cast("T", work.awaited)


def body_class(size: int) -> int:
    return sum(size > largest for largest in BODY_CLASSES[:-1])


class Workers:
    def __init__(self) -> None:
        self._lanes = [ThreadPoolExecutor(threads, "samebits-prepare") for threads in _THREADS]
        self._slow = ThreadPoolExecutor(_SLOW_THREADS, "samebits-prepare")

    async def run(self, function: Callable[[], T], body_size: int, work: Work) -> T:
        """If the client leaves, this still waits for a function that has started, and returns what it has made."""
        lane = body_class(body_size)
        work.quick = lane <= _LAST_QUICK_CLASS
        threads = self._lanes[lane]
        while True:
            try:
                return await _run(threads, function, work, trim=lane >= _FIRST_TRIMMED_CLASS)
            except _NotQuickError:
                threads, work.quick, work.retained = self._slow, False, 0
                continue
            except MustWaitError as waiting:
                download = asyncio.create_task(waiting.download(work.memory))
            work.awaited = await _unless_client_leaves(download, work)


async def _unless_client_leaves(task: "asyncio.Task[T]", work: Work) -> T:
    try:
        await asyncio.wait([task, work.hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        abandoned = task.cancel()
    if abandoned:
        await asyncio.gather(task, return_exceptions=True)
        raise _client_left()
    return task.result()


async def _run(lane: ThreadPoolExecutor, function: Callable[[], T], work: Work, *, trim: bool) -> T:
    # Not passed through the futures, since a failure would then be in a cycle that keeps the request's memory.
    results: list[T] = []
    failures: list[Exception] = []

    def call() -> None:
        _current.set(work)
        try:
            check_client()
            results.append(function())
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            error.__context__ = None if error.__suppress_context__ else error.__context__
            failures.append(error)
        if trim:
            release_freed_memory()

    queued = lane.submit(contextvars.Context().run, call)
    done = asyncio.wrap_future(queued)
    await asyncio.wait([done, work.hang_up], return_when=asyncio.FIRST_COMPLETED)
    if queued.cancel():
        raise _client_left()
    await done
    if failures:
        raise failures.pop()
    return results.pop()


def _client_left() -> ApiError:
    return ApiError("the client left while its request was being prepared", status=499)
