"""Converts an OpenAI Responses request, with Codex's own items, to a `Chat`.

Requests are stateless: one that refers to stored items is refused. The reasoning, text and calls of one reply come
as separate items, and become one assistant message again. The items of hosted tools are skipped, as is whatever
another provider has encrypted: clients resend history unchanged, so an error would end the conversation.
"""

import json

import attrs

from .._chat import Chat, Message, ToolCall
from . import conversion as convert
from .content import ContentReader, Piece, TakesImages, message_of, parts
from .fields import Field, as_field
from .responses_tools import Toolbox, full_name, read_selection
from .sealed_reasoning import unseal_reasoning

_STATELESS = "refers to stored state, but nothing is stored here: send the whole conversation in `input`"
_CIPHERTEXT_START = "gAAAAA"  # Of a Fernet token, which is what OpenAI's servers write.
# The calls of tools that OpenAI defines and the client runs: the tool's name, and the key of its arguments.
_BUILT_IN_CALLS = {
    "local_shell_call": ("local_shell", "action"),
    "shell_call": ("shell", "action"),
    "apply_patch_call": ("apply_patch", "operation"),
}


def from_openai_responses(body: object, *, images: TakesImages = False) -> Chat:
    """Convert the parsed body of a request to `/v1/responses`. `images` says that the model reads them."""
    request = as_field(body)
    for reference in ("previous_response_id", "conversation"):
        if request[reference].value:
            raise request[reference].error(_STATELESS)
    if isinstance(request["prompt"].value, dict):
        raise request["prompt"].error(_STATELESS)
    request["prompt"].skip()
    instructions = request["instructions"].optional_text()
    system = [Message("system", instructions, source="instructions")] if instructions else []
    reader = _ItemReader(Toolbox(), convert.effort(request["reasoning"]["effort"]), request["text"]["format"], images)
    tools = reader.toolbox.define(request["tools"].items(), with_deferred=False)
    messages = reader.read(request["input"])
    selection = read_selection(request["tool_choice"], reader.toolbox)
    chat = Chat(
        messages=(*system, *messages),
        tools=tools,
        thinking=convert.thinking(request, reader.effort),
        effort=reader.effort,
        template_kwargs=convert.template_kwargs(request),
        tool_choice=selection.mode,
        forced_tool=selection.forced,
        allowed_tools=selection.allowed,
        parallel_calls=request["parallel_tool_calls"].flag(default=True),
        output_schema=convert.output_schema(reader.output_format, reader.output_format["schema"]),
    )
    return convert.checked(chat, request)


@attrs.define
class _ItemReader:
    """Reads items in order, since an item can change the tools and the settings that the request began with."""

    toolbox: Toolbox
    effort: str | None
    output_format: Field
    images: TakesImages

    def read(self, conversation: Field) -> list[Message]:
        if isinstance(conversation.value, str):
            return [Message("user", conversation.value, source=conversation.path)]
        items = conversation.required_items()
        newest = convert.unanswered_user_message(items)
        messages: list[Message] = []
        for item in items:
            if (message := self._message(item, ContentReader(self.images, item is newest))) is None:
                continue
            message = attrs.evolve(message, source=item.path)
            if messages and _same_reply(messages[-1], message):
                message = _combined(messages.pop(), message)
            messages.append(message)
        if not messages:
            raise conversation.error("holds no message")
        return messages

    def _message(self, item: Field, reader: ContentReader) -> Message | None:
        match kind := item["type"].optional_text() or "message":
            case "message":
                role = convert.openai_role(item)
                separator = "" if role == "assistant" else "\n\n"
                return message_of(role, reader.of(role).read(item["content"]), separator)
            case "agent_message":
                return message_of("user", _agent_content(item, ContentReader(self.images)))
            case "reasoning":
                return Message("assistant", reasoning=_reasoning(item))
            case "additional_tools" | "tool_search_output":
                return Message("system", added_tools=self.toolbox.define(item["tools"].items(), with_deferred=True))
            case "configuration_update":
                return self._configure(item)
            case "item_reference":
                raise item.error(_STATELESS)
            case "compaction_trigger":
                raise item.error("asks the server to compact, which it cannot: ask the model for a summary instead")
        if (message := _call(item, kind) or _result(item, kind, reader)) is None:
            item.skip()
        return message

    def _configure(self, update: Field) -> Message | None:
        self.effort = convert.effort(update["reasoning"]["effort"]) or self.effort
        if update["text"]["format"].given:
            self.output_format = update["text"]["format"]
        return self.toolbox.update(update["tools"])


def _call(item: Field, kind: str) -> Message | None:
    if kind == "function_call":
        call = ToolCall(item["call_id"].text(), full_name(item), convert.call_arguments(item["arguments"]))
    elif kind == "custom_tool_call":
        call = ToolCall(item["call_id"].text(), full_name(item), {"input": item["input"].text()})
    elif kind in _BUILT_IN_CALLS:
        name, key = _BUILT_IN_CALLS[kind]
        call = ToolCall(_call_id(item) or "", name, item[key].optional_mapping() or {})
    else:
        return None
    return Message("assistant", calls=(call,))


def _result(item: Field, kind: str, reader: ContentReader) -> Message | None:
    if kind in ("function_call_output", "custom_tool_call_output"):
        pieces = reader.read(item["output"])
    elif kind.endswith("_output") and kind.removesuffix("_output") in _BUILT_IN_CALLS:
        output = item["output"].value or item["status"].value or ""
        pieces = [output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)]
    else:
        return None
    return message_of("tool", pieces, call_id=_call_id(item))


def _call_id(item: Field) -> str | None:
    """Older items have the call's id in `id`, and Codex may leave out both."""
    return (item["call_id"] if item["call_id"].given else item["id"]).optional_text()


def _agent_content(item: Field, reader: ContentReader) -> list[Piece]:
    """What one of Codex's agents says to another. Unless OpenAI wrote it, its `encrypted_content` is plain text."""
    author, recipient = item["author"].optional_text(), item["recipient"].optional_text()
    header = convert.joined([f"From: {author}" if author else "", f"To: {recipient}" if recipient else ""], "\n")
    pieces: list[Piece] = [header]
    for part in parts(item["content"]):
        if not isinstance(part.value, dict) or part["type"].value != "encrypted_content":
            pieces += reader.read_part(part)
        elif (text := part["encrypted_content"].text()).startswith(_CIPHERTEXT_START):
            part.skip()
            pieces.append("[text omitted: another provider encrypted it]")
        else:
            pieces.append(text)
    return pieces


def _reasoning(item: Field) -> str | None:
    sealed, content, summary = item["encrypted_content"], item["content"], item["summary"]
    if not (unsealed := unseal_reasoning(sealed.optional_text())) and sealed.value:
        sealed.skip()
    return (
        unsealed
        or convert.joined(part["text"].text() for part in content.items())
        or convert.joined(part["text"].text() for part in summary.items())
        or None
    )


def _same_reply(earlier: Message, later: Message) -> bool:
    """Reasoning comes first in a reply, so reasoning after an answer opens the next one."""
    return earlier.role == later.role == "assistant" and not (later.reasoning and earlier.content and not earlier.calls)


def _combined(earlier: Message, later: Message) -> Message:
    content = convert.joined([earlier.content, later.content])
    moved = (attrs.evolve(image, offset=image.offset + len(content) - len(later.content)) for image in later.images)
    return attrs.evolve(
        earlier,
        content=content,
        images=(*earlier.images, *moved),
        reasoning=convert.joined([earlier.reasoning or "", later.reasoning or ""]) or None,
        calls=earlier.calls + later.calls,
    )
