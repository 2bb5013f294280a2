"""Structured output. Random weights cannot write JSON, so any well-formed output here is due to the grammar."""

import json
import re

import pytest

from checkpoints import IM_END, hybrid_model, write_checkpoint
from scripted import CHAT_TOOLS
from servers import serve

ROUTE = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Choose."}]
OPEN_CALL, CLOSE_THINK = 259, 264
SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"allOf": [{"$ref": "#/$defs/colour"}]},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "ok": {"$ref": "#/$defs/flags/properties/ok"},
        "level": {"anyOf": [{"const": 7}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/colour"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["colour", "count", "ok", "tags"],
    "additionalProperties": False,
    "$defs": {
        "colour": {"type": "string", "enum": ['r"ed', "grün", "grön"]},
        "flags": {"properties": {"ok": {"type": "boolean"}}},
    },
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("paint", "wash")]
FORMAT = {"type": "json_schema", "json_schema": {"name": "choice", "schema": SCHEMA}}
BRIEF = {"seed": 0, "logit_bias": {CLOSE_THINK: 3}}  # Reasons for a dozen tokens or so.


def assert_conforms(value):
    assert set(value) - {"level"} == {"colour", "count", "ok", "tags"}
    assert {value["colour"], *value["tags"]} <= {'r"ed', "grün", "grön"}
    assert (value["count"] in range(1, 10), type(value["ok"]), value.get("level") in (7, None)) == (True, bool, True)


@pytest.fixture(scope="module", params=["qwen3_5_think", "qwen3", "qwen2_5"])
def dialect(request, tmp_path_factory):
    """Calls in XML after open reasoning; in JSON after optional reasoning; in JSON with no reasoning."""
    with serve(write_checkpoint(tmp_path_factory.mktemp("model"), hybrid_model(), request.param)) as running:
        yield running


def test_output_follows_its_schema(dialect):
    choices = dialect.post(ROUTE, messages=QUESTION, response_format=FORMAT, n=8, **BRIEF)["choices"]
    for choice in choices:
        assert choice["finish_reason"] == "stop"
        assert_conforms(json.loads(choice["message"]["content"]))
    assert len({choice["message"]["content"] for choice in choices}) > 4


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [("required", {"paint", "wash"}), ({"type": "function", "function": {"name": "wash"}}, {"wash"})],
)
def test_a_forced_call_follows_its_tool(dialect, tool_choice, names):
    choices = dialect.post(ROUTE, messages=QUESTION, tools=TOOLS, tool_choice=tool_choice, n=8, **BRIEF)["choices"]
    assert {(choice["finish_reason"], choice["message"]["content"]) for choice in choices} == {("tool_calls", None)}
    calls = [call["function"] for choice in choices for call in choice["message"]["tool_calls"]]
    assert {call["name"] for call in calls} == names
    for call in calls:
        assert_conforms(json.loads(call["arguments"]))


def test_reasoning_comes_first_unless_it_is_turned_off(server):
    def reasoned(**fields):
        choices = server.post(ROUTE, messages=QUESTION, response_format=FORMAT, n=4, **BRIEF, **fields)["choices"]
        return any("reasoning_content" in choice["message"] for choice in choices)

    assert (reasoned(), reasoned(chat_template_kwargs={"enable_thinking": False})) == (True, False)


def test_a_schema_with_tools_allows_an_answer_or_a_call(server):
    choices = server.post(ROUTE, messages=QUESTION, response_format=FORMAT, tools=TOOLS, n=16, **BRIEF)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop", "tool_calls"}


def test_a_forced_call_may_have_free_text(agent):
    reply = agent.post(
        ROUTE, messages=[{"role": "user", "content": "twice!"}], tools=CHAT_TOOLS, tool_choice="required"
    )
    calls = reply["choices"][0]["message"]["tool_calls"]
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [{"zone": "CET"}, {"zone": "UTC+9"}]


def test_messages_and_responses_support_structured_output(server):
    output_config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    message = server.post("/v1/messages", messages=QUESTION, output_config=output_config, **BRIEF)
    assert_conforms(json.loads(message["content"][-1]["text"]))
    tools, forced = [{"name": "paint", "input_schema": SCHEMA}], {"type": "tool", "name": "paint"}
    assert_conforms(
        server.post("/v1/messages", messages=QUESTION, tools=tools, tool_choice=forced, **BRIEF)["content"][-1]["input"]
    )
    text = {"format": {"type": "json_schema", "name": "choice", "schema": SCHEMA}}
    response = server.post("/v1/responses", input=QUESTION, text=text, **BRIEF)
    assert_conforms(json.loads(response["output"][-1]["content"][0]["text"]))


def test_a_clients_text_is_never_read_as_grammar(server):
    hostile = 'a" | /.*/ \\ %json {} <[258]> <|im_end|> # \x7f\t😀'
    schema = {"type": "object", "properties": {"key": {"const": hostile}}, "required": ["key"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    reply = server.post(ROUTE, messages=QUESTION, tools=tools, tool_choice="required", **BRIEF)
    assert json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == {"key": hostile}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "colour"}, "colour"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"description": "x" * 2**20}, "limit is 1048576"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(server, schema, cause):
    response_format = {"type": "json_schema", "json_schema": {"name": "bad", "schema": schema}}
    response = server.http.post(ROUTE, json={"messages": QUESTION, "response_format": response_format})
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def letters(text):
    """A bias under which the model writes only these letters, and never closes its reasoning."""
    return {ord(letter) - ord("!"): 60 for letter in text}


