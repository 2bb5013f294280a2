"""The prefill server's side of a handoff. A disconnect cancels the prefill; the part already computed is kept.

So does a pause, since the decode server would otherwise wait for as long as that lasts.
"""

import asyncio
from collections.abc import Sequence

import attrs
from starlette.types import Receive, Scope, Send

from samebits_chat_templates import Field
from samebits_engine import CacheReport, Engine, Event, Finished, Job, Request, Started, UnknownAdapterError

from .._errors import ApiError
from .._generation.service import PROMPT_TOKEN_BYTES, ModelService
from .._http.exchange import Exchange, Exchanges
from .._http.responses import json_response, to_json
from .._limits import HANDOFF_BODY_BYTES, HANDOFF_ITEMS, check_limit
from .._observability.monitor import RequestMonitor
from .._observability.timeline import Timeline
from .protocol import (
    HEARTBEAT_SECONDS,
    MISMATCH_STATUS,
    PATH,
    identity_of,
    mismatch,
    read_images,
    read_request,
    write_response,
)


class PrefillRoute:
    """An ASGI application."""

    def __init__(self, service: ModelService, exchanges: Exchanges, monitor: RequestMonitor) -> None:
        self._service, self._engine = service, service.engine
        self._exchanges = exchanges
        self._monitor = monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await json_response({"identity": identity_of(self._service)})(scope, receive, send)
            return
        with self._monitor.arrival() as timeline:
            async with self._exchanges.open(scope, receive, send) as exchange:
                await self._serve(exchange, _Prefill(timeline))

    async def _serve(self, exchange: Exchange, prefill: "_Prefill") -> None:
        request, job = await exchange.prepare(lambda body: self._submit(body, exchange, prefill), HANDOFF_BODY_BYTES)
        try:
            await exchange.while_connected(prefill.answer(exchange, job, self._engine))
        finally:
            job.cancel()
            self._monitor.prefilled(PATH, request, prefill.report, prefill.finished, prefill.timeline)

    def _submit(self, body: Field, exchange: Exchange, prefill: "_Prefill") -> tuple[Request, Job]:
        identity = body["identity"].optional_mapping() or {}
        check_limit("the number of parts in identity", len(identity), HANDOFF_ITEMS, param="identity")
        adapter, has_images = body["adapter"].optional_text(), bool(body["images"].value)
        if difference := mismatch(identity, identity_of(self._service, adapter, has_images)):
            raise ApiError(difference, status=MISMATCH_STATUS)
        if self._engine.paused:
            raise ApiError("the server is paused", status=503)
        request = read_request(body)
        if has_images:
            request = attrs.evolve(request, images=read_images(body, self._service))
        exchange.admit(len(request.prompt) * PROMPT_TOKEN_BYTES)
        prefill.timeline.submitting()
        try:
            return request, self._engine.submit([request], prefill.listen)
        except UnknownAdapterError as error:
            raise ApiError(str(error), status=MISMATCH_STATUS) from None
        except RuntimeError as error:
            raise ApiError(str(error), status=503) from None


class _Prefill:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.report: CacheReport | None = None
        self.finished: Finished | None = None
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Event] = asyncio.Queue()

    def listen(self, events: Sequence[Event]) -> None:
        """The engine's thread calls this."""
        self.timeline.watch(events)
        for event in events:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._inbox.put_nowait, event)

    async def answer(self, exchange: Exchange, job: Job, engine: Engine) -> None:
        await exchange.start()
        while self.finished is None:
            try:
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    event = await self._inbox.get()
            except TimeoutError:
                if engine.paused:
                    job.cancel()
                await exchange.write(["\n"])
                continue
            if isinstance(event, Started):
                self.report = event.cache_report
            elif isinstance(event, Finished):
                self.finished = event
        await exchange.write([to_json(write_response(self.finished))])
        await exchange.end()
