"""The prefill server's side of a handoff. A disconnect cancels the prefill; the part already computed is kept."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from samebits_engine import CacheReport, Event, Finished, Job, Started

from .._errors import ApiError
from .._generation.service import ModelService
from .._http.body import parse_body, read_body
from .._http.responses import json_response, to_json
from .._observability.monitor import RequestMonitor
from .protocol import HEARTBEAT_SECONDS, MISMATCH_STATUS, PATH, identity_of, mismatch, read_request, write_response


class PrefillRoute:
    def __init__(self, service: ModelService, monitor: RequestMonitor) -> None:
        self._engine = service.engine
        self._identity = identity_of(service)
        self._monitor = monitor

    async def handle(self, request: Request) -> Response:
        if request.method != "POST":
            return json_response({"identity": self._identity})
        arrived, loop = time.monotonic(), asyncio.get_running_loop()
        inbox: asyncio.Queue[Event] = asyncio.Queue()

        def hand_over(events: Sequence[Event]) -> None:
            for event in events:
                if not loop.is_closed():
                    loop.call_soon_threadsafe(inbox.put_nowait, event)

        def submit(data: bytearray) -> Job:
            body = parse_body(data)
            if difference := mismatch(body["identity"].optional_mapping() or {}, self._identity):
                raise ApiError(difference, status=MISMATCH_STATUS)
            try:
                return self._engine.submit([read_request(body)], hand_over)
            except RuntimeError as error:
                raise ApiError(str(error), status=503) from None

        job = await run_in_threadpool(submit, await read_body(request))
        return StreamingResponse(self._answer(job, inbox, arrived), media_type="application/json")

    async def _answer(self, job: Job, inbox: asyncio.Queue[Event], arrived: float) -> AsyncIterator[str]:
        report: CacheReport | None = None
        finished: Finished | None = None
        try:
            while finished is None:
                try:
                    event = await asyncio.wait_for(inbox.get(), HEARTBEAT_SECONDS)
                except TimeoutError:
                    yield "\n"
                    continue
                if isinstance(event, Started):
                    report = event.cache_report
                elif isinstance(event, Finished):
                    finished = event
            yield to_json(write_response(finished))
        finally:
            job.cancel()
            self._monitor.prefilled(PATH, report, finished, arrived)
