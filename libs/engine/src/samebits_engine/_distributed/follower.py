"""The main loop of every rank but the leader."""

import os
import pickle
import queue
import signal
from pathlib import Path

from .._hub import fetch_checkpoint
from .control_channel import ControlChannel
from .messages import Command, Failure, RankError, Shutdown
from .rendezvous import Rendezvous
from .worker import Worker


def follow_leader(model: str | os.PathLike[str], *, revision: str | None = None) -> None:
    """In a process that torchrun has started with a `RANK` above 0: serve rank 0's engine until that is closed.

    The options are rank 0's. Call it on the main thread. It ignores SIGINT and SIGTERM once it has met rank 0, which
    needs every rank to finish its requests. Raises `RankError` if any rank fails.
    """
    follow(Rendezvous.by_torchrun(), fetch_checkpoint(model, revision=revision))


def follow(rendezvous: Rendezvous, checkpoint: Path) -> None:
    options = pickle.loads(rendezvous.store.get("options"))
    inbox: queue.SimpleQueue[Command | Failure | Shutdown] = queue.SimpleQueue()
    rank = Worker(rendezvous, checkpoint, options, lambda reply: channel.send(pickle.dumps(reply)))
    rendezvous.store.set(f"here/{rendezvous.rank}", "")  # Until this, the leader notices if the process ends.
    group = rendezvous.group("control", [0, rendezvous.rank])
    _leave_signals_to_the_leader()
    channel = ControlChannel(group, 0, options.rank_timeout, inbox.put)
    while isinstance(message := inbox.get(), Command):
        rank.submit(message)

    cause = message.message if isinstance(message, Failure) else message.cause
    rank.stop(graceful=cause is None)
    rank.join()
    channel.shut_down()
    channel.join()
    if cause is not None:
        raise RankError(cause)


def _leave_signals_to_the_leader() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
