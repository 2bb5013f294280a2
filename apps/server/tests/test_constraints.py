"""Structured output. Random weights cannot write JSON, so any well-formed output here is due to the grammar."""

import json

import pytest

from checkpoints import hybrid_model, write_checkpoint
from scripted import CHAT_TOOLS
from servers import serve

ROUTE = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Choose."}]
CLOSE_THINK = 264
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
