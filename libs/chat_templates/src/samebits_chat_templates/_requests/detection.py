"""Detects which API a request is for, where the route does not say: in request files and at `/tokenize`.

Each API is recognised by keys that the others never have. A request with none of them is taken as OpenAI chat.
"""

from typing import Any

from .._chat import Chat
from .anthropic import from_anthropic
from .content import TakesImages
from .fields import Field, as_field
from .openai_chat import from_openai_chat
from .openai_responses import from_openai_responses

_CONVERTERS = {"chat": from_openai_chat, "messages": from_anthropic, "responses": from_openai_responses}
_OPENAI_KEYS = ("function", "tool_calls", "tool_call_id", "reasoning_content", "reasoning_effort", "response_format")
_ANTHROPIC_KEYS = ("system", "thinking", "output_config", "stop_sequences", "input_schema")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "tool_addition", "tool_removal")


def from_request(body: object, api: str | None = None, *, images: TakesImages = False) -> Chat:
    """Convert a request of the API `chat`, `messages` or `responses`. By default the API is detected."""
    if api is None:
        api = detect_api(body)
    return _CONVERTERS[Field({"api": api})["api"].choice(tuple(_CONVERTERS))](body, images=images)


def detect_api(body: object) -> str:
    request = as_field(body).mapping()
    if "input" in request and "messages" not in request:
        return "responses"
    messages, tools = _objects(request.get("messages")), _objects(request.get("tools"))
    if any(key in entry for entry in (request, *messages, *tools) for key in _OPENAI_KEYS):
        return "chat"
    is_anthropic = any(key in entry for entry in (request, *tools) for key in _ANTHROPIC_KEYS) or any(
        block.get("type") in _ANTHROPIC_BLOCKS or (block.get("type") == "image" and "source" in block)
        for message in messages
        for block in _objects(message.get("content"))
    )
    return "messages" if is_anthropic else "chat"


def _objects(values: object) -> list[dict[str, Any]]:
    """Skips malformed values, which the converter reports."""
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []
