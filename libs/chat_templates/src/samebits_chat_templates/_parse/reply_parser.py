"""Splits a reply into reasoning, text and tool calls. What cannot be parsed is text, never an error.

A call inside reasoning or Markdown code is an example, unless the model ends its turn with it and leaves that block
open. From such a call on, output is held back until that is known.
"""

import re
from collections.abc import Sequence

from .._chat import Tool
from .._stop_strings import StopStrings
from .._syntax import Syntax
from .delta_builder import DeltaBuilder
from .deltas import Delta
from .markdown import MarkdownContext
from .stream import Reading, TextStream, as_text
from .tool_parser import ToolParser

_LINE_ENDS = re.compile(r"[\r\n]*")


class ReplyParser:
    """Append to `stream`, and then take the deltas. Stop strings apply to the answer, and not to the reasoning."""

    def __init__(
        self,
        syntax: Syntax,
        tools: Sequence[Tool],
        stops: StopStrings,
        *,
        in_reasoning: bool,
        continues: bool,
        structured: bool,
    ) -> None:
        self.stream = TextStream()
        self._syntax, self._stops = syntax, stops
        self._output = DeltaBuilder(calls_possible=bool(tools and syntax.calls))
        self._tool_parser = ToolParser(self.stream, self._output, syntax, tools)
        self._markdown = MarkdownContext()
        self._looks_ahead = False
        self._reading = self._reply(in_reasoning, continues, structured)

    @property
    def may_be_in_call(self) -> bool:
        return self._looks_ahead or self._tool_parser.is_reading

    def take_deltas(self) -> list[Delta]:
        next(self._reading, None)
        return self._output.take()

    def _reply(self, in_reasoning: bool, continues: bool, structured: bool) -> Reading[None]:
        stream, opener, closer = self.stream, self._syntax.reasoning_open, self._syntax.reasoning_close
        if opener and closer and not continues:
            # A model may open its reasoning itself, even when the prompt has done so already.
            in_reasoning = (yield from stream.accept(opener)) or in_reasoning
            if in_reasoning:
                yield from stream.skip_space()
        if closer and in_reasoning:
            is_closed = yield from self._reasoning(closer)
            self._output.end_reasoning()
            if is_closed and (asked := [stop for stop in self._stops.strings if stop.strip() == as_text(closer)]):
                self._stops.found = asked[0]  # The client wants only the reasoning.
                return
            yield from stream.run(_LINE_ENDS)
        stream.stop_at(self._stops)
        self._markdown = MarkdownContext()
        is_data = structured and not (yield from stream.sees(self._syntax.call_open))
        yield from self._answer(() if is_data else self._tool_parser.markers)
        self._output.end_text()

    def _reasoning(self, closer: str) -> Reading[bool]:
        """Returns whether the reasoning was closed."""
        stream = self.stream
        while marker := (yield from stream.until((closer, *self._tool_parser.markers[:1]), self._think)):
            start = stream.position
            stream.position += len(marker)
            if marker == closer:
                return True
            is_example = self._markdown.code_closer or self._markdown.is_quoted
            if is_example or not (yield from self._tool_parser.format_of_next()):
                self._think(as_text(marker))
                continue
            stream.position = start
            calls_follow = yield from self._skip_examples(closer)
            self._think(stream.since(start))
            if calls_follow:
                break
        return False

    def _answer(self, markers: tuple[str, ...]) -> Reading[None]:
        stream = self.stream
        while marker := (yield from stream.until(markers, self._say)):
            start, markdown, is_tag = stream.position, self._markdown, marker == self._syntax.call_open
            closer = markdown.code_closer
            if markdown.is_quoted or (not is_tag and (closer or markdown.follows_call_tag)):
                stream.position += len(marker)
                self._say(as_text(marker))
            elif closer:
                if (yield from self._skip_examples(closer)):
                    self._markdown = MarkdownContext()
                self._output.text(stream.since(start))
            elif text := (
                yield from self._tool_parser.read_tagged() if is_tag else self._tool_parser.read_bare(markdown)
            ):
                self._say(text)
            else:
                self._markdown = MarkdownContext()

    def _skip_examples(self, closer: str) -> Reading[bool]:
        """From a call, read up to the `closer` of the block around it, ignoring any inside a call's arguments.

        If the turn ends with calls and the block is still open, stop before those and return true. Output that was
        cut short has none, since the block might yet have been closed.
        """
        stream, syntax, self._looks_ahead = self.stream, self._syntax, True
        depth, end = 0, None
        last_calls = after_call = stream.position  # The start and the end of the latest calls with no prose between.
        while marker := (yield from stream.until((closer, syntax.call_open, syntax.call_close))):
            if marker == syntax.call_close:
                depth, end, after_call = max(depth - 1, 0), None, stream.position + len(marker)
            elif marker == closer and end is None:
                end = stream.position
            if end is not None and (not depth or marker == syntax.call_open):
                break
            if marker == syntax.call_open:
                if not depth and stream.stored(after_call, stream.position).strip():
                    last_calls = stream.position
                depth += 1
            stream.position += len(marker)
        self._looks_ahead = False
        ends_with_calls = end is None and not stream.cut_short and (depth or not stream.since(after_call).strip())
        stream.position = last_calls if ends_with_calls else stream.position if end is None else end
        return bool(ends_with_calls)

    def _think(self, text: str) -> None:
        self._markdown.read(text)
        self._output.reasoning(text)

    def _say(self, text: str) -> None:
        self._markdown.read(text)
        self._output.text(text)
