"""The streaming output parser: runs the reasoning parser, then splits the answer into text and tool calls.

However the text is chunked, the deltas join to the same result. What cannot be parsed is text, never an error.
"""

from collections.abc import Sequence

from .._chat import Tool
from .._syntax import Syntax
from .delta_builder import DeltaBuilder
from .deltas import Delta
from .json_tool_parser import JsonToolParser
from .reasoning_parser import ReasoningParser
from .stream import Reading, TextStream
from .xml_tool_parser import XmlToolParser


class OutputParser:
    """Parses one reply.

    `in_reasoning`: the prompt has opened a reasoning block. `continues`: the reply continues a prefill, so leading
    white space is kept. `structured`: the answer is either tool calls or structured output, in which tags are text.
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
        self._stream = TextStream()
        self._output = DeltaBuilder(calls_possible=bool(self._call_markers))
        parts = self._stream, self._output, syntax
        self._tool_parser = XmlToolParser(*parts, tools) if syntax.calls == "xml" else JsonToolParser(*parts)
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
        reasoning = ReasoningParser(self._stream, self._output, self._syntax, self._tool_parser, self._call_markers)
        yield from reasoning.read(in_reasoning=in_reasoning, continues=continues)
        yield from self._answer(structured)

    def _answer(self, structured: bool) -> Reading[None]:
        stream, start = self._stream, self._stream.position
        is_data = structured and not (yield from stream.accept(self._syntax.call_open))
        stream.position = start
        while marker := (yield from stream.until(() if is_data else self._call_markers, self._output.text)):
            stream.position = after_marker = stream.position + len(marker)
            if not (yield from self._tool_parser.read()):
                stream.position = after_marker
                self._output.text(marker)
        self._output.end_text()
