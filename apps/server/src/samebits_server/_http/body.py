"""Reads a request's body and parses it as JSON, within the limits on size, depth and time.

The result is a `Field`, which checks the JSON type of each value as it is read. Whoever uses a value checks its range.
"""

import asyncio
import json
from typing import Any, NoReturn

from starlette.requests import Request

from samebits_chat_templates import Field

from .._errors import ApiError
from .._limits import BIASES, BODY_BYTES, JSON_BRACKETS, JSON_DEPTH, MESSAGES, STALL_SECONDS, TOOLS, check_limit

_LENGTH_LIMITS = {"messages": MESSAGES, "input": MESSAGES, "tools": TOOLS, "logit_bias": BIASES}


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


def parse_body(body: bytearray) -> Field:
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
    return Field(_well_formed(value, depth=1))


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
