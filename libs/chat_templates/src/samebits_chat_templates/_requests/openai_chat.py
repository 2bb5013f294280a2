"""Converts an OpenAI Chat Completions request, with vLLM's extensions, to a `Chat`.

Templates are written for this format, so everything that they could print is preserved: tools keep their keys and
key order, and text parts are joined with no separator.
"""

from .._chat import Chat, Message, Tool, ToolCall, ToolChoice
from . import conversion as convert
from .fields import Field


def from_openai_chat(body: object) -> Chat:
    """Convert the parsed body of a request to `/v1/chat/completions`."""
    request = Field(body)
    messages = request["messages"].required_items()
    newest = convert.unanswered_user_message(messages)
    level = request["reasoning_effort"]
    if not level.given and isinstance(request["reasoning"].value, dict):
        level = request["reasoning"]["effort"]
    effort = convert.effort(level)
    tool_choice, forced_tool = _tool_choice(request["tool_choice"])
    response_format = request["response_format"]
    chat = Chat(
        messages=tuple(_message(message, newest=message is newest) for message in messages),
        tools=tuple(_tool(entry) for entry in request["tools"].items()),
        thinking=convert.thinking_for(effort),
        effort=effort,
        template_kwargs=convert.template_kwargs(request),
        prefill=request["continue_final_message"].flag(),
        add_generation_prompt=request["add_generation_prompt"].flag(default=True),
        tool_choice=tool_choice,
        forced_tool=forced_tool,
        parallel_calls=request["parallel_tool_calls"].flag(default=True),
        output_schema=convert.output_schema(response_format, response_format["json_schema"]["schema"]),
    )
    return convert.checked(chat, request)


def _message(message: Field, *, newest: bool) -> Message:
    role = convert.openai_role(message)
    name = message["name"].optional_text()
    if role in ("system", "user") and not message["content"].given:
        raise message["content"].mismatch("a string or a list")
    content = convert.content_text(message["content"], "", newest=newest)
    if role != "assistant":
        return Message(role, content, call_id=message["tool_call_id"].optional_text(), name=name)
    reasoning = message["reasoning_content"]
    return Message(
        role,
        content,
        reasoning=(reasoning if reasoning.given else message["reasoning"]).optional_text(),
        calls=tuple(_call(call) for call in message["tool_calls"].items()),
        name=name,
    )


def _call(call: Field) -> ToolCall:
    function = call["function"]
    arguments = convert.call_arguments(function["arguments"])
    return ToolCall(call["id"].optional_text() or "", function["name"].name(), arguments)


def _tool(entry: Field) -> Tool:
    if entry["type"].given:
        entry["type"].choice(("function",))
    function = entry["function"]
    return Tool(
        function["name"].name(),
        function["description"].optional_text(),
        function["parameters"].optional_mapping(),
        # Clients move `cache_control` from turn to turn, which must not change the prompt.
        as_sent={key: value for key, value in entry.mapping().items() if key != "cache_control"},
    )


def _tool_choice(choice: Field) -> tuple[ToolChoice, str | None]:
    if isinstance(choice.value, dict):
        choice["type"].choice(("function",))
        return "required", choice["function"]["name"].name()
    return convert.openai_tool_mode(choice), None