@pytest.mark.parametrize(
    ("route", "fields", "read"),
    [
        (ROUTE, {"thinking_token_budget": 8}, lambda reply: reply["choices"][0]["message"]["reasoning_content"]),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 8}}, lambda r: r["content"][0]["thinking"]),
        ("/v1/responses", {"reasoning": {"max_tokens": 8}}, lambda reply: reply["output"][0]["content"][0]["text"]),
    ],
    ids=["chat", "messages", "responses"],
)
def test_a_budget_and_a_format_hold_in_every_chat_api(server, route, fields, read):
    reply = server.post(
        route, messages=QUESTION, input=QUESTION, guided_choice=["xyz"], logit_bias=letters("a"), **fields
    )
    assert read(reply) == "a" * 8
    assert '"xyz"' in json.dumps(reply)


def test_a_budget_of_zero_goes_straight_to_the_answer(server):
    reply = server.post(ROUTE, messages=QUESTION, thinking_token_budget=0, max_tokens=8, logit_bias=letters("a"))
    message = reply["choices"][0]["message"]
    assert (message.get("reasoning_content"), set(message["content"])) == (None, {"a"})


@pytest.mark.parametrize("budget", [0, 70])
def test_the_next_turn_reuses_a_reply_that_a_budget_closed(server, budget):
    """Within a tool loop, where the template keeps the reasoning."""
    schema = {"properties": {"text": {"const": "x" * 100}}, "required": ["text"]}
    tools = [{"type": "function", "function": {"name": "say", "parameters": schema}}]
    fields = {"tools": tools, "thinking_token_budget": budget, "logit_bias": letters("abc"), "cache_salt": str(budget)}
    first = server.post(ROUTE, messages=QUESTION, tool_choice="required", parallel_tool_calls=False, **fields)
    message = first["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Said."}
    second = server.post(ROUTE, messages=[*QUESTION, message, result], max_tokens=1, **fields)
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > first["usage"]["total_tokens"] - 65


def test_a_budget_that_is_not_reached_and_an_unused_strict_tool_change_no_token(server):
    def tokens(**fields):
        tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
        fields |= {
            "messages": QUESTION,
            "tools": tools,
            "seed": 3,
            "n": 4,
            "max_tokens": 40,
            "logit_bias": {OPEN_CALL: -100},
        }
        return [choice["token_ids"] for choice in server.post(ROUTE, return_token_ids=True, **fields)["choices"]]

    assert tokens(thinking_token_budget=40) == tokens(tool_choice="none")


def test_a_strict_call_that_the_model_opens_follows_its_schema(dialect):
    tools = [{"type": "function", "function": {"name": "paint", "parameters": SCHEMA, "strict": True}}]
    fields = {"logit_bias": {OPEN_CALL: 100}, "thinking_token_budget": 0, "parallel_tool_calls": False}
    for choice in dialect.post(ROUTE, messages=QUESTION, tools=tools, n=4, seed=0, max_tokens=600, **fields)["choices"]:
        assert_conforms(json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]))


def test_speculation_and_preemption_change_no_constrained_token(server, random_model):
    schema = {"properties": {"text": {"type": "string", "pattern": "^(ab){20,30}$"}}, "required": ["text"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    shared = {"messages": QUESTION, "seed": 1, "n": 6, "return_token_ids": True, "logprobs": True, "max_tokens": 200}
    bodies = [
        {"thinking_token_budget": 37, "guided_regex": "(ab){20,30}", "logit_bias": letters("ab"), "bad_words": ["aaa"]},
        {"thinking_token_budget": 21, "tools": tools, "logit_bias": letters("ab") | {OPEN_CALL: 57}},
        {"min_tokens": 50, "allowed_token_ids": [*letters("ab"), IM_END], "logit_bias": {IM_END: 100}},
    ]

    def replies(running):
        choices = [choice for body in bodies for choice in running.post(ROUTE, **shared, **body)["choices"]]
        return [(choice["token_ids"], choice["logprobs"]) for choice in choices]

    with serve(random_model, "--speculate", "ngram", "--fixed-drafts", "--kv-tokens", 2048) as crowded:
        assert replies(crowded) == (expected := replies(server))
        stats = crowded.service.engine.stats()
    assert (stats.preemptions > 0, 0 < stats.draft_tokens_accepted < stats.draft_tokens) == (True, True)
    assert any(OPEN_CALL in tokens for tokens, _ in expected)
    assert {len(tokens) for tokens, _ in expected[-6:]} == {51}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}}, "true|false"),
        ({"structured_outputs": {"regex": r"<think>\d\d"}, "min_tokens": 16}, r"<think>\d\d"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"allowed_token_ids": list(letters("ab")), "bad_words": ["aa", "bb"]}, "(ab){8}|(ba){8}"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_completions_take_formats_and_token_limits(server, fields, pattern):
    for choice in server.post("/v1/completions", prompt=["Hello", "Hi"], n=2, **fields)["choices"]:
        assert re.fullmatch(pattern, choice["text"])


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("/v1/completions", {"thinking_token_budget": 8}, "thinking_token_budget"),
        ("/v1/completions", {"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ("/v1/completions", {"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        (
            ROUTE,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format",
        ),
        ("/v1/responses", {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
    ],
)
def test_a_refusal_names_its_field(server, route, fields, param):
    response = server.http.post(route, json={"prompt": "Hello", "messages": QUESTION, "input": "Hello"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
