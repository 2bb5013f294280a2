import itertools
import json

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from scripted import RESPONSES_TOOLS

ROUTE = "/v1/responses"
QUESTION = [{"role": "user", "content": "What is the weather?"}]

both_ways = pytest.mark.parametrize("streamed", [False, True])


def ask(server, items, streamed, **fields):
    fields = {"model": "any", "input": items, "tools": RESPONSES_TOOLS, "store": False} | fields
    if not streamed:
        return server.openai.responses.create(**fields)
    with server.openai.responses.stream(**fields) as stream:
        return stream.get_final_response()


@both_ways
def test_a_tool_loop_with_reasoning_keeps_all_of_its_prefix(agent, streamed):
    first = ask(agent, QUESTION, streamed)
    reasoning, _, call = first.output
    assert (first.status, reasoning.content[0].text, first.output_text) == ("completed", "I need data.", "Looking.")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Zürich", "days": 2})

    sealed = {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": f"sunny, {streamed}"}
    second = ask(agent, [*QUESTION, sealed, *first.output[1:], result], streamed)
    assert (second.output[0].content[0].text, second.output_text) == ("All known.", "Sunny, 21 °C.")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 17


def test_events_come_in_order_and_have_the_types_that_the_client_declares(agent):
    events = agent.events(ROUTE, input=QUESTION, tools=RESPONSES_TOOLS)
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [kind.removeprefix("response.") for kind, _ in itertools.groupby(event["type"] for event in events)]
    assert kinds == [
        *["created", "in_progress"],
        *["output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"],
        *["content_part.done", "output_item.done"],
        *["output_item.added", "content_part.added", "output_text.delta", "output_text.done"],
        *["content_part.done", "output_item.done"],
        *["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"],
        "completed",
    ]
    response = events[-1]["response"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == response["output"]
    assert "cache_report" in response


def test_a_reply_that_is_cut_short_is_incomplete(agent):
    *_, done, last = agent.events(ROUTE, input=QUESTION, tools=RESPONSES_TOOLS, max_output_tokens=68)
    assert (done["item"]["status"], done["item"]["arguments"]) == ("incomplete", '{"city": "Zür')
    assert (last["type"], last["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )


def test_text_can_have_its_log_probabilities(agent):
    [part] = ask(agent, QUESTION, False, include=["message.output_text.logprobs"]).output[1].content
    assert "".join(entry.token for entry in part.logprobs).endswith("Looking.")


def test_a_call_of_a_tool_in_a_namespace_names_both(agent):
    tools = [
        {"type": "namespace", "name": "home", "description": "", "tools": [{**RESPONSES_TOOLS[1], "parameters": None}]}
    ]
    reply = agent.post(
        ROUTE, input="Go", tools=[*tools, {"type": "web_search"}], tool_choice="required", max_output_tokens=200
    )
    call = reply["output"][1]
    assert (call["type"], call["namespace"], call["name"], call["arguments"]) == (
        "function_call",
        "home",
        "clock",
        "{}",
    )


def test_a_custom_tool_gets_its_input_as_plain_text(agent):
    events = agent.events(ROUTE, input="Do the edit:", tools=[{"type": "custom", "name": "patch"}])
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    call = events[-1]["response"]["output"][-1]
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", '+ "x"')
    assert [event["delta"] for event in events if event["type"].endswith("call_input.delta")] == ['+ "x"']


def test_a_prompt_that_is_too_long_fails_a_stream_as_codex_expects(small_context):
    last = small_context.events(ROUTE, input="x" * 300)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    with pytest.raises(openai.BadRequestError) as caught:
        small_context.openai.responses.create(model="any", input="x" * 300)
    assert caught.value.code == "context_length_exceeded"
