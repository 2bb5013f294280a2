"""The life of a server: claim the port, load the model, serve, drain.

The port comes first, before torch is even imported, so that the commonest mistake costs no wait. It is bound but
refuses connections until the model is ready. Until then SIGINT and SIGTERM end the process at once; from then on
they end it by way of the engine's `close`.
"""

import argparse
import contextlib
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Iterator

import uvicorn

from ._errors import CommandError
from ._heap import release_freed_memory

_log = logging.getLogger("samebits")

_TALKERS = ("samebits", "uvicorn")  # These log from INFO, and all others from WARNING.
_DRAIN_SECONDS = 30
_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep an idle connection, so that they never write to a closed one.
# While a long chat is rendered, the engine's thread waits this long for the GIL each time it returns from a kernel.
_SWITCH_INTERVAL_SECONDS = 0.0001


def serve(arguments: argparse.Namespace) -> None:
    began = time.monotonic()
    _configure_logging()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # torch would report a KeyboardInterrupt as a fault of the model.
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as resources:
        listener = resources.enter_context(_bind(arguments.host, arguments.port))
        with _long_lived_objects():
            from ._app import create_app
            from ._loading import load_service

            service = resources.enter_context(load_service(arguments))
        config = uvicorn.Config(
            create_app(service, api_key=arguments.api_key),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, signal.default_int_handler)  # uvicorn raises the signal again once it has drained.
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        with _port_errors(arguments.host, arguments.port):
            listener.listen()
        model = f"context {service.engine.context_limit} tokens, fingerprint {service.engine.fingerprint}"
        _log.info("Serving %s at %s after %.1f s: %s", service.name, _url(listener), time.monotonic() - began, model)
        uvicorn.Server(config).run([listener])


@contextlib.contextmanager
def _long_lived_objects() -> Iterator[None]:
    """Keep the garbage collector from walking all of torch and numba: often at first, and later under every stream."""
    gc.disable()
    try:
        yield
        gc.collect()
        gc.freeze()
        release_freed_memory()
    finally:
        gc.enable()


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith(_TALKERS))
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
