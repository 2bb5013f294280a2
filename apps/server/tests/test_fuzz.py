"""Seeded fuzzing of the APIs: any request gets 200 or 400, and any output is the same streamed and not streamed."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from damage import damaged
from samebits_chat_templates import Field
from samebits_engine import CacheReport, Finished, FinishReason, Generated, Started, Token
from samebits_server._apis.anthropic_messages import MessagesHandler
from samebits_server._apis.openai_chat import ChatCompletionsHandler
from samebits_server._apis.openai_responses import ResponsesHandler
from samebits_server._http.responses import to_json
from scripted import ANTHROPIC_TOOLS, CHAT_TOOLS, RESPONSES_TOOLS, SCHEMAS, call

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)

HELLO = [{"role": "user", "content": "Hello"}]
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "logit_bias": {"7": 1}}
SAMPLING |= {"presence_penalty": 1, "repetition_penalty": 1.1, "stop_token_ids": [9], "cache_salt": "s", "stream": True}
SCHEMA = SCHEMAS["weather"] | {
    "additionalProperties": {"anyOf": [{"$ref": "#/$defs/a"}]},
    "$defs": {"a": {"enum": [1]}},
}
REQUESTS = {
    "/v1/completions": {"prompt": [[1, 2], [3]], "n": 2, "best_of": 2, "echo": True, "logprobs": 1, "stop": ["x"]},
    "/v1/chat/completions": {
        "messages": HELLO,
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"enable_thinking": False},
        "logprobs": True,
        "top_logprobs": 1,
        "stream_options": {"include_usage": True},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": HELLO,
        "stop_sequences": ["x"],
        "thinking": {"type": "disabled"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": HELLO,
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}, *RESPONSES_TOOLS]}],
        "tool_choice": "required",
        "reasoning": {"effort": "none"},
        "include": ["message.output_text.logprobs"],
        "metadata": {"a": "b"},
    },
    "/tokenize": {"messages": HELLO, "api": "chat", "prompt": None, "add_special_tokens": True},
}
ODD_VALUES = [None, True, False, 0, -1, 2, 2**31, 2**64, 10**400, 1e-320, 1e308, 0.5, "", "string", "\0", "\ud800"]
ODD_VALUES += [[], [None], [[]], ["a"], [-1], [{}], {}, {"type": []}, {"٧": 1}, {"$ref": "#"}]  # noqa: RUF001


def parsed(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize("route", REQUESTS)
@seeded
@given(data=st.data())
def test_a_damaged_request_is_served_or_is_a_bad_request(server, route, data):
    damages = data.draw(st.integers(0, 2))
    body = damaged(REQUESTS[route] | SAMPLING, ODD_VALUES, damages, data)
    content = json.dumps(body | {"max_tokens": 3, "max_output_tokens": 3})
    response = server.http.post(route, content=content)
    assert response.status_code in ((200, 400) if damages else (200,)), response.text
    assert "generation failed" not in response.text
    if route != "/tokenize":  # Generation can also fail later, as when no token fits the grammar.
        assert server.http.post(f"{route}/render", content=content).status_code in (200, response.status_code)


NESTED = {"sampling_params": SAMPLING | {"n": 2, "max_tokens": 3, "max_new_tokens": 3, "logprobs": 1}, "model": "m"}
TOKEN_REQUESTS = {
    "/inference/v1/generate": NESTED | {"token_ids": [1, 2], "request_id": "a", "stream": True},
    "/generate": NESTED
    | {"input_ids": [[1, 2], [3]], "rid": ["a", "b"], "return_logprob": True, "logprob_start_len": 1},
}


@pytest.mark.parametrize("route", TOKEN_REQUESTS)
@seeded
@given(data=st.data())
def test_a_damaged_request_for_token_ids_is_served_or_is_a_bad_request(small_context, route, data):
    damages = data.draw(st.integers(0, 2))
    response = small_context.http.post(
        route, content=json.dumps(damaged(TOKEN_REQUESTS[route], ODD_VALUES, damages, data))
    )
    assert response.status_code in ((200, 400) if damages else (200,)), response.text
    assert "generation failed" not in response.text


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "</function>", "</parameter>", "<parameter=days>"),
    *("<tool_call>\n<function=weather>\n<parameter=city>\n", call("clock", zone="CET"), "STOP", *'\n "\\é😀1'),
]


def from_chat_chunks(events):
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    calls = [each["function"] for delta in deltas for each in delta.get("tool_calls", ())]
    return _chat_texts(deltas, calls)


def from_chat_reply(reply):
    message = reply["choices"][0]["message"]
    return _chat_texts([message], [each["function"] for each in message.get("tool_calls", ())])


def _chat_texts(messages, calls):
    sources = {"reasoning_content": messages, "content": messages, "name": calls, "arguments": calls}
    return ["".join(part.get(field) or "" for part in parts) for field, parts in sources.items()]


def from_message_events(events):
    texts, open_block = [], None
    for event in events:
        if event["type"] == "content_block_start":
            assert (open_block, event["index"]) == (None, len(texts))
            open_block = event["index"]
            texts.append("")
        elif event["type"] in ("content_block_delta", "content_block_stop"):
            assert event["index"] == open_block
            texts[-1] += _block_text(event.get("delta", {}))
            open_block = open_block if "delta" in event else None
    assert open_block is None
    return texts


def from_message(reply):
    return [_block_text(block) for block in reply["content"]]


def _block_text(block):
    return block.get("thinking", "") + block.get("text", "")


def from_response_events(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    texts = ["" for event in events if event["type"] == "response.output_item.added"]
    for event in events:
        if event["type"].endswith(".delta"):
            texts[event["output_index"]] += event["delta"]
    return texts


def from_response(reply):
    return [item["arguments"] if "arguments" in item else item["content"][0]["text"] for item in reply["output"]]


@pytest.mark.parametrize(
    ("handler_type", "tools", "from_stream", "from_full_response"),
    [
        (ChatCompletionsHandler, CHAT_TOOLS, from_chat_chunks, from_chat_reply),
        (MessagesHandler, ANTHROPIC_TOOLS, from_message_events, from_message),
        (ResponsesHandler, RESPONSES_TOOLS, from_response_events, from_response),
    ],
    ids=["chat", "messages", "responses"],
)
@seeded
@given(
    pieces=st.lists(st.sampled_from(FRAGMENTS) | st.integers(0, 299), max_size=15),
    reason=st.sampled_from([FinishReason.STOP, FinishReason.LENGTH, FinishReason.ABORTED]),
    parallel=st.booleans(),
)
def test_any_output_is_the_same_streamed_and_not_streamed(
    server, handler_type, tools, from_stream, from_full_response, pieces, reason, parallel
):
    body = {"messages": HELLO, "input": HELLO, "tools": tools, "parallel_tool_calls": parallel, "stream": True}
    reply = handler_type(server.service, Field(body | {"stop": "STOP", "stop_sequences": ["STOP"]}))
    encode = server.service.tokenizer.encode
    tokens = [token for piece in pieces for token in (encode(piece) if isinstance(piece, str) else [piece])]
    events = [
        Started(0, 0, 0, CacheReport({"device": 0}, {"new": 1}, "no_store"), ()),
        *(Generated(0, 0, Token(token, -1.0)) for token in tokens),
        Finished(0, 0, reason, None),
    ]
    stream = "".join(reply.stream_start())
    for update in reply.generation._updates(events):
        stream += "".join(reply.stream_update(update))
    stream += "".join(reply.stream_end())
    assert from_stream(parsed(stream)) == from_full_response(json.loads(to_json(reply.full_response())))
