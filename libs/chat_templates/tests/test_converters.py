import copy
import json

import hypothesis.strategies as st
import pytest
from hypothesis import given, settings

from agent_loop import claude_code_loop
from chat_models import said
from damage import damaged
from samebits_chat_templates import (
    Chat,
    ChatError,
    Message,
    Tool,
    ToolCall,
    from_anthropic,
    from_openai_chat,
    from_openai_responses,
    from_request,
    seal_reasoning,
)

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "description": "Read a file."}
QUERY = said("user", "Query.")
ARGUMENTS = '{"path": "a"}'


def text(words, kind="text"):
    return {"type": kind, "text": words}


ONE_CHAT = {
    "chat": {
        "messages": [
            said("developer", "Be brief."),
            said("user", [text("Que"), text("ry.")]),
            said(
                "assistant",
                "On it.",
                reasoning="Plan.",
                tool_calls=[{"id": "c1", "type": "function", "function": {"name": "read", "arguments": ARGUMENTS}}],
            ),
            said("tool", "Result.", tool_call_id="c1"),
            said("system", "Note."),
        ],
        "tools": [{"type": "function", "function": READ | {"parameters": SCHEMA}, "cache_control": {}}],
        "reasoning_effort": "high",
        "tool_choice": {"type": "function", "function": {"name": "read"}},
        "parallel_tool_calls": False,
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            said("user", [text("Query.", "input_text")], type="message"),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": seal_reasoning("Plan.")},
            said("assistant", [text("On it.", "output_text")]),
            {"type": "web_search_call", "status": "completed"},
            {"type": "function_call", "call_id": "c1", "name": "read", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "c1", "output": "Result."},
            said("developer", "Note."),
        ],
        "tools": [{"type": "web_search"}, READ | {"type": "function", "strict": False, "parameters": SCHEMA}],
        "reasoning": {"effort": "high", "summary": "auto"},
        "tool_choice": {"type": "function", "name": "read"},
        "parallel_tool_calls": False,
        "text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}},
        "store": False,
        "prompt_cache_key": "key",
    },
    "messages": {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Be brief.")],
        "messages": [
            QUERY,
            said(
                "assistant",
                [
                    {"type": "redacted_thinking", "data": "opaque"},
                    {"type": "thinking", "thinking": "Plan.", "signature": "opaque"},
                    text("On it."),
                    {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "a"}},
                ],
            ),
            said("user", [{"type": "tool_result", "tool_use_id": "c1", "content": [text("Result.")]}]),
            said("system", [text("Note.")]),
        ],
        "tools": [{"type": "web_search_20250305", "name": "web_search"}, READ | {"input_schema": SCHEMA}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high", "format": {"type": "json_schema", "schema": SCHEMA}},
        "tool_choice": {"type": "tool", "name": "read", "disable_parallel_tool_use": True},
        "not_yet_invented": [1],
    },
}


@pytest.mark.parametrize("api", ONE_CHAT)
def test_the_three_apis_give_one_chat_and_the_same_tokens(api, qwen):
    expected = Chat(
        messages=(
            Message("system", "Be brief."),
            Message("user", "Query."),
            Message("assistant", "On it.", "Plan.", (ToolCall("c1", "read", {"path": "a"}),)),
            Message("tool", "Result.", call_id="c1"),
            Message("system", "Note."),
        ),
        tools=(Tool("read", "Read a file.", SCHEMA),),
        thinking=True,
        effort="high",
        tool_choice="required",
        forced_tool="read",
        parallel_calls=False,
        output_schema=SCHEMA,
    )
    body = copy.deepcopy(ONE_CHAT[api])
    assert from_request(body, api) == from_request(body) == expected
    assert qwen.render(from_request(body)) == qwen.render(expected)
    assert body == ONE_CHAT[api], "the request is not changed"


