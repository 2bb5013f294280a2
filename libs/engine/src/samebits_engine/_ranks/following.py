"""The life of every rank but the first."""

import os
import pickle
import queue
import signal
from pathlib import Path

from .._checkpoint import fetch_checkpoint
from .link import Link
from .meeting import Meeting
from .messages import Command, Failure, Farewell, RankError
from .rank import Rank


def follow_leader(model: str | os.PathLike[str]) -> None:
    """In a process that torchrun has started with a `RANK` above 0: serve rank 0's engine until that is closed.

    The options are rank 0's. Call it on the main thread. It ignores SIGINT and SIGTERM once it has met rank 0, which
    needs every rank to finish its requests. Raises `RankError` if any rank fails.
    """
    follow(Meeting.by_torchrun(), fetch_checkpoint(model))


def follow(meeting: Meeting, folder: Path) -> None:
    options = pickle.loads(meeting.store.get("options"))
    inbox: queue.SimpleQueue[Command | Failure | Farewell] = queue.SimpleQueue()
    rank = Rank(meeting, folder, options, lambda reply: link.send(pickle.dumps(reply)))
    meeting.store.set(f"here/{meeting.rank}", "")  # Until this, the leader notices if the process ends.
    group = meeting.group("link", [0, meeting.rank])
    _leave_signals_to_the_leader()
    link = Link(group, 0, options.rank_timeout, inbox.put)
    while isinstance(message := inbox.get(), Command):
        rank.obey(message)

    cause = message.message if isinstance(message, Failure) else message.cause
    rank.stop(in_step=cause is None)
    rank.join()
    link.say_farewell()
    link.join()
    if cause is not None:
        raise RankError(cause)


def _leave_signals_to_the_leader() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
