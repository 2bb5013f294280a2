"""Finds the tags of an XML tool call, including damaged ones such as `</parameter1>` and `<parameter name="path">`.

Whether a tag is markup or part of a value is decided elsewhere.
"""

import difflib
import enum
import functools
import re
from collections.abc import Collection

import attrs

from .._syntax import Syntax
from .stream import Reading, Sink, TextStream, as_text

FUNCTION = "<function="
_LONGEST = 160
_OPENING = re.compile(r"<?\s*(\w*(?: (?!name)\w+(?==))?)[\s:=]*(?:name\s*=\s*)?[\"']?(.*?)[\"']?\s*>?")


class Kind(enum.Enum):
    CALL = "<tool_call>"
    FUNCTION = FUNCTION
    PARAMETER = "<parameter="
    PARAMETER_END = "</parameter>"
    FUNCTION_END = "</function>"
    CALL_END = "</tool_call>"
    FOREIGN = "<parameter"
    """An element of some other XML, such as `<parameter>`. It pairs with a closing tag, and never starts a value."""


CLOSERS = (Kind.PARAMETER_END, Kind.FUNCTION_END, Kind.CALL_END)
_ENDS = {"parameter": Kind.PARAMETER_END, "function": Kind.FUNCTION_END, "tool_call": Kind.FUNCTION_END}


@attrs.frozen
class Tag:
    kind: Kind
    start: int
    end: int
    name: str
    """Of a function or parameter. Empty if it is unreadable."""
    exact: bool
    starts_line: bool
    adjacent: bool
    """Only white space comes between the previous read and this tag."""


@attrs.frozen
class TagReader:
    _stream: TextStream
    _syntax: Syntax
    _names: Collection[str]
    """The names that a damaged opening tag may have."""

    def next(self, sink: Sink | None = None) -> Reading[Tag | None]:
        """Read past the next tag, or to the end. The sink gets the text before it."""
        stream, start = self._stream, self._stream.position
        while match := (yield from stream.search(_pattern(self._syntax), _LONGEST, sink)):
            if tag := self._tag(match, start):
                return tag
            stream.position += len(match[0])
            if sink:
                sink(as_text(match[0]))
        return None

    def adjacent(self) -> Reading[Tag | None]:
        """Read past white space and a tag, or read nothing."""
        stream, start = self._stream, self._stream.position
        yield from stream.skip_space()
        if (yield from stream.peek()) == "<":
            match = yield from stream.search(_pattern(self._syntax), _LONGEST, here=True)
            if match and (tag := self._tag(match, start)):
                return tag
        stream.position = start
        return None

    def _tag(self, match: re.Match[str], read_from: int) -> Tag | None:
        stream, start, text = self._stream, self._stream.position, match[0]
        before = match.string[match.start() - 1 : match.start()]
        exact = {self._syntax.call_open: Kind.CALL, self._syntax.call_close: Kind.CALL_END}
        if match.lastgroup == "opening":
            opening, _, name = text.partition(">")[0].partition("=")
            found: tuple[Kind, str] | None = Kind(f"{opening}="), name.strip().strip("\"'")
        elif match.lastgroup == "closing":
            found = exact.get(text) or Kind(text.lstrip()), ""
        else:
            is_last = start + len(text) == stream.length and stream.ended
            found = self._damaged(as_text(text), is_last=is_last, is_indented=before in (" ", "\t"))
        if found is None:
            return None
        stream.position += len(text)
        is_exact = match.lastgroup in ("opening", "closing")
        adjacent = not stream.stored(read_from, start).strip()
        return Tag(found[0], start, stream.position, found[1], is_exact, before == "\n", adjacent)

    def _damaged(self, text: str, *, is_last: bool, is_indented: bool) -> tuple[Kind, str] | None:
        if text in (Kind.CALL.value, Kind.CALL_END.value):  # In ordinary tokens.
            return None
        if is_last and ">" not in text and any(kind.value.startswith(text[: len(kind.value)]) for kind in Kind):
            return Kind.PARAMETER_END if text.startswith("</p") else Kind.FUNCTION_END, ""
        word = text.strip().strip("<>")
        if "/" in word[:2]:
            if (word := word.partition("/")[2]) in self._names:
                return Kind.PARAMETER_END, word
            element = _resembles(re.split("[=_ ]", word)[0]) or _resembles(word)
            return (_ENDS[element], "") if element else None
        if word in self._names:
            return Kind.PARAMETER, word
        opening = _OPENING.fullmatch(text.strip())
        if not opening or text.endswith("/>") or (element := _resembles(opening[1])) in (None, "tool_call"):
            return None
        name = opening[2] or opening[1].removeprefix(element or "")
        if element == "function":
            return (Kind.FUNCTION, name) if name in self._names else None
        if name in self._names and not is_indented:
            return Kind.PARAMETER, name
        is_foreign = re.match(r"<param\w*(?:>| \w+=[\"'])", text)
        return Kind.FOREIGN if is_foreign else Kind.PARAMETER, ""


@functools.cache
def _pattern(syntax: Syntax) -> re.Pattern[str]:
    closing = "|".join(map(re.escape, ("</parameter>", "</function>", syntax.call_open, syntax.call_close)))
    inside = "[^<>\n\ud800]"
    return re.compile(
        rf"(?P<opening><(?:function|parameter)={inside}{{1,128}}>(?:>?[ \t\r]{{0,8}}(?=\n))?)"
        rf"|(?P<closing>{closing}|^[ \t]{{1,16}}</parameter>)"
        rf"|</?param{inside}{{0,140}}>?|<function name={inside}{{1,130}}>"
        rf"|^<{inside}{{0,140}}>?$|^{inside}{{1,140}}>$|<(?:/|/?[fpt]{inside}{{0,12}})?\Z",
        re.MULTILINE,
    )


@functools.lru_cache(maxsize=4096)
def _resembles(word: str) -> str | None:
    """The element that a word is a misspelling of."""
    if word.startswith("param"):
        return "parameter"
    return next(iter(difflib.get_close_matches(word.lower(), _ENDS, n=1, cutoff=0.8)), None)
