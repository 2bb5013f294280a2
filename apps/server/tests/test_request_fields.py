"""The fields and routes that vLLM's clients use, and the log of the fields that are ignored."""

import json
import logging

import pytest
import transformers

from agent_loop import claude_code_loop
from samebits_chat_templates import Field
from samebits_server._apis.ignored_fields import IgnoredFieldLog
from scripted import CHAT_TOOLS, RESPONSES_TOOLS

COMPLETIONS, CHAT, MESSAGES, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
NOISE = {"seed": 3, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
EDIT = [{"role": "user", "content": "Now edit:"}]


def ignored(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "samebits.ignored"]


def sampled(reply):
    return [tuple(choice["token_ids"]) for choice in reply["choices"]]


def deltas(events):
    return [choice["delta"] for event in events for choice in event["choices"]]


def test_an_unknown_field_is_logged_once_escaped_and_without_its_value(server, caplog):
    body = {"messages": [HELLO[0] | {"mood\n\x1b": "secret"}], "max_tokens": 1, "warmth": "secret", "user": "me"}
    for _ in range(2):
        server.post(CHAT, **body)
    assert ignored(caplog) == [rf"{CHAT} ignores 'messages[].mood\n\x1b', 'warmth' (each is logged once)"]


def test_a_flood_of_names_is_forgotten_and_silences_nothing(caplog):
    log = IgnoredFieldLog()
    for batch in range(200):
        body = Field({f"{batch} {index} " + "x" * 1000: 1 for index in range(40)})
        body["model"]
        log.report(CHAT, body)
    assert len(log._logged) == 4096
    assert len(ignored(caplog)) == 200
    assert all(len(line) < 4000 and "and 8 more" in line for line in ignored(caplog))


def test_claude_codes_requests_are_not_refused_and_log_little(server, caplog):
    caplog.set_level(logging.WARNING)
    for request in claude_code_loop()[-2:]:
        server.post(MESSAGES, **request | {"stream": False, "max_tokens": 0})
    assert len(ignored(caplog)) <= 1


@pytest.mark.parametrize(
    ("route", "name", "value", "off"),
    [
        (COMPLETIONS, "use_beam_search", True, False),
        (COMPLETIONS, "typical_p", 0.9, 1.0),
        (COMPLETIONS, "lora_path", "adapter", None),
        (COMPLETIONS, "truncate_prompt_tokens", 0, -1),
        (COMPLETIONS, "prompt_logprobs", 101, 100),
        (COMPLETIONS, "stop_token_ids", [10**6], [1]),
        (COMPLETIONS, "logit_bias", {"999999": 1}, {}),
        (COMPLETIONS, "prompt", [10**6], [1]),
        (CHAT, "mirostat", 2, 0),
        (CHAT, "web_search_options", {}, None),
        (CHAT, "documents", [{"text": "a"}], []),
        (CHAT, "chat_template", "{{ messages }}", None),
        (RESPONSES, "n", 2, 1),
        (RESPONSES, "mcp_servers", [{"name": "a"}], []),
    ],
)
def test_a_field_is_refused_by_name_unless_it_is_off(server, route, name, value, off):
    body = {"prompt": "a", "messages": HELLO, "input": "a", "max_tokens": 1, "max_output_tokens": 1}
    response = server.http.post(route, json=body | {name: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, name)
    assert error["message"].startswith(name)
    server.post(route, **body | {name: off})


def test_what_only_the_routes_for_trainers_refuse_is_served_in_a_chat(server):
    body = NOISE | {"messages": HELLO}
    budgeted = sampled(server.post(CHAT, **body, custom_params={"thinking_budget": 1}, features={"web_search": False}))
    assert budgeted == sampled(server.post(CHAT, **body, thinking_budget=1)) != sampled(server.post(CHAT, **body))


@pytest.mark.parametrize("name", ["max_completion_tokens", "n_predict"])
def test_completions_take_other_names_for_the_limit(server, name):
    assert server.post(COMPLETIONS, prompt="a", ignore_eos=True, **{name: 3})["usage"]["completion_tokens"] == 3


def test_equal_prompts_give_independent_samples_that_the_seed_repeats(server):
    body = NOISE | {"prompt": ["a", "b", "a", "a"], "n": 2, "max_tokens": 12}
    reply = server.post(COMPLETIONS, **body | {"seed": None})
    assert len(set(sampled(reply))) == 8
    assert sampled(server.post(COMPLETIONS, **body | {"seed": reply["seed"]})) == sampled(reply)
    alone = [sampled(server.post(COMPLETIONS, **body | {"seed": reply["seed"], "prompt": text})) for text in "ab"]
    assert sampled(reply)[:4] == [*alone[0], *alone[1]]
    seeded = sampled(server.post(COMPLETIONS, **body | {"seed": 5}))
    assert seeded[:2] == seeded[4:6] == seeded[6:] != seeded[2:4]


@pytest.mark.parametrize("count", [0, 3])
def test_prompt_logprobs_are_the_scores_of_echo_with_ranks(server, count):
    greedy = server.post(COMPLETIONS, **NOISE | {"prompt": [5, 9], "temperature": 0})
    prompt = [5, 9, *sampled(greedy)[0]]
    body = NOISE | {"prompt": prompt, "max_tokens": 1, "return_tokens_as_token_ids": True}
    [echoed] = server.post(COMPLETIONS, **body, echo=True, logprobs=3)["choices"]
    [choice] = server.post(COMPLETIONS, **body, prompt_logprobs=count, logprobs=0)["choices"]
    assert echoed["logprobs"]["tokens"][:-1] == [f"token_id:{token}" for token in prompt]
    first, *entries = choice["prompt_logprobs"]
    own = [entry[str(token)] for token, entry in zip(prompt[1:], entries, strict=True)]
    assert [first, *(entry["logprob"] for entry in own)] == echoed["logprobs"]["token_logprobs"][:-1]
    assert [entry["rank"] == 1 for entry in own] == [False] + [True] * 6
    assert sorted(item["rank"] for item in entries[-1].values()) == list(range(1, max(count, 1) + 1))
    assert len(choice["logprobs"]["top_logprobs"][0]) == 1, "the output lists only the alternatives that it asked for"


def test_a_chat_returns_its_prompts_tokens_and_scores(server):
    tokens = server.post("/tokenize", messages=HELLO)["tokens"]
    body = NOISE | {"messages": HELLO, "logprobs": True, "return_tokens_as_token_ids": True}
    reply = server.post(CHAT, **body, prompt_logprobs=1)
    [raw] = server.post(COMPLETIONS, **NOISE, prompt=tokens, prompt_logprobs=1)["choices"]
    assert reply["prompt_token_ids"] == raw["prompt_token_ids"] == tokens
    assert reply["prompt_logprobs"] == raw["prompt_logprobs"]
    entries = reply["choices"][0]["logprobs"]["content"]
    assert [(e["token"], e["top_logprobs"]) for e in entries] == [(f"token_id:{t}", []) for t in raw["token_ids"]]
    assert [e["prompt_token_ids"] for e in server.events(CHAT, **body) if "prompt_token_ids" in e] == [tokens]
    chunks = [event["choices"][0] for event in server.events(COMPLETIONS, **NOISE, prompt=tokens)]
    assert [chunk.get("prompt_token_ids") for chunk in chunks[:2]] == [tokens, None]


@pytest.mark.parametrize(("side", "kept"), [(None, "def"), ("left", "def"), ("right", "abc")])
def test_a_prompt_is_truncated(server, side, kept):
    fields = {"truncate_prompt_tokens": 3, "truncation_side": side}
    expected = server.post(COMPLETIONS, **NOISE, prompt=kept, echo=True)["choices"]
    assert server.post(COMPLETIONS, **NOISE, **fields, prompt="abcdef", echo=True)["choices"] == expected


def test_a_chat_is_truncated_to_leave_room_for_its_output(small_context):
    messages = [{"role": "system", "content": "s" * 40}, {"role": "user", "content": "x" * 300}]
    reply = small_context.post(CHAT, **NOISE, messages=messages, truncate_prompt_tokens=-1)
    assert reply["prompt_token_ids"] == small_context.post("/tokenize", messages=messages)["tokens"][-250:]
    assert reply["usage"]["total_tokens"] == 256


def test_a_chat_echoes_the_message_that_it_continues(server):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    body = NOISE | {"messages": messages, "continue_final_message": True}
    expected = "It is" + server.post(CHAT, **body)["choices"][0]["message"]["content"]
    assert server.post(CHAT, **body, echo=True)["choices"][0]["message"]["content"] == expected
    assert "".join(delta.get("content", "") for delta in deltas(server.events(CHAT, **body, echo=True))) == expected


def test_every_chunk_can_have_the_usage_so_far(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = server.events(COMPLETIONS, **NOISE, prompt="abc", stream_options=options)
    assert [event["usage"]["total_tokens"] for event in events] == [4, 5, 6, 7, 8, 9, 9, 9]


def test_reasoning_has_both_names_or_is_left_out(agent):
    body = {"messages": HELLO, "tools": CHAT_TOOLS}
    message = agent.post(CHAT, **body)["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"] == "I need data."
    assert "".join(delta.get("reasoning", "") for delta in deltas(agent.events(CHAT, **body))) == "I need data."
    hidden = agent.post(CHAT, **body, include_reasoning=False)["choices"][0]["message"]
    assert (set(message) - set(hidden), hidden["content"]) == ({"reasoning", "reasoning_content"}, "Looking.")
    assert not any("reasoning" in delta for delta in deltas(agent.events(CHAT, **body, include_reasoning=False)))

    events = agent.events(RESPONSES, input=HELLO, tools=RESPONSES_TOOLS, include_reasoning=False)
    output = events[-1]["response"]["output"]
    assert [item["type"] for item in output] == ["message", "function_call"]
    assert all(output[event["output_index"]]["id"] == event["item_id"] for event in events if "item_id" in event)


def test_a_custom_tool_is_called_in_a_chat_and_its_call_is_taken_back(agent):
    body = {"messages": EDIT, "tools": [{"type": "custom", "custom": {"name": "patch"}}], "temperature": 0}
    first = agent.openai.chat.completions.create(model="any", **body)
    message = first.choices[0].message
    [call] = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", '+ "x"')
    pieces = [piece for delta in deltas(agent.events(CHAT, **body)) for piece in delta.get("tool_calls", [])]
    assert (pieces[0]["id"], pieces[0]["type"], pieces[0]["custom"]["name"]) == (call.id, "custom", "patch")
    assert "".join(piece["custom"]["input"] for piece in pieces) == '+ "x"'

    messages = [*EDIT, message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
    second = agent.post(CHAT, **body | {"messages": messages})
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= first.usage.total_tokens - 17


def test_allowed_tools_narrow_the_calls_and_keep_the_prompt(agent):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": CHAT_TOOLS[:1]}}
    body = {"messages": [{"role": "user", "content": "Tell the time twice!"}], "tools": CHAT_TOOLS, "max_tokens": 120}
    free, narrowed = (agent.post(CHAT, **body, return_token_ids=True, tool_choice=c) for c in ("auto", choice))
    assert narrowed["prompt_token_ids"] == free["prompt_token_ids"]
    names = [
        {c["function"]["name"] for c in r["choices"][0]["message"].get("tool_calls", [])} for r in (free, narrowed)
    ]
    assert names == [{"clock"}, {"weather"}]


@pytest.mark.parametrize("seed", range(4))
def test_the_logprobs_of_a_streamed_response_are_those_of_its_items(server, seed):
    """Noise has partial characters, whitespace and starts of tags, all of which the parser holds back."""
    bias = dict.fromkeys(map(str, server.post("/tokenize", prompt="< \n")["tokens"]), 3)
    fields = {"reasoning": {"effort": "none"}, "tools": RESPONSES_TOOLS, "logit_bias": bias, "top_logprobs": 2}
    events = server.events(RESPONSES, input="Hello", seed=seed, max_output_tokens=60, **fields)
    streamed = [event for event in events if event["type"] == "response.output_text.delta"]
    items = [item for item in events[-1]["response"]["output"] if item["type"] == "message"]
    whole = [entry for item in items for entry in item["content"][0]["logprobs"]]
    assert [entry for event in streamed for entry in event["logprobs"]] == whole
    assert max(len(event["logprobs"]) for event in streamed) > 1
    assert len(whole[0]["top_logprobs"]) == 2


def test_a_response_can_only_warm_the_cache(server):
    body = {"input": "Warm this up. " * 4, "max_output_tokens": 1}
    assert server.post(RESPONSES, **body, prompt_cache_options={"prewarm": True})["usage"]["output_tokens"] == 0
    assert server.post(RESPONSES, **body)["usage"]["input_tokens_details"]["cached_tokens"] > 0


def test_the_tokenizer_routes_agree_with_the_checkpoint(small_context, random_model):
    reference = transformers.AutoTokenizer.from_pretrained(random_model)
    text = "Zürich 😀<|im_end|>"
    reply = small_context.post("/tokenize", prompt=text, return_token_strs=True)
    assert (reply["token_strs"], reply["max_model_len"]) == (reference.tokenize(text), 256)
    assert small_context.post("/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    info = small_context.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (reference.eos_token, reference.chat_template)
    small_context.post(CHAT, messages=HELLO, max_tokens=1, chat_template=info["chat_template"])


@pytest.mark.parametrize("tokens", [None, "a", [-1], [10**6], [2**200], [1.5]], ids=json.dumps)
def test_bad_tokens_are_not_detokenized(server, tokens):
    response = server.http.post("/detokenize", json={"tokens": tokens})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tokens")
