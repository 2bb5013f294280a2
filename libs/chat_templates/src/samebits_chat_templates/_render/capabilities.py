"""Detects a template's capabilities by rendering probe chats, never from its name or its source.

Each probe message is a word that no template prints by itself, so the output shows what was kept and where.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from .._chat import EFFORTS, ImagePart, Message, Tool, ToolCall
from .._parse.deltas import CallArguments, CallStart
from .._parse.output_parser import OutputParser
from .._parse.xml_tags import FUNCTION
from .._prefixes import common_prefix_length
from .._syntax import CALL_OPEN, PYTHON_CALLS_CLOSE, PYTHON_CALLS_OPEN, REASONING_CLOSE, REASONING_OPEN, Syntax
from .renderer import MessageFormat, Renderer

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
PICTURE = Message("user", "ProbeQuery", images=(ImagePart("ProbeImage"),))

_THINKING_SWITCHES = ("enable_thinking", "thinking")


@attrs.frozen
class Capabilities:
    message_format: MessageFormat
    supports_system: bool
    """A leading system message is rendered."""
    requires_alternation: bool
    """Two consecutive user messages are refused."""
    thinking_switch: str
    """The name of the variable that turns reasoning on and off."""
    efforts: tuple[str, ...]
    """The values of `reasoning_effort` that the template supports."""
    syntax: Syntax
    after_reply: str
    """The text between the end of a reply and the content of the next user message."""
    prints_lone_system: bool
    """A system message is rendered even if no turn follows it."""
    prints_tools: bool
    prints_calls: bool
    sample_chat: str
    """Turns of every role, to show the template's markup."""
    sample_replies: str
    """Only what a model writes of them."""
    sample_image: str
    """A chat of one query with an image."""

    def reasoning_variables(self, thinking: bool | None, effort: str | None) -> Mapping[str, Any]:
        """The template variables for these settings. Effort maps to the nearest supported level; a tie goes up."""
        variables: dict[str, Any] = {} if thinking is None else {self.thinking_switch: thinking}
        if thinking is False and "none" in self.efforts:
            variables["reasoning_effort"] = "none"
        elif effort is not None and (levels := [level for level in reversed(self.efforts) if level != "none"]):
            wanted = EFFORTS.index(effort)
            variables["reasoning_effort"] = min(levels, key=lambda level: abs(EFFORTS.index(level) - wanted))
        return variables


def detect_capabilities(renderer: Renderer) -> Capabilities:
    renderer = attrs.evolve(renderer, message_format=_message_format(renderer))
    exchange = renderer.try_render([QUERY, ANSWER, NEXT_QUERY])
    with_tool = with_probe_tool(renderer)
    asked, loop = with_tool.try_render([QUERY]), with_tool.try_render([QUERY, CALL, RESULT])
    replies = (with_tool.try_render([QUERY, reply], add_generation_prompt=False) for reply in (CALL, ANSWER))
    prints_tools = TOOL.name in asked or not exchange
    syntax = _syntax(renderer)
    return Capabilities(
        message_format=renderer.message_format,
        supports_system=SYSTEM.content in renderer.try_render([SYSTEM, QUERY]) or not exchange,
        requires_alternation=bool(exchange) and not renderer.try_render([QUERY, NEXT_QUERY]),
        thinking_switch=next((name for name in _THINKING_SWITCHES if _switches(renderer, name)), _THINKING_SWITCHES[0]),
        efforts=_efforts(renderer),
        syntax=syntax if prints_tools else Syntax(syntax.reasoning_open, syntax.reasoning_close, "json"),
        after_reply=exchange.partition(ANSWER.content)[2].partition(NEXT_QUERY.content)[0],
        prints_lone_system=SYSTEM.content in renderer.try_render([SYSTEM]) or not exchange,
        prints_tools=prints_tools,
        prints_calls="ProbeValue" in loop,
        sample_chat=exchange + loop,
        sample_replies="".join(text[common_prefix_length(asked, text) :] for text in replies),
        sample_image=renderer.try_render([renderer.marks.mark(PICTURE)]),
    )


def with_probe_tool(renderer: Renderer) -> Renderer:
    return renderer.with_variables(tools=[TOOL.definition])


def _message_format(renderer: Renderer) -> MessageFormat:
    def shows(candidate: MessageFormat, messages: list[Message], word: str) -> bool:
        return word in attrs.evolve(with_probe_tool(renderer), message_format=candidate).try_render(messages)

    in_parts = not shows(MessageFormat(), [QUERY], QUERY.content) and shows(MessageFormat(True), [QUERY], QUERY.content)
    formats = [MessageFormat(in_parts, as_text, null) for null in (False, True) for as_text in (False, True)]
    return next((each for each in formats if shows(each, [QUERY, CALL, RESULT], "ProbeValue")), formats[0])


def _switches(renderer: Renderer, name: str) -> bool:
    return renderer.with_variables(**{name: True}).try_render([QUERY]) != renderer.with_variables(
        **{name: False}
    ).try_render([QUERY])


def _efforts(renderer: Renderer) -> tuple[str, ...]:
    texts = {effort: renderer.with_variables(reasoning_effort=effort).try_render([QUERY]) for effort in EFFORTS}
    if len(set(texts.values())) == 1:
        return ()
    # A template that prints any effort verbatim would print "none", a level that no model was trained on.
    takes_any_word = bool(renderer.with_variables(reasoning_effort="ProbeEffort").try_render([QUERY]))
    return tuple(effort for effort, text in texts.items() if text and not (takes_any_word and effort == "none"))


def _syntax(renderer: Renderer) -> Syntax:
    loop = with_probe_tool(renderer).try_render([QUERY, CALL, RESULT]).partition(QUERY.content)[2]
    if PYTHON_CALLS_OPEN in loop and CALL_OPEN not in loop:
        syntax = Syntax(calls="python", call_open=PYTHON_CALLS_OPEN, call_close=PYTHON_CALLS_CLOSE)
    else:
        syntax = Syntax(calls="xml" if FUNCTION in loop else "json")
    if syntax.call_open not in loop or not _parses(loop, syntax):
        syntax = Syntax()
    thought_inline = Message("assistant", f"{REASONING_OPEN}ProbeThought{REASONING_CLOSE}ProbeAnswer")
    history = renderer.try_render([QUERY, thought_inline, NEXT_QUERY])
    strips_thought = ANSWER.content in history and "ProbeThought" not in history
    shown = loop + renderer.try_render([QUERY])
    if strips_thought or REASONING_OPEN in shown or REASONING_CLOSE in shown:
        return attrs.evolve(syntax, reasoning_open=REASONING_OPEN, reasoning_close=REASONING_CLOSE)
    return syntax


def _parses(text: str, syntax: Syntax) -> bool:
    parser = OutputParser(syntax, [TOOL])
    deltas = parser.push(text) + parser.finish()
    arguments = "".join(delta.text for delta in deltas if isinstance(delta, CallArguments))
    return CallStart(0, TOOL.name) in deltas and arguments == '{"key": "ProbeValue"}'
