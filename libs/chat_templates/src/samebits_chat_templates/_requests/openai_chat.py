"""Converts an OpenAI Chat Completions request, with vLLM's extensions, to a `Chat`.

Templates are written for this format, so everything that they could print is preserved: tools keep their keys and
key order, and text parts are joined with no separator.
"""

from .._chat import Chat, Message, Tool, ToolCall
from . import conversion as convert
from .content import ContentReader, Piece, TakesImages, join, message_of, parts, text_of
from .fields import Field, as_field
from .tools import ToolSelection, allowed_selection, freeform_tool, plain_selection


def from_openai_chat(body: object, *, images: TakesImages = False) -> Chat:
    """Convert the parsed body of a request to `/v1/chat/completions`. `images` says that the model reads them."""
    request = as_field(body)
    messages = request["messages"].required_items()
    newest = convert.unanswered_user_message(messages)
    level = request["reasoning_effort"]
    if not level.given and isinstance(request["reasoning"].value, dict):
        level = request["reasoning"]["effort"]
    effort = convert.effort(level)
    selection = _tool_choice(request["tool_choice"])
    response_format = request["response_format"]
    chat = Chat(
        messages=tuple(_message(message, ContentReader(images, message is newest)) for message in messages),
        tools=tuple(_tool(entry) for entry in request["tools"].items()),
        thinking=convert.thinking(request, effort),
        effort=effort,
        template_kwargs=convert.template_kwargs(request),
        prefill=request["continue_final_message"].flag(),
        add_generation_prompt=request["add_generation_prompt"].flag(default=True),
        tool_choice=selection.mode,
        forced_tool=selection.forced,
        allowed_tools=selection.allowed,
        parallel_calls=request["parallel_tool_calls"].flag(default=True),
        output_schema=convert.output_schema(response_format, response_format["json_schema"]["schema"]),
    )
    return convert.checked(chat, request)


def _message(message: Field, reader: ContentReader) -> Message:
    role = convert.openai_role(message)
    if role == "assistant":
        return _reply(message, reader)
    if role != "tool" and not message["content"].given:
        raise message["content"].mismatch("a string or a list")
    return message_of(
        role,
        reader.of(role).read(message["content"]),
        separator="",
        call_id=message["tool_call_id"].optional_text(),
        name=message["name"].optional_text(),
        source=message.path,
    )


def _reply(message: Field, reader: ContentReader) -> Message:
    pieces: list[Piece] = []
    thoughts = []
    for part in parts(message["content"]):
        if isinstance(part.value, dict) and isinstance(part["thinking"].value, str | list):
            thoughts.append(text_of(part["thinking"]))
        else:
            pieces += reader.read_part(part)
    named = [field for field in (message["reasoning_content"], message["reasoning"]) if field.given]
    calls = [_call(call) for call in message["tool_calls"].items()]
    if not calls and message["function_call"].given:
        calls = [_function_call("", message["function_call"])]
    return message_of(
        "assistant",
        [*join(pieces, ""), message["refusal"].optional_text() or ""],
        reasoning=named[0].text() if named else convert.joined(thoughts) or None,
        calls=tuple(calls),
        name=message["name"].optional_text(),
        source=message.path,
    )


def _kind(entry: Field) -> str:
    """The type of a tool, or of a call or a mention of one. It is also the key that holds the details."""
    return entry["type"].choice(("function", "custom")) if entry["type"].given else "function"


def _call(call: Field) -> ToolCall:
    call_id = call["id"].optional_text() or ""
    if call["type"].value == "custom":
        return ToolCall(call_id, call["custom"]["name"].name(), {"input": call["custom"]["input"].text()})
    return _function_call(call_id, call["function"])


def _function_call(call_id: str, function: Field) -> ToolCall:
    arguments = convert.call_arguments(function["arguments"])
    return ToolCall(call_id, function["name"].name(), arguments)


def _tool(entry: Field) -> Tool:
    if _kind(entry) == "custom":
        custom = entry["custom"]
        return freeform_tool(custom["name"].name(), custom["description"].optional_text(), custom["format"]["grammar"])
    function = entry["function"]
    return Tool(
        function["name"].name(),
        function["description"].optional_text(),
        function["parameters"].optional_mapping(),
        # Clients move `cache_control` from turn to turn, which must not change the prompt.
        as_sent={key: value for key, value in entry.verbatim().items() if key != "cache_control"},
        strict=function["strict"].value is True,
    )


def _tool_choice(choice: Field) -> ToolSelection:
    if not isinstance(choice.value, dict):
        return plain_selection(choice)
    kind = choice["type"].choice(("function", "custom", "allowed_tools"))
    if kind != "allowed_tools":
        return ToolSelection("required", forced=choice[kind]["name"].name())
    entries = choice[kind]["tools"].required_items()
    return allowed_selection(choice[kind]["mode"], (entry[_kind(entry)]["name"].name() for entry in entries))
