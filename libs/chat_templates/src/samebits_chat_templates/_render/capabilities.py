"""What a template does, found by rendering small chats with it and never from its name or its source.

Each message of these chats is a word that no template prints by itself, so the result shows what was kept and where.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from .._chat import EFFORTS, Message, Tool, ToolCall
from .._parse.deltas import CallArguments, CallStart
from .._parse.output_parser import OutputParser
from .._syntax import REASONING_CLOSE, REASONING_OPEN, CallFormat, Syntax
from .renderer import Shape, Writer

TOOL = Tool(
    "probe_tool",
    "ProbeDescription",
    {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]},
)
SYSTEM = Message("system", "ProbeSystem")
QUERY = Message("user", "ProbeQuery")
CALL = Message("assistant", "", "ProbePlan", (ToolCall("probecall", TOOL.name, {"key": "ProbeValue"}),))
RESULT = Message("tool", "ProbeResult", call_id="probecall")
ANSWER = Message("assistant", "ProbeAnswer", "ProbeThought")
NEXT_QUERY = Message("user", "ProbeFollowUp")

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_CALL_FORMATS: tuple[CallFormat, ...] = ("xml", "json")


@attrs.frozen
class Habits:
    shape: Shape
    takes_system: bool
    """A system message at the head is shown."""
    alternates: bool
    """Two messages in a row from the user are refused."""
    thinking_switch: str
    efforts: tuple[str, ...]
    syntax: Syntax
    after_reply: str
    """The text between the end of a reply and the user's next words."""

    def reasoning_variables(self, thinking: bool | None, effort: str | None) -> Mapping[str, Any]:
        """The template's own way to ask for this much reasoning: the nearest effort it takes, the higher of two."""
        variables: dict[str, Any] = {} if thinking is None else {self.thinking_switch: thinking}
        if thinking is False and "none" in self.efforts:
            variables["reasoning_effort"] = "none"
        elif effort is not None and (levels := [level for level in reversed(self.efforts) if level != "none"]):
            wanted = EFFORTS.index(effort)
            variables["reasoning_effort"] = min(levels, key=lambda level: abs(EFFORTS.index(level) - wanted))
        return variables


def probe(writer: Writer) -> Habits:
    writer = attrs.evolve(writer, shape=_shape(writer))
    exchange = writer.attempt([QUERY, ANSWER, NEXT_QUERY])
    return Habits(
        shape=writer.shape,
        takes_system=SYSTEM.content in writer.attempt([SYSTEM, QUERY]) or not exchange,
        alternates=bool(exchange) and not writer.attempt([QUERY, NEXT_QUERY]),
        thinking_switch=next((name for name in _THINKING_SWITCHES if _switches(writer, name)), _THINKING_SWITCHES[0]),
        efforts=_efforts(writer),
        syntax=_syntax(writer),
        after_reply=exchange.partition(ANSWER.content)[2].partition(NEXT_QUERY.content)[0],
    )


def with_probe_tool(writer: Writer) -> Writer:
    return writer.using(tools=[TOOL.definition])


def _shape(writer: Writer) -> Shape:
    def shows(shape: Shape, messages: list[Message], word: str) -> bool:
        return word in attrs.evolve(with_probe_tool(writer), shape=shape).attempt(messages)

    in_parts = not shows(Shape(), [QUERY], QUERY.content) and shows(Shape(True), [QUERY], QUERY.content)
    shapes = [Shape(in_parts, as_text, null) for null in (False, True) for as_text in (False, True)]
    return next((shape for shape in shapes if shows(shape, [QUERY, CALL, RESULT], "ProbeValue")), shapes[0])


def _switches(writer: Writer, name: str) -> bool:
    return writer.using(**{name: True}).attempt([QUERY]) != writer.using(**{name: False}).attempt([QUERY])


def _efforts(writer: Writer) -> tuple[str, ...]:
    texts = {effort: writer.using(reasoning_effort=effort).attempt([QUERY]) for effort in EFFORTS}
    if len(set(texts.values())) == 1:
        return ()
    # A template that prints any word it is given would print "none", which no model was taught to understand.
    takes_any_word = bool(writer.using(reasoning_effort="ProbeEffort").attempt([QUERY]))
    return tuple(effort for effort, text in texts.items() if text and not (takes_any_word and effort == "none"))


def _syntax(writer: Writer) -> Syntax:
    loop = with_probe_tool(writer).attempt([QUERY, CALL, RESULT]).partition(QUERY.content)[2]
    calls = next((form for form in _CALL_FORMATS if _parses(loop, Syntax(calls=form))), None)
    thought_inline = Message("assistant", f"{REASONING_OPEN}ProbeThought{REASONING_CLOSE}ProbeAnswer")
    history = writer.attempt([QUERY, thought_inline, NEXT_QUERY])
    strips_thought = ANSWER.content in history and "ProbeThought" not in history
    shown = loop + writer.attempt([QUERY])
    if strips_thought or REASONING_OPEN in shown or REASONING_CLOSE in shown:
        return Syntax(REASONING_OPEN, REASONING_CLOSE, calls)
    return Syntax(calls=calls)


def _parses(text: str, syntax: Syntax) -> bool:
    parser = OutputParser(syntax, [TOOL])
    deltas = parser.push(text) + parser.finish()
    arguments = "".join(delta.text for delta in deltas if isinstance(delta, CallArguments))
    return CallStart(0, TOOL.name) in deltas and arguments == '{"key": "ProbeValue"}'
