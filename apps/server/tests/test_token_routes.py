"""The routes that take and give token ids: vLLM's /inference/v1/generate and SGLang's /generate."""

import json
import math

import pytest

from checkpoints import IM_END
from samebits_server._generation import generation
from servers import reply_on, send_raw
from trainer_traffic import APIS, CHAT, COMPLETIONS, MESSAGES, PROMPT, RESPONSES, SGLANG, TOKENS, body_for, sample
from waiting import wait_until

SAMPLING = {"seed": 3, "temperature": 0.8, "top_p": 0.9, "ignore_eos": True, "n": 2}


def test_both_give_the_bits_of_completions(server):
    options = {"max_tokens": 5, "logprobs": 2, "prompt_logprobs": 2}
    expected = server.post(
        COMPLETIONS, prompt=PROMPT, return_token_ids=True, return_tokens_as_token_ids=True, **SAMPLING, **options
    )["choices"]
    vllm = server.post(TOKENS, token_ids=PROMPT, sampling_params=SAMPLING | options, request_id="mine")
    assert (vllm["request_id"], vllm["prompt_logprobs"]) == ("mine", expected[0]["prompt_logprobs"])
    assert (vllm["usage"]["completion_tokens"], vllm["seed"]) == (10, 3)
    parameters = SAMPLING | {"seed": None, "sampling_seed": 3, "top_k": -1, "max_new_tokens": 5}
    scores = {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0}
    sglang = server.post(SGLANG, input_ids=PROMPT, sampling_params=parameters, rid="mine", **scores)

    for wanted, choice, output in zip(expected, vllm["choices"], sglang, strict=True):
        ids, logprobs, meta = wanted["token_ids"], wanted["logprobs"], output["meta_info"]
        content, scored = choice["logprobs"]["content"], list(zip(logprobs["token_logprobs"], ids, strict=True))
        assert (choice["token_ids"], choice["finish_reason"]) == (ids, "length")
        assert [(entry["logprob"], entry["token_id"]) for entry in content] == scored
        assert [entry["token"] for entry in content] == logprobs["tokens"]
        likeliest = [list(each.items())[:2] for each in logprobs["top_logprobs"]]
        assert [[(top["token"], top["logprob"]) for top in entry["top_logprobs"]] for entry in content] == likeliest

        assert (output["text"], output["output_ids"], meta["id"]) == (wanted["text"], ids, "mine")
        assert meta["finish_reason"] == {"type": "length", "length": 5}
        assert meta["output_token_logprobs"] == [[*pair, None] for pair in scored]
        assert [[(f"token_id:{t}", value) for value, t, _ in top] for top in meta["output_top_logprobs"]] == likeliest
        entries = zip(PROMPT, wanted["prompt_logprobs"], strict=True)
        assert meta["input_token_logprobs"] == [[entry and entry[str(t)]["logprob"], t, None] for t, entry in entries]


def test_streams_add_up_to_the_whole_reply(server):
    _, expected = sample(server, tokens=40)
    chunks = [chunk["choices"][0] for chunk in server.events(TOKENS, **body_for(TOKENS, 40))]
    entries = [entry for chunk in chunks for entry in chunk["logprobs"]["content"]]
    assert [(entry["token_id"], entry["logprob"]) for entry in entries] == expected
    assert [token for chunk in chunks for token in chunk["token_ids"]] == [token for token, _ in expected]

    *earlier, last = server.events(SGLANG, **body_for(SGLANG, 40))
    assert [(token, value) for value, token, _ in last["meta_info"]["output_token_logprobs"]] == expected
    assert last["meta_info"]["finish_reason"]["type"] == "length"
    for chunk in earlier:
        assert chunk["output_ids"] == last["output_ids"][: len(chunk["output_ids"])]
        assert chunk["meta_info"]["finish_reason"] is None


def test_a_slow_reader_of_sglangs_stream_gets_only_the_latest(server, monkeypatch):
    monkeypatch.setattr(generation, "_STREAMING_INTERVAL_SECONDS", 1e-9)
    generated = server.metric("generated_tokens_total")
    with send_raw(server, SGLANG, body_for(SGLANG, 600, stream=True)) as connection:
        wait_until(lambda: server.metric("generated_tokens_total") == generated + 600)
        *chunks, done = reply_on(connection).read().split(b"data: ")[1:]
    assert (len(json.loads(chunks[-1])["output_ids"]), done) == (600, b"[DONE]\n\n")
    assert len(chunks) < 300


