"""A request of any API as a `Chat`, for callers that were not told which API it is: files and `/tokenize`.

Anthropic's shape is recognised by what OpenAI's never has. A request with none of that reads alike in both, except
that only Anthropic's continues a last message from the assistant.
"""

from typing import Any

from ._anthropic import from_anthropic
from ._chat import Chat
from ._fields import Field
from ._openai_chat import from_openai_chat
from ._openai_responses import from_openai_responses

_CONVERTERS = {"chat": from_openai_chat, "messages": from_anthropic, "responses": from_openai_responses}
_ANTHROPIC_FIELDS = ("system", "thinking", "output_config", "stop_sequences")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "tool_addition", "tool_removal")


def from_request(body: object, api: str | None = None) -> Chat:
    """Convert a request to the API `chat`, `messages` or `responses`; by default, the one whose shape it has."""
    if api is None:
        api = api_of(body)
    return _CONVERTERS[Field({"api": api})["api"].choice(tuple(_CONVERTERS))](body)


def api_of(body: object) -> str:
    request = Field(body).mapping()
    if "input" in request and "messages" not in request:
        return "responses"
    blocks = (block for message in _objects(request.get("messages")) for block in _objects(message.get("content")))
    is_anthropic = (
        any(field in request for field in _ANTHROPIC_FIELDS)
        or any("input_schema" in tool for tool in _objects(request.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
    return "messages" if is_anthropic else "chat"


def _objects(values: object) -> list[dict[str, Any]]:
    """Malformed values are passed over here; the converter names them."""
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []
