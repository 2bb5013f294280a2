"""Handing messages to a template in the shape that it reads.

A writer adds no text and moves no message. Its messages are already laid out, and their text already guarded.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from .._chat import Message, ToolCall
from .sandbox import Sandbox, TemplateFailure


@attrs.frozen
class Shape:
    """Where templates disagree about the form of a message. The defaults suit nearly all of them."""

    content_in_parts: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False


@attrs.frozen
class Writer:
    sandbox: Sandbox
    variables: Mapping[str, Any]
    shape: Shape = Shape()

    def using(self, **variables: Any) -> "Writer":
        return attrs.evolve(self, variables={**self.variables, **variables})

    def write(self, messages: Sequence[Message], *, ask_reply: bool = True) -> str:
        """Render the messages; with `ask_reply`, followed by the generation prompt."""
        entries = [self._entry(message) for message in messages]
        return self.sandbox.render(
            {
                "tools": None,
                "documents": None,
                **self.variables,
                "messages": entries,
                "add_generation_prompt": ask_reply,
            }
        )

    def attempt(self, messages: Sequence[Message], *, ask_reply: bool = True) -> str:
        """As `write`, with no text at all where the template refuses."""
        try:
            return self.write(messages, ask_reply=ask_reply)
        except TemplateFailure:
            return ""

    def _entry(self, message: Message) -> dict[str, Any]:
        entry: dict[str, Any] = {"role": message.role, "content": message.content}
        if self.shape.content_in_parts:
            entry["content"] = [{"type": "text", "text": message.content}]
        if message.reasoning is not None:
            entry["reasoning_content"] = entry["thinking"] = message.reasoning
        if message.calls:
            entry["tool_calls"] = [self._call(call) for call in message.calls]
            if self.shape.null_beside_calls and not message.content:
                entry["content"] = None
        if message.call_id is not None:
            entry["tool_call_id"] = message.call_id
        if message.name is not None:
            entry["name"] = message.name
        return entry

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = dict(call.arguments)
        shown = json.dumps(arguments, ensure_ascii=False) if self.shape.arguments_as_text else arguments
        entry = {"type": "function", "function": {"name": call.name, "arguments": shown}}
        return {"id": call.id, **entry} if call.id else entry
