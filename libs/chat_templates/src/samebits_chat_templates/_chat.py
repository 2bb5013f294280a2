"""`Chat`, the one representation that every API's request is converted to.

A chat records what the client sent, in the client's order, and is independent of any template. Where an inline
system message or a tool announcement goes is decided when the chat is rendered.
"""

import functools
import reprlib
from collections.abc import Mapping
from typing import Any, Literal

import attrs

Role = Literal["system", "user", "assistant", "tool"]
ToolChoice = Literal["auto", "none", "required"]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
NAMESPACE_SEPARATOR = "__"


@attrs.frozen
class Tool:
    """A function that the model may call, under the `name` that the model sees."""

    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    namespace: str | None = None
    freeform: bool = False
    """The client wants raw text, which the model passes as the one parameter `input`."""
    as_sent: Mapping[str, Any] | None = attrs.field(default=None, eq=False, repr=False)
    """The client's original entry, if it was in OpenAI's chat format. Templates print it key by key."""
    strict: bool = attrs.field(default=False, kw_only=True)
    """The client relies on arguments that match `parameters`."""
    grammar: tuple[str, str] | None = attrs.field(default=None, kw_only=True)
    """The syntax (`lark` or `regex`) and the definition that a freeform tool's input must match."""

    @property
    def local_name(self) -> str:
        """The name within the namespace."""
        return self.name.removeprefix(self.namespace + NAMESPACE_SEPARATOR) if self.namespace else self.name

    @property
    def definition(self) -> Mapping[str, Any]:
        """The entry of `tools` that a template receives."""
        if self.as_sent is not None:
            return self.as_sent
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@attrs.frozen
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]


@attrs.frozen
class ImagePart:
    """An image as the client sent it."""

    data: str = attrs.field(repr=reprlib.repr)
    """A URL, which may be a data URL, or the file in base64."""
    offset: int = 0
    """How many characters of its message's `content` come before it."""
    source: str = attrs.field(default="", kw_only=True, eq=False)
    """Where the request has it, such as `messages[3].content[1]`."""


@attrs.frozen
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    """The call that a tool message answers."""
    added_tools: tuple[Tool, ...] = ()
    removed_tools: tuple[str, ...] = ()
    name: str | None = None
    source: str = attrs.field(default="", kw_only=True, eq=False, repr=False)
    """Where the request has it, such as `messages[3]` or `instructions`."""
    images: tuple[ImagePart, ...] = attrs.field(default=(), kw_only=True)


@attrs.frozen
class Chat:
    """Everything in a request that decides the prompt, or the form of the reply."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    """The tools declared up front. A tool that is added later is in the message that announces it."""
    thinking: bool | None = None
    effort: str | None = attrs.field(default=None, validator=attrs.validators.in_((None, *EFFORTS)))
    template_kwargs: Mapping[str, Any] = attrs.field(factory=dict)
    prefill: bool = False
    """The last message is the start of the reply, and the model continues it."""
    add_generation_prompt: bool = True
    tool_choice: ToolChoice = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    output_schema: Mapping[str, Any] | None = None
    allowed_tools: frozenset[str] | None = attrs.field(default=None, kw_only=True)
    """The only tools that may be called. The prompt still has them all, so that its prefix is kept."""

    @property
    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in message.images]

    @functools.cached_property
    def callable_tools(self) -> tuple[Tool, ...]:
        """The tools that are available after the last message, narrowed by the tool choice."""
        if self.tool_choice == "none":
            return ()
        offered = {tool.name: tool for tool in self.tools}
        for message in self.messages:
            for name in message.removed_tools:
                offered.pop(name, None)
            for tool in message.added_tools:
                offered[tool.name] = tool
        allowed = offered if self.allowed_tools is None else self.allowed_tools
        return tuple(tool for name, tool in offered.items() if name in allowed and self.forced_tool in (None, name))
