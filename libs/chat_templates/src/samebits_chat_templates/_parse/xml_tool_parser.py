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
from .xml_tags import CLOSERS, Kind, Tag, TagReader
from .xml_values import ValueWriter, parameter_types


@attrs.frozen
class XmlToolParser:
    _stream: TextStream
    _syntax: Syntax
    _schemas: Mapping[str, Mapping[str, Any]]
    _parameters: Mapping[str, Collection[str]]
    """The names that each tool declares."""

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

        written = tag.start if tag else stream.position
        stream.position = tag.end if tag else stream.position
        rest, ending = yield from _CallEnd(stream, self._schemas).find(tag, tags)
        values = find_values(stream, opener, rest, stream.position, self._parameters.get(call.name or "", ()))
        if values is None or ending is Ending.MALFORMED or not opener.name:
            return Ending.MALFORMED
        is_suspect = ending is Ending.WHOLE and any(value.is_suspect for value in values)
        if is_suspect and self._lacks_required(call, {*call.values, *(value.key for value in values)}):
            return Ending.MALFORMED
        for value in values:
            if value is not values[0]:
                writer = self._begin_value(value.key, call)
            writer.write(stream.text(max(value.start, written), value.end))
            if value is values[-1] and ending is Ending.CUT_SHORT and not value.closed:
                writer.cut_short()
            else:
                writer.close()
                call.end_value(stream.text(value.start, value.end).removesuffix("\n"))
        return ending

    def _begin_value(self, key: str, call: CallWriter) -> ValueWriter:
        call.begin_value(key)
        return ValueWriter(parameter_types(self._schemas.get(call.name or "", {}), key), call.write)

    def _lacks_required(self, call: CallWriter, keys: Collection[str]) -> bool:
        required = self._schemas.get(call.name or "", {}).get("required")
        return isinstance(required, list) and any(isinstance(key, str) and key not in keys for key in required)


@attrs.define
class _CallEnd:
    """Finds the end of a call, from inside one of its values.

    Two closing tags in a row end it, unless they belong to an example in the value, or an unmatched `</parameter>`
    before the next call shows that the value goes on. A single one at the start of a line is a last resort.
    """

    _stream: TextStream
    _tools: Collection[str]
    _tags: list[Tag] = attrs.field(factory=list)
    _end: int | None = None
    """How many of the tags belong to the call."""
    _is_sure: bool = False
    _is_final: bool = False
    """The end has a `</tool_call>`, and nothing after it speaks against it so far."""
    _open_after_end: int = 0
    _examples: list[str] = attrs.field(factory=list)
    _example_end: tuple[int, str] | None = None

    def find(self, tag: Tag | None, reader: TagReader) -> Reading[tuple[list[Tag], Ending]]:
        """Read to the end, from after `tag`. Returns the tags up to there."""
        stream = self._stream
        while tag and not self._next_call_begins(tag):
            self._add(tag)
            tag = yield from reader.next()
        tags, was_cut = self._tags, stream.cut_short and tag is None
        if was_cut and not (self._is_sure and any(each.exact for each in self._last_closers())):
            return tags, Ending.CUT_SHORT
        if self._end is None and self._example_end:
            self._end, name = self._example_end
            if name in self._tools:  # Either an unfinished example in a value, or an unfinished call and another.
                return tags, Ending.MALFORMED
        if self._end is not None:
            del tags[self._end :]
            stream.position = tags[-1].end
        return tags, Ending.WHOLE

    def _last_closers(self) -> list[Tag]:
        return [tag for tag in self._tags[: self._end][-2:] if tag.kind in (Kind.FUNCTION_END, Kind.CALL_END)]

    def _next_call_begins(self, tag: Tag) -> bool:
        if self._end is None:
            return False
        if tag.kind in (Kind.CALL, Kind.FUNCTION) and tag.adjacent and self._end == len(self._tags):
            return (
                self._is_sure or tag.kind is Kind.FUNCTION or Kind.CALL not in [each.kind for each in self._tags[-2:]]
            )
        return self._is_sure and self._is_header(tag)

    def _is_header(self, tag: Tag) -> bool:
        follows_function = bool(self._tags) and self._tags[-1].kind is Kind.FUNCTION and tag.adjacent
        return follows_function and tag.kind in (Kind.PARAMETER, Kind.FUNCTION_END)

    def _add(self, tag: Tag) -> None:
        if self._is_header(tag):
            self._examples.append(self._tags[-1].name)
        count = len(self._tags)
        previous = self._tags[-1].kind if self._tags and tag.adjacent else None
        self._tags.append(tag)
        if tag.kind in CLOSERS and previous and self._end == count and (tag.kind is not Kind.PARAMETER_END):
            self._end_here(sure=True)
        elif tag.kind in (Kind.PARAMETER, Kind.FOREIGN):
            self._open_after_end += 1
        elif tag.kind is Kind.PARAMETER_END:
            self._open_after_end -= 1
            self._is_final &= self._open_after_end >= 0
        elif tag.kind in CLOSERS:
            self._add_end(tag, previous, count)

    def _add_end(self, tag: Tag, previous: Kind | None, count: int) -> None:
        if self._example_end and self._example_end[0] == count and previous:
            self._example_end = count + 1, self._example_end[1]
        elif self._examples and (tag.exact or previous in CLOSERS):
            self._example_end = count + 1, self._examples.pop()
        elif previous in CLOSERS and (tag.exact or self._tags[-2].exact):
            if not self._is_final and (previous is Kind.PARAMETER_END or not self._is_sure):
                self._end_here(sure=True)
        elif tag.starts_line and tag.exact and not self._is_sure:
            self._end_here(sure=False)

    def _end_here(self, *, sure: bool) -> None:
        self._end, self._is_sure, self._open_after_end = len(self._tags), sure, 0
        self._is_final = sure and self._tags[-1].kind is Kind.CALL_END
