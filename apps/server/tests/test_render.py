"""The render routes give what generation would read, refuse what it would refuse, and leave no trace."""

import logging
import uuid
from unittest import mock

import pytest

from chat_models import called, function, said
from pictures import image_part, png, user_turn
from trainer_traffic import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOKENS, body_for, sample

RENDERED = (COMPLETIONS, CHAT, MESSAGES, RESPONSES)
SCHEMA = {"type": "object", "properties": {"path": {"enum": ["a", "b"]}}, "required": ["path"]}
HELLO = [said("user", "Hello")]
AGENT = [*HELLO, said("assistant", "", tool_calls=[called("a", path="a")]), said("tool", "Done.", tool_call_id="a")]
REQUESTS = [
    (COMPLETIONS, {"prompt": "One<|im_end|>"}),
    (COMPLETIONS, {"prompt": ["One", "Another one"], "truncate_prompt_tokens": 5}),
    (COMPLETIONS, {"prompt": [[1, 2, 3], [4]], "truncate_prompt_tokens": 2, "truncation_side": "right"}),
    (CHAT, {"messages": AGENT, "tools": [function()], "stream": True}),
    (CHAT, {"messages": AGENT, "truncate_prompt_tokens": 20}),
    (CHAT, {"messages": HELLO, "thinking_token_budget": 0}),
    (CHAT, {"messages": [*HELLO, said("assistant", "Well")], "continue_final_message": True}),
    (MESSAGES, {"system": "Be brief.", "messages": HELLO, "tools": [{"name": "read", "input_schema": SCHEMA}]}),
    (RESPONSES, {"instructions": "Be brief.", "input": "Hello", "reasoning": {"effort": "none"}}),
]


def submitted(server, route, body):
    """The requests that generation gives the engine."""
    engine = server.service.engine
    with mock.patch.object(engine, "submit", wraps=engine.submit) as submit:
        assert server.http.post(route, json=body | {"n_predict": 1}).status_code == 200
    return submit.call_args.args[0]


def render(server, route, **body):
    """One result for each prompt. Only completions have a list."""
    reply = server.post(f"{route}/render", **body)
    assert isinstance(reply, list) == (route == COMPLETIONS)
    return reply if route == COMPLETIONS else [reply]


@pytest.mark.parametrize(("route", "body"), REQUESTS)
def test_the_ids_are_those_that_generation_reads(server, route, body):
    rendered = render(server, route, **body)
    assert [each["token_ids"] for each in rendered] == [list(each.prompt) for each in submitted(server, route, body)]
    assert {each["features"] for each in rendered} == {None}
    assert len({each["request_id"] for each in rendered}) == len(rendered)


@pytest.mark.parametrize(("route", "api"), [(CHAT, "chat"), (MESSAGES, "messages"), (RESPONSES, "responses")])
def test_images_are_listed_with_their_places(seeing, route, api):
    turn = user_turn(png(), "and", png(200, 100, seed=1), api=api)
    body = {"input" if route == RESPONSES else "messages": [turn]}
    [rendered], [request] = render(seeing, route, **body), submitted(seeing, route, body)
    ids, features = rendered["token_ids"], rendered["features"]
    assert ids == list(request.prompt)
    assert features["mm_hashes"] == {"image": [image.digest.hex() for image in request.images.values()]}
    places = [each["offset"] + i for each in features["mm_placeholders"]["image"] for i in range(each["length"])]
    assert places == [i for i, token in enumerate(ids) if token == seeing.service.engine.vision.image_token]
    assert seeing.http.post(TOKENS, json=rendered).json()["error"]["param"] == "features"


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (COMPLETIONS, {"prompt": "a" * 5000}),
        (COMPLETIONS, {"prompt": [10**6]}),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}),
        (COMPLETIONS, {"prompt": "a" * 2000, "echo": True, "logprobs": 20, "n": 1024}),
        (CHAT, {"messages": HELLO, "top_p": 2}),
        (CHAT, {"messages": HELLO, "structured_outputs": {"regex": "("}}),
        (CHAT, {"messages": [user_turn(image_part(png()[:200]))]}),
        (MESSAGES, {"messages": [said("user", "a" * 5000)]}),
        (RESPONSES, {"input": "a", "previous_response_id": "resp_1"}),
    ],
)
def test_the_refusals_are_those_of_generation(seeing, route, body):
    rendered, generated = (seeing.http.post(path, json=body) for path in (f"{route}/render", route))
    assert (rendered.status_code, rendered.json()) == (400, generated.json())


def test_a_refusal_is_never_a_stream(small_context):
    response = small_context.http.post(f"{RESPONSES}/render", json={"input": "a" * 300, "stream": True})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize("route", RENDERED)
