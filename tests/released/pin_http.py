"""Describes a running server: each route's status and reply fields, whole and streamed, and the metrics.

The model's weights are noise, so each request is steered into the kind of reply that it is to show: reasoning, text,
a stop string or a tool call. Add requests freely, but never change one that a release has recorded.
"""

import json

import tokenizers
from prometheus_client.parser import text_string_to_metric_families

from chat_models import NOT_SPECIAL, SPECIAL, write_chat_model
from pin_models import CASES, write_model
from servers import serve

_KEY = "secret"
_ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_END = len(_ALPHABET) + SPECIAL.index("<|im_end|>")
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_TAGS = {"type", "object", "role", "status", "code", "finish_reason", "stop_reason"}

_COMMON = {"model": "any", "temperature": 0, "seed": 1, "return_token_ids": True}
_LETTERS = {"logit_bias": {str(_ALPHABET.index("a")): 100}}
_NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}
_CALL = _NO_REASONING | {"logit_bias": {str(_END): 100}}
_HELLO = [{"role": "user", "content": "Hello"}]
_SCHEMA = {"type": "object", "properties": {"zone": {"enum": ["CET"]}}, "required": ["zone"]}
_CLOCK = {"name": "clock", "parameters": _SCHEMA}
_USAGE = {"stream_options": {"include_usage": True}}


def _generating_requests():
    completion = _LETTERS | {"prompt": "Hello", "max_tokens": 3}
    yield "/v1/completions", "text", completion | {"logprobs": 1, "echo": True, "n": 2}
    yield "/v1/completions", "stop string", completion | {"stop": ["aa"]}

    chat = {"messages": _HELLO, "max_tokens": 3, "logprobs": True, "top_logprobs": 1}
    tools = {"max_tokens": 200, "tools": [{"type": "function", "function": _CLOCK}], "tool_choice": "required"}
    yield "/v1/chat/completions", "reasoning", chat | _LETTERS
    yield "/v1/chat/completions", "stop string", chat | _LETTERS | _NO_REASONING | {"stop": ["aaa"]}
    yield "/v1/chat/completions", "tool call", chat | _CALL | tools

    tools = {"max_tokens": 200, "tools": [{"name": "clock", "input_schema": _SCHEMA}], "tool_choice": {"type": "any"}}
    yield "/v1/messages", "reasoning", chat | _LETTERS
    yield "/v1/messages", "text", chat | _LETTERS | _NO_REASONING
    yield "/v1/messages", "stop string", chat | _LETTERS | _NO_REASONING | {"stop_sequences": ["aaa"]}
    yield "/v1/messages", "tool call", chat | _CALL | tools

    response = {"input": "Hello", "max_output_tokens": 3, "top_logprobs": 1}
    tools = {"max_output_tokens": 200, "tools": [{"type": "function", **_CLOCK}], "tool_choice": "required"}
    yield "/v1/responses", "reasoning", response | _LETTERS
    yield "/v1/responses", "text", response | _LETTERS | _NO_REASONING
    yield "/v1/responses", "tool call", response | _CALL | tools


def _requests(identity):
    """(method, path, what the request shows, its body)"""
    for path, purpose, body in _generating_requests():
        yield "POST", path, purpose, _COMMON | body
        yield "POST", path, f"{purpose}, streamed", _COMMON | body | {"stream": True}
        if path.endswith("completions"):
            yield "POST", path, f"{purpose}, streamed with usage", _COMMON | body | {"stream": True} | _USAGE
    too_long = {"role": "user", "content": "a" * 3000}
    for path in ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"):
        yield "POST", path, "bad field", {"prompt": "a", "messages": _HELLO, "input": "a", "max_tokens": 1, "top_p": 7}
    yield "POST", "/v1/chat/completions", "too long", {"messages": [too_long]}
    yield "POST", "/v1/responses", "too long, streamed", {"input": [too_long], "stream": True}
    yield "POST", "/v1/messages/count_tokens", "chat", {"model": "any", "messages": _HELLO}
    yield "POST", "/tokenize", "prompt", {"prompt": "Hello"}
    yield "POST", "/tokenize", "chat", {"messages": [{"role": "system", "content": "Be brief."}, *_HELLO]}
    yield "POST", "/handoff", "prefill", {"identity": identity, "token_ids": list(range(40))}
    yield "POST", "/handoff", "mismatch", {"identity": {}, "token_ids": [1]}
    yield "POST", "/flush_cache", "plain", {}
    for path in ("/", "/activity", "/handoff", "/health", "/metrics", "/v1/models", "/v1/models/owner/name"):
        yield "GET", path, "plain", None


def _write_chat_model(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(_ALPHABET)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in NOT_SPECIAL])
    return write_model(write_chat_model(folder, tokenizer=tokenizer), CASES["dense"])


def describe_server(folder):
    pools = ["--kv-tokens", 2048, "--snapshots", 4, "--max-running", 4, "--threads", 1, "--device", "cpu"]
    tiers = ["--role", "prefill", "--store", folder / "store", "--host-cache", "1M", "--staging", "1M"]
    with serve(_write_chat_model(folder / "model"), "--api-key", _KEY, *pools, *tiers) as server:
        http = server.http
        routes = {
            f"GET {path} (no key)": _describe_reply(path, http.get(path)) for path in ("/", "/health", "/v1/models")
        }
        http.headers["authorization"] = f"Bearer {_KEY}"
        identity = http.get("/handoff").json()["identity"]
        for method, path, purpose, body in _requests(identity):
            routes[f"{method} {path} ({purpose})"] = _describe_reply(path, http.request(method, path, json=body))
        metrics = describe_metrics(http.get("/metrics").text)
    # Servers of two releases hand off to each other only if these agree. The tokenizer's file varies with its library.
    return {"routes": routes, "metrics": metrics, "handoff identity": identity | {"tokenizer": "any"}}


def _describe_reply(path, response):
    media_type, fields = response.headers["content-type"].partition(";")[0], set()
    if media_type == "text/event-stream":
        for event in response.text.split("\n\n"):
            lines = dict(line.split(": ", 1) for line in event.splitlines() if not line.startswith(":"))
            if lines.get("data") == "[DONE]":
                fields.add("[DONE]")
            elif lines and lines.get("event") != "ping":
                fields.update(list_fields(json.loads(lines["data"]), lines.get("event", "chunk")))
    elif media_type == "application/json" and path != "/activity":  # That one is documented to change with the page.
        fields.update(list_fields(response.json(), "reply"))
    return {"status": response.status_code, "media type": media_type, "fields": sorted(fields)}


def list_fields(value, path):
    """Each field's path and JSON type. Where a client branches on a string, its value is listed too."""
    if isinstance(value, str) and path.rpartition(".")[2] in _TAGS:
        yield f"{path} = {value}"
    else:
        yield f"{path}: {_JSON_TYPES.get(type(value), 'null')}"
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from list_fields(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from list_fields(inner, f"{path}[]")


def describe_metrics(text):
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if not sample.name.endswith("_created"):
                metric = found.setdefault(sample.name, {"type": family.type, "labels": {}})
                for label, value in sample.labels.items():
                    metric["labels"][label] = sorted({value, *metric["labels"].get(label, [])})
    return found
