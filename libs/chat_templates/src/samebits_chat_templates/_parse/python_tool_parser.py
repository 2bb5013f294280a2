"""The parser for Python-style tool calls, `NAME(KEY=VALUE, ...)`, as in Olmo. One pair of tags holds all of a turn's.

Values are JSON, in which Python's spelling is accepted too. Nothing is evaluated. An argument without a name makes the
call malformed, since a schema gives its properties no order.
"""

import re
from collections.abc import Iterable

from .._syntax import Syntax
from .call_writer import CallWriter, Ending
from .json_tool_parser import accept_last_tag
from .json_values import JsonReader
from .stream import Reading, TextStream, as_token

_WORD = re.compile(rf"""[^\s=(),"'<>{as_token("<")}]*""")


class PythonToolParser:
    def __init__(self, stream: TextStream, syntax: Syntax, names: Iterable[str]) -> None:
        """`names` are those of the tools that are offered."""
        self._stream, self._syntax = stream, syntax
        self._odd_names = sorted((name for name in names if not _WORD.fullmatch(name)), key=len, reverse=True)

    def is_call_next(self) -> Reading[bool]:
        """Reads nothing."""
        start = self._stream.position
        name = yield from self._name()
        self._stream.position = start
        return name is not None

    def read(self, call: CallWriter) -> Reading[Ending]:
        """Read the call that is next. If it is malformed, stop at the fault."""
        stream = self._stream
        call.name = yield from self._name()
        if (yield from self._arguments(call)) and (yield from self._ends()):
            return Ending.WHOLE
        return Ending.CUT_SHORT if stream.cut_short and (yield from stream.at_end()) else Ending.MALFORMED

    def _arguments(self, call: CallWriter) -> Reading[bool]:
        stream = self._stream
        while not (yield from stream.accept(")")):
            key = yield from self._word_before("=")
            if key is None or not (yield from JsonReader(stream).argument(key, call)):
                return False
            if not (yield from stream.accept(",")):
                return (yield from stream.accept(")"))
        return True

    def _ends(self) -> Reading[bool]:
        """The closing tag follows, or the end of the reply, perhaps inside that tag, or another call."""
        stream = self._stream
        yield from stream.accept(",")
        if (yield from stream.accept(self._syntax.call_close)):
            return True
        if (yield from stream.at_end()) or (yield from accept_last_tag(stream)):
            return True
        if (yield from stream.sees(self._syntax.call_open)) or (yield from self.is_call_next()):
            return True
        start = stream.position
        yield from stream.skip_space()
        yield from stream.run(_WORD)  # The output limit may have fallen inside the next call's name.
        if stream.cut_short and (yield from stream.at_end()):
            return True
        stream.position = start
        return False

    def _name(self) -> Reading[str | None]:
        """With its opening bracket. Only an offered tool's name may be more than a word."""
        for name in self._odd_names:
            if (yield from self._stream.accept(f"{name.lstrip()}(")):
                return name
        return (yield from self._word_before("("))

    def _word_before(self, sign: str) -> Reading[str | None]:
        yield from self._stream.skip_space()
        word = yield from self._stream.run(_WORD)
        return word if word and (yield from self._stream.accept(sign)) else None
