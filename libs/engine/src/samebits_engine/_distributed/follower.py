"""The main loop of every rank but the leader.

It joins the leader while it is still fetching the model, so that a download of any length is covered by heartbeats.
The first ranks of the other machines also watch each other: a cut between two of them stops their collectives, and
the leader could not see it.
"""

import contextlib
import logging
import os
import pickle
import queue
import signal
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from .._api.options import EngineOptions
from .._hub import fetch_checkpoint
from .background import in_background, watch
from .control_channel import ControlChannel, Link
from .handshake import admit, call
from .messages import Command, Failure, Leaving, RankError, Reply, Shutdown, Start
from .rendezvous import TIMEOUTS_TO_JOIN, Rendezvous
from .worker import Worker

_log = logging.getLogger(__package__)


def follow_leader(
    model: str | os.PathLike[str], *, revision: str | None = None, rank_timeout: float | None = None
) -> None:
    """In a process that torchrun has started with a `RANK` above 0: serve rank 0's engine until that is closed.

    The options are rank 0's, and `rank_timeout` counts only until it has met rank 0. Call it on the main thread. From
    then on SIGINT and SIGTERM do not end it, since rank 0 needs every rank to finish its requests; on another machine
    they reach `Engine.on_rank_leaving`. Raises `RankError` if any rank fails, or an exception ends the `with` block of
    rank 0's engine.
    """
    options = EngineOptions() if rank_timeout is None else EngineOptions(rank_timeout=rank_timeout)
    rendezvous = Rendezvous.by_torchrun(options.rank_timeout)
    _log.info("Rank %d of %d, at %s, waits for rank 0", rendezvous.rank, rendezvous.size, rendezvous.addresses[0])
    _Follower(rendezvous, lambda: fetch_checkpoint(model, revision=revision)).run()


def follow(rendezvous: Rendezvous, checkpoint: Path) -> None:
    """For a rank that the leader has started."""
    _Follower(rendezvous, lambda: checkpoint).run()


class _Follower:
    def __init__(self, rendezvous: Rendezvous, fetch: Callable[[], Path]) -> None:
        self._rendezvous, self._checkpoint = rendezvous, in_background(fetch)
        self._inbox: queue.SimpleQueue[Start | Command | Leaving | Failure | Shutdown] = queue.SimpleQueue()
        self._neighbours: list[ControlChannel] = []
        with rendezvous.posting_failure():
            link, self._timeout = call(rendezvous, 0, self._check_start)
        self._leader = ControlChannel(link, self._timeout, self._inbox.put)

    def run(self) -> None:
        rendezvous = self._rendezvous
        _leave_signals_to_the_leader()
        if not rendezvous.beside_leader:
            for stop in (signal.SIGINT, signal.SIGTERM):
                signal.signal(stop, lambda *_: self._inbox.put(Leaving()))
        self._checkpoint.add_done_callback(self._report_checkpoint)
        with contextlib.ExitStack() as stack:
            stack.callback(watch(rendezvous.torchrun_failure, self._inbox.put))
            cause = self._obey()
        for channel in (channels := [self._leader, *self._neighbours]):
            channel.shut_down(cause)
        for channel in channels:
            channel.join()
        self._check_checkpoint()
        if cause is not None:
            raise RankError(cause)

    def _obey(self) -> str | None:
        """Returns what went wrong, if anything did."""
        worker = None
        while not isinstance(message := self._inbox.get(), Failure | Shutdown):
            if isinstance(message, Start):
                worker = self._start(message)
            elif worker is None:  # No request can be open yet.
                return f"rank {self._rendezvous.rank} was told to stop"
            elif isinstance(message, Leaving):
                self._tell(message)
            else:
                worker.submit(message)
        cause = message.message if isinstance(message, Failure) else message.cause
        if worker is not None:
            worker.stop(graceful=cause is None)
            worker.join()
        return cause

    def _tell(self, message: Reply | Leaving | Failure) -> None:
        self._leader.send(pickle.dumps(message))

    def _check_start(self) -> None:
        if failure := self._rendezvous.torchrun_failure():
            raise failure.error()
        self._check_checkpoint()

    def _check_checkpoint(self) -> None:
        if self._checkpoint.done():
            self._checkpoint.result()

    def _report_checkpoint(self, fetched: Future[Path]) -> None:
        error, place = fetched.exception(), self._rendezvous
        self._tell(Reply(place.local_rank) if error is None else Failure.of(place.rank, error))

    def _start(self, start: Start) -> Worker:
        rendezvous = self._rendezvous.for_run(start.run)
        if rendezvous.rank in start.first_ranks:
            in_background(lambda: self._meet_neighbours(rendezvous, start.first_ranks))
        return Worker(rendezvous, self._checkpoint.result(), start.options, self._tell)

    def _meet_neighbours(self, rendezvous: Rendezvous, ranks: list[int]) -> None:
        def hear(message: Failure | Shutdown) -> None:
            if isinstance(message, Failure):
                self._tell(Failure(RankError, f"rank {rendezvous.rank} reports that {message.message}"))

        def keep(link: Link) -> None:
            self._neighbours.append(ControlChannel(link, self._timeout, hear))

        place = ranks.index(rendezvous.rank)
        try:
            for earlier in ranks[:place]:
                keep(call(rendezvous, earlier, lambda: None)[0])
            if later := ranks[place + 1 :]:
                admit(rendezvous, later, self._timeout, keep, lambda: None, TIMEOUTS_TO_JOIN * self._timeout)
        except Exception as error:
            self._tell(Failure.of(rendezvous.rank, error))


def _leave_signals_to_the_leader() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
