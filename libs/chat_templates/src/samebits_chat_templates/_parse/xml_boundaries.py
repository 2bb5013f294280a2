"""Decides which tags of an XML call are markup, given all of them up to the end of the call.

Values are not escaped, so they may hold tags of their own. A reading in which those pair up wins. Failing that, a
missing, damaged or doubled tag is repaired. If signs of damage are left, the call has no sure reading and is malformed.
"""

import re
from collections.abc import Collection, Sequence

import attrs

from .stream import TextStream
from .xml_tags import CLOSERS, Kind, Tag

_OPENERS = (Kind.PARAMETER, Kind.FOREIGN)
_ELEMENT = re.compile(r"</?(?!param|function|tool_call)\w+[^<>\n]*>")
_NEARBY = 500
_LAST_CLOSER = re.compile(r"</([\w:-]{1,40})>\s*\Z")


@attrs.define
class Value:
    key: str
    start: int
    end: int = -1
    closed: bool = False
    """A tag ended it."""
    is_suspect: bool = False
    """It holds tags that may be those of another parameter."""


class _NoSureReadingError(Exception):
    pass


def find_values(
    stream: TextStream, opener: Tag, tags: Sequence[Tag], end: int, declared: Collection[str]
) -> list[Value] | None:
    """The values from that of `opener` on. `tags` are those after it, up to `end`. None if the call is malformed."""
    try:
        return _Splitter(stream, tags, declared).split(opener, end)
    except _NoSureReadingError:
        return None


def value_start(stream: TextStream, opener: Tag) -> int:
    return opener.end + (stream.stored(opener.end, opener.end + 1) == "\n")


def separates(stream: TextStream, opener: Tag, closer: Tag, following: Tag) -> bool:
    """In a call with a line for each tag, `</parameter><parameter=KEY>` in the middle of a line is text."""
    one_line = value_start(stream, opener) == opener.end
    return one_line or closer.starts_line or "\n" in stream.stored(closer.end, following.end + 1)


