"""The server process: bind the port, load the model, serve, and drain on shutdown.

The port is bound before torch is even imported, so that a port in use is reported at once. It refuses connections
until the model is ready. Until then SIGINT and SIGTERM end the process immediately; afterwards they shut it down
gracefully, through the engine's `close`.
"""

import argparse
import contextlib
import gc
import logging
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator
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
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as resources:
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
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, signal.default_int_handler)  # uvicorn raises the signal again once it has drained.
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        with _port_errors(arguments.host, arguments.port):
            listener.listen()
        model = f"context {service.engine.context_limit} tokens, fingerprint {service.engine.fingerprint}"
        _log.info("Serving %s at %s after %.1f s: %s", service.name, _url(listener), time.monotonic() - began, model)
        _run(HttpServer(app, arguments.drain_timeout, service.engine.close), listener, service.engine)


def follow(arguments: argparse.Namespace) -> None:
    """Run a rank other than 0 under torchrun. It opens no port, and takes its work from rank 0."""
    _configure_logging()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from .loading import follow_service

    follow_service(arguments)


def _run(server: HttpServer, listener: socket.socket, engine: "Engine") -> None:
    """A failed engine cannot recover, so the process exits and lets its supervisor restart it."""
    causes = []

    def stop(cause: str) -> None:
        causes.append(cause)
        server.should_exit = True

    engine.on_failure(stop)
    server.run([listener])
    if causes:
        raise CommandError(causes[0])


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


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
