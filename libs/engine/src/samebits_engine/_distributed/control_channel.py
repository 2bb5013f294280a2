"""Ordered messages between two ranks, over TCP. Sending never blocks, and a message needs no round trip.

A peer that has died is noticed at once. One that is frozen or cut off is noticed after `timeout`, however long its
steps or its messages take, because every byte from it is a sign of life and an idle end sends heartbeats.

Heartbeats also go over UDP. TCP doubles its wait between tries, so after a cut it can stay silent for as long again,
and a cut of half the timeout would look like a death. Where UDP is blocked, only that tolerance is lost.
"""

import contextlib
import pickle
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from .messages import Failure, RankError, Shutdown

_HEARTBEATS_PER_TIMEOUT = 10
_LENGTH = 8
_JOINED = 1 << 16  # A message up to this size is copied behind its length, so that both leave in one packet.


def heartbeat_interval(timeout: float) -> float:
    return min(1.0, timeout / _HEARTBEATS_PER_TIMEOUT)


def tcp_patience(timeout: float) -> float:
    """How long a TCP connection can stay silent because of a cut that is shorter than `timeout`."""
    return 2 * timeout + 2


@attrs.frozen
class Link:
    """Two sockets that are connected to the rank `peer`."""

    peer: int
    stream: socket.socket
    datagrams: socket.socket


class ControlChannel:
    def __init__(self, link: Link, timeout: float, deliver: Callable[[Any], None]) -> None:
        """`deliver` gets each message on the channel's own thread. The last one is a `Shutdown` or a `Failure`."""
        self._link, self._timeout, self._deliver = link, timeout, deliver
        self._interval = heartbeat_interval(timeout)
        link.stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.stream.settimeout(tcp_patience(timeout))
        link.datagrams.setblocking(False)
        self._selector = selectors.DefaultSelector()
        for each in (link.stream, link.datagrams):
            self._selector.register(each, selectors.EVENT_READ)
        self._next_beat = 0.0
        self._outbox: queue.Queue[bytes | None] = queue.Queue()  # Before Python 3.13, SimpleQueue can miss a timeout.
        self._receiver, self._sender = (
            threading.Thread(target=work, name="samebits-control", daemon=True)
            for work in (self._receive_loop, self._send_loop)
        )
        self._receiver.start()
        self._sender.start()

    def send(self, pickled: bytes) -> None:
        self._outbox.put(pickled)

    def shut_down(self, cause: str | None = None) -> None:
        """With a `cause`, the messages that still wait are dropped, since they could take long on a slow link."""
        with contextlib.suppress(queue.Empty):
            while cause is not None:
                self._outbox.get_nowait()
        self.send(pickle.dumps(Shutdown(cause)))
        self._outbox.put(None)

    def join(self) -> None:
        """Wait until both ends have sent `Shutdown`, or the channel breaks, and close it."""
        self._receiver.join()
        self._sender.join()
        for each in (self._selector, self._link.stream, self._link.datagrams):
            each.close()

    def _send_loop(self) -> None:
        with contextlib.suppress(OSError):  # The receiver finds out too.
            while (message := self._next_message()) is not None:
                length = len(message).to_bytes(_LENGTH)
                for part in [length + message] if len(message) <= _JOINED else [length, message]:
                    self._send(memoryview(part))

    def _next_message(self) -> bytes | None:
        try:
            return self._outbox.get(timeout=self._interval)
        except queue.Empty:
            return b""

    def _send(self, rest: memoryview) -> None:
        while rest:
            try:
                rest = rest[self._link.stream.send(rest) :]
            except TimeoutError:
                if not self._receiver.is_alive():  # Until then, it judges whether the peer is there.
                    raise

    def _receive_loop(self) -> None:
        message = None
        try:
            while not isinstance(message, Shutdown):
                if length := int.from_bytes(self._receive(_LENGTH)):
                    self._deliver(message := pickle.loads(self._receive(length)))
        except Exception as error:
            with contextlib.suppress(OSError):
                self._link.stream.shutdown(socket.SHUT_RDWR)  # Wakes the sender.
            self._deliver(Failure(RankError, f"rank {self._link.peer} has died or does not answer: {error}"))

    def _receive(self, size: int) -> memoryview:
        rest = data = np.empty(size, np.uint8).data
        while rest:
            self._await_bytes()
            if not (count := self._link.stream.recv_into(rest)):
                raise ConnectionError("its connection was closed")
            rest = rest[count:]
        return data

    def _await_bytes(self) -> None:
        """Sends the UDP heartbeats too, since the sender's thread may be waiting for TCP."""
        began = heard = time.monotonic()
        while True:
            if (now := time.monotonic()) >= self._next_beat:
                self._next_beat = now + self._interval
                with contextlib.suppress(OSError):
                    self._link.datagrams.send(b".")
            ready = [key.fileobj for key, _ in self._selector.select(self._next_beat - now)]
            if self._link.stream in ready:
                return
            if ready:
                with contextlib.suppress(OSError):  # The network's refusal of a heartbeat is no sign of life.
                    self._link.datagrams.recv(1)
                    heard = time.monotonic()
            if now - heard > self._timeout + 2 * self._interval:  # A cut begins and ends between heartbeats.
                raise TimeoutError(f"nothing has come from it for {self._timeout:g} s")
            if now - began > tcp_patience(self._timeout):
                raise TimeoutError(f"nothing has come from it over TCP for {now - began:.0f} s")
