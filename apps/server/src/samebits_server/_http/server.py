"""The uvicorn server, with graceful shutdown and timeouts for clients that stall.

A connection on which nothing could be written for `STALL_SECONDS` is dropped, which the routes see as a disconnect.
One that is owed no reply is closed if a request's headers are not complete `STALL_SECONDS` after it was opened, or
after the first byte since its last reply. That byte may also be of a body that was refused unread.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from .._limits import STALL_SECONDS

_log = logging.getLogger("samebits")

_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep an idle connection, so that they never write to a closed one.
_ERROR_FLUSH_SECONDS = 5  # Time for aborted requests to send their errors to their clients.
# The default send buffer holds megabytes, a whole long reply, which would hide a client that has stopped reading.
_SEND_BUFFER_BYTES = 2**16
_DISCARDED_AT_ONCE = 2**15


class HttpServer(uvicorn.Server):
    """On shutdown it refuses connections, waits `drain_seconds` for open requests, then calls `abort_requests`.

    It does not wait while it is `paused`, since no client could reach it to resume it.
    """

    def __init__(
        self,
        app: ASGIApp,
        drain_seconds: int,
        abort_requests: Callable[[], None],
        paused: Callable[[], bool] = lambda: False,
    ) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds + _ERROR_FLUSH_SECONDS,
        )
        super().__init__(config)
        self._drain_seconds = drain_seconds
        self._abort_requests, self._paused = abort_requests, paused
        self.signalled = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.signalled:  # uvicorn would take it for a second Ctrl-C, and cut short a drain that has begun.
            self.signalled, self.should_exit = True, False
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.create_task(self._abort_after_timeout())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _abort_after_timeout(self) -> None:
        seconds = 0 if self._paused() else self._drain_seconds
        await asyncio.sleep(seconds)
        if unfinished := len(self.server_state.tasks):
            _log.warning("Ending the requests that have not finished in %d s: %d", seconds, unfinished)
        await asyncio.to_thread(self._abort_requests)


class _Connection(H11Protocol):
    _stall_timer: asyncio.TimerHandle | None = None
    _headers_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        transport.set_write_buffer_limits(high=0)  # Any unsent byte then starts the stall timer.
        self._time_headers()

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle is not None and not self.cycle.response_complete:
            self._cancel_headers_timer()

    def data_received(self, data: bytes) -> None:
        if answered := self.cycle is not None and self.cycle.response_complete:
            self._time_headers()
        super().data_received(data)
        if answered and len(data) >= _DISCARDED_AT_ONCE and self.cycle.response_complete:
            self.flow.pause_reading()
            self._resuming = self.loop.create_task(self._resume_in_turn())

    async def _resume_in_turn(self) -> None:
        """Refused bodies are read and discarded. They take turns, so that many cannot slow each pass of the loop."""
        async with self.app_state.setdefault("samebits.discarding", asyncio.Lock()):
            await asyncio.sleep(0)
        self.flow.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_stall_timer()
        self._cancel_headers_timer()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_stall_timer()

    def resume_writing(self) -> None:
        self._cancel_stall_timer()
        super().resume_writing()

    def _time_headers(self) -> None:
        if self._headers_timer is None:
            self._headers_timer = self.loop.call_later(STALL_SECONDS, self.transport.close)

    def _cancel_headers_timer(self) -> None:
        if self._headers_timer is not None:
            self._headers_timer.cancel()
            self._headers_timer = None

    def _start_stall_timer(self) -> None:
        self._stall_timer = self.loop.call_later(STALL_SECONDS, self._check, self.transport.get_write_buffer_size())

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()

    def _check(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._start_stall_timer()
        else:
            _log.warning("A client has read nothing for %g s, so its connection is dropped", STALL_SECONDS)
            self.transport.abort()
