import itertools
import re

import anthropic
import pytest
from pydantic import TypeAdapter

from scripted import ANTHROPIC_TOOLS

ROUTE = "/v1/messages"
QUESTION = [{"role": "user", "content": "What is the weather?"}]
REQUEST = {"model": "any", "max_tokens": 1000, "tools": ANTHROPIC_TOOLS, "thinking": {"type": "adaptive"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}

both_ways = pytest.mark.parametrize("streamed", [False, True])


def ask(server, messages, streamed, **fields):
    if not streamed:
        return server.anthropic.messages.create(messages=messages, **REQUEST | fields)
    with server.anthropic.messages.stream(messages=messages, **REQUEST | fields) as stream:
        return stream.get_final_message()


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@both_ways
def test_a_tool_loop_with_thinking_keeps_all_of_its_prefix(agent, streamed):
    first = ask(agent, QUESTION, streamed)
    thinking, text, call = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("I need data.", "Looking.", "tool_use")
    assert (call.name, call.input) == ("weather", {"city": "Zürich", "days": 2})

    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": str(streamed)}, IMAGE],
    }
    messages = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask(agent, messages, streamed)
    thinking, text = second.content
    assert (thinking.thinking, text.text, second.stop_reason) == ("All known.", "Sunny, 21 °C.", "end_turn")
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first.usage) + first.usage.output_tokens - 17
    counted = agent.anthropic.messages.count_tokens(
        model="any", messages=messages, tools=ANTHROPIC_TOOLS, thinking=REQUEST["thinking"]
    )
    assert prompt_tokens(second.usage) == counted.input_tokens


def test_signatures_and_call_ids_are_the_same_every_time(agent):
    whole, streamed = (ask(agent, QUESTION, streamed).content for streamed in (False, True))
    assert whole[0].signature
    assert (whole[0].signature, whole[2].id) == (streamed[0].signature, streamed[2].id)


def test_events_come_in_order_and_have_the_types_that_the_client_declares(agent):
    events = agent.events(ROUTE, messages=QUESTION, **REQUEST)
    for event in events:
        TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    kinds = [kind for kind, _ in itertools.groupby(event["type"] for event in events)]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds == ["message_start", *block * 3, "message_delta", "message_stop"]
    assert events[0]["message"]["usage"] == events[-2]["usage"] | {"output_tokens": 0}
    assert sum(events[-2]["cache_report"]["reused"].values()) == events[-2]["usage"]["cache_read_input_tokens"]


@both_ways
def test_stop_reasons(agent, streamed):
    stopped = ask(agent, QUESTION, streamed, stop_sequences=["king"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[-1].text) == ("stop_sequence", "king", "Loo")
    cut = ask(agent, QUESTION, streamed, max_tokens=68)
    assert (cut.stop_reason, cut.content[-1].name, cut.content[-1].input) == ("max_tokens", "weather", {})


def test_a_reply_that_fills_the_context_has_its_own_stop_reason(small_context):
    reply = small_context.post(ROUTE, messages=QUESTION, max_tokens=32_000, ignore_eos=True)
    assert reply["stop_reason"] == "model_context_window_exceeded"


@both_ways
def test_a_prompt_that_is_too_long_gets_the_error_that_makes_clients_compact(small_context, streamed):
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(small_context, [{"role": "user", "content": "x" * 300}], streamed, tools=[])
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert re.match(r"prompt is too long: 321 tokens > 255 maximum", caught.value.body["error"]["message"])


def test_an_image_is_refused_only_in_the_newest_message(agent):
    shown = [{"role": "user", "content": [IMAGE]}]
    with pytest.raises(anthropic.BadRequestError, match="image"):
        ask(agent, shown, False)
    assert ask(agent, [*shown, {"role": "assistant", "content": "Hm."}, *QUESTION], False).stop_reason == "tool_use"
