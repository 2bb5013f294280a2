"""Renders messages with the template, passing them in the format that it expects.

The renderer moves no message: its input is already laid out and escaped.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from .._chat import Message, ToolCall
from .described_tools import calls_as_text
from .images import ImageMarks
from .sandbox import Sandbox, TemplateFailure


@attrs.frozen
class MessageFormat:
    """The ways in which templates differ in how they expect a message. The defaults suit nearly all."""

    content_in_parts: bool = False
    arguments_as_text: bool = False
    null_content_with_calls: bool = False
    calls_in_text: bool = False
    """Calls and results are written into the text of ordinary turns."""


@attrs.frozen
class Renderer:
    sandbox: Sandbox
    variables: Mapping[str, Any]
    message_format: MessageFormat = MessageFormat()
    marks: ImageMarks = attrs.field(factory=ImageMarks)

    def with_variables(self, **variables: Any) -> "Renderer":
        return attrs.evolve(self, variables={**self.variables, **variables})

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> str:
        if self.message_format.calls_in_text:
            messages = calls_as_text(messages)
        entries = [self._entry(message) for message in messages]
        variables = {"tools": None, "documents": None, **self.variables}
        try:
            return self.sandbox.render(
                variables | {"messages": entries, "add_generation_prompt": add_generation_prompt}
            )
        finally:
            entries.clear()  # Jinja's macros are in reference cycles with their variables, which outlive the call.

    def try_render(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> str:
        """As `render`, but returns an empty string if the template fails."""
        try:
            return self.render(messages, add_generation_prompt=add_generation_prompt)
        except TemplateFailure:
            return ""

    def _entry(self, message: Message) -> dict[str, Any]:
        entry: dict[str, Any] = {"role": message.role, "content": message.content}
        if parts := self.marks.parts(message.content):
            entry["content"] = parts
        elif self.message_format.content_in_parts:
            entry["content"] = [{"type": "text", "text": message.content}]
        if message.reasoning is not None:
            entry["reasoning_content"] = entry["thinking"] = message.reasoning
        if message.calls:
            entry["tool_calls"] = [self._call(call) for call in message.calls]
            if self.message_format.null_content_with_calls and not message.content:
                entry["content"] = None
        if message.call_id is not None:
            entry["tool_call_id"] = message.call_id
        if message.name is not None:
            entry["name"] = message.name
        return entry

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = dict(call.arguments)
        shown = json.dumps(arguments, ensure_ascii=False) if self.message_format.arguments_as_text else arguments
        entry = {"type": "function", "function": {"name": call.name, "arguments": shown}}
        return {"id": call.id, **entry} if call.id else entry
