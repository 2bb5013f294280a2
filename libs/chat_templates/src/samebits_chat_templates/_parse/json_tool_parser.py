"""The parser for Hermes-style JSON tool calls, `{"name": NAME, "arguments": {...}}`, as in Qwen2.5 and Qwen3.

Tags inside strings are part of the strings. A missing or doubled last brace is repaired. The tool's parameters may
stand in place of `arguments`, but not beside it. Other members are ignored, unless one may hold the arguments.
"""

import re
from collections.abc import Collection, Mapping

import attrs

from .._syntax import Syntax
from .call_writer import CallWriter, Ending
from .json_values import JsonReader
from .stream import Reading, TextStream

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_LABELS = ("id", "type")
_CLOSING_TAG = re.compile(r"[\w/>]*")


def accept_last_tag(stream: TextStream) -> Reading[bool]:
    """Read a tag, perhaps misspelt or unfinished, if the reply ends with it."""
    start = stream.position
    if (yield from stream.accept("<")):
        yield from stream.run(_CLOSING_TAG)
        if (yield from stream.at_end()):
            return True
    stream.position = start
    return False


@attrs.frozen
class JsonToolParser:
    _stream: TextStream
    _syntax: Syntax
    _parameters: Mapping[str, Collection[str]]
    """The names that each tool declares."""

    def is_call_next(self) -> Reading[bool]:
        """Reads nothing."""
        start = self._stream.position
        key = (yield from JsonReader(self._stream).key()) if (yield from self._stream.accept("{")) else None
        self._stream.position = start
        return key in ("name", *_ARGUMENT_KEYS, *_LABELS)

    def read(self, call: CallWriter) -> Reading[Ending]:
        """Read the call that is next. If it is malformed, stop at the fault."""
        stream = self._stream
        yield from stream.accept("{")
        has_arguments, whole = yield from self._members(call)
        braces = 0
        while whole and (yield from stream.accept("}")):
            braces += 1
        if whole and (yield from self._ends(braces > 0, has_arguments)):
            return Ending.WHOLE
        return Ending.CUT_SHORT if stream.cut_short and (yield from stream.at_end()) else Ending.MALFORMED

    def _ends(self, closed: bool, has_arguments: bool) -> Reading[bool]:
        stream = self._stream
        if (yield from stream.accept(self._syntax.call_close)):
            return closed or has_arguments
        if (yield from stream.at_end()):
            return closed or has_arguments
        if not closed:
            return False
        if (yield from accept_last_tag(stream)):
            return True
        return (yield from stream.sees(self._syntax.call_open)) or (yield from self.is_call_next())

    def _members(self, call: CallWriter) -> Reading[tuple[bool, bool]]:
        """Whether an object of arguments was read, and whether all members were."""
        reader, has_arguments, others = JsonReader(self._stream), False, set()
        while not (yield from self._stream.sees("}")):
            key = yield from reader.key()
            is_parameter = key in self._parameters.get(call.name or "", ()) and not has_arguments
            if key == "name" and call.name is None:
                call.name = (yield from reader.text()) or None
                good = call.name is not None
            elif key in _ARGUMENT_KEYS[: 2 if is_parameter else None] and not (has_arguments or call.values):
                good = has_arguments = yield from self._arguments(call)
            elif key is not None and is_parameter:
                good = yield from reader.argument(key, call)
            else:
                others.add(key)
                good = key not in (None, "name", *_ARGUMENT_KEYS) and (yield from reader.skip_value())
            if not good:
                return has_arguments, False
            if not (yield from self._stream.accept(",")):
                break
        has_strays = any(key in self._parameters.get(call.name or "", ()) for key in others)
        return has_arguments, not has_strays and (has_arguments or others <= set(_LABELS))

    def _arguments(self, call: CallWriter) -> Reading[bool]:
        stream = self._stream
        if (yield from stream.accept("{")):
            return (yield from JsonReader(stream).arguments(call))
        if (yield from stream.accept("null")):
            return True
        if (quoted := (yield from JsonReader(stream).text())) is None:
            return False
        inner = TextStream()  # Some models quote the object, as OpenAI's API does.
        inner.append(quoted)
        inner.end(cut_short=False)
        whole = (yield from inner.accept("{")) and (yield from JsonReader(inner).arguments(call))
        return whole and (yield from inner.at_end())
