"""`/activity`, the dashboard's JSON: it gives the cause of each refusal, and never a client's text."""

import pytest

from page_traffic import SECRET
from samebits_server._apis.app import create_app
from samebits_server._errors import ApiError
from samebits_server._observability.causes import Cause, cause_of, known_route
from servers import serve
from waiting import wait_until

COMPLETIONS, CHAT, MESSAGES, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
VALID = {"prompt": "Hello", "messages": HELLO, "input": "Hello", "max_tokens": 1, "max_output_tokens": 1}
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"$ref": f"#/{SECRET}"}}}


def activity(server):
    return server.http.get("/activity").json()


def last_refusal(server):
    """It may have been counted with an equal one, further down the list."""
    return max(activity(server)["refusals"], key=lambda refusal: refusal["ended_at"])


@pytest.mark.parametrize(
    ("route", "fields", "field", "detail"),
    [
        (COMPLETIONS, {"temperature": SECRET}, "temperature", "must be a number"),
        (COMPLETIONS, {"temperature": f"{SECRET}, not a"}, "temperature", "must be a number"),
        (COMPLETIONS, {"stop": [SECRET, 1]}, "stop", "must be a string or a list of strings"),
        (COMPLETIONS, {"logit_bias": {SECRET: 1}}, "logit_bias", "is not a token id"),
        (COMPLETIONS, {"logit_bias": {f"name{SECRET}: must be a": 1}}, "logit_bias", "is not a token id"),
        (COMPLETIONS, {"structured_outputs": {SECRET: 1}}, "structured_outputs", "is not known"),
        (CHAT, {"messages": [{"role": SECRET, "content": "a"}]}, "messages[0].role", "must be one of "),
        (CHAT, {"response_format": BAD_SCHEMA}, "response_format", "cannot be enforced"),
        (
            CHAT,
            {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": SECRET}}},
            "tool_choice",
            "asks for a tool that is not on offer",
        ),
        (
            MESSAGES,
            {"messages": [{"role": "user", "content": [{"type": SECRET}]}]},
            "messages[0].content[0]",
            "holds content other than text",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_that_quotes_the_request_keeps_its_cause_and_loses_the_quote(server, route, fields, field, detail):
    response = server.http.post(route, json=VALID | fields)
    assert (response.status_code, SECRET in response.text) == (400, True)
    assert SECRET not in server.http.get("/activity").text
    refusal = last_refusal(server)
    assert (refusal["route"], refusal["cause"]["kind"]) == (route, "bad_request")
    assert refusal["cause"]["field"].startswith(field)
    assert refusal["cause"]["detail"].startswith(detail)


@pytest.mark.parametrize(
    ("fields", "kind", "field", "detail"),
    [
        ({"top_p": 7}, "bad_request", "top_p", "must be a number from 0 to 1"),
        ({"prompt": [1, 98765]}, "bad_request", "prompt", "holds a token id that is not in the vocabulary"),
        ({"prompt": "a" * 300}, "too_long", None, "prompt is too long: 300 tokens > 255 maximum"),
        ({"stop": ["a"] * 65}, "bad_request", "stop", "the number of stop strings is 65, but the limit is 64"),
        ({"logprobs": 101}, "bad_request", "logprobs", "is 101, but the limit is 100; --max-logprobs raises it"),
        ({"functions": [{}]}, "bad_request", "functions", "is not supported; use tools"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_the_rule_or_the_limit(small_context, fields, kind, field, detail):
    small_context.http.post(COMPLETIONS, json=VALID | fields)
    cause = last_refusal(small_context)["cause"]
    assert cause == {"kind": kind, "status": 400, "field": field, "detail": detail}


def test_a_limit_of_the_server_is_shown_with_its_flag(random_model):
    with serve(random_model, "--max-reply-tokens", 10_000, "--request-memory", "1M") as server:
        for flag, fields in [
            ("--max-reply-tokens", {"max_tokens": 10_001, "ignore_eos": True}),
            ("--request-memory", {"prompt": ["a" * 30_000] * 8}),
        ]:
            assert flag in server.http.post(COMPLETIONS, json=VALID | fields).text
            assert flag in last_refusal(server)["cause"]["detail"]


def test_a_stream_that_fails_at_once_has_its_cause(small_context):
    small_context.events(RESPONSES, input="a" * 300)
    request = activity(small_context)["requests"][0]
    assert (request["route"], request["outcome"], request["cause"]["kind"]) == (RESPONSES, "failed", "too_long")


def test_a_message_that_is_not_listed_is_left_out():
    assert cause_of(ApiError(f"{SECRET} must be a string, not 1", status=418)) == Cause("bad_request", 418)
    assert cause_of(ApiError(f"generation failed: {SECRET}", status=507)) == Cause("server_error", 507)


def test_only_the_servers_own_paths_are_shown(server):
    paths = {route.path for route in create_app(server.service)._app.routes if "{" not in route.path}
    assert CHAT in paths
    assert set(map(known_route, paths)) == paths
    for path, kind in [(f"/{SECRET}", "no_route"), (f"/v1/models/{SECRET}", "wrong_method")]:
        server.http.post(path)
        refusal = last_refusal(server)
        assert (refusal["route"], refusal["cause"]["kind"]) == (None, kind)
    assert SECRET not in server.http.get("/activity").text


def test_refusals_displace_no_request_and_those_without_the_key_displace_nothing(random_model):
    with serve(random_model, "--api-key", "sesame") as server:
        keyed = {"x-api-key": "sesame"}
        server.http.post(COMPLETIONS, json=VALID, headers=keyed)
        wait_until(lambda: server.http.get("/activity", headers=keyed).json()["requests"])
        for length in [*range(65, 95), 94, 94]:
            server.http.post(COMPLETIONS, json=VALID | {"stop": ["a"] * length}, headers=keyed)
        before = server.http.get("/activity", headers=keyed).json()
        assert [refusal["count"] for refusal in before["refusals"]] == [3] + [1] * 19
        for number in range(120):
            assert server.http.post(f"/{SECRET}{number}" if number % 2 else COMPLETIONS).status_code == 401
        assert server.http.get("/activity").status_code == 401
        after = server.http.get("/activity", headers=keyed).json()
    assert (after["requests"], after["refusals"]) == (before["requests"], before["refusals"])
    assert (len(after["requests"]), after["turned_away"]) == (1, {"no_key": 120})


def test_only_the_latest_requests_are_kept_with_the_released_fields(server):
    names = [server.post(COMPLETIONS, prompt=[1], max_tokens=1)["id"] for _ in range(101)]
    wait_until(lambda: activity(server)["requests"][0]["id"] == names[-1])
    described = activity(server)
    assert [request["id"] for request in described["requests"]] == names[:0:-1]
    assert described.keys() >= {"model", "system_fingerprint", "healthy", "time", "running", "waiting", "pools"}
    for name in ("generated_tokens", "computed_tokens", "prompt_tokens", "reused_tokens"):
        assert described[name] == server.metric(f"{name}_total")
    released = {"route", "outcome", "cache_report", "seconds", "id", "output_tokens", "first_token_seconds", "ended_at"}
    assert described["requests"][0].keys() >= released
