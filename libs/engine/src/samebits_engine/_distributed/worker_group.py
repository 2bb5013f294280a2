"""The leader's handle on all workers, its own included: it starts them, sends them commands and shuts them down.

The caller only ever waits for futures, and the first failure fails all of them, so nothing hangs on a dead rank.
"""

import collections
import contextlib
import functools
import logging
import math
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Container, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import attrs

from samebits_hicache import TierOptions

from .._api.options import EngineOptions
from .background import in_background, watch
from .control_channel import ControlChannel, Link
from .handshake import admit
from .messages import Command, Failure, Leaving, RankError, Reply, Shutdown, Start
from .rendezvous import TIMEOUTS_TO_JOIN, Rendezvous
from .worker import Worker

_log = logging.getLogger(__package__)

_PROTOCOL = 5  # Of pickle: the first that copies an array only once.


class WorkerGroup:
    def __init__(self, checkpoint: Path, options: EngineOptions) -> None:
        self.failure: Future[Failure] = Future()
        self.leaving: Future[str] = Future()
        """Says which rank on another machine has been told to stop. Only the first counts."""
        self._timeout = options.rank_timeout
        self._awaited: list[collections.deque[Future[Any]]] = []
        self._lock = threading.RLock()
        """Makes sure that nothing is awaited once there is a failure."""
        self._children: list[subprocess.Popen[bytes]] = []
        self._channels: dict[int, ControlChannel] = {}
        self._own: Worker | None = None
        self._closing = False
        self._blamed: str | None = None
        self._resources = contextlib.ExitStack()
        try:
            self._connect(checkpoint, attrs.evolve(options, store=None, store_size=None, tiers=TierOptions()))
        except BaseException as error:
            self._fail(Failure(RankError, str(error)) if isinstance(error, RankError) else Failure.of(0, error))
            self.close()
            raise

    def command(
        self, ranks: Iterable[int], method: str, *arguments: object, answering: Container[int] = (), copy: bool = True
    ) -> list[Future[Any]]:
        """Returns at once, with a future for each rank that is to answer.

        Without `copy`, the leader's own worker shares the arguments, so they must not change until it has answered.
        """
        pickled = functools.cache(lambda answer: pickle.dumps(Command(method, arguments, answer), _PROTOCOL))
        futures = []
        for rank in ranks:
            if rank in answering:
                futures.append(self._await(rank))
            if self.failure.done():
                continue
            if rank in self._channels:
                self._channels[rank].send(pickled(rank in answering))
            elif self._own is not None:
                answer = rank in answering
                self._own.submit(pickle.loads(pickled(answer)) if copy else Command(method, arguments, answer))
        return futures

    def blame(self, cause: str) -> None:
        """Have the other ranks end with this error at `close`, so that their supervisors restart them too."""
        self._blamed = self._blamed or cause

    def close(self) -> None:
        self._closing = True
        cause = self.failure.result().message if self.failure.done() else None
        for channel in self._channels.values():
            channel.shut_down(cause or self._blamed)
        if self._own is not None:
            self._own.stop(graceful=cause is None)
        for child in self._children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(self._timeout if cause is None else 0)
            child.kill()
        for channel in self._channels.values():
            channel.join()
        if self._own is not None:
            self._own.join()
        if cause is None and self.failure.done():
            _log.warning("The ranks did not all stop in good order: %s", self.failure.result().message)
        self._resources.close()
        self._channels, self._own, self._children = {}, None, []

    def _connect(self, checkpoint: Path, options: EngineOptions) -> None:
        if options.torchrun:
            rendezvous = Rendezvous.by_torchrun(self._timeout)
            self._resources.callback(watch(rendezvous.torchrun_failure, self._fail))
        else:
            rendezvous = self._start_children(checkpoint, options.ranks)
        if rendezvous.rank != 0:
            raise ValueError(f"the engine belongs on rank 0, but torchrun has made this rank {rendezvous.rank}")
        self._awaited = [collections.deque() for _ in range(rendezvous.size)]
        local_ranks = {rank: self._await(rank) for rank in range(1, rendezvous.size)}

        def connect(link: Link) -> None:
            if options.torchrun:
                _log.info("Rank %d has joined from %s", link.peer, link.datagrams.getpeername()[0])
            deliver = functools.partial(self._on_message, link.peer)
            self._channels[link.peer] = ControlChannel(link, self._timeout, deliver)

        patience = TIMEOUTS_TO_JOIN * self._timeout if options.torchrun else math.inf
        admit(rendezvous, local_ranks, self._timeout, connect, self._check_ranks, patience)
        if rendezvous.size != options.ranks:  # Only now, so that every machine is told.
            raise ValueError(f"the parallel layout needs {options.ranks} ranks, but torchrun has {rendezvous.size}")
        start = Start(options, uuid.uuid4().hex, [rank for rank, local in local_ranks.items() if local.result() == 0])
        for channel in self._channels.values():
            channel.send(pickle.dumps(start))
        self._own = Worker(rendezvous.for_run(start.run), checkpoint, options, functools.partial(self._on_message, 0))

    def _check_ranks(self) -> None:
        if self.failure.done():
            raise self.failure.result().error()
        for rank, child in enumerate(self._children, start=1):
            if (status := child.poll()) is not None:
                raise RankError(f"rank {rank} ended with the status {status} as it started")

    def _start_children(self, checkpoint: Path, size: int) -> Rendezvous:
        """Each gets its own session, so that Ctrl-C reaches only the leader, which can then finish its requests."""
        file = str(Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="samebits-"))) / "ranks")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.fspath, sys.path))}
        for rank in range(1, size):
            command = [sys.executable, "-P", "-m", __package__, file, str(rank), str(size), str(checkpoint)]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)
            self._children.append(self._resources.enter_context(child))
        return Rendezvous.at_file(file, 0, size)

    def _await(self, rank: int) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self.failure.done():
                future.set_exception(self.failure.result().error())
            else:
                self._awaited[rank].append(future)
        return future

    def _on_message(self, rank: int, message: Reply | Leaving | Failure | Shutdown) -> None:
        if isinstance(message, Failure):
            self._fail(message)
        elif isinstance(message, Shutdown) and message.cause is not None and not self._closing:
            self._fail(Failure(RankError, message.cause))
        elif isinstance(message, Leaving):  # The callbacks may wait for the ranks, so they cannot have this thread.
            in_background(lambda: self.leaving.set_result(f"rank {rank} was told to stop"))
        elif isinstance(message, Reply):
            with self._lock:
                future = self._awaited[rank].popleft() if self._awaited[rank] else None
            if future is not None:
                future.set_result(message.value)

    def _fail(self, failure: Failure) -> None:
        with self._lock:
            if self.failure.done():
                return
            self.failure.set_result(failure)
            for awaited in self._awaited:
                while awaited:
                    awaited.popleft().set_exception(failure.error())
