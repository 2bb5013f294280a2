"""The parser for XML tool calls, as in Qwen3-Coder and Qwen3.5: `<function=NAME>`, then `<parameter=KEY>` elements.

Values are not escaped, so a tag ends a value only if what follows fits the grammar. One newline on each side of a
value is dropped. Closing tags that the model leaves out at the end of a call are implied.
"""

import json
import re
from collections.abc import Sequence

import attrs

from .._chat import Tool
from .._syntax import Syntax
from .delta_builder import DeltaBuilder
from .stream import Reading, TextStream
from .xml_values import ValueWriter, parameter_types

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_NAME = re.compile(r"[^<>\n]*")


@attrs.frozen
class _Next:
    """What follows a call's name or one of its values: a parameter's key, or None at the end of the call."""

    key: str | None = None


class XmlToolParser:
    """Reads from just after the marker that opens a call."""

    def __init__(self, stream: TextStream, output: DeltaBuilder, syntax: Syntax, tools: Sequence[Tool]) -> None:
        self._stream = stream
        self._output = output
        self._syntax = syntax
        self._schemas = {tool.name: tool.parameters or {} for tool in tools}

    def is_call_next(self) -> Reading[bool]:
        """Whether a call follows. Reads nothing."""
        start = self._stream.position
        header = yield from self._header()
        self._stream.position = start
        return header is not None

    def read(self) -> Reading[bool]:
        """Read one call into the output, or output nothing and return false."""
        if (header := (yield from self._header())) is None:
            return False
        name, upcoming = header
        self._output.call(name)
        self._output.arguments("{")
        seen: set[str] = set()
        while (key := upcoming.key) is not None:
            self._output.arguments(f"{', ' if seen else ''}{json.dumps(key, ensure_ascii=False)}: ")
            seen.add(key)
            value = ValueWriter(parameter_types(self._schemas.get(name, {}), key), self._output.arguments)
            upcoming = yield from self._value(value, seen)
            value.close()
        self._output.arguments("}")
        return True

    def _header(self) -> Reading[tuple[str, _Next] | None]:
        if not (name := (yield from self._tag(_FUNCTION))):
            return None
        if key := (yield from self._tag(_PARAMETER)):
            return name, _Next(key)
        closed = yield from self._stream.accept(_FUNCTION_END)
        return (name, _Next()) if (yield from self._stream.accept(self._syntax.call_close)) or closed else None

    def _tag(self, opening: str) -> Reading[str | None]:
        """Read a tag such as `<function=NAME>` and return the name, or read nothing."""
        stream, start = self._stream, self._stream.position
        if (yield from stream.accept(opening)):
            name = (yield from stream.run(_NAME)).strip().strip("\"'")
            if name and (yield from stream.accept(">")):
                return name
        stream.position = start
        return None

    def _value(self, value: ValueWriter, seen: set[str]) -> Reading[_Next]:
        stream = self._stream
        framed = (yield from stream.peek()) == "\n"
        stream.position += framed
        nested = False  # The value has opening tags of its own, as in an example of a call.
        openers, closers = (_FUNCTION, _PARAMETER), (_PARAMETER_END, _FUNCTION_END, self._syntax.call_close)
        while marker := (yield from stream.until(openers + closers, value.write)):
            start = stream.position
            nested = nested or marker in openers
            upcoming = (yield from self._after_value(framed)) if marker in closers else None
            if upcoming and upcoming.key not in seen and not (yield from self._closes_later(upcoming, nested)):
                return upcoming
            value.write(marker)
            stream.position = start + len(marker)
        return _Next()

    def _after_value(self, framed: bool) -> Reading[_Next | None]:
        """At a closing tag: what follows the value, if the tags here can end it."""
        stream, start = self._stream, self._stream.position
        closers = int((yield from stream.accept(_PARAMETER_END)))
        if closers and (key := (yield from self._tag(_PARAMETER))):
            return _Next(key) if not framed or "\n" in stream.since(start) else None
        closers += yield from stream.accept(_FUNCTION_END)
        closers += yield from stream.accept(self._syntax.call_close)
        return _Next() if (yield from self._breaks_off()) or closers >= 2 else None

    def _breaks_off(self) -> Reading[bool]:
        """Read to the end of the stream if no more than the start of a tag is left, or read nothing."""
        stream, start = self._stream, self._stream.position
        if (yield from stream.accept("<")):
            yield from stream.run(_NAME)
        if (yield from stream.at_end()):
            return True
        stream.position = start
        return False

    def _closes_later(self, upcoming: _Next, nested: bool) -> Reading[bool]:
        """Whether an unmatched `</parameter>` comes later, which means that this position is inside a value.

        It consumes nothing. Looking ahead delays streaming, so unless the value contains opening tags, it is done only
        at the end of a call.
        """
        if upcoming.key and not nested:
            return False
        stream, start = self._stream, self._stream.position
        opened = 1 if upcoming.key else 0
        markers = (_PARAMETER, _PARAMETER_END) if nested else (_PARAMETER, _PARAMETER_END, _FUNCTION)
        while opened >= 0 and (marker := (yield from stream.until(markers))) in (_PARAMETER, _PARAMETER_END):
            opened += 1 if marker == _PARAMETER else -1
            stream.position += 1
        stream.position = start
        return opened < 0
