"""Limits on memory, refusals past them, and work that ends with its client. benchmarks/bystanders.py has the sizes."""

import contextlib
import gc
import http.client
import json
import re
import select
import socket
import threading
import time
import urllib.error
import urllib.request
import weakref
from unittest import mock

import attrs
import pytest

from samebits_chat_templates import Field
from samebits_chat_templates._tokenizer import windows
from samebits_engine import Request
from samebits_server._apis.logprobs import LogprobFormat
from samebits_server._disaggregation.protocol import read_request, write_request
from samebits_server._errors import ApiError
from samebits_server._generation.constraints import builder
from samebits_server._generation.generation import Generation
from samebits_server._http.memory import Holding
from samebits_server._http.queue_limit import Budget
from samebits_server._http.responses import Encoded, LazyList, json_pieces
from samebits_server._http.workers import check_client
from servers import reply_on, send_raw, serve
from waiting import wait_until

COMPLETIONS, CHAT, MESSAGES, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"
GENERATING = [COMPLETIONS, CHAT, MESSAGES, RESPONSES]
POSTED = [*GENERATING, "/tokenize", "/detokenize", f"{MESSAGES}/count_tokens", f"{CHAT}/render"]


def saying(text, **fields):
    """A request that every route takes."""
    texts = {"prompt": text, "messages": [{"role": "user", "content": text}], "input": text, "tokens": [1]}
    return texts | {"max_tokens": 2, "max_output_tokens": 2} | fields


def padded(size, **fields):
    return saying("Hello", user="u" * size, **fields)


SHORT = saying("Hello")
ENDLESS = saying("Hello", max_tokens=None, max_output_tokens=None, logit_bias={"64": 100})


def refusal(response, status=400):
    assert response.status_code == status, response.text[:300]
    return response.json()["error"]["message"]


@pytest.fixture(scope="module")
def tight(random_model):
    """Large requests share 4 MiB. Bodies of 64 to 512 KiB share 512 KiB."""
    with serve(random_model, "--request-memory", "8M", "--max-reply-tokens", 500) as server:
        yield server


@contextlib.contextmanager
def blocked(target, name, when=lambda *_: True):
    """Holds up the calls of a function, but stops those whose client leaves. Yields the list of the calls."""
    original, calls, over = getattr(target, name), [], threading.Event()

    def wait(*arguments, **options):
        if when(*arguments):
            calls.append(name)
            while not over.wait(0.005):
                check_client()
        return original(*arguments, **options)

    with mock.patch.object(target, name, wait):
        try:
            yield calls
        finally:
            over.set()


def is_long(chat):
    return len(chat.messages[0].content) > 100


# Connections and bodies


