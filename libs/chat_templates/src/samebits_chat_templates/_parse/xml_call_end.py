"""Finds the end of an XML call, from inside one of its values.

A call ends at two closing tags in a row, unless they end an example in the value. Reading then goes on to the next
call, since a later `</parameter>` that closes nothing shows that the value went on. If no two such tags come, a single
`</function>` or `</tool_call>` at the start of a line is the end.
"""

import enum
from collections.abc import Collection

import attrs

from .call_writer import Ending
from .stream import Reading, TextStream
from .xml_tags import CLOSERS, Kind, Tag, TagReader


class _Certainty(enum.IntEnum):
    NONE = enum.auto()
    LONE_TAG = enum.auto()
    TWO_TAGS = enum.auto()
    """Any later two replace them."""
    CLOSED = enum.auto()
    """They include `</tool_call>`. Later ones replace them only after a `</parameter>` that closes nothing."""


@attrs.define
class _Search:
    tags: list[Tag] = attrs.field(factory=list)
    end: int = 0
    """How many of the tags belong to the call, by the best end so far."""
    certainty: _Certainty = _Certainty.NONE
    open_after_end: int = 0
    """The parameters that have been opened since then, and not closed."""
    examples: list[str] = attrs.field(factory=list)
    """The functions of the examples that are open."""
    example_end: int = 0
    """As `end`, for the latest example that was closed."""
    example: str = ""

    def starts_function(self, tag: Tag) -> bool:
        """Whether the tag is the first in the body of a function."""
        previous = self.tags[-1] if self.tags and tag.adjacent else None
        is_inside = previous is not None and previous.kind is Kind.FUNCTION and previous.exact
        return is_inside and tag.kind in (Kind.PARAMETER, Kind.FUNCTION_END)

    def add(self, tag: Tag) -> None:
        if self.starts_function(tag):
            self.examples.append(self.tags[-1].name)
        previous = self.tags[-1] if self.tags and tag.adjacent and self.tags[-1].kind in CLOSERS else None
        self.tags.append(tag)
        if tag.kind in (Kind.PARAMETER, Kind.FOREIGN):
            self.open_after_end += 1
        elif tag.kind is Kind.PARAMETER_END:
            self.open_after_end -= 1
            if self.open_after_end < 0 and tag.starts_line:
                self.certainty = min(self.certainty, _Certainty.TWO_TAGS)
        elif tag.kind in CLOSERS:
            self._add_ending(tag, previous)

    def _add_ending(self, tag: Tag, previous: Tag | None) -> None:
        """`previous` is the closing tag directly before this one, if there is one."""
        count = len(self.tags)
        two_tags = _Certainty.CLOSED if tag.kind is Kind.CALL_END else _Certainty.TWO_TAGS
        if previous and self.end == count - 1:
            self._end_here(max(two_tags, self.certainty))
        elif previous and self.example_end == count - 1:
            self.example_end = count
        elif self.examples and (tag.exact or previous):
            self.example_end, self.example = count, self.examples.pop()
        elif previous and (tag.exact or previous.exact):
            replaces = _Certainty.TWO_TAGS if previous.kind is Kind.PARAMETER_END else _Certainty.LONE_TAG
            if self.certainty <= replaces:
                self._end_here(two_tags)
        elif tag.starts_line and tag.exact and self.certainty <= _Certainty.LONE_TAG:
            self._end_here(_Certainty.LONE_TAG)

    def _end_here(self, certainty: _Certainty) -> None:
        self.end, self.certainty, self.open_after_end = len(self.tags), certainty, 0


class CallEndFinder:
    """Serves all the calls of one reply."""

    def __init__(self, stream: TextStream, tools: Collection[str]) -> None:
        self._stream, self._tools = stream, tools
        self._enough = _Certainty.TWO_TAGS
        """What ends a call once the next begins. It is lowered when a search has read the whole reply in vain."""

    def find(self, tag: Tag | None, reader: TagReader) -> Reading[tuple[list[Tag], Ending]]:
        """Read to the end, from after `tag`. Returns the tags up to there."""
        search = _Search()
        while tag and not self._starts_next_call(tag, search):
            search.add(tag)
            tag = yield from reader.next()
        tags = search.tags[: search.end]
        is_closed = search.certainty >= _Certainty.TWO_TAGS and any(
            each.exact and each.kind is not Kind.PARAMETER_END for each in tags[-2:]
        )
        if tag is None and self._stream.cut_short and not is_closed:
            return search.tags, Ending.CUT_SHORT
        if tag is None:
            self._enough = _Certainty.LONE_TAG
        if not tags and search.example_end:
            if search.example in self._tools:  # An unfinished example in a value, or an unfinished call and another.
                return search.tags, Ending.MALFORMED
            tags = search.tags[: search.example_end]
        if tags:
            self._stream.position = tags[-1].end
        return tags or search.tags, Ending.WHOLE

    def _starts_next_call(self, tag: Tag, search: _Search) -> bool:
        follows_end = tag.adjacent and 0 < search.end == len(search.tags)
        if follows_end and tag.kind is Kind.CALL and search.certainty is _Certainty.LONE_TAG:
            return all(each.kind is not Kind.CALL for each in search.tags[-2:])  # Else two JSON examples meet here.
        if follows_end and tag.kind in (Kind.CALL, Kind.FUNCTION):
            return True
        return search.certainty >= self._enough and search.starts_function(tag)
