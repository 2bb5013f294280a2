"""Backpressure: the limit on accepted work, above which requests get 429.

Every POST reserves one place in the queue before its body is read, so a refusal is cheap, and holds it until its reply
has ended. A request with several choices then reserves a place for each. It is refused only if other requests have
filled the queue, so no request is too large ever to be served.

The routes that control the server are exempt: the queue of a paused server fills, and only they can empty it.
"""

import threading
from collections.abc import Awaitable, Callable, Collection

import attrs
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .._errors import ApiError, busy

_RESERVATION = "samebits.reservation"


@attrs.define
class Budget:
    """An amount that all requests share: places in the queue, or bytes."""

    limit: int
    held: int = 0
    lock: threading.Lock = attrs.field(factory=threading.Lock)


@attrs.define
class Reservation:
    """The places that one request holds in the queue. Thread-safe."""

    _queue: Budget
    _count: int = 0

    @staticmethod
    def of(scope: Scope) -> "Reservation":
        reservation: Reservation = scope[_RESERVATION]
        return reservation

    def resize(self, count: int) -> None:
        """Hold `count` places in all."""
        queue = self._queue
        with queue.lock:
            others = queue.held - self._count
            if others >= queue.limit:
                raise busy(f"the queue is full: it holds {others} choices, and the limit is {queue.limit}")
            queue.held, self._count = others + count, count

    def release(self) -> None:
        with self._queue.lock:
            self._queue.held -= self._count
            self._count = 0


@attrs.frozen
class QueueLimitMiddleware:
    app: ASGIApp
    queue: Budget
    refuse: Callable[[Request, Exception], Awaitable[Response]]
    exempt: Collection[str] = ()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, reservation = self.app, Reservation(self.queue)
        if scope.get("method") == "POST" and scope["path"] not in self.exempt:
            try:
                reservation.resize(1)
            except ApiError as error:
                app = await self.refuse(Request(scope), error)
        try:
            await app({**scope, _RESERVATION: reservation}, receive, send)
        finally:
            reservation.release()
