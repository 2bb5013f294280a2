import json
import logging
import re

import pytest

from samebits_engine import RequestError
from samebits_server._generation.constraints.matcher import CompiledGrammar
from servers import send_raw, serve
from waiting import wait_until

ROUTES = ["/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"]
HELLO = {"prompt": "Hello", "messages": [{"role": "user", "content": "Hello"}], "input": "Hello"}
ENDLESS = HELLO | {"max_tokens": 30_000, "ignore_eos": True}
SHORT = ENDLESS | {"max_tokens": 4, "max_output_tokens": 4}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_client_that_disconnects_cancels_its_request(server, route, stream):
    wait_until(lambda: server.metric("running") == 0)
    cancelled = server.metric("finished_choices_total", reason="cancelled")
    counted = server.metric("requests_total", route=route, outcome="cancelled")
    with send_raw(server, route, ENDLESS | {"stream": stream}):
        wait_until(lambda: server.metric("running") == 1)
    wait_until(lambda: server.metric("finished_choices_total", reason="cancelled") == cancelled + 1)
    assert server.metric("running") == 0
    assert server.metric("requests_total", route=route, outcome="cancelled") == counted + 1


@pytest.fixture(scope="module")
def one_at_a_time(random_model):
    with serve(random_model, "--max-running", 1, ping_seconds=0.02) as server:
        yield server


@pytest.mark.parametrize(
    ("route", "ping", "end"),
    [
        ("/v1/messages", "event: ping", "event: message_stop"),
        ("/v1/responses", "event: response.in_progress", "event: response.incomplete"),
    ],
)
def test_a_stream_that_waits_is_pinged_and_then_served(one_at_a_time, route, ping, end):
    server = one_at_a_time
    wait_until(lambda: server.metric("running") == 0)
    with send_raw(server, ROUTES[0], ENDLESS) as hog:
        wait_until(lambda: server.metric("running") == 1)
        with server.http.stream("POST", route, json=SHORT | {"stream": True}) as response:
            lines, heard = response.iter_lines(), []
            while heard.count(ping) < 3:
                heard.append(next(lines))
            hog.close()
            heard += lines
    assert end in heard
    assert heard.count("event: message_start") == (heard[0] == "event: message_start") == (route == "/v1/messages")


@pytest.mark.parametrize(
    ("route", "usage"), [(ROUTES[0], False), (ROUTES[0], True), (ROUTES[1], False), (ROUTES[1], True)]
)
def test_a_keep_alive_is_no_token_to_a_reader_that_takes_every_line_for_json(one_at_a_time, route, usage):
    """SGLang's benchmark reads like this. vLLM's takes the first chunk with a choice for the first token."""
    server, body = one_at_a_time, SHORT | {"stream": True, "stream_options": {"include_usage": usage}}
    wait_until(lambda: server.metric("running") == 0)
    with send_raw(server, ROUTES[0], ENDLESS) as hog:
        wait_until(lambda: server.metric("running") == 1)
        with server.http.stream("POST", route, json=body) as response:
            lines = response.iter_lines()
            waiting = [next(lines) for _ in range(4)]
            hog.close()
            rest = list(lines)
    pings, chunks = (
        [json.loads(line[6:]) for line in part if line and line != "data: [DONE]"] for part in (waiting, rest)
    )
    assert [ping["choices"] for ping in pings] == ([[], []] if usage and route == ROUTES[1] else [])
    assert {chunk["system_fingerprint"] for chunk in pings + chunks} == {server.service.engine.fingerprint}
    assert [chunk["usage"]["completion_tokens"] for chunk in pings + chunks if "usage" in chunk] == [4]


def break_constraints(monkeypatch, error):
    class BrokenConstraint:
        def allowed(self):
            raise error

    monkeypatch.setattr(CompiledGrammar, "start", lambda _: BrokenConstraint())


@pytest.mark.parametrize(
    ("error", "status"),
    [(RequestError("any words"), 400), (RuntimeError("the schema could not be followed: by a bug"), 500)],
)
def test_the_status_of_a_failure_depends_on_its_type_and_not_on_its_message(server, monkeypatch, error, status):
    break_constraints(monkeypatch, error)
    response = server.http.post(ROUTES[1], json=HELLO | {"response_format": {"type": "json_object"}})
    assert response.status_code == status
    assert str(error) in response.json()["error"]["message"]