def test_the_result_generates_the_same_bits(live, adapters, route):
    live.post("/v1/load_lora_adapter", lora_name="tuned", lora_path=adapters[0])
    fields = {"model": "tuned", "temperature": 0.7, "top_k": 50, "logit_bias": {"7": 3}, "repetition_penalty": 1.3}
    fields |= {"allowed_token_ids": list(range(200)), "cache_salt": "mine", "priority": 2}
    [rendered] = render(live, route, **body_for(route, **fields))
    reply = live.post(TOKENS, **rendered)
    entries = reply["choices"][0]["logprobs"]["content"]
    bits = [(entry["token_id"], entry["logprob"]) for entry in entries]
    assert (reply["system_fingerprint"], bits) == sample(live, route, **fields)
    assert (rendered["cache_salt"], rendered["priority"]) == ("mine", 2)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "[a-c/]{5}", "bad_words": ["a"]},
        {"guided_json": SCHEMA, "guided_whitespace_pattern": r"\t"},
        {"stop": "b", "allowed_token_ids": list(range(64, 70)), "min_tokens": 999, "max_tokens": 1000},
    ],
)
def test_a_completion_keeps_its_constraints(small_context, fields):
    body = {"prompt": "Hello", "seed": 1, "max_tokens": 30, "return_token_ids": True} | fields
    [rendered] = render(small_context, COMPLETIONS, **body)
    ours, theirs = small_context.post(TOKENS, **rendered), small_context.post(COMPLETIONS, **body)
    assert ours["choices"][0]["token_ids"] == theirs["choices"][0]["token_ids"]
    assert rendered["sampling_params"]["max_tokens"] == min(body["max_tokens"], 256 - len(rendered["token_ids"]))


@pytest.mark.parametrize("alternatives", [0, 2])
def test_an_echo_with_logprobs_still_scores_its_prompt(server, alternatives):
    body = {"prompt": "Hello", "max_tokens": 0, "logprobs": alternatives}
    [rendered] = render(server, COMPLETIONS, **body, echo=True)
    scored = server.post(COMPLETIONS, **body, prompt_logprobs=alternatives)["choices"][0]["prompt_logprobs"]
    assert server.post(TOKENS, **rendered)["prompt_logprobs"] == scored != [None]


def test_a_chat_never_loses_its_constraints_in_silence(server):
    [rendered] = render(server, CHAT, messages=HELLO, tools=[function()], tool_choice="required")
    assert server.http.post(TOKENS, json=rendered).json()["error"]["param"] == "chat_constraints"


def test_parameters_are_not_repeated_without_limit(server):
    body = {"prompt": ["a"] * 1000, "stop": [f"{number:1000}" for number in range(10)]}
    assert "parameters of all prompts" in server.http.post(f"{COMPLETIONS}/render", json=body).text


def test_rendering_leaves_no_trace(server, caplog):
    """A router has every replica render every request, also those that it sends elsewhere."""
    body = {"messages": AGENT, "cache_salt": uuid.uuid4().hex, "max_tokens": 1}

    def traces():
        return server.service.engine.stats().steps, server.metric("requests_total"), server.metric("refusals_total")

    server.post(CHAT, **body)
    before = traces()
    caplog.clear()
    with caplog.at_level(logging.INFO, "samebits"):
        [rendered] = render(server, CHAT, **body, tools=[function()], never_heard_of=1)
    assert (traces(), caplog.messages, rendered["sampling_params"]["seed"]) == (before, [], None)
    assert "divergence" not in server.post(CHAT, **body)["cache_report"]


def test_earlier_messages_are_kept_for_each_salt_until_a_flush(server):
    def kept_after(salt):
        render(server, CHAT, messages=AGENT, cache_salt=salt)
        return server.service.segments.used

    server.post("/flush_cache")
    one = kept_after("a")
    assert (kept_after("a"), kept_after("b")) == (one, 2 * one) != (0, 0)


@pytest.mark.parametrize("salt", [5, ["a"], "x" * 100_000], ids=["number", "list", "long"])
def test_only_generation_refuses_a_malformed_salt(server, salt):
    body = {"messages": HELLO, "cache_salt": salt}
    routes = "/tokenize", "/v1/messages/count_tokens", CHAT, f"{CHAT}/render"
    assert [server.http.post(route, json=body).status_code for route in routes] == [200, 200, 400, 400]


def test_the_fields_that_a_router_adds_are_not_logged(server, caplog):
    server.post(CHAT, messages=HELLO, max_tokens=1, separate_reasoning=True, stream_reasoning=False)
    assert "ignores 'stream_reasoning' (" in caplog.text


def test_the_render_fingerprint_follows_the_settings_and_not_the_weights(server, small_context, live, other_model):
    def fingerprint(running):
        return running.http.get("/inference/v1/render_fingerprint").json()["render_fingerprint"]

    before = fingerprint(live)
    live.service.live.update_weights(str(other_model))
    assert fingerprint(live) == before
    assert fingerprint(server) != fingerprint(small_context)
