"""Collects one tool call as JSON, in whichever format the model writes it.

A short call is held until it has ended, so that a malformed one can still be returned as text and the id of a good
one can record its spelling. A long one is streamed. Its closing brace comes only once the whole call has proved good.
"""

import enum
import json

from .._partial_json import close_json
from .._spelling import Spelling
from .delta_builder import DeltaBuilder
from .stream import TextStream

STREAM_FROM = 200
"""A call is streamed once its arguments are longer than this many characters."""


class Ending(enum.Enum):
    WHOLE = enum.auto()
    CUT_SHORT = enum.auto()
    MALFORMED = enum.auto()


class CallWriter:
    def __init__(self, stream: TextStream, output: DeltaBuilder, closing_tag: str, *, may_stream: bool = True) -> None:
        self.name: str | None = None
        self.values: dict[str, list[str]] = {}
        """The pieces of each argument's JSON."""
        self._input, self._start = stream, stream.position
        self._output, self._closing_tag = output, closing_tag
        self._spelling = Spelling()
        self._may_stream = may_stream
        self._streaming = False
        self._pieces = ["{"]
        self._length = 0
        self._key = ""
        self._value: list[str] = []
        self._contradicts_itself = False

    def begin_value(self, key: str) -> None:
        """A key that comes again with the same value is dropped. With another value, the call is malformed."""
        self._key, self._value = key, []
        if key not in self.values:
            self._spelling.add_key(key)
            self._append(f"{', ' if self.values else ''}{json.dumps(key, ensure_ascii=False)}: ")
            self.values[key] = self._value

    def write(self, text: str) -> None:
        self._value.append(text)
        if self._value is self.values[self._key]:
            self._append(text)

    def end_value(self, written: str | None = None) -> None:
        """`written` is the model's text for the value, if that is not JSON already."""
        text, first = "".join(self._value), self.values[self._key]
        if self._value is not first:
            self._contradicts_itself |= text != "".join(first)
        elif not self._streaming and not text.startswith('"') and text.count("[") + text.count("{") < STREAM_FROM:
            self._spelling.add_value(json.loads(text), written)

    def end(self, ending: Ending, written: str) -> bool:
        """Returns false if nothing has been output, so that `written`, the model's text for the call, is text."""
        if self._contradicts_itself:
            ending = Ending.MALFORMED
        if self.name is None or (ending is Ending.MALFORMED and not self._is_long()):
            return False
        self._stream(self.name)
        if ending is Ending.WHOLE:
            self._output.arguments("}")
        else:
            closed = close_json("".join(self._pieces))
            self._output.cut_call_short(closed[1] if closed else "}", written if ending is Ending.MALFORMED else None)
        return True

    def _is_long(self) -> bool:
        return self._may_stream and self._length > STREAM_FROM

    def _append(self, text: str) -> None:
        # The length is that before this piece, so that a value that comes in one piece has its spelling recorded.
        if self.name is not None and self._is_long():
            self._stream(self.name)
            self._output.arguments(text)
        self._pieces.append(text)
        self._length += len(text)

    def _stream(self, name: str) -> None:
        if not self._streaming:
            self._streaming = True
            end = self._input.position - len(self._closing_tag)
            self._spelling.marker_tokens = self._input.has_token(self._start, end)
            self._output.call(name, self._spelling.id_suffix)
            self._output.arguments("".join(self._pieces))
