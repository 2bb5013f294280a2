"""Conversion steps that the three APIs share."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._chat import EFFORTS, Chat, Role
from .._partial_json import close_json
from .fields import Field

_OPENAI_ROLES: Mapping[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def openai_role(message: Field) -> Role:
    return _OPENAI_ROLES[message["role"].choice(tuple(_OPENAI_ROLES))]


def unanswered_user_message(messages: Sequence[Field]) -> Field | None:
    """The newest user message, unless the conversation has gone on after it."""
    for message in reversed(messages):
        role = message["role"].value
        if role == "user":
            return message
        if role not in ("system", "developer") and message is not messages[-1]:
            break
    return None


def joined(texts: Iterable[str], separator: str = "\n\n") -> str:
    return separator.join(text for text in texts if text)


def call_arguments(arguments: Field) -> Mapping[str, Any]:
    """OpenAI's APIs send arguments as a string of JSON; templates want the object. One that was cut short is closed."""
    if not isinstance(arguments.value, str):
        return arguments.optional_mapping() or {}
    try:
        value = json.loads(arguments.value.strip() or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        if not (arguments.value.lstrip().startswith("{") and (closed := close_json(arguments.value))):
            raise arguments.error(f"is not valid JSON ({error})") from None
        value = json.loads("".join(closed), strict=False)
    if not isinstance(value, dict | None):
        raise arguments.mismatch("a JSON object")
    return value or {}


def effort(level: Field) -> str | None:
    return level.choice(EFFORTS) if level.given else None


def thinking(request: Field, level: str | None = None) -> bool | None:
    """The switch for reasoning, which every provider spells differently. The first that is given wins.

    In OpenAI's APIs the effort, `level`, is also a switch.
    """
    switch, reasoning = request["thinking"], request["reasoning"]
    candidates = (
        request["enable_thinking"].flag() if request["enable_thinking"].given else None,
        _switch(switch) if not isinstance(switch.value, dict) else _typed_switch(switch["type"]),
        _switch(reasoning["enabled"] if isinstance(reasoning.value, dict) else reasoning),
        None if level is None else level != "none",
    )
    return next((candidate for candidate in candidates if candidate is not None), None)


def _switch(switch: Field) -> bool | None:
    if isinstance(switch.value, bool):
        return switch.value
    switch.skip()
    return None


def _typed_switch(kind: Field) -> bool | None:
    return kind.text() != "disabled" if kind.given else None


def output_schema(output_format: Field, schema: Field) -> Mapping[str, Any] | None:
    kind = output_format["type"].choice(("text", "json_object", "json_schema")) if output_format.given else "text"
    if kind == "text":
        return None
    if not schema.given and output_format["schema"].given:
        schema = output_format["schema"]  # Where llama.cpp's clients put it, with either type.
    elif kind == "json_object":
        return {"type": "object"}
    return schema.mapping()


def template_kwargs(request: Field) -> Mapping[str, Any]:
    kwargs = request["chat_template_kwargs"]
    for reserved in ("messages", "tools", "add_generation_prompt"):
        if reserved in (kwargs.optional_mapping() or {}):
            raise kwargs[reserved].error("is taken from the request itself and cannot be set here")
    documents = [document.mapping() for document in request["documents"].items()]
    return ({"documents": documents} if documents else {}) | (kwargs.optional_mapping() or {})


def checked(chat: Chat, request: Field) -> Chat:
    """Return the chat, or raise if its tool choice or its prefill cannot be satisfied."""
    if chat.tool_choice == "required" and not chat.callable_tools:
        wanted = f"the tool {chat.forced_tool!a}" if chat.forced_tool else "a tool"
        raise request["tool_choice"].error(f"asks for a call of {wanted}, but no such tool is on offer")
    if chat.allowed_tools and chat.tool_choice == "auto" and not chat.callable_tools:
        raise request["tool_choice"].error("allows only tools that are not on offer")
    if chat.prefill and (chat.messages[-1].role != "assistant" or chat.messages[-1].calls):
        raise request["continue_final_message"].error("needs a last message from the assistant, with no tool calls")
    return chat
