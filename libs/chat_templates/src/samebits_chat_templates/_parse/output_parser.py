"""Parsing a reply into reasoning, text and tool calls while it streams.

However the text is split, the deltas join to the same result. What cannot be parsed is text, never an error.
A call inside reasoning is only a thought if the reasoning is closed later, and a real call if it never is; so from
such a call on, output is held back until that is known.
"""

import re
from collections.abc import Sequence

from .._chat import Tool
from .._syntax import Syntax
from .delta_builder import Output
from .deltas import Delta
from .json_tool_parser import JsonCalls
from .stream import Reading, Stream
from .xml_tool_parser import XmlCalls

_LINE_ENDS = re.compile(r"[\r\n]*")


class OutputParser:
    """For one reply.

    `in_reasoning`: the prompt has opened a reasoning block. `continues`: the reply's start was given, so white space
    at first is not framing. `structured`: the answer is either calls or data, in which markers mean nothing.
    """

    def __init__(
        self,
        syntax: Syntax,
        tools: Sequence[Tool] = (),
        *,
        in_reasoning: bool = False,
        continues: bool = False,
        structured: bool = False,
    ) -> None:
        self._syntax = syntax
        self._call_markers = (syntax.call_open,) if tools and syntax.calls else ()
        self._stream = Stream()
        self._output = Output(calls_possible=bool(self._call_markers))
        parts = self._stream, self._output, syntax
        self._calls = XmlCalls(*parts, tools) if syntax.calls == "xml" else JsonCalls(*parts)
        self._reading = self._reply(in_reasoning, continues, structured)

    def push(self, text: str) -> list[Delta]:
        self._stream.text += text
        next(self._reading, None)
        return self._output.take()

    def finish(self) -> list[Delta]:
        """End the reply. A call that was cut short is closed."""
        self._stream.ended = True
        return self.push("")

    def _reply(self, in_reasoning: bool, continues: bool, structured: bool) -> Reading[None]:
        opener, closer = self._syntax.reasoning_open, self._syntax.reasoning_close
        if opener and closer and not continues:
            # A model may open its reasoning itself, even when the prompt has done so already.
            in_reasoning = (yield from self._stream.accept(opener)) or in_reasoning
            if in_reasoning:
                yield from self._stream.skip_space()
        if closer and in_reasoning:
            yield from self._reasoning(closer)
            self._output.end_reasoning()
            yield from self._stream.run(_LINE_ENDS)
        yield from self._answer(structured)

    def _reasoning(self, closer: str) -> Reading[None]:
        stream = self._stream
        while marker := (yield from stream.until((closer, *self._call_markers), self._output.reasoning)):
            start = stream.position
            stream.position += len(marker)
            if marker == closer:
                return
            if not (yield from self._calls.begins()):
                self._output.reasoning(marker)
            elif (end := (yield from self._end_of_reasoning(closer))) is None:
                stream.position = start
                return
            else:
                self._output.reasoning(stream.text[start:end])
                stream.position = end

    def _end_of_reasoning(self, closer: str) -> Reading[int | None]:
        """From inside a call: where the reasoning is closed. A closer within a whole call is part of a value."""
        stream, syntax = self._stream, self._syntax
        in_call, end = True, None
        while marker := (yield from stream.until((closer, syntax.call_open, syntax.call_close))):
            if marker == syntax.call_close:
                in_call, end = False, None
            elif marker == syntax.call_open:
                in_call = True
            elif end is None:
                end = stream.position
            if end is not None and (not in_call or marker == syntax.call_open):
                break
            stream.position += len(marker)
        return end

    def _answer(self, structured: bool) -> Reading[None]:
        stream, start = self._stream, self._stream.position
        is_data = structured and not (yield from stream.accept(self._syntax.call_open))
        stream.position = start
        while marker := (yield from stream.until(() if is_data else self._call_markers, self._output.text)):
            stream.position = after_marker = stream.position + len(marker)
            if not (yield from self._calls.read()):
                stream.position = after_marker
                self._output.text(marker)
        self._output.end_text()
