import math
import struct

import pytest

from checkpoints import IM_END
from scripted import AFTER_TOOL_RESULT, GENERATION_PROMPT
from waiting import wait_until

ROUTE = "/v1/completions"
CUE = "Some text" + AFTER_TOOL_RESULT + GENERATION_PROMPT
REPLY = "All known.\n</think>\n\nSunny, 21 °C."
NOISE = {"prompt": "Once upon a time", "seed": 7, "ignore_eos": True, "return_token_ids": True}


def test_a_completion_ends_with_the_turn_and_leaves_the_end_token_out_of_its_text(agent):
    reply = agent.complete(prompt=CUE, max_tokens=99, extra_body={"return_token_ids": True})
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason, choice.token_ids[-1]) == (REPLY, "stop", IM_END)
    assert reply.usage.completion_tokens == len(choice.token_ids) == 29
    assert reply.system_fingerprint == agent.service.engine.fingerprint


def test_max_tokens_is_16_by_default_and_is_clamped_to_the_context(small_context):
    assert small_context.post(ROUTE, **NOISE)["usage"]["completion_tokens"] == 16
    reply = small_context.post(ROUTE, **NOISE, max_tokens=128_000)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (256, "length")


@pytest.mark.parametrize(
    ("fields", "text", "stop_reason"),
    [
        ({"stop": "known"}, "All ", "known"),
        ({"stop": ["never", "1 °"]}, "All known.\n</think>\n\nSunny, 2", "1 °"),
        ({"stop": "known", "include_stop_str_in_output": True}, "All known", "known"),
        ({"stop": "°C.!"}, REPLY, None),
        ({"stop_token_ids": [264]}, "All known.\n", None),
    ],
)
def test_stops_are_found_across_tokens_streamed_or_not(agent, fields, text, stop_reason):
    whole = agent.post(ROUTE, prompt=CUE, max_tokens=99, **fields)
    chunks = agent.events(ROUTE, prompt=CUE, max_tokens=99, **fields)
    assert whole["choices"][0]["text"] == "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
    for last in (whole, chunks[-1]):
        assert (last["choices"][0]["finish_reason"], last["choices"][0].get("stop_reason")) == ("stop", stop_reason)
    assert whole["usage"]["completion_tokens"] == chunks[-1]["usage"]["completion_tokens"]


def test_a_stop_string_frees_the_engine_and_counts_no_later_token(server):
    [letter] = server.post("/tokenize", prompt="x")["tokens"]
    before = server.metric("generated_tokens_total")
    reply = server.post(ROUTE, **NOISE, logit_bias={letter: 100}, stop="xxx", max_tokens=30_000)
    assert reply["choices"][0]["token_ids"] == [letter] * 3
    wait_until(lambda: server.metric("running") == 0)
    assert server.metric("generated_tokens_total") - before < 10_000


def test_choices_are_ordered_by_prompt_and_then_by_n(server):
    prompts = ["one", "another"]
    reply = server.post(ROUTE, **NOISE | {"prompt": prompts}, n=3)
    alone = [
        choice for prompt in prompts for choice in server.post(ROUTE, **NOISE | {"prompt": prompt}, n=3)["choices"]
    ]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert [choice["token_ids"] for choice in reply["choices"]] == [choice["token_ids"] for choice in alone]
    assert len({tuple(choice["token_ids"]) for choice in alone}) == 6
    report = reply["cache_report"]
    assert sum(report["reused"].values()) + sum(report["recomputed"].values()) == reply["usage"]["prompt_tokens"] == 10


def test_every_form_of_prompt_gives_the_same_choice(server):
    ids = server.post("/tokenize", prompt=NOISE["prompt"])["tokens"]
    first, *others = (server.post(ROUTE, **NOISE | {"prompt": p})["choices"] for p in (NOISE["prompt"], ids, [ids]))
    assert others == [first, first]


