"""A full queue, clients that stall, steps that fail and a server that has to stop."""

import json
import signal
import time

import httpx
import pytest

from samebits_engine._runner.model_runner import ModelRunner
from servers import reply_on, send_raw, serve, serve_in_process
from waiting import wait_until

COMPLETIONS, CHAT, MESSAGES, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = {"prompt": "Hello", "messages": [{"role": "user", "content": "Hello"}], "input": "Hello", "ignore_eos": True}
ENDLESS = HELLO | {"max_tokens": 30_000}
SHORT = HELLO | {"max_tokens": 2, "max_output_tokens": 2}


def test_a_full_queue_returns_429_in_each_apis_format_until_there_is_room(random_model):
    with serve(random_model, "--max-queued", 3, "--max-running", 1) as server:
        assert len(server.post(COMPLETIONS, **SHORT, n=5)["choices"]) == 5
        with send_raw(server, COMPLETIONS, ENDLESS | {"n": 3}):
            wait_until(lambda: server.metric("waiting") == 2)
            message = "the queue is full: it holds 3 choices, and the limit is 3"
            openai = {"message": message, "type": "rate_limit_error", "param": None, "code": "rate_limit_exceeded"}
            shapes = {route: {"error": openai} for route in (COMPLETIONS, CHAT, RESPONSES, "/tokenize")}
            shapes[MESSAGES] = {"type": "error", "error": {"type": "rate_limit_error", "message": message}}
            for route, shape in shapes.items():
                response = server.http.post(route, json=SHORT | {"stream": True})
                assert (response.status_code, response.headers["retry-after"], response.json()) == (429, "5", shape)
            with send_raw(server, CHAT, SHORT, withheld=10) as unfinished, reply_on(unfinished) as response:
                assert response.status == 429
            assert server.metric("refusals_total", status="429") == 6
            assert server.http.get("/health").status_code == 200
        wait_until(lambda: server.http.post(CHAT, json=SHORT).status_code == 200)


def test_a_refused_or_abandoned_request_frees_its_place_in_the_queue(random_model):
    with serve(random_model, "--max-queued", 1) as server:
        for bad in ({"top_p": "high"}, {"prompt": [300]}):
            assert server.http.post(COMPLETIONS, json=SHORT | bad).status_code == 400
        with send_raw(server, COMPLETIONS, SHORT, withheld=10):
            wait_until(lambda: server.http.post("/none").status_code == 429)
        wait_until(lambda: server.http.post(COMPLETIONS, json=SHORT).status_code == 200)


def test_a_client_that_stops_reading_frees_its_slots(server, monkeypatch, caplog):
    monkeypatch.setattr("samebits_server._http.server.STALL_SECONDS", 0.1)
    cancelled = server.metric("finished_choices_total", reason="cancelled")
    with send_raw(server, COMPLETIONS, ENDLESS | {"stream": True, "n": 4, "logprobs": 20}):
        wait_until(lambda: server.metric("finished_choices_total", reason="cancelled") == cancelled + 4)
        assert server.metric("running") == 0
    assert "A client has read nothing for 0.1 s" in caplog.text


def test_a_client_that_reads_slowly_gets_its_whole_reply(server, monkeypatch):
    monkeypatch.setattr("samebits_server._http.server.STALL_SECONDS", 0.5)
    with send_raw(server, "/tokenize", {"prompt": "a" * 400_000}) as connection, reply_on(connection) as response:
        began, body = time.monotonic(), b""
        while piece := response.read(2**14):
            body += piece
            time.sleep(0.015)
    assert time.monotonic() - began > 1
    assert json.loads(body)["count"] == 400_000


def test_a_stalled_request_body_times_out_with_408(server, monkeypatch):
    monkeypatch.setattr("samebits_server._http.body.STALL_SECONDS", 0.05)
    with send_raw(server, CHAT, SHORT, withheld=10) as connection, reply_on(connection) as response:
        assert response.status == 408
        assert json.load(response)["error"]["message"] == "no more of the request body has come for 0.05 s"


def test_health_follows_the_engine(random_model, monkeypatch):
    def broken(backend, chunks):
        raise MemoryError("no room")

    def statuses():
        return server.http.post(COMPLETIONS, json=SHORT).status_code, server.http.get("/health").status_code

    with serve(random_model) as server:
        with monkeypatch.context() as patch:
            patch.setattr(ModelRunner, "forward", broken)
            assert [statuses() for _ in range(3)] == [(500, 200), (500, 200), (503, 503)]
        assert statuses() == (200, 200)
        server.service.engine.close()
        assert statuses() == (503, 503)


def test_a_paused_server_does_not_wait_for_a_drain(random_model, caplog):
    with serve(random_model, "--allow-weight-updates", "--kv-tokens", 256) as server:
        server.post("/pause")
        waiting = send_raw(server, CHAT, SHORT)
        wait_until(lambda: server.metric("waiting"))
    with waiting, reply_on(waiting) as response:
        assert response.status == 503
    assert "have not finished in 0 s: 1" in caplog.text


def test_a_drain_that_runs_out_of_time_ends_requests_with_an_error(random_model, tmp_path):
    log, flags = tmp_path / "log", ["--drain-timeout", 1, "--max-running", 1, "--kv-tokens", 32768, "--snapshots", 4]
    with (
        serve_in_process(log, "--model", random_model, *flags) as server,
        server.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True, "n": 2}) as stream,
        send_raw(server, CHAT, SHORT) as waiting,
    ):
        wait_until(lambda: server.metric("waiting") == 2)
        server.process.send_signal(signal.SIGTERM)
        assert b"generation failed: the engine was closed" in stream.read()[-300:]
        with reply_on(waiting) as response:
            assert response.status == 503
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")
        assert server.process.wait(60) == 0
    assert "have not finished in 1 s: 2" in log.read_text()
    assert "Traceback" not in log.read_text()
