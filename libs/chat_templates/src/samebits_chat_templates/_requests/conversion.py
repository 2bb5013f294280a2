"""Conversion steps that the three APIs share.

A text model cannot read media. Media in the newest user message is an error, since the user can still remove it.
Anywhere else, tool results included, it becomes a placeholder: clients resend history unchanged, so an error there
would end the conversation.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._chat import EFFORTS, Chat, Role
from .._partial_json import close_json
from .fields import Field

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "document": "document",
    "file": "document",
    "input_file": "document",
    "audio_url": "audio",
    "input_audio": "audio",
    "video": "video",
    "video_url": "video",
}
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


def content_text(content: Field, separator: str, *, newest: bool = False) -> str:
    """The text of a string, or of a list of parts."""
    if isinstance(content.value, str):
        return content.value
    return joined((part_text(part, newest=newest) for part in parts(content)), separator)


def parts(content: Field) -> list[Field]:
    if content.given and not isinstance(content.value, list):
        raise content.mismatch("a string or a list")
    return content.items()


def part_text(part: Field, *, newest: bool = False) -> str:
    if isinstance(part.value, str):
        return part.value
    if part["text"].given:
        return part["text"].text()
    kind = part["type"].text()
    if kind in _TEXT_KEYS:
        return part[_TEXT_KEYS[kind]].text()
    if kind == "search_result":
        body = [passage["text"].text() for passage in part["content"].items()]
        return joined([part["title"].text(), part["source"].text(), *body], "\n")
    if kind == "document" and part["source"]["type"].value in ("text", "content"):
        return _document_text(part, newest=newest)
    medium = _MEDIA.get(kind, kind)
    if newest:
        raise part.error(f"{medium!a} content is not supported: this model reads only text")
    part.skip()
    return f"[{medium} omitted: this model reads only text]"


def _document_text(document: Field, *, newest: bool) -> str:
    source = document["source"]
    body = (
        source["data"].text()
        if source["type"].value == "text"
        else content_text(source["content"], "\n", newest=newest)
    )
    return joined([document["title"].optional_text() or "", document["context"].optional_text() or "", body], "\n")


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