@pytest.mark.parametrize("route", ROUTES[1:])
def test_a_failed_generation_returns_500_and_the_server_stays_healthy(server, route, monkeypatch):
    break_constraints(monkeypatch, RuntimeError("the mask broke"))
    tools = (
        [{"type": "function", "function": {"name": "f"}, "name": "f"}]
        if route != "/v1/messages"
        else [{"name": "f", "input_schema": {}}]
    )
    body = HELLO | {"tools": tools, "tool_choice": {"type": "any"} if route == "/v1/messages" else "required"}
    response = server.http.post(route, json=body)
    assert response.status_code == 500
    last = server.events(route, **body)[-1]
    for error in (response.json()["error"], last.get("response", last)["error"]):
        assert "the mask broke" in error["message"]
    assert server.http.post(route, json=SHORT).status_code == server.http.get("/health").status_code == 200


def test_each_request_logs_one_line_with_its_cache_report_and_none_of_its_text(server, caplog):
    caplog.set_level(logging.INFO, "samebits.requests")
    for _ in range(2):
        reply = server.post(ROUTES[0], prompt="secret " * 10, max_tokens=4, ignore_eos=True)
    server.http.post(ROUTES[0], json=SHORT | {"logit_bias": {"a\nb\x1b": 1}})
    wait_until(lambda: len(caplog.messages) == 3)
    account = "prompt 70 = reused 64 (device 64) + computed 6 (alignment 6), prefetch no_store; output 4, length"
    assert re.fullmatch(
        rf"/v1/completions {reply['id']}: {re.escape(account)}; [\d.]+ s, first token at [\d.]+ s", caplog.messages[1]
    )
    assert caplog.messages[2] == r"/v1/completions refused with 400: logit_bias.a\nb\x1b: is not a token id"


def test_metrics_agree_with_the_replies(random_model):
    with serve(random_model) as server:
        reports = [server.post(ROUTES[0], **SHORT | {"prompt": "m" * 40})["cache_report"] for _ in range(3)]
        assert server.metric("reused_tokens_total", tier="device") == sum(r["reused"]["device"] for r in reports) == 64
        assert server.metric("recomputed_tokens_total") == 120 - 64
        assert server.metric("generated_tokens_total") == 12
        assert server.metric("time_to_first_token_seconds_count") == 3
        assert server.metric("requests_total", outcome="completed") == 3


def test_the_model_is_listed_with_its_context(small_context, random_model):
    [model] = small_context.openai.models.list()
    assert (model.id, model.max_model_len) == (str(random_model), 256)
    assert small_context.openai.models.retrieve("any").id == model.id


def test_every_served_name_is_listed_and_replies_carry_the_first(random_model):
    with serve(random_model, "--served-model-name", "first", "org/second", "--served-model-name", "first") as server:
        assert [model.id for model in server.openai.models.list()] == ["first", "org/second"]
        assert [server.http.get(f"/v1/models/{name}").json()["id"] for name in ("org/second", "any")] == [
            "org/second",
            "first",
        ]
        for route in ROUTES:
            assert {server.post(route, **SHORT, model=name)["model"] for name in ("org/second", "any")} == {"first"}
            start = server.events(route, **SHORT, model="org/second")[0]
            assert start.get("message", start.get("response", start))["model"] == "first"


def test_max_model_len_lowers_the_context_and_changes_no_bit(server, random_model):
    body = {"prompt": [7] * 30, "max_tokens": 20, "ignore_eos": True, "logprobs": 0, "seed": 1}
    unlimited = server.post(ROUTES[0], **body | {"max_tokens": 10})
    with serve(random_model, "--max-model-len", 40) as limited:
        assert [model.max_model_len for model in limited.openai.models.list()] == [40]
        reply = limited.post(ROUTES[0], **body)
        refusal = limited.http.post(ROUTES[0], json=body | {"prompt": [7] * 40})
    assert (reply["choices"], reply["system_fingerprint"]) == (unlimited["choices"], unlimited["system_fingerprint"])
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "context_length_exceeded")