def test_sglang_takes_text_lists_and_its_own_names(server):
    ending = {"logit_bias": {IM_END: 100}, "min_new_tokens": 2, "skip_special_tokens": False}
    one, two = server.post(SGLANG, text=["a", "bc"], rid=["x", "y"], sampling_params=ending | {"no_stop_trim": True})
    assert [(each["meta_info"]["id"], each["meta_info"]["prompt_tokens"]) for each in (one, two)] == [
        ("x", 1),
        ("y", 2),
    ]
    assert (len(one["output_ids"]), one["meta_info"]["finish_reason"]) == (3, {"type": "stop", "matched": IM_END})
    assert one["text"].endswith("<|im_end|>")
    assert "<|im_end|>" not in server.post(SGLANG, text="a", sampling_params=ending)["text"]
    assert server.post(SGLANG, text="a", sampling_params={"regex": "yes"})["text"] == "yes"
    assert len(server.post(SGLANG, text="a", sampling_params={"ignore_eos": True})["output_ids"]) == 128
    assert isinstance(server.post(SGLANG, input_ids=[[5]], sampling_params={"max_new_tokens": 0}), list)


def test_sampling_params_may_be_left_out(small_context):
    assert small_context.post(SGLANG, text="a")["output_ids"]
    assert small_context.post(TOKENS, token_ids=[5])["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (TOKENS, {}, "token_ids"),
        (TOKENS, {"token_ids": [300]}, "token_ids"),
        (TOKENS, {"token_ids": [1], "sampling_params": 5}, "sampling_params"),
        (TOKENS, {"token_ids": [1], "sampling_params": {"logprobs": 101}}, "sampling_params.logprobs"),
        (TOKENS, {"token_ids": [1], "features": {"mm_hashes": {}}}, "features"),
        (TOKENS, {"token_ids": [1], "request_id": "x" * 1025}, "request_id"),
        (SGLANG, {"text": "a", "rid": "x" * 1025}, "rid"),
        (SGLANG, {}, None),
        (SGLANG, {"text": "a", "input_ids": [1]}, None),
        (SGLANG, {"input_ids": []}, "input_ids"),
        (SGLANG, {"text": ["a", "b"], "rid": ["x"]}, "rid"),
        (SGLANG, {"text": ["a"], "sampling_params": [{}]}, "sampling_params"),
        (SGLANG, {"text": "a", "return_routed_experts": True}, "return_routed_experts"),
        (SGLANG, {"text": "a", "sampling_params": {"custom_params": {"a": 1}}}, "sampling_params.custom_params"),
    ],
)
def test_a_bad_request_names_its_field(server, route, body, param):
    response = server.http.post(route, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_processed_logprobs_change_no_token(server, live):
    raw, processed = (sample(each, COMPLETIONS, temperature=0.5)[1] for each in (server, live))
    assert [token for token, _ in raw] == [token for token, _ in processed]
    assert all(before != after for before, after in zip(raw, processed, strict=True))
    reply = live.post(COMPLETIONS, **body_for(COMPLETIONS, temperature=0.5, top_k=2, logprobs=3))
    for top in reply["choices"][0]["logprobs"]["top_logprobs"]:
        first, second, third = top.values()
        assert (math.exp(first) + math.exp(second), third) == (pytest.approx(1), -9999)


@pytest.mark.parametrize("route", APIS)
def test_alternatives_that_sampling_has_dropped_are_valid_json(live, route):
    body = body_for(route, 2)
    body.get("sampling_params", body).update({"top_k": 1} | ({"logprobs": 3} if route in (COMPLETIONS, TOKENS) else {}))
    body |= {"top_logprobs": 3} if route in (CHAT, MESSAGES, RESPONSES) else {"top_logprobs_num": 3}
    text = live.http.post(route, json=body).text
    json.loads(text, parse_constant=pytest.fail)
    assert "-9999.0" in text
