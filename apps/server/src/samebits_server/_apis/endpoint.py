"""Serves one generating request: prepares it, and sends the reply as JSON or as server-sent events.

However a request ends, its generation is cancelled and recorded exactly once. A client that disconnects ends it at
once, streamed or not.
"""

import asyncio

import attrs
from starlette.types import Receive, Scope, Send

from samebits_chat_templates import Field

from .._errors import ApiError
from .._generation.generation import Generation
from .._generation.open_replies import OpenReplies
from .._generation.request import GenerationRequest
from .._generation.service import ModelService
from .._http.exchange import Exchange, Exchanges
from .._http.queue_limit import Reservation
from .._observability.monitor import RequestMonitor
from .._observability.timeline import Timeline
from .error_responses import error_response
from .handler import ApiHandler, StreamedRefusal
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
    exchanges: Exchanges
    replies: OpenReplies
    monitor: RequestMonitor
    ignored: IgnoredFieldLog
    ping_seconds: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.monitor.arrival() as timeline:
            async with self.exchanges.open(scope, receive, send) as exchange:
                await self._serve(exchange, Reservation.of(scope), timeline)

    async def _serve(self, exchange: Exchange, reservation: Reservation, timeline: Timeline) -> None:
        loop = asyncio.get_running_loop()
        try:
            handler = await exchange.prepare(lambda body: self._begin(body, exchange, reservation, timeline, loop))
        except StreamedRefusal as refusal:
            nothing = Generation(GenerationRequest(engine_requests=()), self.service)
            self.monitor.ended(exchange.path, refusal.reply_id, nothing, timeline, refusal)
            await exchange.start(_STREAM_HEADERS)
            await exchange.write([refusal.events])
            await exchange.end()
            return
        responder = _Responder(handler, exchange, self.ping_seconds)
        try:
            with self.replies.holding(handler.generation, handler.prompt_ids):
                await exchange.while_connected(responder.stream() if handler.streamed else responder.send_json())
        finally:
            handler.generation.close()
            self.monitor.ended(exchange.path, handler.id, handler.generation, timeline, responder.error)

    def _begin(
        self,
        body: Field,
        exchange: Exchange,
        reservation: Reservation,
        timeline: Timeline,
        loop: asyncio.AbstractEventLoop,
    ) -> ApiHandler:
        handler = self.handler_type(self.service, body)
        self.ignored.report(exchange.path, body)
        size = handler.check_reply_size(exchange.memory)
        reservation.resize(len(handler.generation.choices))
        exchange.admit(size.bytes_of_scores)
        timeline.submitting()
        handler.generation.start(loop, size, timeline.watch, streamed=handler.streamed)
        return handler


@attrs.define
class _Responder:
    handler: ApiHandler
    exchange: Exchange
    ping_seconds: float
    error: ApiError | None = None

    async def send_json(self) -> None:
        generation = self.handler.generation
        try:
            while not generation.finished:
                for _ in await generation.step():
                    pass
                if generation.outdated:
                    await generation.restart()
        except ApiError as error:
            await self.exchange.send(error_response(self.exchange.path, self._fail(error)))
        else:
            await self.exchange.send_json(self.handler.full_response())

    async def stream(self) -> None:
        await self.exchange.start(_STREAM_HEADERS)
        await self.exchange.write(self.handler.stream_start())
        try:
            await self._relay()
        except ApiError as error:
            await self.exchange.write(self.handler.stream_error(self._fail(error)))
        else:
            await self.exchange.write(self.handler.stream_end())
        await self.exchange.end()

    async def _relay(self) -> None:
        """Pings are timed from the last write, not the last token, because the output parser may hold tokens back."""
        handler, clock = self.handler, asyncio.get_running_loop().time
        written_at = clock()
        while not handler.generation.finished:
            try:
                async with asyncio.timeout_at(written_at + self.ping_seconds):
                    updates = await handler.generation.step()
                events = handler.stream_updates(updates)
            except TimeoutError:
                events = handler.stream_ping()
            if await self.exchange.write(events):
                written_at = clock()

    def _fail(self, error: ApiError) -> ApiError:
        """Its traceback refers back to this, which would keep the reply in memory."""
        self.handler.generation.close()
        self.error = error.with_traceback(None)
        return error