@pytest.mark.parametrize(
    "sent",
    [
        [],
        [b"POST /tokenize HTTP/1.1\r\nHost: te"],
        [b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n", b"GET /hea"],
        [b"POST /tokenize HTTP/1.1\r\nHost: test\r\nContent-Length: 99999999\r\n\r\n", b"{"],
    ],
    ids=["nothing", "half its headers", "half of a second request", "the rest of a refused body"],
)
def test_a_connection_with_no_whole_request_is_closed(server, monkeypatch, sent):
    monkeypatch.setattr("samebits_server._http.server.STALL_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        for data in sent:
            connection.sendall(data)
            if data.endswith(b"\r\n\r\n"):
                with reply_on(connection) as response:
                    response.read()
        assert connection.recv(1) == b""


def test_headers_that_trickle_in_do_not_keep_a_connection_open(server, monkeypatch):
    monkeypatch.setattr("samebits_server._http.server.STALL_SECONDS", 0.1)
    with socket.create_connection(("127.0.0.1", server.port)) as connection, pytest.raises(ConnectionError):
        wait_until(lambda: connection.sendall(b"A"), 10)


def test_neither_a_slow_reply_nor_the_pause_after_it_counts_as_late_headers(server, monkeypatch):
    monkeypatch.setattr("samebits_server._http.server.STALL_SECONDS", 0.2)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        with blocked(server.service.template, "render"):
            connection.request("POST", CHAT, json.dumps(SHORT))
            time.sleep(0.3)
        assert json.load(connection.getresponse())["choices"]
        time.sleep(0.3)
        connection.request("GET", "/health")
        assert json.load(connection.getresponse()) == {"status": "ok"}


def test_a_body_that_trickles_in_times_out(server, monkeypatch):
    monkeypatch.setattr("samebits_server._http.body.STALL_SECONDS", 0.3)
    monkeypatch.setattr("samebits_server._http.body.SLOWEST_BODY_RATE", 10**6)
    with send_raw(server, CHAT, padded(20_000), withheld=20_000) as connection:
        wait_until(lambda: connection.sendall(b"u") or select.select([connection], [], [], 0)[0])
        with reply_on(connection) as response:
            assert "comes at less than 1000000 bytes a second" in json.load(response)["error"]["message"]


def test_bodies_in_flight_refuse_only_others_of_their_size(tight):
    body = json.dumps(padded(300_000)).encode()
    with send_raw(tight, CHAT, padded(300_000), withheld=1):
        tight.http.get("/health")  # By its answer, the server has read the headers before it.
        for route in POSTED:
            assert "bodies of this size" in refusal(tight.http.post(route, content=body), 429)
        with send_raw(tight, CHAT, padded(300_000), withheld=300_000) as unsent, reply_on(unsent) as response:
            assert (response.status, response.headers["retry-after"]) == (429, "5")
        assert "bodies of this size" in refusal(tight.http.post(CHAT, content=iter([body[:9], body[9:]])), 429)
        for size in (0, 60_000, 600_000):
            tight.post(CHAT, **padded(size))
    wait_until(lambda: tight.http.post(CHAT, content=body).status_code == 200)


def test_a_client_that_closes_its_connections_still_gets_its_429(tight):
    body = json.dumps(padded(20_000_000)).encode()
    with send_raw(tight, CHAT, padded(20_000_000), withheld=1), pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(tight.url + CHAT, body)
    with caught.value as response:
        assert response.status == 429


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (b"1," * 2_500_000, "commas in the body is 2500001"),
        (b'"\\\\",' * 500_000, "strings in the body is 500002"),
        (b"0.5," * 200_001, "fractions and digits of huge integers"),
        ((b"9" * 4000 + b",") * 51, "fractions and digits of huge integers"),
    ],
    ids=["commas", "strings", "fractions", "huge integers"],
)
def test_a_body_with_too_many_values_is_refused(server, value, cause):
    assert cause in refusal(server.http.post(COMPLETIONS, content=b'{"a":[' + value + b'0],"b":0}'))


def test_quotes_inside_a_string_are_not_counted_as_strings(server):
    server.post(CHAT, **SHORT, user='"' * 1_100_000)


# Workers


def test_health_and_metrics_answer_while_every_worker_is_busy(server):
    with contextlib.ExitStack() as stack:
        flushes = stack.enter_context(blocked(server.service.engine, "flush_cache"))
        renderings = stack.enter_context(blocked(server.service.template, "render"))
        for route in [CHAT, "/flush_cache"] * 45:
            stack.enter_context(send_raw(server, route, SHORT))
        wait_until(lambda: len(flushes) == 1 and len(renderings) == 2)
        for path in ("/health", "/metrics", "/v1/models", "/activity", "/is_paused", "/server_info"):
            assert server.http.get(path, timeout=10).status_code == 200


def test_a_short_chat_does_not_wait_for_long_ones_or_for_grammars(server):
    schemas = [saying("Hello", guided_choice=[f"only {number}"]) for number in range(45)]
    with contextlib.ExitStack() as stack:
        renderings = stack.enter_context(blocked(server.service.template, "render", is_long))
        grammars = stack.enter_context(blocked(builder, "on_deep_stack"))
        for body in [*schemas, *(saying("a" * length) for length in [3_000] * 45 + [30_000, 300_000] * 3)]:
            stack.enter_context(send_raw(server, CHAT, body))
        wait_until(lambda: len(renderings) == 5 and len(grammars) == 2)
        assert server.http.post(CHAT, json=SHORT, timeout=10).status_code == 200


