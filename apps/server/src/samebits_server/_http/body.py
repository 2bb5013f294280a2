"""From a request's bytes to typed fields.

Null reads as absent, and fields that nobody asks for are ignored. Only JSON types are checked here: the range of
a value is checked by whoever gives it meaning.
"""

import asyncio
import json
import sys
from typing import Any, NoReturn

import attrs
from starlette.requests import Request

from .._errors import ApiError
from .._limits import BIASES, BODY_BYTES, JSON_BRACKETS, JSON_DEPTH, MESSAGES, STALL_SECONDS, TOOLS, check_limit
from .responses import Json

_LENGTH_LIMITS = {"messages": MESSAGES, "input": MESSAGES, "tools": TOOLS, "logit_bias": BIASES}


@attrs.frozen
class Fields:
    """A JSON object. `path` is its place in the request, for messages."""

    values: Json
    path: str = ""

    def flag(self, name: str, *, default: bool = False) -> bool:
        value: bool | None = self._typed(name, (bool,), "true or false")
        return default if value is None else value

    def text(self, name: str) -> str | None:
        value: str | None = self._typed(name, (str,), "a string")
        return value

    def integer(self, name: str) -> int | None:
        value = self._typed(name, (int, float), "an integer")
        if isinstance(value, float) and not value.is_integer():
            self.refuse(name, "must be an integer")
        return None if value is None else int(value)

    def number(self, name: str) -> float | None:
        value = self._typed(name, (int, float), "a number")
        if value is not None and abs(value) > sys.float_info.max:
            self.refuse(name, "must be a finite number")
        return None if value is None else float(value)

    def texts(self, name: str) -> list[str]:
        """A list of strings, or one string."""
        value = self.values.get(name)
        return [value] if isinstance(value, str) else self._listed(name, str, "a string or a list of strings")

    def integers(self, name: str) -> list[int]:
        return self._listed(name, int, "a list of integers")

    def nested(self, name: str) -> "Fields":
        return Fields(self._typed(name, (dict,), "an object") or {}, f"{self.path}{name}.")

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise ApiError(f"{self.path}{name} {problem}", param=self.path + name)

    def _typed(self, name: str, types: tuple[type, ...], description: str) -> Any:
        value = self.values.get(name)
        if value is not None and type(value) not in types:
            self.refuse(name, f"must be {description}")
        return value

    def _listed(self, name: str, kind: type, description: str) -> list[Any]:
        items = self._typed(name, (list,), description) or []
        if any(type(item) is not kind for item in items):
            self.refuse(name, f"must be {description}")
        return items


async def read_body(request: Request) -> bytearray:
    too_large = ApiError(f"the request body is larger than the limit of {BODY_BYTES} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    body, clock = bytearray(), asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(STALL_SECONDS) as silence:
            async for chunk in request.stream():
                silence.reschedule(clock() + STALL_SECONDS)
                body += chunk
                if len(body) > BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"no more of the request body has come for {STALL_SECONDS:g} s", status=408) from None
    return body


def parse_body(body: bytearray) -> Fields:
    """Brackets are counted before parsing, because building millions of objects would stall streams for seconds."""
    check_limit("the number of opening brackets in the body", body.count(b"{") + body.count(b"["), JSON_BRACKETS)
    try:
        value = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        _refuse_depth()
    except ValueError as error:
        raise ApiError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError("the request body must be a JSON object")
    for name, limit in _LENGTH_LIMITS.items():
        if isinstance(items := value.get(name), list | dict):
            check_limit(f"the length of {name}", len(items), limit, param=name)
    return Fields(_well_formed(value, depth=1))


def _well_formed(value: Any, depth: int) -> Any:
    """Limit the nesting depth, and replace lone surrogates, which JavaScript clients leave when they cut text."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if not isinstance(value, dict | list):
        return value
    if depth > JSON_DEPTH:
        _refuse_depth()
    if isinstance(value, list):
        return [item if type(item) is int else _well_formed(item, depth + 1) for item in value]
    return {_well_formed(key, depth): _well_formed(item, depth + 1) for key, item in value.items()}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _refuse_depth() -> NoReturn:
    raise ApiError(f"the request body nests deeper than the limit of {JSON_DEPTH} levels") from None