def test_openai_tools_are_shown_as_they_were_sent(render):
    tool = {"function": {"strict": True, "parameters": SCHEMA, "name": "read"}, "type": "function"}
    assert json.dumps(tool) in render([QUERY], tools=[tool]).text


@pytest.mark.parametrize(
    ("system", "kept"),
    [
        ("x-anthropic-billing-header: cch=1;\nBe brief.", ["Be brief."]),
        ([text("x-anthropic-billing-header: cch=1;")], []),
        ([text("One."), text("Two.")], ["One.\n\nTwo."]),
        ("About x-anthropic-billing-header: lines", ["About x-anthropic-billing-header: lines"]),
    ],
)
def test_the_attribution_line_is_dropped(system, kept):
    assert [
        message.content for message in from_anthropic({"system": system, "messages": [QUERY]}).messages[:-1]
    ] == kept


def test_a_tool_may_be_defined_removed_and_named_again_in_messages():
    def change(kind, **tool):
        return said("system", [{"type": kind, "tool": tool}])

    messages = [
        QUERY,
        change("tool_addition", type="tool_definition", definition=READ | {"input_schema": SCHEMA}),
        change("tool_removal", type="tool_reference", name="read"),
        change("tool_addition", type="tool_reference", name="lost"),
        change("tool_addition", type="tool_reference", name="read"),
    ]
    offered = [len(from_anthropic({"messages": messages[:count]}).callable_tools) for count in range(1, 6)]
    assert offered == [0, 1, 0, 0, 1]


def test_a_tool_announced_before_the_first_query_joins_the_declared_tools(qwen):
    tool = READ | {"type": "function", "parameters": SCHEMA}
    announced = {"input": [{"type": "additional_tools", "role": "developer", "tools": [tool]}, QUERY]}
    assert qwen.render(from_request(announced)) == qwen.render(from_request({"input": [QUERY], "tools": [tool]}))


