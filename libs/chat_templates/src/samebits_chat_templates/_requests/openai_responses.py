"""Converts an OpenAI Responses request to a `Chat`.

Requests are stateless: one that refers to stored items is refused. The reasoning, text and calls of one reply come
as separate items, and become one assistant message again. Hosted tools and their items are left out, since nothing
here could run them.
"""

from collections.abc import Iterator

import attrs

from .._chat import NAMESPACE_SEPARATOR, Chat, Message, Tool, ToolCall
from . import conversion as convert
from .fields import Field
from .sealed_reasoning import unseal_reasoning
from .tools import ToolSelection, allowed_selection, freeform_tool, plain_selection

_STATELESS = "refers to stored state, but nothing is stored here: send the whole conversation in `input`"


def from_openai_responses(body: object) -> Chat:
    """Convert the parsed body of a request to `/v1/responses`."""
    request = Field(body)
    for reference in ("previous_response_id", "conversation"):
        if request[reference].value:
            raise request[reference].error(_STATELESS)
    instructions = request["instructions"].optional_text()
    system = [Message("system", instructions, source="instructions")] if instructions else []
    effort = convert.effort(request["reasoning"]["effort"])
    selection = _tool_choice(request["tool_choice"])
    output_format = request["text"]["format"]
    chat = Chat(
        messages=(*system, *_messages(request["input"])),
        tools=tuple(_tools(request["tools"], with_deferred=False)),
        thinking=convert.thinking_for(effort),
        effort=effort,
        template_kwargs=convert.template_kwargs(request),
        tool_choice=selection.mode,
        forced_tool=selection.forced,
        allowed_tools=selection.allowed,
        parallel_calls=request["parallel_tool_calls"].flag(default=True),
        output_schema=convert.output_schema(output_format, output_format["schema"]),
    )
    return convert.checked(chat, request)


def _messages(conversation: Field) -> list[Message]:
    if isinstance(conversation.value, str):
        return [Message("user", conversation.value, source=conversation.path)]
    items = conversation.required_items()
    newest = convert.unanswered_user_message(items)
    messages: list[Message] = []
    for item in items:
        if (message := _message(item, newest=item is newest)) is None:
            continue
        message = attrs.evolve(message, source=item.path)
        if messages and _same_reply(messages[-1], message):
            message = _combined(messages.pop(), message)
        messages.append(message)
    if not messages:
        raise conversation.error("holds no message")
    return messages


def _message(item: Field, *, newest: bool) -> Message | None:
    match item["type"].optional_text() or "message":
        case "message":
            role = convert.openai_role(item)
            separator = "" if role == "assistant" else "\n\n"
            return Message(role, convert.content_text(item["content"], separator, newest=newest))
        case "reasoning":
            return Message("assistant", reasoning=_reasoning(item))
        case "function_call":
            call = ToolCall(item["call_id"].text(), _full_name(item), convert.call_arguments(item["arguments"]))
            return Message("assistant", calls=(call,))
        case "custom_tool_call":
            call = ToolCall(item["call_id"].text(), _full_name(item), {"input": item["input"].text()})
            return Message("assistant", calls=(call,))
        case "function_call_output" | "custom_tool_call_output":
            return Message("tool", convert.content_text(item["output"], "\n\n"), call_id=item["call_id"].text())
        case "additional_tools" | "tool_search_output":
            return Message("system", added_tools=tuple(_tools(item["tools"], with_deferred=True)))
        case "item_reference":
            raise item.error(_STATELESS)
        case _:
            return None


def _reasoning(item: Field) -> str | None:
    return (
        unseal_reasoning(item["encrypted_content"].optional_text())
        or convert.joined(part["text"].text() for part in item["content"].items())
        or convert.joined(part["text"].text() for part in item["summary"].items())
        or None
    )


def _same_reply(earlier: Message, later: Message) -> bool:
    """Reasoning comes first in a reply, so reasoning after an answer opens the next one."""
    return earlier.role == later.role == "assistant" and not (later.reasoning and earlier.content and not earlier.calls)


def _combined(earlier: Message, later: Message) -> Message:
    return attrs.evolve(
        earlier,
        content=convert.joined([earlier.content, later.content]),
        reasoning=convert.joined([earlier.reasoning or "", later.reasoning or ""]) or None,
        calls=earlier.calls + later.calls,
    )


def _full_name(item: Field) -> str:
    return convert.joined([item["namespace"].optional_text() or "", item["name"].name()], NAMESPACE_SEPARATOR)


def _tools(entries: Field, *, with_deferred: bool) -> Iterator[Tool]:
    for entry in entries.items():
        namespace = entry["name"].name() if entry["type"].text() == "namespace" else None
        for member in entry["tools"].items() if namespace else [entry]:
            runs_on_client = member["type"].text() in ("function", "custom")
            if runs_on_client and (with_deferred or not member["defer_loading"].flag()):
                yield _tool(member, namespace)


def _tool(entry: Field, namespace: str | None) -> Tool:
    name = convert.joined([namespace or "", entry["name"].name()], NAMESPACE_SEPARATOR)
    description = entry["description"].optional_text()
    if entry["type"].text() == "function":
        parameters = entry["parameters"].optional_mapping()
        return Tool(name, description, parameters, namespace, strict=entry["strict"].value is True)
    return freeform_tool(name, description, entry["format"], namespace)


def _tool_choice(choice: Field) -> ToolSelection:
    if not isinstance(choice.value, dict):
        return plain_selection(choice)
    if choice["type"].choice(("function", "custom", "allowed_tools")) != "allowed_tools":
        return ToolSelection("required", forced=_full_name(choice))
    entries = [entry for entry in choice["tools"].required_items() if entry["type"].text() in ("function", "custom")]
    return allowed_selection(choice["mode"], map(_full_name, entries))
