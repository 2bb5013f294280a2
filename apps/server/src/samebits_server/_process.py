"""The life of a server: claim the port, load the model, serve, drain.

The port comes first, before torch is even imported, so that the commonest mistake costs no wait. It is bound but
refuses connections until the model is ready. SIGINT and SIGTERM both end the process by way of the engine's `close`.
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

_log = logging.getLogger("samebits")

_DRAIN_SECONDS = 30
_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep an idle connection, so that they never write to a closed one.
# The engine's thread takes the GIL again after each kernel. At Python's default of 5 ms a wait, a thread that
# renders a long chat would hold up every stream for as long as it ran.
_SWITCH_INTERVAL_SECONDS = 0.0001


def serve(arguments: argparse.Namespace) -> None:
    began = time.monotonic()
    _configure_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), _bind(arguments.host, arguments.port) as listener:
        from ._app import create_app
        from ._loading import load_service

        with load_service(arguments) as service:
            config = uvicorn.Config(
                create_app(service, api_key=arguments.api_key),
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
            gc.freeze()  # Or each full collection would walk all of torch and numba, with every stream waiting.
            sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
            with _port_errors(arguments.host, arguments.port):
                listener.listen()
            _log.info(
                "Serving %s at %s after %.1f s: context %d tokens, fingerprint %s",
                service.name,
                _url(listener),
                time.monotonic() - began,
                service.engine.context_limit,
                service.engine.fingerprint,
            )
            uvicorn.Server(config).run([listener])


def _configure_logging() -> None:
    """Our own packages log from INFO, and all others from WARNING."""
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith("samebits"))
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
