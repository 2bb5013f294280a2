"""Threads for waits that may never end. They are daemons, unlike an executor's, so the process can still exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_WATCH_SECONDS = 0.5


def in_background(work: Callable[[], T]) -> Future[T]:
    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    future: Future[T] = Future()
    threading.Thread(target=run, name="samebits-wait", daemon=True).start()
    return future


def watch(find: Callable[[], T | None], report: Callable[[T], None]) -> Callable[[], None]:
    """Calls `find` now and then, and reports the first thing that it finds. Returns what ends the watch."""
    ended = threading.Event()

    def poll() -> None:
        while not ended.wait(_WATCH_SECONDS):
            if (found := find()) is not None:
                report(found)
                return

    in_background(poll)
    return ended.set
