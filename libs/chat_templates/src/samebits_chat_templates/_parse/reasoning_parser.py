"""The reasoning parser: reads the `<think>` block at the start of a reply.

A tool call inside the block is part of the reasoning if the block is closed later, and a real call if it never is.
From such a call on, output is held back until that is known.
"""

import re

import attrs

from .._syntax import Syntax
from .delta_builder import DeltaBuilder
from .json_tool_parser import JsonToolParser
from .stream import Reading, TextStream
from .xml_tool_parser import XmlToolParser

_LINE_ENDS = re.compile(r"[\r\n]*")


@attrs.frozen
class ReasoningParser:
    _stream: TextStream
    _output: DeltaBuilder
    _syntax: Syntax
    _tool_parser: JsonToolParser | XmlToolParser
    _call_markers: tuple[str, ...]
    """The marker that opens a tool call, or nothing if the reply may not call tools."""

    def read(self, *, in_reasoning: bool, continues: bool) -> Reading[None]:
        """Read the reasoning block, if the reply has one, and stop where the answer starts."""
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

    def _reasoning(self, closer: str) -> Reading[None]:
        stream = self._stream
        while marker := (yield from stream.until((closer, *self._call_markers), self._output.reasoning)):
            start = stream.position
            stream.position += len(marker)
            if marker == closer:
                return
            if not (yield from self._tool_parser.is_call_next()):
                self._output.reasoning(marker)
            elif (end := (yield from self._end_of_reasoning(closer))) is None:
                stream.position = start
                return
            else:
                self._output.reasoning(stream.text[start:end])
                stream.position = end

    def _end_of_reasoning(self, closer: str) -> Reading[int | None]:
        """Look ahead from inside a call for the reasoning's closing tag, skipping any in a call's arguments."""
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
