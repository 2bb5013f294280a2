"""Converts an Anthropic Messages request to a `Chat`.

A string and a list with one text block are the same content. The attribution line that Claude Code puts before the
system prompt changes between conversations, and is dropped. A tool with `defer_loading` belongs to the message that
announces it, wherever it is listed in `tools`. Tools that Anthropic defines or hosts have no schema, and are left out.
"""

import re
from collections.abc import Iterator, Mapping

import attrs

from .._chat import Chat, Message, Role, Tool, ToolCall, ToolChoice
from . import conversion as convert
from .content import ContentReader, Piece, TakesImages, message_of, parts
from .fields import Field, as_field
from .sealed_reasoning import unseal_reasoning

_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TOOL_LOADED = "Tool loaded."  # Claude Code adds this after a tool search. As a user turn it would end the loop.
_ROLES: tuple[Role, ...] = ("user", "assistant", "system")
_TOOL_CHOICES: Mapping[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


def from_anthropic(body: object, *, images: TakesImages = False) -> Chat:
    """Convert the parsed body of a request to `/v1/messages` or `/v1/messages/count_tokens`.

    `images` says that the model reads them.
    """
    request = as_field(body)
    entries = [entry for entry in request["tools"].items() if _runs_on_client(entry)]
    tools = [_tool(entry) for entry in entries]
    reader = _MessageReader({tool.name: tool for tool in tools}, images)
    messages = (
        *_system_prompt(request["system"], ContentReader(images, system=True)),
        *reader.read(request["messages"].required_items()),
    )
    if not messages:
        raise request["messages"].error("holds no message with content")
    choice = request["tool_choice"]
    mode = choice["type"].choice(tuple(_TOOL_CHOICES)) if choice.given else "auto"
    output = request["output_config"]
    effort = convert.effort(output["effort"])
    output_format = output["format"] if output["format"].given else request["output_format"]
    chat = Chat(
        messages=messages,
        tools=tuple(tool for tool, entry in zip(tools, entries, strict=True) if not entry["defer_loading"].flag()),
        thinking=convert.thinking(request),
        effort=reader.effort or effort,
        template_kwargs=convert.template_kwargs(request),
        prefill=messages[-1].role == "assistant" and not messages[-1].calls,
        tool_choice=_TOOL_CHOICES[mode],
        forced_tool=choice["name"].name() if mode == "tool" else None,
        parallel_calls=not choice["disable_parallel_tool_use"].flag(),
        output_schema=convert.output_schema(output_format, output_format["schema"]),
    )
    return convert.checked(chat, request)


def _system_prompt(system: Field, reader: ContentReader) -> list[Message]:
    pieces = [_ATTRIBUTION.sub("", piece) if isinstance(piece, str) else piece for piece in reader.read(system)]
    return [message_of("system", pieces, source=system.path)] if any(pieces) else []


def _runs_on_client(entry: Field) -> bool:
    if entry["type"].value == "function":
        raise entry.error("has OpenAI's shape: here a tool has `name` and `input_schema`")
    if entry["type"].optional_text() in (None, "custom"):
        return True
    entry.skip()
    return False


def _tool(entry: Field) -> Tool:
    description, schema = entry["description"].optional_text(), entry["input_schema"].optional_mapping()
    return Tool(entry["name"].name(), description, schema, strict=entry["strict"].value is True)


def _text(block: Field) -> str:
    return block.value if isinstance(block.value, str) else block["text"].text()


def _kind(block: Field) -> str:
    return "text" if isinstance(block.value, str) else block["type"].text()


class _MessageReader:
    """Reads messages in order, since a tool defined in one can be named in a later one."""

    def __init__(self, tools: dict[str, Tool], images: TakesImages) -> None:
        self._tools, self._images = tools, images
        self.effort: str | None = None
        """The last that a system message has set."""

    def read(self, messages: list[Field]) -> Iterator[Message]:
        newest = convert.unanswered_user_message(messages)
        for message in messages:
            for converted in self._convert(message, newest=message is newest):
                yield attrs.evolve(converted, source=message.path)

    def _convert(self, message: Field, *, newest: bool) -> Iterator[Message]:
        role = message["role"].choice(_ROLES)
        content = message["content"]
        if role == "system":
            self.effort = convert.effort(message["output_config"]["effort"]) or self.effort
            if not content.given:
                return
        if isinstance(content.value, str):
            yield Message(role, content.value)
        elif not isinstance(content.value, list):
            raise content.mismatch("a string or a list")
        elif role == "assistant":
            yield _reply(content.items())
        else:
            yield from self._results_then_rest(role, content.items(), newest=newest)

    def _results_then_rest(self, role: Role, blocks: list[Field], *, newest: bool) -> Iterator[Message]:
        results = [self._result(block) for block in blocks if _kind(block) == "tool_result"]
        rest = [block for block in blocks if _kind(block) != "tool_result"]
        if results:
            rest = [block for block in rest if _kind(block) != "text" or _text(block) != _TOOL_LOADED]
        yield from results
        if rest or not results:
            # Blocks next to tool results come from the client, not the user: for example a PDF that a tool read.
            yield self._message(role, rest, newest=newest and not results)

    def _result(self, block: Field) -> Message:
        if block["is_error"].value:
            block["is_error"].skip()  # Templates have no place for it. The result's text is the error.
        return self._message("tool", parts(block["content"]), call_id=block["tool_use_id"].text())

    def _message(self, role: Role, blocks: list[Field], *, newest: bool = False, call_id: str | None = None) -> Message:
        reader = ContentReader(self._images, newest).of(role)
        pieces: list[Piece] = []
        added: dict[str, Tool] = {}
        removed: list[str] = []
        for block in blocks:
            kind = _kind(block)
            if kind in ("tool_reference", "tool_addition"):
                if tool := self._announced(block):
                    added[tool.name] = tool
            elif kind == "tool_removal":
                if name := block["tool"]["name"].optional_text():
                    added.pop(name, None)
                    removed.append(name)
            else:
                pieces += reader.read_part(block)
        tools = {"added_tools": tuple(added.values()), "removed_tools": tuple(removed)}
        return message_of(role, pieces, "\n\n", call_id=call_id, **tools)

    def _announced(self, block: Field) -> Tool | None:
        """The tool that a block announces. None if it is hosted, or missing from the request's `tools`."""
        definition = block["tool"]["definition"]
        if not definition.given:
            name = block["tool_name"] if block["tool_name"].given else block["tool"]["name"]
            if (tool := self._tools.get(name.optional_text() or "")) is None:
                block.skip()
            return tool
        if not _runs_on_client(definition):
            return None
        tool = _tool(definition)
        self._tools[tool.name] = tool
        return tool


def _reply(blocks: list[Field]) -> Message:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match _kind(block):
            case "text":
                texts.append(_text(block))
            case "thinking":
                signature = block["signature"]
                thoughts.append(block["thinking"].text() or unseal_reasoning(signature.optional_text()))
            case "compaction":
                summary = block["content"].optional_text()
                texts.append(f"{summary}\n\n" if summary else "")
            case "tool_use":
                calls.append(ToolCall(block["id"].text(), block["name"].name(), convert.call_arguments(block["input"])))
            case _:
                block.skip()
    return Message("assistant", "".join(texts), convert.joined(thoughts) or None, tuple(calls))