@pytest.mark.parametrize("route", [CHAT, f"{MESSAGES}/count_tokens"])
def test_preparation_ends_with_its_client_whether_it_runs_or_waits(server, route):
    server.post(CHAT, **padded(600_000))  # Earlier requests of this size have ended after it.
    left = server.metric("refusals_total", status="499")
    with blocked(server.service.template, "render", is_long) as calls:
        with send_raw(server, route, saying("a" * 300_000)):
            wait_until(lambda: calls)
            send_raw(server, route, saying("a" * 300_000)).close()
            wait_until(lambda: server.metric("refusals_total", status="499") == left + 1)
        wait_until(lambda: server.metric("refusals_total", status="499") == left + 2)
    assert len(calls) == 1


# Tokenizing


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each window that is tokenized."""
    lengths, encode = [], windows._encode

    def record(tokenizer, text, start, end):
        lengths.append(end - start)
        return encode(tokenizer, text, start, end)

    monkeypatch.setattr(windows, "_encode", record)
    return lengths


@pytest.mark.parametrize("route", GENERATING)
def test_a_text_that_cannot_fit_is_refused_from_its_beginning(server, tokenized, route):
    message = refusal(server.http.post(route, json=saying("a" * 1_000_000)))
    wording = r"prompt is too long: (\d+) tokens > 32767 maximum\. This model's maximum context length is 32768 tokens"
    assert int(re.match(wording, message)[1]) == pytest.approx(1_000_000, rel=0.01)
    assert "estimated" in message
    assert 0 < sum(tokenized) < 150_000


@pytest.mark.parametrize("length", [100_000, 4_000_001])
def test_codex_gets_an_early_refusal_as_an_event(server, length):
    failed = server.metric("requests_total", outcome="failed")
    events = server.events(RESPONSES, input="a" * length)
    assert [event["type"] for event in events] == ["response.created", "response.in_progress", "response.failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert server.metric("requests_total", outcome="failed") == failed + 1


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_a_text_far_beyond_the_context_can_be_counted_and_truncated(small_context, route):
    body = saying("ab " * 30_000 + "end", **({} if route == COMPLETIONS else {"prompt": None}))
    tokens = small_context.post("/tokenize", **body)["tokens"]
    reply = small_context.post(route, **body, truncate_prompt_tokens=50, return_token_ids=True)
    assert len(tokens) > 90_000
    assert (reply | reply["choices"][0])["prompt_token_ids"] == tokens[-50:]


def test_tokenizing_stops_when_the_client_leaves(server, tokenized):
    left = server.metric("refusals_total", status="499")
    with send_raw(server, "/tokenize", {"prompt": "a" * 3_900_000}):
        wait_until(lambda: tokenized)
    wait_until(lambda: server.metric("refusals_total", status="499") == left + 1)
    assert sum(tokenized) < 3_000_000


def test_the_prompts_of_a_request_have_a_limit_together(server, monkeypatch):
    monkeypatch.setattr("samebits_server._generation.prompt_limit.PROMPT_TOKENS", 100)
    for route, body in [(COMPLETIONS, {"prompt": ["a" * 60] * 2}), ("/tokenize", {"prompt": "a" * 120})]:
        assert "too long: 120 tokens > 100" in refusal(
            server.http.post(route, json=body | {"truncate_prompt_tokens": 1})
        )


@pytest.mark.parametrize(
    ("limit", "route", "fields"),
    [
        ("_generation.service.DETOKENIZED_BYTES", "/detokenize", {"tokens": [258] * 11}),
        ("_generation.service.DETOKENIZED_BYTES", COMPLETIONS, {"prompt": [[258] * 6] * 2, "echo": True}),
        ("_generation.service.SALT_CHARACTERS", CHAT, {"cache_salt": "s" * 101}),
        ("_generation.reply_size.REPEATED_TOKENS", COMPLETIONS, {"n": 21, "return_token_ids": True}),
        ("_apis.openai_responses.ECHOED_BYTES", RESPONSES, {"metadata": {"a": "a" * 100}}),
    ],
)
def test_what_a_request_multiplies_has_a_limit(server, monkeypatch, limit, route, fields):
    server.post(route, **SHORT | fields)
    monkeypatch.setattr(f"samebits_server.{limit}", 100)
    assert re.search(r"limit (is|of) 100\b", refusal(server.http.post(route, json=SHORT | fields)))


def test_an_error_does_not_repeat_a_huge_key(server):
    response = server.http.post(CHAT, json=SHORT | {"logit_bias": {"k" * 100_000: 1}})
    assert refusal(response).endswith("k: is not a token id")
    assert len(response.content) < 20_000


# Replies


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"prompt": [1] * 2000, "echo": True, "logprobs": 20, "n": 1024}, 43_008_000),
        ({"prompt": [1] * 2000, "prompt_logprobs": 20, "n": 1024}, 43_008_000),
        ({"n": 1024, "max_tokens": 5000, "ignore_eos": True}, 5_120_000),
        ({"n": 1024, "max_tokens": 5000, "min_tokens": 1000, "logprobs": 4}, 5_120_000),
    ],
)
def test_a_reply_that_must_be_too_large_is_refused_before_any_work(server, fields, size):
    with mock.patch.object(server.service.engine, "submit") as submit:
        assert f"would have {size} tokens" in refusal(server.http.post(COMPLETIONS, json=SHORT | fields))
    submit.assert_not_called()


def test_an_output_limit_reserves_nothing(tight):
    reply = tight.post(CHAT, **ENDLESS, n=64, top_logprobs=5, stop_token_ids=[64])
    assert [choice["finish_reason"] for choice in reply["choices"]] == ["stop"] * 64


@pytest.mark.parametrize("route", GENERATING)
def test_a_reply_that_outgrows_the_limit_fails(tight, route):
    body = ENDLESS | ({"logprobs": 20, "max_tokens": 999} if route == COMPLETIONS else {"top_logprobs": 20})
    assert "--max-reply-tokens" in refusal(tight.http.post(route, json=body))
    last = tight.events(route, **body)[-1]
    assert "--max-reply-tokens" in last.get("response", last)["error"]["message"]
    wait_until(lambda: tight.metric("running") == 0)


def test_a_stream_that_is_not_read_stops_generating_at_the_limit(server, monkeypatch):
    monkeypatch.setattr(server.service, "max_reply_tokens", 10_000)
    cancelled = server.metric("finished_choices_total", reason="cancelled")
    with send_raw(server, CHAT, ENDLESS | {"stream": True, "n": 8, "top_logprobs": 20}):
        wait_until(lambda: server.metric("finished_choices_total", reason="cancelled") == cancelled + 8)


def test_large_requests_that_fill_their_memory_leave_room_for_small_ones(tight):
    large = padded(3_000_000)
    with mock.patch.object(tight.service.engine, "submit"):  # So this stream starts and never ends.
        waiting = send_raw(tight, CHAT, large | {"stream": True})
        reply_on(waiting).close()
    with waiting:
        for route in POSTED:
            assert "other requests hold" in refusal(tight.http.post(route, json=large), 429)
            tight.post(route, **SHORT)
    wait_until(lambda: tight.http.post(CHAT, json=large).status_code == 200)
    assert "--request-memory raises it" in refusal(tight.http.post(CHAT, json=padded(5_000_000)))


def test_when_memory_runs_short_large_newcomers_go_first_and_ordinary_replies_last():
    budget, mebibyte = Budget(16 * 2**20), 2**20
    first, second = Holding(budget), Holding(budget)
    first.admit(7 * mebibyte)
    steps = [
        (lambda: second.admit(2 * mebibyte), lambda: first.grow(5 * mebibyte, large=True)),
        (lambda: second.grow(1, large=True), lambda: second.grow(3 * mebibyte, large=False)),
        (lambda: second.grow(2 * mebibyte, large=False), lambda: second.admit(mebibyte)),
    ]
    for refused, accepted in steps:
        with pytest.raises(ApiError, match="other requests hold"):
            refused()
        accepted()
    first.release()
    second.release()
    assert budget.held == 0


def test_a_long_reply_is_encoded_only_as_far_as_it_is_read(server):
    body = saying("a" * 1000, top_logprobs=20, prompt_logprobs=20)
    completed = server.metric("requests_total", route=CHAT)
    original = LogprobFormat._prompt_entry
    with mock.patch.object(LogprobFormat, "_prompt_entry", autospec=True, side_effect=original) as encoded:
        with send_raw(server, CHAT, body) as connection, reply_on(connection) as response:
            assert response.read(1) == b"{"
        wait_until(lambda: server.metric("requests_total", route=CHAT) == completed + 1)
    assert 0 < encoded.call_count < 700
    assert len(server.post(CHAT, **body)["prompt_logprobs"]) > 1000


@pytest.mark.parametrize("count", [0, 1, 2, 3, 7])
def test_json_in_pieces_is_the_same_text(count):
    def rows(make_list):
        return {"a": make_list(lambda row: {"b": make_list(str, range(row)), "é": [0.1]}, range(count))}

    lazy = rows(lambda function, items: LazyList(function, items, 3)) | {"c": Encoded("[1]")}
    plain = rows(lambda function, items: list(map(function, items))) | {"c": [1]}
    assert "".join(json_pieces(lazy)) == json.dumps(plain, separators=(",", ":"))


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"top_logprobs": 20}, {"top_logprobs": 20, "stream": True}])
def test_a_reply_is_freed_when_it_ends_without_the_garbage_collector(tight, fields):
    generations, close = weakref.WeakSet(), Generation.close

    def watch(generation):
        generations.add(generation)
        closed.set()
        close(generation)

    closed = threading.Event()
    gc.disable()
    try:
        with mock.patch.object(Generation, "close", watch):
            tight.http.post(CHAT, json=(ENDLESS if "top_logprobs" in fields else SHORT) | fields)
            assert closed.wait(10)
        tight.post(CHAT, **SHORT)
        wait_until(lambda: not generations, 5)
    finally:
        gc.enable()


def test_prompts_with_seeds_of_their_own_share_one_copy_of_the_token_lists(server):
    lists = {"stop_token_ids": [1, 2], "allowed_token_ids": [3, 4], "logit_bias": {"5": 1}, "min_tokens": 1}
    core = server.service.engine._core
    with mock.patch.object(core, "submit", wraps=core.submit) as submit:
        server.post(COMPLETIONS, **SHORT | lists | {"prompt": [[1]] * 3})
    sequences = submit.call_args.args[0]
    assert len({seq.seed for seq in sequences}) == 3
    for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        assert len({id(getattr(seq.request.sampling, name)) for seq in sequences}) == 1
    assert len({(id(seq.masks.stop_tokens), id(seq.masks.combine(None, 1))) for seq in sequences}) == 1


# Priority


@pytest.mark.parametrize("route", GENERATING)
def test_priority_reaches_the_engine(server, route):
    engine = server.service.engine
    with mock.patch.object(engine, "submit", wraps=engine.submit) as submit:
        for fields in ({}, {"priority": -3}):
            server.post(route, **SHORT, **fields)
    assert [call.args[0][0].priority for call in submit.call_args_list] == [0, -3]
    for bad in ("high", 0.5, 2**63):
        assert "priority" in refusal(server.http.post(route, json=SHORT | {"priority": bad}))


def test_a_chat_tells_the_engine_which_token_closes_a_tool_call(server):
    engine = server.service.engine
    with mock.patch.object(engine, "submit", wraps=engine.submit) as submit:
        server.post(CHAT, **SHORT)
    assert server.service.tokenizer.decode([submit.call_args.args[0][0].tool_call_token]) == "</tool_call>"


def test_a_handoff_names_a_priority_only_if_it_has_one():
    plain = Request([1, 2, 3])
    assert write_request(plain, {}).keys() == {"identity", "token_ids", "fork", "anchors", "cache_salt"}
    for priority in (0, -3):
        sent = json.dumps(write_request(attrs.evolve(plain, priority=priority), {}))
        assert read_request(Field(json.loads(sent))).priority == priority
