"""Ordered messages between the leader and one other rank, over gloo.

Sending never blocks. An idle end sends empty messages as heartbeats, so a peer that is frozen or cut off is noticed
after `timeout`, however long its steps take. A peer that has died is noticed at once.
"""

import contextlib
import datetime
import pickle
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .messages import Failure, RankError, Shutdown

_HEARTBEATS_PER_TIMEOUT = 10
_FIRST_PART = 1 << 14  # Most messages fit, with their length, and so take one trip.
_LENGTH = 8


class ControlChannel:
    def __init__(self, group: Any, peer: int, timeout: float, deliver: Callable[[Any], None]) -> None:
        """`deliver` gets each message on the channel's own thread. The last one is a `Shutdown` or a `Failure`."""
        self._group, self._peer, self._deliver = group, peer, deliver
        self._other_end, self._timeout = 1 - group.rank(), datetime.timedelta(seconds=timeout)
        self._outbox: queue.Queue[bytes | None] = queue.Queue()  # Before Python 3.13, SimpleQueue can miss a timeout.
        self._threads = [
            threading.Thread(target=work, name="samebits-control", daemon=True)
            for work in (self._send_loop, self._receive_loop)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, pickled: bytes) -> None:
        self._outbox.put(pickled)

    def shut_down(self, cause: str | None = None) -> None:
        self.send(pickle.dumps(Shutdown(cause)))
        self._outbox.put(None)

    def join(self) -> None:
        """Wait until both ends have sent `Shutdown`, or the channel breaks."""
        for thread in self._threads:
            thread.join()

    def _send_loop(self) -> None:
        with contextlib.suppress(RuntimeError):  # The listener finds out too.
            while (message := self._next_message()) is not None:
                data = bytearray().join([len(message).to_bytes(_LENGTH), message.ljust(_FIRST_PART - _LENGTH)])
                for part in filter(len, torch.frombuffer(data, dtype=torch.uint8).tensor_split([_FIRST_PART])):
                    self._group.send([part], self._other_end, 0).wait(self._timeout)

    def _next_message(self) -> bytes | None:
        try:
            return self._outbox.get(timeout=self._timeout.total_seconds() / _HEARTBEATS_PER_TIMEOUT)
        except queue.Empty:
            return b""

    def _receive_loop(self) -> None:
        message = None
        try:
            while not isinstance(message, Shutdown):
                data = self._receive(np.empty(_FIRST_PART, np.uint8))
                if length := int.from_bytes(data[:_LENGTH].data):
                    if _LENGTH + length > _FIRST_PART:
                        first, data = data, np.empty(_LENGTH + length, np.uint8)
                        data[:_FIRST_PART] = first
                        self._receive(data[_FIRST_PART:])
                    self._deliver(message := pickle.loads(data[_LENGTH:].data))
        except Exception as error:
            cause = str(error).partition("\n")[0]
            self._deliver(Failure(RankError, f"rank {self._peer} has died or does not answer: {cause}"))

    def _receive(self, data: NDArray[np.uint8]) -> NDArray[np.uint8]:
        self._group.recv([torch.from_numpy(data)], self._other_end, 0).wait(self._timeout)
        return data
