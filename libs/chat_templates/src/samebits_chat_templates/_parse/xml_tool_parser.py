"""The parser for XML tool calls, as in Qwen3-Coder and Qwen3.5: `<function=NAME>`, then `<parameter=KEY>` elements.

A value streams up to its first tag. If that is a `</parameter>` before the next parameter, reading goes on. Otherwise
the rest of the call is read first, and `find_values` divides it. One newline on each side of a value is dropped.
"""

from collections.abc import Collection, Mapping
from typing import Any

import attrs

from .._syntax import Syntax
from .call_writer import CallWriter, Ending
from .json_values import JsonReader
from .stream import Reading, TextStream
from .xml_boundaries import find_values, separates, value_start
from .xml_call_end import CallEndFinder
from .xml_tags import CLOSERS, Kind, Tag, TagReader
from .xml_values import ValueWriter, parameter_types


@attrs.frozen
class XmlToolParser:
    _stream: TextStream
    _syntax: Syntax
    _schemas: Mapping[str, Mapping[str, Any]]
    _parameters: Mapping[str, Collection[str]]
    """The names that each tool declares."""
    _ends: CallEndFinder = attrs.field(init=False)

    @_ends.default
    def _end_finder(self) -> CallEndFinder:
        return CallEndFinder(self._stream, self._schemas)

    def is_call_next(self) -> Reading[bool]:
        """Reads nothing."""
        stream, start = self._stream, self._stream.position
        if name := (yield from self._name()):
            tag = yield from self._tags(name).adjacent()
            has_body = tag is not None and tag.kind in (Kind.PARAMETER, *CLOSERS)
            if not (has_body or (yield from stream.sees("{")) or ((yield from stream.at_end()) and stream.cut_short)):
                name = None
        stream.position = start
        return name is not None

    def read(self, call: CallWriter) -> Reading[Ending]:
        """Read the call that is next, up to its end."""
        stream = self._stream
        call.name = name = (yield from self._name()) or ""
        tags = self._tags(name)
        if (yield from stream.accept("{")) and not (yield from JsonReader(stream).arguments(call)):
            return Ending.CUT_SHORT if stream.cut_short and (yield from stream.at_end()) else Ending.MALFORMED
        end, is_closed = stream.position, False
        while (tag := (yield from tags.adjacent())) and tag.kind in CLOSERS:
            end, is_closed = tag.end, is_closed or (tag.exact and tag.kind is not Kind.PARAMETER_END)
        if tag and tag.kind is Kind.PARAMETER:
            return (yield from self._parameters_from(tag, call, tags))
        stream.position = end
        if is_closed:
            return Ending.WHOLE
        return Ending.CUT_SHORT if stream.cut_short and (yield from stream.at_end()) else Ending.MALFORMED

    def _name(self) -> Reading[str | None]:
        tag = yield from TagReader(self._stream, self._syntax, self._schemas).adjacent()
        return tag.name or None if tag and tag.kind is Kind.FUNCTION else None

    def _tags(self, name: str) -> TagReader:
        return TagReader(self._stream, self._syntax, self._parameters.get(name, ()))

    def _parameters_from(self, opener: Tag, call: CallWriter, tags: TagReader) -> Reading[Ending]:
        stream = self._stream
        while True:
            yield from stream.peek()
            stream.position = start = value_start(stream, opener)
            writer = self._begin_value(opener.name, call)
            if is_crlf := stream.stored(opener.end - 1, start) == "\r\n":  # Its last line end must not be streamed.
                tag = yield from tags.next()
                break
            if writer.may_be_container:
                writer.write((yield from self._container()))
            tag = yield from tags.next(writer.write)
            is_closer = tag is not None and tag.kind is Kind.PARAMETER_END and tag.exact
            following = (yield from tags.adjacent()) if is_closer else None
            if not (tag and following and following.kind is Kind.PARAMETER and following.exact and following.name):
                break
            yield from stream.peek()
            if not (opener.name and separates(stream, opener, tag, following)):
                break
            writer.close()
            call.end_value(stream.text(start, tag.start).removesuffix("\n"))
            opener = following

        written = start if is_crlf else tag.start if tag else stream.position
        stream.position = tag.end if tag else stream.position
        rest, ending = yield from self._ends.find(tag, tags)
        values = find_values(stream, opener, rest, stream.position, self._parameters.get(call.name or "", ()))
        if values is None or ending is Ending.MALFORMED or not opener.name:
            return Ending.MALFORMED
        is_suspect = ending is Ending.WHOLE and any(value.is_suspect for value in values)
        if is_suspect and self._lacks_required(call, {*call.values, *(value.key for value in values)}):
            return Ending.MALFORMED
        for value in values:
            if value is not values[0]:
                writer = self._begin_value(value.key, call)
            text = stream.text(max(value.start, written), value.end)
            writer.write(text.removesuffix("\r\n") + "\n" if is_crlf else text)
            if value is values[-1] and ending is Ending.CUT_SHORT and not value.closed:
                writer.cut_short()
            else:
                writer.close()
                call.end_value(stream.text(value.start, value.end).removesuffix("\n"))
        return ending

    def _container(self) -> Reading[str]:
        """Read an array or object that is a whole value, or read nothing. Tags inside its strings are not markup."""
        stream, start = self._stream, self._stream.position
        if (yield from stream.peek()) not in ("[", "{"):
            return ""
        is_whole = (yield from JsonReader(stream).skip_value()) and (yield from stream.sees(Kind.PARAMETER_END.value))
        if not (is_whole or ((yield from stream.at_end()) and stream.cut_short)):
            stream.position = start
        return stream.since(start)

    def _begin_value(self, key: str, call: CallWriter) -> ValueWriter:
        call.begin_value(key)
        return ValueWriter(parameter_types(self._schemas.get(call.name or "", {}), key), call.write)

    def _lacks_required(self, call: CallWriter, keys: Collection[str]) -> bool:
        required = self._schemas.get(call.name or "", {}).get("required")
        return isinstance(required, list) and any(isinstance(key, str) and key not in keys for key in required)
