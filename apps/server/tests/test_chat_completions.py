import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from scripted import CHAT_TOOLS, WEATHER

ROUTE = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "What is the weather?"}]
TWO_CALLS = [{"role": "user", "content": "Tell the time twice!"}]


def ask(server, messages, streamed, **fields):
    """Streams are put together by the `openai` package."""
    fields = {"model": "any", "messages": messages, "tools": CHAT_TOOLS} | fields
    if not streamed:
        return server.openai.chat.completions.create(**fields)
    state = ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


both_ways = pytest.mark.parametrize("streamed", [False, True])


@both_ways
def test_a_tool_loop_with_reasoning_keeps_all_of_its_prefix(agent, streamed):
    first = ask(agent, QUESTION, streamed)
    [choice] = first.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("I need data.", "Looking.")
    assert (choice.finish_reason, calls(choice)) == ("tool_calls", [("weather", {"city": "Zürich", "days": 2})])
    assert first.usage.completion_tokens_details.reasoning_tokens == len("I need data.")

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": f"sunny, {streamed}"}
    second = ask(agent, [*QUESTION, choice.message.to_dict(), result], streamed)
    [choice] = second.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("All known.", "Sunny, 21 °C.")
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 17


@both_ways
def test_parallel_calls_can_be_limited_to_one(agent, streamed):
    both = [("clock", {"zone": "CET"}), ("clock", {"zone": "UTC+9"})]
    assert calls(ask(agent, TWO_CALLS, streamed).choices[0]) == both
    [choice] = ask(agent, TWO_CALLS, streamed, parallel_tool_calls=False).choices
    assert (choice.finish_reason, calls(choice)) == ("tool_calls", both[:1])


def test_call_ids_repeat_with_the_request_and_differ_within_a_chat(agent):
    def ids(messages, streamed):
        return [call.id for call in ask(agent, messages, streamed).choices[0].message.tool_calls]

    assert ids(TWO_CALLS, False) == ids(TWO_CALLS, True)
    later = [*TWO_CALLS, {"role": "assistant", "content": "No."}, *TWO_CALLS]
    assert len({*ids(TWO_CALLS, False), *ids(later, False)}) == 4


@both_ways
@pytest.mark.parametrize(("fields", "reason"), [({"max_completion_tokens": 68}, "length"), ({"stop": "ich"}, "stop")])
def test_the_json_of_a_truncated_tool_call_is_not_completed(agent, streamed, fields, reason):
    [choice] = ask(agent, QUESTION, streamed, **fields).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == (reason, '{"city": "Zür')


def test_with_tool_choice_none_a_call_is_text(agent):
    [choice] = ask(agent, QUESTION, False, tool_choice="none").choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert "<function=weather>" in choice.message.content


@both_ways
def test_every_token_has_a_log_probability_reasoning_included(agent, streamed):
    reply = ask(agent, QUESTION, streamed, logprobs=True, top_logprobs=3)
    entries = reply.choices[0].logprobs.content
    assert len(entries) == reply.usage.completion_tokens
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == WEATHER[""] + "<|im_end|>"
    assert {len(entry.top_logprobs) for entry in entries} == {3}


def test_replies_and_chunks_have_the_types_that_the_client_declares(agent):
    fields = {"messages": TWO_CALLS, "tools": CHAT_TOOLS, "n": 2, "logprobs": True}
    assert len(ChatCompletion.model_validate(agent.post(ROUTE, **fields)).choices) == 2
    chunks = [ChatCompletionChunk.model_validate(chunk) for chunk in agent.events(ROUTE, **fields)]
    assert [chunk.choices[0].delta.role for chunk in chunks].count("assistant") == 2


def test_tokenize_gives_the_prompt_that_is_served(server):
    chat = {"messages": QUESTION, "chat_template_kwargs": {"enable_thinking": False}}
    found = server.post("/tokenize", **chat)
    text = "<|im_start|>user\nWhat is the weather?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert found["tokens"] == server.post("/tokenize", prompt=text)["tokens"]
    noise = {"seed": 1, "max_tokens": 8, "return_token_ids": True}
    served, raw = server.post(ROUTE, **chat, **noise), server.post("/v1/completions", prompt=found["tokens"], **noise)
    assert served["choices"][0]["token_ids"] == raw["choices"][0]["token_ids"]
    assert served["usage"]["prompt_tokens"] == found["count"]
