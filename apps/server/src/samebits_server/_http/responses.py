"""JSON as every response and stream event encodes it.

Floats keep every digit. The text is ASCII, since some clients end an event's line at U+2028. A list that can be long is
given as a `LazyList`, so that neither its items nor its text are ever in memory all at once.
"""

import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
from starlette.responses import Response

Json = dict[str, Any]

_SEPARATORS = (",", ":")
_HOLE = secrets.token_hex(16)
"""Stands for a part that is encoded later. It is random and never sent, so no client's text can equal it."""


@attrs.frozen
class LazyList:
    """The list of `function(item)`, computed in order, `batch` items at a time, whenever it is encoded."""

    function: Callable[[Any], object]
    items: Sequence[Any]
    batch: int = 1024

    def pieces(self) -> Iterator[str]:
        yield "["
        for start in range(0, len(self.items), self.batch):
            text, parts = _with_holes(list(map(self.function, self.items[start : start + self.batch])))
            yield from _filled(("," if start else "") + text[1:-1], parts)
        yield "]"


@attrs.frozen
class Encoded:
    """A value that is JSON already."""

    text: str

    def pieces(self) -> Iterator[str]:
        yield self.text


def lazy_list(function: Callable[[Any], object], items: Sequence[Any], batch: int = 1024) -> LazyList | list[object]:
    """A single item, as in most chunks of a stream, is quicker to compute at once."""
    return LazyList(function, items, batch) if len(items) > 1 else list(map(function, items))


def json_pieces(value: object) -> Iterator[str]:
    return _filled(*_with_holes(value))


def to_json(value: object) -> str:
    return "".join(json_pieces(value))


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def _with_holes(value: object) -> tuple[str, list[LazyList | Encoded]]:
    parts = []

    def leave_hole(part: LazyList | Encoded) -> str:
        parts.append(part)
        return _HOLE

    return json.dumps(value, separators=_SEPARATORS, default=leave_hole), parts


def _filled(text: str, parts: Sequence[LazyList | Encoded]) -> Iterator[str]:
    first, *rest = text.split(f'"{_HOLE}"') if parts else [text]
    yield first
    for part, after in zip(parts, rest, strict=True):
        yield from part.pieces()
        yield after
