"""Reads a tool call. XML and JSON are both read, whichever the template has: models slip into the other one."""

from collections.abc import Sequence

from .._chat import Tool
from .._syntax import Syntax
from .call_writer import CallWriter, Ending
from .delta_builder import DeltaBuilder
from .json_tool_parser import JsonToolParser
from .markdown import MarkdownContext
from .python_tool_parser import PythonToolParser
from .stream import Reading, TextStream, as_text
from .xml_tags import FUNCTION
from .xml_tool_parser import XmlToolParser
from .xml_values import parameter_names

_BARE_STARTS = {"xml": (FUNCTION,), "json": ('{"name"',), "python": ()}
_Parser = XmlToolParser | JsonToolParser | PythonToolParser


class ToolParser:
    def __init__(self, stream: TextStream, output: DeltaBuilder, syntax: Syntax, tools: Sequence[Tool]) -> None:
        self._stream, self._output, self._syntax = stream, output, syntax
        self._offered = tools
        self._tools: dict[str, Tool] = {}
        self.markers: tuple[str, ...] = (
            (syntax.call_open, *_BARE_STARTS[syntax.calls]) if tools and syntax.calls else ()
        )
        """What a call starts with: its opening tag or, if the model leaves that out, its first words."""
        self.is_reading = False
        self._parsers: tuple[_Parser, ...] = ()

    def format_of_next(self) -> Reading[_Parser | None]:
        """The parser for the call that follows, if one does. Reads nothing."""
        if not self._parsers:  # Most replies never get here, and a request may have thousands of tools.
            self._tools = {tool.name: tool for tool in self._offered}
            self._parsers = self._make_parsers()
        for parser in self._parsers:
            if (yield from parser.is_call_next()):
                return parser
        return None

    def _make_parsers(self) -> tuple[_Parser, ...]:
        stream, syntax = self._stream, self._syntax
        if syntax.calls == "python":
            return (PythonToolParser(stream, syntax, self._tools),)
        schemas = {name: tool.parameters or {} for name, tool in self._tools.items()}
        names = {name: parameter_names(schema) for name, schema in schemas.items()}
        return XmlToolParser(stream, syntax, schemas, names), JsonToolParser(stream, syntax, names)

    def read_tagged(self) -> Reading[str]:
        """Read from an opening tag. Returns the text that was read but turned out to be no call."""
        stream, start = self._stream, self._stream.position
        while (yield from stream.accept(self._syntax.call_open)):
            pass
        if (parser := (yield from self.format_of_next())) is None:
            return stream.since(start)
        call, ending = yield from self._read(parser, may_stream=True)
        # More JSON or Python calls may follow before the closing tag. Further XML calls are found as bare ones.
        while call.end(ending, stream.since(start)):
            start = stream.position
            parser = None if ending is not Ending.WHOLE or self._has_closed() else (yield from self.format_of_next())
            if not isinstance(parser, JsonToolParser | PythonToolParser):
                break
            is_usual = isinstance(parser, PythonToolParser)  # There the tags are meant to hold several.
            call, ending = yield from self._read(parser, may_stream=is_usual)
            if not is_usual and not self._may_be_untagged(call, is_constrained=False):
                break
        return stream.since(start)

    def read_bare(self, markdown: MarkdownContext) -> Reading[str]:
        """As `read_tagged`, where the opening tag is missing. Only a flawless call of an offered tool counts."""
        stream, start = self._stream, self._stream.position
        if (parser := (yield from self.format_of_next())) is None:
            stream.position += 1
            return stream.since(start)
        call, ending = yield from self._read(parser, may_stream=False)
        is_xml = isinstance(parser, XmlToolParser)
        is_last = (yield from stream.at_end()) and not stream.cut_short
        is_followed = (yield from stream.sees(self.markers[0])) or (yield from stream.sees(self.markers[1]))
        written = stream.since(start)
        is_call_shaped = is_xml or (
            markdown.is_blank and any(key in written for key in ('"arguments"', '"parameters"'))
        )
        is_meant = self._has_closed(start) or ((is_last or is_followed) and is_call_shaped)
        is_allowed = self._may_be_untagged(call, is_constrained=is_xml and markdown.at_line_start)
        return "" if is_meant and is_allowed and ending is Ending.WHOLE and call.end(ending, written) else written

    def _may_be_untagged(self, call: CallWriter, *, is_constrained: bool) -> bool:
        """A tool's schema or grammar is enforced only from `<tool_call>`, or a `<function=` that starts a line."""
        tool = self._tools.get(call.name or "")
        return tool is not None and (is_constrained or not (tool.strict or tool.grammar))

    def _read(self, parser: _Parser, *, may_stream: bool) -> Reading[tuple[CallWriter, Ending]]:
        call = CallWriter(self._stream, self._output, self._syntax.call_close, may_stream=may_stream)
        self.is_reading = True
        ending = yield from parser.read(call)
        self.is_reading = False
        return call, ending

    def _has_closed(self, start: int = 0) -> bool:
        position, closer = self._stream.position, as_text(self._syntax.call_close)
        return self._stream.text(max(position - len(closer), start), position) == closer
