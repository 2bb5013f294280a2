"""Serves one generating request: reads its body, and sends the reply as JSON or as server-sent events.

However a request ends, its generation is cancelled and recorded exactly once. A client that disconnects ends it at
once, streamed or not.
"""

import asyncio
import time
from collections.abc import Iterable

import attrs
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from samebits_engine import PromptTooLongError

from .._errors import ApiError
from .._generation.service import ModelService
from .._http.body import parse_body, read_body
from .._http.queue_limit import Reservation
from .._http.responses import json_response
from .._observability.monitor import RequestMonitor
from .error_responses import as_api_error, error_response
from .handler import ApiHandler
from .ignored_fields import IgnoredFieldLog

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


@attrs.frozen
class GenerationEndpoint:
    """The ASGI application of one API's route."""

    handler_type: type[ApiHandler]
    service: ModelService
    monitor: RequestMonitor
    ignored: IgnoredFieldLog
    ping_seconds: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = time.monotonic()
        request = Request(scope, receive)
        body = await read_body(request)
        responder = await run_in_threadpool(self._begin, body, scope, asyncio.get_running_loop())
        generation = responder.handler.generation
        del body  # A request may wait long, and its body may be large.
        try:
            await responder.respond(request, send)
        finally:
            generation.cancel()
            self.monitor.ended(scope["path"], responder.handler.id, generation, arrived, responder.error)

    def _begin(self, body: bytearray, scope: Scope, loop: asyncio.AbstractEventLoop) -> "_Responder":
        fields = parse_body(body)
        handler = self.handler_type(self.service, fields)
        self.ignored.report(scope["path"], fields)
        Reservation.of(scope).resize(len(handler.generation.choices))
        try:
            handler.generation.start(loop, streamed=handler.streamed)
        except PromptTooLongError as error:
            if not (handler.streamed and handler.streams_context_overflow):
                raise
            return _Responder(handler, self.ping_seconds, as_api_error(error))
        return _Responder(handler, self.ping_seconds)


@attrs.define
class _Responder:
    handler: ApiHandler
    ping_seconds: float
    error: ApiError | None = None

    async def respond(self, request: Request, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(self._stream(send) if self.handler.streamed else self._send_json(request, send))
            hang_up = tasks.create_task(_disconnection(request.receive))
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            work.cancel()
            hang_up.cancel()

    async def _send_json(self, request: Request, send: Send) -> None:
        generation = self.handler.generation
        try:
            while not generation.finished:
                for _ in await generation.step():
                    pass
            response = await run_in_threadpool(lambda: json_response(self.handler.full_response()))
        except ApiError as error:
            self.error = error
            response = error_response(request.scope["path"], error)
        await response(request.scope, request.receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await _write(send, self.handler.stream_start())
        if self.error is None:
            try:
                await self._relay(send)
            except ApiError as error:
                self.error = error
        await _write(send, self.handler.stream_error(self.error) if self.error else self.handler.stream_end())
        await send({"type": "http.response.body", "more_body": False})

    async def _relay(self, send: Send) -> None:
        """Pings are timed from the last write, not the last token, because the output parser may hold tokens back."""
        handler, clock = self.handler, asyncio.get_running_loop().time
        written_at = clock()
        while not handler.generation.finished:
            try:
                async with asyncio.timeout_at(written_at + self.ping_seconds):
                    updates = await handler.generation.step()
                events = [event for update in updates for event in handler.stream_update(update)]
            except TimeoutError:
                events = list(handler.stream_ping())
            if events:
                await _write(send, events)
                written_at = clock()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _write(send: Send, events: Iterable[str]) -> None:
    await send({"type": "http.response.body", "body": "".join(events).encode(), "more_body": True})