class _Splitter:
    def __init__(self, stream: TextStream, tags: Sequence[Tag], declared: Collection[str]) -> None:
        self._stream, self._tags, self._declared = stream, tags, declared
        self._last_use = {tag.name: index for index, tag in enumerate(tags) if tag.kind is Kind.PARAMETER}
        self._surplus = [0] * (len(tags) + 1)
        """For each index, how many closing tags from there on need an opening tag before it."""
        for index in reversed(range(len(tags))):
            tag = tags[index]
            change = _closes(tag) - (tag.kind in _OPENERS and not _is_plain_element(stream, tag))
            self._surplus[index] = max(self._surplus[index + 1] + change, 0)
        # All that follows describes the current value.
        self._open: list[Tag] = []
        self._examples = 0
        self._strays: list[Tag] = []
        """Its closing tags that close nothing."""
        self._closers: list[Tag] = []
        """The closing tags that it ends with so far."""

    def split(self, opener: Tag, end: int) -> list[Value]:
        values = [Value(opener.name, value_start(self._stream, opener))]
        for index, tag in enumerate(self._tags):
            if not tag.adjacent:
                self._take_closers_as_text(len(self._closers))
            if tag.kind in CLOSERS:
                self._closers.append(tag)
            elif tag.kind is Kind.PARAMETER and self._starts_value(index, opener, values[-1]):
                if tag.start == values[-1].start:  # The opening tag is doubled.
                    values.pop()
                else:
                    values[-1].closed = True
                    self._end(values[-1], opener, tag.start)
                opener = tag
                values.append(Value(tag.name, value_start(self._stream, tag)))
            else:
                self._take_closers_as_text(len(self._closers))
                self._examples += tag.kind is Kind.FUNCTION
                values[-1].is_suspect |= tag.kind is Kind.PARAMETER
                if tag.kind in _OPENERS and not _is_plain_element(self._stream, tag):
                    self._open.append(tag)
        if self._closers and self._stream.stored(self._closers[-1].end, end).strip():
            self._take_closers_as_text(len(self._closers))
        self._end(values[-1], opener, end)
        return values

    def _starts_value(self, index: int, opener: Tag, value: Value) -> bool:
        tag = self._tags[index]
        if not tag.name:
            return False
        if closers := [closer for closer in self._closers if closer.kind is Kind.PARAMETER_END]:
            is_inside = len(self._open) >= sum(map(_closes, closers)) and self._open and self._surplus[index]
            is_element = opener.exact and not (closers[-1].exact or tag.exact)  # As in a web page's `</a> <b>`.
            return not (is_inside or is_element) and separates(self._stream, opener, closers[-1], tag)
        # Where values have lines of their own, so has a tag that starts one.
        has_own_line = value.start == opener.end or (tag.starts_line and value_start(self._stream, tag) > tag.end)
        is_declared = tag.name in self._declared or not self._declared
        if not (tag.exact and has_own_line and is_declared) or self._examples or self._surplus[index]:
            return False
        if tag.start > value.start:
            return self._last_use[tag.name] == index
        if index + 1 < len(self._tags) and self._tags[index + 1].adjacent:  # The tag is the whole value.
            return False
        if tag.name != value.key:
            raise _NoSureReadingError
        return True

    def _take_closers_as_text(self, count: int) -> None:
        for tag in self._closers[:count]:
            if tag.kind is Kind.FUNCTION_END:
                self._examples = max(self._examples - 1, 0)
            elif _closes(tag) and self._open:
                self._open.pop()
            elif _closes(tag):
                self._strays.append(tag)
        self._closers = []

    def _end(self, value: Value, opener: Tag, end: int) -> None:
        closers = self._closers
        index = self._first_markup(value, opener)
        value.end = closers[index].start if index < len(closers) else end
        value.closed |= index < len(closers)
        is_exact = any(map(_closes, closers[index:]))
        self._take_closers_as_text(index)
        first_stray = next((tag.start for tag in self._strays if tag.starts_line), end)
        swallows = any(tag.kind is Kind.PARAMETER and tag.start > first_stray for tag in self._open)
        is_unpaired = bool(self._strays or self._open)
        value.is_suspect |= is_unpaired
        is_unfinished = self._stream.cut_short and end == self._stream.length
        if swallows or (not (is_exact or is_unfinished) and (is_unpaired or self._end_is_unclear(value, opener))):
            raise _NoSureReadingError
        self._open, self._strays, self._examples = [], [], 0

    def _end_is_unclear(self, value: Value, opener: Tag) -> bool:
        """For a value with no `</parameter>`: it ends in some other closing tag, or may run on into prose."""
        text = self._stream.text(value.start, value.end)
        if (closer := _LAST_CLOSER.search(text)) and f"<{closer[1]}" not in text:
            return True
        return not value.closed and (value.start == opener.end or "\n" in text.strip())

    def _first_markup(self, value: Value, opener: Tag) -> int:
        """The index of the closing tag that ends the value. Those before it are text."""
        closers, text = self._closers, self._stream.text
        exact = [index for index, tag in enumerate(closers) if _closes(tag)]
        if not exact:
            is_element = closers and closers[0].name and f"<{closers[0].name}" in text(value.start, closers[0].start)
            return 1 if is_element else 0
        if self._open and value.start > opener.end and "\n" not in text(self._open[-1].end, closers[exact[-1]].start):
            return exact[-1] + 1  # It closes an element on the same line, so the value's own tag is missing.
        index, kinds = exact[-1], [tag.kind for tag in closers]
        if kinds[-3:] == [Kind.FUNCTION_END, Kind.PARAMETER_END, Kind.CALL_END] and not self._examples:
            return index - 1  # Two tags are swapped.
        while index > len(self._open) and self._is_doubled(closers[index - 1], value):
            index -= 1
        return index

    def _is_doubled(self, closer: Tag, value: Value) -> bool:
        """Not if it is all of the value, or if the value is XML, whose own element it may close."""
        spelt_alike = "</parameter>".startswith(self._stream.text(closer.start, closer.end))
        if not (spelt_alike and closer.starts_line and closer.start > value.start):
            return False
        return not _ELEMENT.search(self._stream.text(max(value.start, closer.start - _NEARBY), closer.start))


def _closes(tag: Tag) -> bool:
    return tag.kind is Kind.PARAMETER_END and tag.exact


def _is_plain_element(stream: TextStream, tag: Tag) -> bool:
    """Such as `<title>` in a web page, in the call of a tool that has a parameter `title`."""
    return not tag.exact and stream.text(tag.start, tag.end).strip().strip("<>") == tag.name
