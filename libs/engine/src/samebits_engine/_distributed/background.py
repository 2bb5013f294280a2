"""Threads for waits that may never end. They are daemons, unlike an executor's, so the process can still exit."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from .messages import Failure, RankError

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


def watch_torchrun(rank: int, report: Callable[[Failure], None]) -> Callable[[], None]:
    """A torchrun that is killed leaves its ranks running, in the way of their restart. Returns what ends the watch."""
    parent, ended = os.getppid(), threading.Event()

    def watch() -> None:
        while not ended.wait(_WATCH_SECONDS):
            if os.getppid() != parent:
                report(Failure(RankError, f"the torchrun of rank {rank} has died"))
                return

    in_background(watch)
    return ended.set
