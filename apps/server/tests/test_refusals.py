import http.client
import json

import openai
import pytest

from servers import serve

COMPLETIONS, CHAT, MESSAGES, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
VALID = {"prompt": "Hello", "messages": HELLO, "input": "Hello", "max_tokens": 1, "max_output_tokens": 1}
NESTED_FOR_EVER = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}
ENDLESS = {"thinking": {"type": "disabled"}, "max_tokens": 9}
ENDLESS["output_config"] = {"format": {"type": "json_schema", "schema": NESTED_FOR_EVER}}
HUGE = "a" * 4_000_001
HUGE_CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": json.dumps({"text": HUGE})}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt: must be a string"),
        (COMPLETIONS, {"prompt": ["a", [1]]}, "prompt: must be a string"),
        (COMPLETIONS, {"prompt": [1.5]}, "prompt: must be a string"),
        (COMPLETIONS, {"prompt": ""}, "at least one token"),
        (COMPLETIONS, {"prompt": []}, "at least one token"),
        (COMPLETIONS, {"prompt": [1, 300]}, "300"),
        (COMPLETIONS, {"prompt": [-1]}, "-1"),
        (COMPLETIONS, {"prompt": [2**70]}, str(2**70)),
        (COMPLETIONS, {"prompt": ["a"] * 1025}, "limit is 1024"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 513}, "limit is 1024"),
        (COMPLETIONS, {"prompt": HUGE}, "prompt is too long: 4000001 characters"),
        (COMPLETIONS, {"n": 0}, "n "),
        (COMPLETIONS, {"n": 2, "best_of": 1}, "best_of: must be at least n"),
        (COMPLETIONS, {"best_of": 2, "stream": True}, "best_of: cannot be streamed"),
        (COMPLETIONS, {"suffix": "end"}, "suffix: is not supported"),
        (COMPLETIONS, {"max_tokens": -1}, "max_tokens: must be 0 or more"),
        (COMPLETIONS, {"max_tokens": 1.5}, "max_tokens: must be an integer"),
        (COMPLETIONS, {"max_tokens": True}, "max_tokens: must be an integer"),
        (COMPLETIONS, {"temperature": "hot"}, "temperature: must be a number"),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"temperature": 10**400}, "temperature: must be a finite number"),
        (COMPLETIONS, {"logprobs": 101}, "logprobs is 101, but the limit is 100"),
        (COMPLETIONS, {"logit_bias": {"word": 1}}, "logit_bias.word: is not a token id"),
        (COMPLETIONS, {"logit_bias": {"300": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": dict.fromkeys(range(100_001), 1)}, "limit is 100000"),
        (COMPLETIONS, {"stop": [1]}, "stop: must be a string or a list of strings"),
        (COMPLETIONS, {"stop": ["a"] * 65}, "limit is 64"),
        (COMPLETIONS, {"stop": "a" * 1025}, "limit is 1024"),
        (COMPLETIONS, {"stream": "yes"}, "stream: must be true or false"),
        (COMPLETIONS, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage: must be true or false"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": [{"role": "pirate", "content": "Arr"}]}, "messages[0].role"),
        (CHAT, {"messages": HELLO * 20_001}, "limit is 20000"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": f"f{i}"}} for i in range(2001)]}, "limit is 2000"),
        (RESPONSES, {"input": [None] * 20_001}, "the length of input is 20001, but the limit is 20000"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f", "description": HUGE}}]}, "characters >"),
        (CHAT, {"chat_template_kwargs": {"preface": HUGE}}, "characters >"),
        (RESPONSES, {"input": [*HELLO, HUGE_CALL]}, "characters >"),
        (CHAT, {"tool_choice": "required"}, "tool"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions: is not supported; use tools"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities: may only be text"),
        (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos: cannot be combined"),
        (MESSAGES, ENDLESS, "schema could not be followed"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences: must not hold an empty string"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens: must be 0 or more"),
        ("/tokenize", {"prompt": 1}, "prompt: must be a string"),
        ("/tokenize", {"prompt": None, "api": ["gemini"]}, "api"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_named(server, route, fields, cause):
    assert cause in refusal(server.http.post(route, json=VALID | fields))


def test_a_responses_stream_reports_an_unsatisfiable_schema_as_a_client_error(server):
    fields = {"reasoning": {"effort": "none"}, "text": ENDLESS["output_config"], "max_output_tokens": 9}
    error = server.events(RESPONSES, input="Hello", **fields)[-1]["response"]["error"]
    assert "schema could not be followed" in error["message"]
    assert error["code"] == "invalid_prompt"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "NaN is not a JSON number"),
        (b"[]", "must be a JSON object"),
        (b'{"a":' + b"[" * 100 + b"]" * 100 + b"}", "limit of 100 levels"),
        (b"[" * 100_000, "limit of 100 levels"),
        (b'{"a":[' + b"{}," * 999_998 + b"{}]}", "opening brackets in the body is 1000001"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body_is_refused(server, body, cause):
    assert cause in refusal(server.http.post(COMPLETIONS, content=body))


def test_a_body_that_is_too_large_is_refused_unread(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    connection.request("POST", MESSAGES, headers={"content-length": str(32 * 2**20 + 1)})
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["type"]) == (413, "request_too_large")
    connection.close()
    assert "limit" in refusal(server.http.post(COMPLETIONS, content=iter([b" " * 2**20] * 33)), 413)


def test_a_file_with_a_bom_and_text_cut_inside_a_character_are_read(server):
    response = server.http.post("/tokenize", content=b'\xef\xbb\xbf{\r\n"prompt": "a\\ud83d \\ud83d\\ude00"}\r\n')
    assert response.json()["tokens"] == server.post("/tokenize", prompt="a\ufffd 😀")["tokens"]


def test_each_api_has_its_own_error_shape(server):
    body = VALID | {"top_p": "high"}
    message = "top_p: must be a number, not 'high'"
    for route in (COMPLETIONS, CHAT, RESPONSES):
        error = {"message": message, "type": "invalid_request_error", "param": "top_p", "code": None}
        assert server.http.post(route, json=body).json() == {"error": error}
    error = {"type": "invalid_request_error", "message": message}
    assert server.http.post(MESSAGES, json=body).json() == {"type": "error", "error": error}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stop": ["a", 1]}, "stop"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stop_token_ids": [True]}, "stop_token_ids"),
        ({"stream_options": []}, "stream_options"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"logit_bias": {"7": "up"}}, "logit_bias.7"),
        ({"top_logprobs": 101}, "top_logprobs"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
    ],
)
def test_param_is_the_path_of_the_bad_field(server, fields, param):
    response = server.http.post(CHAT, json=VALID | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_unknown_routes_and_methods_get_json(server):
    assert refusal(server.http.get("/v1/embeddings"), 404) == "Not Found"
    response = server.http.get(CHAT)
    assert (refusal(response, 405), response.headers["allow"]) == ("Method Not Allowed", "POST")


def test_a_chat_that_is_too_long_gets_the_error_that_makes_clients_compact(small_context):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 256 tokens") as caught:
        small_context.openai.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "x" * 300}], stream=True
        )
    assert caught.value.code == "context_length_exceeded"


def test_the_key_guards_every_route_but_health(random_model):
    posted = [COMPLETIONS, CHAT, MESSAGES, RESPONSES, f"{MESSAGES}/count_tokens", "/tokenize", "/flush_cache"]
    routes = [("POST", path) for path in posted] + [
        ("GET", path) for path in ("/v1/models", "/v1/models/a/b", "/metrics")
    ]

    def statuses(headers):
        return {server.http.request(method, path, json=VALID, headers=headers).status_code for method, path in routes}

    with serve(random_model, "--api-key", "sesame") as server:
        for wrong in ({}, {"authorization": "Bearer sesam"}, {"authorization": "sesame"}, {"x-api-key": b"\xff"}):
            assert statuses(wrong) == {401}
        assert statuses({"authorization": "bearer sesame"}) == statuses({"x-api-key": "sesame"}) == {200}
        assert server.http.post(MESSAGES, json=VALID).json()["error"]["type"] == "authentication_error"
        assert server.http.get("/health").status_code == 200
