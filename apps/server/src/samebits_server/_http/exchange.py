"""One POST from its body to its reply. Every route that takes a body goes through this.

The body counts against the limit on bodies in flight until a worker has prepared the request. From then on the request
holds a part of the memory budget. Whatever it is doing ends when its client leaves.

Replies are encoded on the event loop as the client reads them, a short piece at a time. Long ones take turns, so that
one pass of the loop encodes at most one such piece.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samebits_chat_templates import Field

from .._limits import BODY_BYTES
from .body import BodiesInFlight, parse_body
from .memory import Holding
from .queue_limit import Budget
from .responses import json_pieces
from .workers import MustWaitError, Work, Workers

T = TypeVar("T")

_PIECE_CHARACTERS = 2**16
_JSON_HEADERS = ((b"content-type", b"application/json"),)


class Exchanges:
    """What the requests of one server share."""

    def __init__(self, request_memory: int) -> None:
        self.bodies = BodiesInFlight(request_memory)
        self.memory = Budget(request_memory)
        self.workers = Workers()
        self.encoding_turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def open(self, scope: Scope, receive: Receive, send: Send) -> AsyncIterator["Exchange"]:
        exchange = Exchange(self, Request(scope, receive), send)
        try:
            yield exchange
        finally:
            exchange.close()


class Exchange:
    def __init__(self, shared: Exchanges, request: Request, send: Send) -> None:
        self.path: str = request.scope["path"]
        self._shared, self._request, self._send = shared, request, send
        self.memory = Holding(shared.memory)
        self._work = Work(asyncio.get_running_loop().create_future(), self.memory)

    async def prepare(self, function: Callable[[Field], T], limit: int = BODY_BYTES) -> T:
        """Read the body, of at most `limit` bytes, and pass it to `function` in a worker thread."""
        waiting: list[tuple[Field, int]] = []  # Parsing empties a large body, so its result is kept during a wait.

        def attempt() -> T:
            parsed, size = waiting.pop() if waiting else (parse_body(body), self._work.retained)
            self._work.retained = size
            try:
                return function(parsed)
            except MustWaitError:
                waiting.append((parsed, size))
                raise

        async with self._shared.bodies.read(self._request, limit) as body:
            self._work.hang_up = asyncio.create_task(_disconnection(self._request.receive))
            return await self._shared.workers.run(attempt, len(body), self._work)

    def admit(self, size: int = 0) -> None:
        """Take memory for what the preparation has retained, and `size` bytes more."""
        self.memory.admit(self._work.retained + size)

    async def while_connected(self, reply: Coroutine[Any, Any, None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            replying = tasks.create_task(reply)
            await asyncio.wait([replying, self._work.hang_up], return_when=asyncio.FIRST_COMPLETED)
            replying.cancel()

    async def send(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def send_json(self, value: object) -> None:
        pieces = json_pieces(value)
        if len(first := _take(pieces)) < _PIECE_CHARACTERS:
            await self.send(Response(first, media_type="application/json"))
            return
        await self.start()
        await self.write([first])
        await self.write(pieces)
        await self.end()

    async def start(self, headers: Iterable[tuple[bytes, bytes]] = _JSON_HEADERS) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, texts: Iterable[str]) -> bool:
        """Returns whether there was anything to write."""
        texts = iter(texts)
        piece = _take(texts)
        written = bool(piece)
        while piece:
            await self._send({"type": "http.response.body", "body": piece.encode(), "more_body": True})
            if len(piece) < _PIECE_CHARACTERS:
                break
            async with self._shared.encoding_turn:
                await asyncio.sleep(0)
                piece = _take(texts)
        return written

    async def end(self) -> None:
        await self._send({"type": "http.response.body", "more_body": False})

    def close(self) -> None:
        self._work.hang_up.cancel()
        self.memory.release()


def _take(texts: Iterator[str]) -> str:
    """The next piece. It is shorter than `_PIECE_CHARACTERS` only if it is the last."""
    taken, length = [], 0
    for text in texts:
        taken.append(text)
        if (length := length + len(text)) >= _PIECE_CHARACTERS:
            break
    return "".join(taken)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
