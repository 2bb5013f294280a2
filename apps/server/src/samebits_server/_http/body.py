"""Reads a request's body and parses it as JSON, within the limits on size, depth and time.

The result is a `Field`, which checks the JSON type of each value as it is read. Whoever uses a value checks its range.
"""

import asyncio
import contextlib
import json
import sys
import time
from collections.abc import AsyncIterator
from typing import Any, NoReturn

from starlette.requests import Request

from samebits_chat_templates import Field

from .._errors import ApiError, busy
from .._limits import (
    BIASES,
    BODY_BYTES,
    BODY_CLASSES,
    BODY_SHARES,
    JSON_BRACKETS,
    JSON_COMMAS,
    JSON_DEPTH,
    JSON_FRACTIONS,
    JSON_STRINGS,
    MESSAGES,
    SLOWEST_BODY_RATE,
    STALL_SECONDS,
    TOOLS,
    check_limit,
)
from .memory import mebibytes
from .workers import body_class, check_client, may_run_again, retain

_LENGTH_LIMITS = {"messages": MESSAGES, "input": MESSAGES, "tools": TOOLS, "logit_bias": BIASES}
_NUMBER_CHARACTERS = 25
_PAUSE_SECONDS_PER_BYTE = 2e-9


class BodiesInFlight:
    """The bodies that are being read or prepared. It is used only on the event loop.

    Each class of sizes has a limit of its own, so that larger bodies never cause a refusal. A body is never refused
    while it is the only one in its class.
    """

    def __init__(self, request_memory: int) -> None:
        self._limits = [int(request_memory * share) for share in BODY_SHARES]
        self.held = [0] * len(BODY_CLASSES)

    @contextlib.asynccontextmanager
    async def read(self, request: Request, limit: int = BODY_BYTES) -> AsyncIterator[bytearray]:
        """A body counts with its stated length from the start, so that it is refused before it is read."""
        body, counted, chunks = bytearray(), 0, body_chunks(request, limit)
        try:
            _check_size(stated := int(request.headers.get("content-length", 0)), limit)
            counted = self._recount(0, stated)
            async for chunk in chunks:
                body += chunk
                if len(body) > counted:
                    counted = self._recount(counted, len(body))
            yield body
        except ApiError as error:
            if error.status == 429 and "close" in request.headers.get("connection", "").lower():
                async for _ in chunks:  # Closing the connection on unread bytes would destroy the reply.
                    pass
            raise
        finally:
            body.clear()
            self.held[body_class(counted)] -= counted

    def _recount(self, old: int, new: int) -> int:
        before, after = body_class(old), body_class(new)
        others = self.held[after] - (old if before == after else 0)
        if others and others + new > self._limits[after]:
            held = f"{mebibytes(others)} of request bodies of this size are being read or prepared"
            raise busy(f"{held}, and the limit is {mebibytes(self._limits[after])}")
        self.held[before] -= old
        self.held[after] += new
        return new


async def body_chunks(request: Request, limit: int = BODY_BYTES) -> AsyncIterator[bytes]:
    """A body that only trickles in would keep its place from others, so it has a lowest speed too."""
    clock, stream, size = asyncio.get_running_loop().time, request.stream(), 0
    began = clock()
    while True:
        stalled_at, too_slow_at = clock() + STALL_SECONDS, began + 2 * STALL_SECONDS + size / SLOWEST_BODY_RATE
        try:
            async with asyncio.timeout_at(min(stalled_at, too_slow_at)):
                chunk = await anext(stream, None)
        except TimeoutError:
            stalled = f"no more of the request body has come for {STALL_SECONDS:g} s"
            too_slow = f"the request body comes at less than {SLOWEST_BODY_RATE} bytes a second"
            raise ApiError(stalled if stalled_at <= too_slow_at else too_slow, status=408) from None
        if chunk is None:
            return
        _check_size(size := size + len(chunk), limit)
        yield chunk


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(f"the request body is larger than the limit of {limit} bytes", status=413)


def parse_body(body: bytearray) -> Field:
    """Values are counted before they are parsed, because millions of them take gigabytes, and seconds with the GIL."""
    check_limit("the number of opening brackets in the body", body.count(b"{") + body.count(b"["), JSON_BRACKETS)
    check_limit("the number of commas in the body", body.count(b","), JSON_COMMAS)
    if (quotes := body.count(b'"')) > 2 * JSON_STRINGS:
        escaped = body.replace(b"\\\\", b"").count(b'\\"')
        check_limit("the number of strings in the body", (quotes - escaped) // 2, JSON_STRINGS)
    reader, size = _Reader(), len(body)
    try:
        value = json.loads(
            _take_text(body),
            parse_int=reader.integer,
            parse_float=reader.fraction,
            object_hook=reader.object,
            parse_constant=_refuse_constant,
        )
    except RecursionError:
        _refuse_depth()
    except ValueError as error:
        raise ApiError(f"the request body is not valid JSON: {error}") from None
    _give_way(size)
    if not isinstance(value, dict):
        raise ApiError("the request body must be a JSON object")
    for name, limit in _LENGTH_LIMITS.items():
        if isinstance(items := value.get(name), list | dict):
            check_limit(f"the length of {name}", len(items), limit, param=name)
    value = reader.well_formed(value, depth=1)
    retain(reader.size)
    return Field(value)


def _take_text(body: bytearray) -> str:
    """Empties the body unless it may be needed again, which saves holding it three times."""
    text = body.decode(json.detect_encoding(body), "surrogatepass")
    if not may_run_again():
        body.clear()
    _give_way(len(text))
    return text


def _give_way(size: int) -> None:
    """Each pass over a huge text holds the GIL for up to 0.1 s. A short request can end in the pause after one."""
    if size > BODY_CLASSES[-2]:
        time.sleep(size * _PAUSE_SECONDS_PER_BYTE)


def _without_surrogates(text: str) -> str:
    """Most texts have none, and are not copied."""
    with contextlib.suppress(UnicodeEncodeError):
        text.encode()
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _Reader:
    """The parser is written in C, and lets other threads run only when it calls Python functions such as these."""

    def __init__(self) -> None:
        self.size = 0
        self._fractions = 0

    def integer(self, text: str) -> int:
        if len(text) > _NUMBER_CHARACTERS:
            self._count_fractions(len(text))
        return int(text)

    def fraction(self, text: str) -> float:
        self._count_fractions(1)
        return float(text)

    def object(self, value: dict[str, Any]) -> dict[str, Any]:
        check_client()
        return value

    def well_formed(self, value: Any, depth: int) -> Any:
        """Limit the nesting depth, and replace lone surrogates, which JavaScript clients leave when they cut text."""
        self.size += sys.getsizeof(value)
        if isinstance(value, str):
            return value if value.isascii() else _without_surrogates(value)
        if not isinstance(value, dict | list):
            return value
        if depth > JSON_DEPTH:
            _refuse_depth()
        check_client()
        if isinstance(value, dict):
            return {self.well_formed(key, depth): self.well_formed(item, depth + 1) for key, item in value.items()}
        for index, item in enumerate(value):
            if type(item) is not int:
                value[index] = self.well_formed(item, depth + 1)
        return value

    def _count_fractions(self, count: int) -> None:
        """These are slow to print, as a template does. So is a very long integer, which counts once for each digit."""
        self._fractions += count
        if self._fractions > JSON_FRACTIONS:
            raise ApiError(f"the request body has more fractions and digits of huge integers than {JSON_FRACTIONS}")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _refuse_depth() -> NoReturn:
    raise ApiError(f"the request body nests deeper than the limit of {JSON_DEPTH} levels") from None