def test_namespaces_and_custom_tools():
    chat = from_openai_responses(
        {
            "tools": [
                {"type": "namespace", "name": "files", "tools": [READ | {"type": "function"}]},
                {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: /.+/"}},
                {"type": "function", "name": "late", "defer_loading": True},
            ],
            "input": [
                QUERY,
                {"type": "function_call", "call_id": "a", "namespace": "files", "name": "read", "arguments": ""},
                {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "*** Begin"},
                {"type": "custom_tool_call_output", "call_id": "b", "output": [text("Done.", "input_text")]},
            ],
        }
    )
    described = [(tool.name, tool.namespace, tool.local_name, tool.freeform) for tool in chat.tools]
    assert described == [("files__read", "files", "read", False), ("patch", None, "patch", True)]
    assert chat.messages[1].calls == (ToolCall("a", "files__read", {}), ToolCall("b", "patch", {"input": "*** Begin"}))
    assert chat.messages[2] == Message("tool", "Done.", call_id="b")


@pytest.mark.parametrize(
    ("item", "reasoning"),
    [
        ({"encrypted_content": "samebits1:UGzDom4u", "summary": [text("Short.")]}, "Plân."),
        ({"encrypted_content": "gAAAAforeign", "content": [text("Long.")], "summary": [text("Short.")]}, "Long."),
        ({"encrypted_content": "samebits1:damaged", "summary": [text("Short.")]}, "Short."),
        ({"encrypted_content": "gAAAAforeign", "summary": []}, None),
    ],
)
def test_reasoning_is_read_from_its_most_complete_field(item, reasoning):
    chat = from_openai_responses({"input": [QUERY, item | {"type": "reasoning"}, said("assistant", "So."), QUERY]})
    assert chat.messages[1] == Message("assistant", "So.", reasoning)


def test_omitted_thinking_is_recovered_from_its_signature():
    block = {"type": "thinking", "thinking": "", "signature": seal_reasoning("Plan.")}
    assert from_anthropic({"messages": [QUERY, said("assistant", [block]), QUERY]}).messages[1].reasoning == "Plan."


@pytest.mark.parametrize(
    ("api", "key", "kind", "medium"),
    [
        ("chat", "messages", "image_url", "image"),
        ("chat", "messages", "file", "document"),
        ("chat", "messages", "input_audio", "audio"),
        ("messages", "messages", "image", "image"),
        ("messages", "messages", "document", "document"),
        ("responses", "input", "input_image", "image"),
        ("responses", "input", "input_file", "document"),
    ],
)
def test_media_is_refused_when_new_and_a_placeholder_afterwards(api, key, kind, medium):
    message = said("user", [text("Look."), {"type": kind}])
    for after in ([], [said("system", "Note.")]):
        with pytest.raises(ChatError, match=f"'{medium}' content is not supported") as refusal:
            from_request({key: [message, *after]}, api)
        assert refusal.value.field == f"{key}[0].content[1]"
    for after in ([QUERY], [said("assistant", "Hm."), QUERY]):
        content = from_request({key: [message, *after]}, api).messages[0].content
        assert content.endswith(f"[{medium} omitted: this model reads only text]")


def test_a_screenshot_from_a_tool_does_not_end_the_conversation():
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": {}}]}
    chat = from_anthropic({"messages": [QUERY, said("user", [result, {"type": "document", "source": {}}])]})
    assert chat.messages[1:] == (
        Message("tool", "[image omitted: this model reads only text]", call_id="a"),
        Message("user", "[document omitted: this model reads only text]"),
    )


def with_arguments(arguments):
    return {
        "messages": [QUERY, said("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])]
    }


@pytest.mark.parametrize(
    ("api", "body", "message"),
    [
        ("chat", [], "the request must be an object, not []"),
        ("chat", {}, "messages: must be a list that is not empty, but is missing"),
        ("chat", {"messages": [None]}, "messages[0].role: must be one of system, developer, user, "),
        ("chat", {"messages": [said("user", 3)]}, "messages[0].content: must be a string or a list, not 3"),
        ("chat", {"messages": [said("user", None)]}, "messages[0].content: must be a string or a list, but is missing"),
        ("chat", with_arguments("{a"), "messages[1].tool_calls[0].function.arguments: is not valid JSON"),
        ("chat", with_arguments("[1]"), "messages[1].tool_calls[0].function.arguments: must be a JSON object"),
        ("chat", {"messages": [QUERY], "tools": [{}]}, "tools[0].function.name: must be a string"),
        ("chat", {"messages": [QUERY], "tool_choice": "required"}, "tool_choice: asks for a call of a tool, but"),
        ("chat", {"messages": [QUERY], "reasoning_effort": "some"}, "reasoning_effort: must be one of none, "),
        ("chat", {"messages": [QUERY], "continue_final_message": True}, "continue_final_message: needs a last"),
        ("chat", {"messages": [QUERY], "chat_template_kwargs": {"tools": []}}, "chat_template_kwargs.tools: is taken"),
        ("messages", {"messages": [said("tool", "a")]}, "messages[0].role: must be one of user, assistant, system"),
        ("messages", ONE_CHAT["messages"] | {"tools": []}, "tool_choice: asks for a call of the tool 'read', but"),
        ("messages", {"messages": [QUERY], "tools": ONE_CHAT["chat"]["tools"]}, "tools[0]: has OpenAI's shape"),
        ("chat", {"messages": [QUERY], "tool_choice": {"type": "mcp"}}, "tool_choice.type: must be one of"),
        ("responses", {"input": "a", "previous_response_id": "r"}, "previous_response_id: refers to stored state"),
        ("responses", {"input": [{"type": "item_reference"}]}, "input[0]: refers to stored state"),
        ("other", {}, "api: must be one of chat, messages, responses, not 'other'"),
    ],
)
def test_a_bad_request_names_its_field(api, body, message):
    with pytest.raises(ChatError) as refusal:
        from_request(body, api)
    assert str(refusal.value).startswith(message)


ODD_VALUES = [None, True, 0, 1.5, "", "user", "system", "\ud800", [], [None], [[]], ["a"], [{}], {}, {"type": []}]


@pytest.mark.parametrize("body", [*ONE_CHAT.values(), claude_code_loop()[12]])
@settings(max_examples=200)
@given(data=st.data())
def test_a_damaged_request_renders_or_is_a_bad_request(body, data, qwen):
    body = damaged(body, ODD_VALUES, data.draw(st.integers(1, 3)), data)
    try:
        outcome = qwen.render(from_request(body)).text
    except ChatError as refusal:
        outcome = str(refusal)
    assert outcome.encode(), "either way there is text that can be sent"


def test_only_anthropics_api_continues_a_final_assistant_message_by_default():
    body = {"messages": [QUERY, said("assistant", "It is")]}
    assert (from_anthropic(body).prefill, from_openai_chat(body).prefill) == (True, False)


@pytest.mark.parametrize("part", [{"text": "Be brief."}, text("Be brief.", "Text"), text("Be brief.", "new_kind")])
def test_text_in_a_part_of_an_unknown_type_is_kept(part):
    assert from_anthropic({"system": [part], "messages": [QUERY]}).messages[0].content == "Be brief."


def test_fields_borrowed_from_another_api_do_not_change_how_a_request_is_read():
    borrowed = {"thinking": {"type": "enabled"}, "reasoning": True}
    assert from_request(ONE_CHAT["chat"] | borrowed) == from_openai_chat(ONE_CHAT["chat"])


@pytest.mark.parametrize(
    ("api", "sources"),
    [
        ("chat", ["messages[0]", "messages[1]", "messages[2]", "messages[3]", "messages[4]"]),
        ("responses", ["instructions", "input[0]", "input[1]", "input[5]", "input[6]"]),
        ("messages", ["system", "messages[0]", "messages[1]", "messages[2]", "messages[3]"]),
    ],
)
def test_each_message_knows_its_place_in_the_request(api, sources):
    assert [message.source for message in from_request(ONE_CHAT[api], api).messages] == sources


@pytest.mark.parametrize("strict", [True, False, None])
def test_a_tool_is_strict_only_if_it_says_so(strict):
    tool = READ | {"strict": strict}
    chats = (
        from_openai_chat({"messages": [QUERY], "tools": [{"function": tool}]}),
        from_openai_responses({"input": "a", "tools": [tool | {"type": "function"}]}),
        from_anthropic({"messages": [QUERY], "tools": [tool]}),
    )
    assert [chat.tools[0].strict for chat in chats] == [bool(strict)] * 3


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_custom_and_allowed_tools_are_the_same_in_both_of_openais_apis(mode):
    grammar = {"syntax": "regex", "definition": "[0-9]+"}
    dial = {"type": "custom", "custom": {"name": "dial", "format": {"type": "grammar", "grammar": grammar}}}
    call = {"id": "a", "type": "custom", "custom": {"name": "dial", "input": "12"}}
    chat = from_openai_chat(
        {
            "messages": [QUERY, said("assistant", None, tool_calls=[call])],
            "tools": [{"type": "function", "function": READ}, dial],
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [dial]}},
        }
    )
    dial = {"type": "custom", "name": "dial", "format": {"type": "grammar", **grammar}}
    assert chat == from_openai_responses(
        {
            "input": [QUERY, {"type": "custom_tool_call", "call_id": "a", "name": "dial", "input": "12"}],
            "tools": [READ | {"type": "function"}, dial],
            "tool_choice": {"type": "allowed_tools", "mode": mode, "tools": [dial, {"type": "web_search"}]},
        }
    )
    assert (chat.tool_choice, len(chat.tools)) == (mode, 2)
    assert [(tool.name, tool.grammar) for tool in chat.callable_tools] == [("dial", ("regex", "[0-9]+"))]
