"""The leader's handle on all workers, its own included: it starts them, sends them commands and shuts them down.

The caller only ever waits for futures, and the first failure fails all of them, so nothing hangs on a dead rank.
"""

import collections
import contextlib
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Container, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import attrs

from samebits_hicache import TierOptions

from .._api.options import EngineOptions
from .control_channel import ControlChannel
from .messages import Command, Failure, RankError, Reply, Shutdown
from .rendezvous import Rendezvous
from .worker import Worker

_POLL_SECONDS = 0.02
_PROTOCOL = 5  # Of pickle: the first that copies an array only once.


class WorkerGroup:
    def __init__(self, checkpoint: Path, options: EngineOptions) -> None:
        self.failure: Future[Failure] = Future()
        self._timeout = options.rank_timeout
        self._awaited = [collections.deque[Future[Any]]() for _ in range(options.ranks)]
        self._lock = threading.RLock()
        """Makes sure that nothing is awaited once there is a failure."""
        self._children: list[subprocess.Popen[bytes]] = []
        self._channels: dict[int, ControlChannel] = {}
        self._own: Worker | None = None
        self._resources = contextlib.ExitStack()
        try:
            self._connect(checkpoint, attrs.evolve(options, store=None, store_size=None, tiers=TierOptions()))
        except BaseException as error:
            self._fail(Failure.of(0, error))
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

    def close(self) -> None:
        cause = self.failure.result().message if self.failure.done() else None
        for channel in self._channels.values():
            channel.shut_down(cause)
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
        self._resources.close()
        self._channels, self._own, self._children = {}, None, []

    def _connect(self, checkpoint: Path, options: EngineOptions) -> None:
        rendezvous = Rendezvous.by_torchrun() if options.torchrun else self._start_children(checkpoint, options.ranks)
        if (rendezvous.rank, rendezvous.size) != (0, options.ranks):
            raise ValueError(
                f"pipeline_parallel times tensor_parallel is {options.ranks}, and the engine belongs on rank 0, "
                f"but torchrun has made this rank {rendezvous.rank} of {rendezvous.size}"
            )
        rendezvous.store.set("options", pickle.dumps(options))
        for rank in range(1, rendezvous.size):
            while not rendezvous.store.check([f"here/{rank}"]):
                if self._children and (status := self._children[rank - 1].poll()) is not None:
                    raise RankError(f"rank {rank} ended with the status {status} as it started")
                time.sleep(_POLL_SECONDS)
            group = rendezvous.group("control", [0, rank])
            self._channels[rank] = ControlChannel(
                group, rank, options.rank_timeout, functools.partial(self._on_message, rank)
            )
        self._own = Worker(rendezvous, checkpoint, options, functools.partial(self._on_message, 0))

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

    def _on_message(self, rank: int, message: Reply | Failure | Shutdown) -> None:
        if isinstance(message, Failure):
            self._fail(message)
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
