"""Serves the routes that control the server, which must work however busy it is.

They take no place in the queue, no part of the memory budget and none of the workers that prepare requests. Instead
their bodies are small, and each kind of operation has a lane of its own, so that /resume never waits behind a load or a
pause. An operation that was accepted runs to its end, even if its client leaves.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from samebits_chat_templates import Field

from .._errors import ApiError, busy
from .._limits import CONTROL_BODY_BYTES, CONTROL_QUEUE
from .body import body_chunks, parse_body

T = TypeVar("T")


class Lane:
    """Runs operations in threads of its own, in the order of their arrival. Only the event loop uses it."""

    def __init__(self, operations: str, threads: int = 1, limit: int = CONTROL_QUEUE) -> None:
        self._operations, self._limit, self._open = operations, limit, 0
        self._threads = ThreadPoolExecutor(threads, "samebits-control")

    async def run(self, operation: Callable[[], T]) -> T:
        if self._open >= self._limit:
            raise busy(f"{self._open} {self._operations} have not finished yet, which is the limit")
        self._open += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(operation))
        finally:
            self._open -= 1


async def read_small_body(request: Request) -> Field:
    """No body is an empty object."""
    body = bytearray()
    async for chunk in body_chunks(request):
        body += chunk
        if len(body) > CONTROL_BODY_BYTES:
            raise ApiError(f"the request body is larger than the limit of {CONTROL_BODY_BYTES} bytes", status=413)
    return parse_body(body) if body else Field({})
