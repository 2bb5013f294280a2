"""Arranges a chat into the messages and tools that are passed to the template.

A chat that the template supports is passed unchanged. Otherwise, how a message is rewritten depends only on the
messages before it and on whether a user query comes next, so appending to a chat preserves its prefix. Added tokens
are escaped here, before this library's own wrapper tags are added.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

import attrs

from .._chat import Chat, Message, Role
from .._errors import ChatError
from .._tokenizer.prompt_encoder import PromptEncoder
from .attachments import is_attachment
from .capabilities import Capabilities
from .described_tools import describe_tools
from .images import ImageMarks
from .inline_system import MessageList, Placement, is_reminder
from .renderer import Renderer
from .replies import ReplyEscaper


@attrs.frozen
class Layout:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]]
    system_prompt: Message | None
    """Its role is `user` if the template does not support a system message."""
    loop_start: int | None
    """The index of the first reply of the tool loop that the chat ends in."""
    body: Sequence[tuple[int, Message]]
    """The chat's messages after the system prompt, escaped and in the prompt's order, each with its index."""


def lay_out(
    chat: Chat,
    renderer: Renderer,
    capabilities: Capabilities,
    encoder: PromptEncoder,
    replies: ReplyEscaper,
    *,
    hoist: bool,
    empty_query: bool,
) -> Layout:
    """`empty_query` puts an empty user turn first, for a template that refuses a chat without one."""
    leading = list(takewhile(lambda message: message.role == "system", chat.messages))
    tools = [*chat.tools, *(tool for message in leading for tool in message.added_tools if tool not in chat.tools)]
    definitions = [encoder.escape_json(tool.definition) for tool in tools]
    system_messages = [
        attrs.evolve(message, added_tools=()) for message in leading if message.content or not message.added_tools
    ]
    body = list(_results_in_call_order(list(enumerate(chat.messages))[len(leading) :]))
    if hoist:
        system_messages += [message for _, message in body if message.role == "system"]
        body = [entry for entry in body if entry[1].role != "system"]
    texts = [_escaped(message, encoder).content for message in system_messages]
    if images := renderer.marks.images_in("".join(texts)):
        raise ChatError("a system prompt cannot hold an image; put it in a user message", images[0].source)
    if renderer.message_format.calls_in_text and offers_tools(chat):
        texts.append(describe_tools(definitions))
    role: Role = "system" if capabilities.supports_system else "user"
    system_prompt = Message(role, "\n\n".join(filter(None, texts))) if texts else None
    turns = MessageList(renderer, capabilities.requires_alternation, [system_prompt] if system_prompt else [])
    if empty_query or (role == "system" and not body and not capabilities.prints_lone_system):
        turns.add(Message("user"))
    thinking = renderer.variables.get(capabilities.thinking_switch) is not False
    body = [
        (index, replies.escaped(each, thinking=thinking) if each.role == "assistant" else _escaped(each, encoder))
        for index, each in body
    ]
    loop_start = _add_body(turns, [message for _, message in body], renderer.marks)
    return Layout(turns.messages, definitions, system_prompt, loop_start, body)


def offers_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(message.added_tools for message in chat.messages)


def _results_in_call_order(messages: Sequence[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
    """Templates print no call ids, so results match calls by position. Inline system messages go after them."""
    order: dict[str | None, int] = {}
    for answers_calls, group in groupby(messages, key=lambda entry: entry[1].role in ("tool", "system")):
        run = list(group)
        if answers_calls:
            run.sort(key=lambda entry: (entry[1].role == "system", order.get(entry[1].call_id, len(order))))
        else:
            order = {call.id: index for index, call in enumerate(run[-1][1].calls)}
        yield from run


def _escaped(message: Message, encoder: PromptEncoder) -> Message:
    """The message with its tool announcements written out as text, and escaped."""
    text = message.content
    if message.added_tools or message.removed_tools:
        text = "\n\n".join(filter(None, [text, *_announcements(message)]))
    call_id, name = (label and encoder.escape(label) for label in (message.call_id, message.name))
    return Message(message.role, encoder.escape(text), call_id=call_id, name=name)


def _announcements(message: Message) -> Iterator[str]:
    if message.removed_tools:
        yield "These tools are no longer available: " + ", ".join(message.removed_tools)
    if message.added_tools:
        definitions = "\n".join(json.dumps(tool.definition, ensure_ascii=False) for tool in message.added_tools)
        yield f"These tools are now available too:\n<tools>\n{definitions}\n</tools>"


def _add_body(turns: MessageList, messages: Sequence[Message], marks: ImageMarks) -> int | None:
    """Add the messages after the system prompt. If they end in a tool loop, return the index where it starts."""
    first_reply: int | None = None
    in_loop = shown = False
    after: Role = "user"
    pending: list[Message] = []
    for message in [*messages, None]:
        attached = message and after == "tool" and is_attachment(message, marks, results_have_images=shown)
        if message and (message.role == "system" or attached or (in_loop and _is_user_reminder(message))):
            pending.append(message)
            continue
        if message and message.role == "user":
            in_loop, first_reply = False, None
        for inline in pending:
            if inline.content:
                placement = Placement(inline.role, after, in_loop)
                turns.add_inline(inline.content, placement, as_reminder=inline.role == "system")
        pending.clear()
        if message:
            if message.calls and first_reply is None:
                first_reply = len(turns.messages)
            turns.add(message)
            shown = message.role == "tool" and (shown or bool(marks.images_in(message.content)))
            after = message.role
            in_loop = in_loop or after == "tool"
    return first_reply


def _is_user_reminder(message: Message) -> bool:
    return message.role == "user" and is_reminder(message.content)
