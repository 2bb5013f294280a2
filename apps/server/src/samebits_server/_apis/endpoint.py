"""One generating request, from its body to the last byte of its reply, whole or as server-sent events.

However an exchange ends, its generation is cancelled and accounted for exactly once. A client that hangs up ends
it at once, streamed or not.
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
from .._generation.service import Service
from .._http.body import parse_body, read_body
from .._http.queue_limit import Places
from .._http.responses import json_response
from .._observability.monitor import Monitor
from .error_responses import as_api_error, error_response
from .handler import Reply

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


@attrs.frozen
class GeneratingRoute:
    """An ASGI application that answers in one wire format."""

    format: type[Reply]
    service: Service
    monitor: Monitor
    ping_seconds: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = time.monotonic()
        request = Request(scope, receive)
        body = await read_body(request)
        exchange = await run_in_threadpool(self._begin, body, Places.of(scope), asyncio.get_running_loop())
        del body  # A request may wait long, and its body may be large.
        try:
            await exchange.deliver(request, send)
        finally:
            exchange.reply.generation.cancel()
            self.monitor.ended(scope["path"], exchange.reply.id, exchange.reply.generation, arrived, exchange.error)

    def _begin(self, body: bytearray, places: Places, loop: asyncio.AbstractEventLoop) -> "_Exchange":
        reply = self.format(self.service, parse_body(body))
        places.take(len(reply.generation.choices))
        try:
            reply.generation.start(loop, streamed=reply.streamed)
        except PromptTooLongError as error:
            if not (reply.streamed and reply.streams_too_long):
                raise
            return _Exchange(reply, self.ping_seconds, as_api_error(error))
        return _Exchange(reply, self.ping_seconds)


@attrs.define
class _Exchange:
    reply: Reply
    ping_seconds: float
    error: ApiError | None = None

    async def deliver(self, request: Request, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(self._stream(send) if self.reply.streamed else self._whole(request, send))
            hang_up = tasks.create_task(_disconnection(request.receive))
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            work.cancel()
            hang_up.cancel()

    async def _whole(self, request: Request, send: Send) -> None:
        generation = self.reply.generation
        try:
            while not generation.finished:
                for _ in await generation.step():
                    pass
            response = await run_in_threadpool(lambda: json_response(self.reply.whole()))
        except ApiError as error:
            self.error = error
            response = error_response(request.scope["path"], error)
        await response(request.scope, request.receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await _write(send, self.reply.opening())
        if self.error is None:
            try:
                await self._relay(send)
            except ApiError as error:
                self.error = error
        await _write(send, self.reply.failure(self.error) if self.error else self.reply.closing())
        await send({"type": "http.response.body", "more_body": False})

    async def _relay(self, send: Send) -> None:
        """Tokens that a parser holds back are silence too, so pings are timed from the last write."""
        reply, clock = self.reply, asyncio.get_running_loop().time
        written_at = clock()
        while not reply.generation.finished:
            try:
                async with asyncio.timeout_at(written_at + self.ping_seconds):
                    updates = await reply.generation.step()
                events = [event for update in updates for event in reply.progress(update)]
            except TimeoutError:
                events = list(reply.ping())
            if events:
                await _write(send, events)
                written_at = clock()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _write(send: Send, events: Iterable[str]) -> None:
    await send({"type": "http.response.body", "body": "".join(events).encode(), "more_body": True})