def test_best_of_keeps_the_likeliest_choices(server):
    sampled = server.post(ROUTE, **NOISE, n=5, logprobs=0)["choices"]
    sampled.sort(key=lambda choice: -sum(choice["logprobs"]["token_logprobs"]))
    assert [choice["index"] for choice in sampled[:2]] != [0, 1]
    kept = server.post(ROUTE, **NOISE, n=2, best_of=5)["choices"]
    assert [(c["index"], c["token_ids"]) for c in kept] == [(0, sampled[0]["token_ids"]), (1, sampled[1]["token_ids"])]


def test_a_random_seed_is_returned_and_reproduces_the_reply(server):
    first, second = (server.post(ROUTE, **NOISE | {"seed": None}) for _ in range(2))
    assert first["choices"] != second["choices"]
    assert server.post(ROUTE, **NOISE | {"seed": first["seed"]})["choices"] == first["choices"]


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": 0.3},
        {"top_p": 0.2},
        {"top_k": 3},
        {"min_p": 0.5},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"repetition_penalty": 5},
        {"logit_bias": {"5": 9}},
        {"seed": -1},
    ],
)
def test_each_sampling_field_reaches_the_sampler(server, field):
    plain = server.post(ROUTE, **NOISE, max_tokens=64)["choices"]
    assert server.post(ROUTE, **NOISE, max_tokens=64, top_k=-1, top_p=None, unheard_of=1)["choices"] == plain
    assert server.post(ROUTE, **NOISE | field, max_tokens=64)["choices"] != plain


def test_log_probabilities_are_unrounded_fp32_with_distinct_names(server):
    logprobs = server.post(ROUTE, **NOISE, logprobs=20, temperature=0)["choices"][0]["logprobs"]
    for name, value, top in zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True):
        assert struct.unpack("f", struct.pack("f", value)) == (value,)
        assert (len(top), top[name], max(top.values())) == (20, value, value)
        assert sum(map(math.exp, top.values())) < 1


def test_echo_with_no_output_scores_the_prompt(server):
    reply = server.complete(prompt="a°b", echo=True, logprobs=1, max_tokens=0)
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == ("a°b", "length", 0)
    assert choice.logprobs.tokens == ["a", "bytes:\\xc2", "bytes:\\xb0", "b"]
    assert choice.logprobs.text_offset == [0, 1, 2, 2]
    assert [value is None for value in choice.logprobs.token_logprobs] == [True, False, False, False]


def test_stream_chunks_add_up_to_the_non_streamed_reply(server):
    fields = NOISE | {"prompt": ["one", "two"], "n": 2, "echo": True, "logprobs": 2}
    pieces = [chunk["choices"][0] for chunk in server.events(ROUTE, **fields)]
    for choice in server.post(ROUTE, **fields)["choices"]:
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert [token for piece in own for token in piece["token_ids"]] == choice["token_ids"]
        assert [piece["finish_reason"] for piece in own] == [None] * 17 + ["length"]
        for key, values in choice["logprobs"].items():
            assert [value for piece in own for value in piece["logprobs"][key]] == values


@pytest.mark.parametrize(("include_usage", "choices"), [(False, 1), (True, 0)])
def test_the_last_event_alone_has_the_usage_and_the_cache_report(server, include_usage, choices):
    *chunks, last = server.events(ROUTE, **NOISE, n=2, stream_options={"include_usage": include_usage})
    assert not any("usage" in chunk for chunk in chunks)
    assert (len(last["choices"]), last["usage"]["completion_tokens"], last["seed"]) == (choices, 32, 7)
    assert set(last["cache_report"]) >= {"reused", "recomputed", "prefetch"}


def test_another_cache_salt_or_a_flush_prevents_a_cache_hit(server):
    def cached(**fields):
        return server.post(ROUTE, prompt="s" * 100, max_tokens=1, **fields)["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [cached(cache_salt="a"), cached(cache_salt="a"), cached(cache_salt="b")] == [0, 96, 0]
    server.post("/flush_cache")
    assert cached(cache_salt="a") == 0
