"""The server process: bind the port, load the model, serve, and drain on shutdown.

The port is bound before torch is even imported, so that a port in use is reported at once. It refuses connections
until the model is ready. Until then SIGINT and SIGTERM end the process immediately; afterwards they shut it down
gracefully, through the engine's `close`. The exit status is 1 if the engine failed, or if that `close` lost blocks.
"""

import argparse
import contextlib
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from .._errors import CommandError
from .._heap import release_freed_memory
from .._http.server import HttpServer

if TYPE_CHECKING:
    from samebits_engine import Engine

_log = logging.getLogger("samebits")

_VERBOSE_LOGGERS = ("samebits", "uvicorn")  # These log from INFO, and all others from WARNING.
_OPEN_FILES = 65_536
# While a long chat is rendered, the engine's thread waits this long for the GIL each time it returns from a kernel.
_SWITCH_INTERVAL_SECONDS = 0.0001


def serve(arguments: argparse.Namespace) -> None:
    began = time.monotonic()
    _configure_logging()
    _allow_many_connections()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # torch would report a KeyboardInterrupt as a broken model.
    with contextlib.ExitStack() as resources:
        listener = resources.enter_context(_bind(arguments.host, arguments.port))
        with _long_lived_objects():
            from .._apis.app import create_app
            from .loading import load_service

            gc.freeze()  # The collection after loading then skips what the imports made, which is most objects.
            service = resources.enter_context(load_service(arguments))
        app = create_app(
            service,
            api_key=arguments.api_key,
            max_queued=arguments.max_queued,
            allowed_origins=arguments.allowed_origins,
        )
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        model = f"context {service.engine.context_limit} tokens, fingerprint {service.engine.fingerprint}"
        shutdown = _Shutdown(service.engine, lambda: server.signalled)
        server: HttpServer = HttpServer(
            app, arguments.drain_timeout, shutdown.close_engine, lambda: service.engine.paused
        )
        with contextlib.suppress(KeyboardInterrupt):
            for stop in (signal.SIGINT, signal.SIGTERM):
                signal.signal(stop, signal.default_int_handler)  # uvicorn raises the signal again once it has drained.
            with _port_errors(arguments.host, arguments.port):
                listener.listen()
            seconds = time.monotonic() - began
            _log.info("Serving %s at %s after %.1f s: %s", service.name, _url(listener), seconds, model)
            _warn_if_exposed(arguments, listener)
            shutdown.stop_on_failure(server)
            server.run([listener])
            signal.signal(signal.SIGTERM, server.handle_exit)  # No signal has come yet, so one must not end `close`.
        shutdown.finish()


def follow(arguments: argparse.Namespace) -> None:
    """Run a rank other than 0 under torchrun. It opens no port, and takes its work from rank 0."""
    _configure_logging()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from .loading import follow_service

    try:
        follow_service(arguments)
    except CommandError as error:
        error.show()
        os._exit(1)  # Python would first wait for the threads of an unfinished download.


class _Shutdown:
    """Finds out whether the server ends in good order."""

    def __init__(self, engine: "Engine", signalled: Callable[[], bool]) -> None:
        self._engine, self._signalled = engine, signalled
        self._leaving: str | None = None
        self._failures: list[str] = []
        self._lost_earlier: int | None = None

    def close_engine(self) -> None:
        if self._lost_earlier is None:
            self._lost_earlier = self._engine.stats().tiers.lost_blocks
        with contextlib.suppress(CommandError), self._engine:  # The error reaches every rank, so that all restart.
            if cause := self._unwanted_stop():
                raise CommandError(cause)

    def stop_on_failure(self, server: HttpServer) -> None:
        """A failed engine cannot recover, so the process exits and lets its supervisor restart it."""

        def stop(cause: str) -> None:
            self._failures.append(cause)
            server.should_exit = True

        def drain(cause: str) -> None:
            self._leaving = cause
            server.should_exit = True

        self._engine.on_failure(stop)
        self._engine.on_rank_leaving(drain)

    def finish(self) -> None:
        self.close_engine()
        if cause := self._unwanted_stop():
            self._failures.insert(0, cause)
        tiers = self._engine.stats().tiers
        if lost := tiers.lost_blocks - (self._lost_earlier or 0):
            self._failures.append(
                f"{lost} blocks were lost at shutdown: {tiers.store_error or 'they were not written'}"
            )
        if self._failures:
            raise CommandError("; ".join(self._failures))

    def _unwanted_stop(self) -> str | None:
        """A rank that leaves is a failure, unless this one is told to stop too, as when a whole job is ended."""
        return None if self._signalled() else self._leaving


@contextlib.contextmanager
def _long_lived_objects() -> Iterator[None]:
    """Keep the garbage collector from scanning torch's and numba's objects, which would slow loading and streams."""
    gc.disable()
    try:
        yield
        gc.collect()
        gc.freeze()
        release_freed_memory()
    finally:
        gc.enable()


def _allow_many_connections() -> None:
    """Under the usual limit of 1,024 open files, connections would fail long before the queue is full."""
    allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if ceiling == resource.RLIM_INFINITY else min(_OPEN_FILES, ceiling)
    if allowed < wanted:
        with contextlib.suppress(ValueError):  # macOS has a lower ceiling than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, ceiling))


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith(_VERBOSE_LOGGERS))
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T", handlers=[handler]
    )
    warnings.filterwarnings("ignore", module=r"PIL\.")  # Such as for a client's damaged EXIF data.


@contextlib.contextmanager
def _bind(host: str, port: int) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's algorithm only on sockets that name their protocol.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _port_errors(host, port):
            listener.bind((host, port))
        yield listener


@contextlib.contextmanager
def _port_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError) as error:
        raise CommandError(f"cannot listen on {host} port {port}: {error}; choose another --host or --port") from None


def _warn_if_exposed(arguments: argparse.Namespace, listener: socket.socket) -> None:
    local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    if arguments.allow_weight_updates and not arguments.api_key and not local:
        _log.warning("Whoever can reach this port can pause the server and replace its weights; --api-key prevents it")


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
