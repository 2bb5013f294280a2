"""How two ranks get a link: one listens and posts a notice in the store, and the other reads it and connects.

Nothing is unpickled before both are known to run the same code and the caller has shown the notice's secret. The port
is closed once all have called.
"""

import contextlib
import hashlib
import json
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from .control_channel import Link, heartbeat_interval, tcp_patience
from .messages import RankError
from .rendezvous import POLL_SECONDS, Rendezvous, absence

_SECRET_BYTES = 16
_HELLO = struct.Struct(f"!{_SECRET_BYTES}sIH")  # The secret, the caller's rank and its UDP port.
_WELCOME = struct.Struct("!H")  # The listener's UDP port.
_SECONDS_TO_CONNECT = 2.0
_ADVICE = "GLOO_SOCKET_IFNAME, if it is set, must name an interface that reaches the other machines"


def admit(
    rendezvous: Rendezvous,
    ranks: Iterable[int],
    timeout: float,
    on_link: Callable[[Link], None],
    check: Callable[[], object],
    patience: float,
) -> None:
    """Wait `patience` seconds for the `ranks` to call. `check` is called meanwhile, and raises to end the wait."""
    missing, secret, address = set(ranks), secrets.token_bytes(_SECRET_BYTES), rendezvous.addresses[0]
    try:
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise RankError(f"rank {rendezvous.rank} cannot listen on {address}: {error}; {_ADVICE}") from None
    key, deadline = f"notice/{rendezvous.rank}", time.monotonic() + patience
    with listener:
        listener.settimeout(POLL_SECONDS)
        place = listener.getsockname()[:2]
        rendezvous.post(key, json.dumps({"code": _code(), "place": place, "secret": secret.hex(), "timeout": timeout}))
        try:
            while missing:
                check()
                if failures := rendezvous.take_failures(sorted(missing)):
                    raise RankError(failures[0])
                if time.monotonic() > deadline:
                    raise absence(sorted(missing), patience)
                try:
                    link = _welcome(listener.accept()[0], secret, missing, timeout)
                except OSError:  # Nobody has called, or a stranger has.
                    continue
                missing.remove(link.peer)
                on_link(link)
        finally:
            rendezvous.post(key, "")


def call(rendezvous: Rendezvous, rank: int, check: Callable[[], object]) -> tuple[Link, float]:
    """The link to `rank`, and its timeout. Waits for its notice as long as the store answers: it may be downloading."""
    tried, since, code = "", 0.0, _code()
    while True:
        check()
        if text := rendezvous.posted(f"notice/{rank}"):
            if text != tried:
                tried, since = text, time.monotonic()
            notice = json.loads(text)
            if notice["code"] != code:
                raise ValueError(f"the ranks run different code: rank {rank} has {notice['code']}, and this {code}")
            try:
                return _greet(rendezvous, rank, notice), notice["timeout"]
            except OSError as error:
                if time.monotonic() - since > notice["timeout"] + _SECONDS_TO_CONNECT:
                    route = f"from {rendezvous.addresses[0]} to rank {rank} at {notice['place'][0]}"
                    raise ValueError(f"there is no connection {route}: {error}; {_ADVICE}") from None
                time.sleep(heartbeat_interval(notice["timeout"]))
        time.sleep(POLL_SECONDS)


def _welcome(stream: socket.socket, secret: bytes, expected: set[int], timeout: float) -> Link:
    with contextlib.ExitStack() as unless_linked:
        unless_linked.enter_context(stream).settimeout(min(timeout, _SECONDS_TO_CONNECT))  # A rank would call again.
        shown, rank, port = _read(stream, _HELLO)
        if not secrets.compare_digest(shown, secret) or rank not in expected:
            raise ConnectionError("the caller is not one of the ranks")
        datagrams = unless_linked.enter_context(_datagrams_beside(stream))
        datagrams.connect((stream.getpeername()[0], port))
        stream.sendall(_WELCOME.pack(datagrams.getsockname()[1]))
        unless_linked.pop_all()
    return Link(rank, stream, datagrams)


def _greet(rendezvous: Rendezvous, rank: int, notice: dict[str, Any]) -> Link:
    (host, port), source = notice["place"], (rendezvous.addresses[0], 0)
    with contextlib.ExitStack() as unless_linked:
        stream = unless_linked.enter_context(socket.create_connection((host, port), _SECONDS_TO_CONNECT, source))
        datagrams = unless_linked.enter_context(_datagrams_beside(stream))
        stream.settimeout(tcp_patience(notice["timeout"]))
        stream.sendall(_HELLO.pack(bytes.fromhex(notice["secret"]), rendezvous.rank, datagrams.getsockname()[1]))
        datagrams.connect((host, *_read(stream, _WELCOME)))
        unless_linked.pop_all()
    return Link(rank, stream, datagrams)


def _datagrams_beside(stream: socket.socket) -> socket.socket:
    datagrams = socket.socket(stream.family, socket.SOCK_DGRAM)
    datagrams.bind((stream.getsockname()[0], 0))
    return datagrams


def _read(stream: socket.socket, layout: struct.Struct) -> tuple[Any, ...]:
    data = b""
    while len(data) < layout.size:
        if not (more := stream.recv(layout.size - len(data))):
            raise ConnectionError("the connection was closed")
        data += more
    return layout.unpack(data)


def _code() -> str:
    """Pickled messages and gloo's protocol can change with any commit of the engine and any release of torch."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for file in sorted(package.rglob("*.py")):
        if all(name.isidentifier() for name in file.relative_to(package).with_suffix("").parts):  # No editor's files.
            digest.update(file.read_bytes())
    return f"the engine {digest.hexdigest()[:12]} on torch {torch.__version__.partition('+')[0]}"
