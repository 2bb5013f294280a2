"""Pausing, new weights and adapters over HTTP, on a tiny hybrid with random weights."""

import functools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from checkpoints import hybrid_model, write_checkpoint
from samebits_server import __version__
from samebits_server._errors import CommandError
from samebits_server._limits import WAITING_PAUSES
from servers import reply_on, send_raw, serve
from stepping import text
from trainer_traffic import (
    APIS,
    CHAT,
    COMPLETIONS,
    FLAGS,
    MESSAGES,
    PROMPT,
    RESPONSES,
    SGLANG,
    TOKENS,
    body_for,
    half_done,
    sample,
    save_adapter,
    scored_tokens,
)
from waiting import wait_until

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
GUARDED = [
    *("/pause", "/resume", "/pause_generation", "/continue_generation", "/abort_request", "/abort_requests"),
    *("/update_weights", "/update_weights_from_disk", "/update_weight_version", "/init_weight_transfer_engine"),
    *(LOAD, UNLOAD, "/load_lora_adapter", "/unload_lora_adapter"),
]
LONG = 200


@pytest.fixture(scope="module")
def fresh(other_model):
    with serve(other_model, *FLAGS, "--logprobs-mode", "processed_logprobs") as server:
        yield server


def refusal(server, route, **body):
    response = server.http.post(route, json=body)
    return response.status_code, response.json()["error"]["message"]


def test_without_the_flag_nothing_pauses_or_loads(server):
    for route in GUARDED:
        status, message = refusal(server, route)
        assert (status, "--allow-weight-updates" in message) == (403, True), route
    assert server.http.get("/is_paused").json() == {"is_paused": False}
    assert server.http.get("/activity").json()["refusals"][0]["cause"]["kind"] == "updates_disabled"
    assert server.post("/reset_prefix_cache")["success"]


def test_they_need_the_key_and_work_while_the_queue_is_full(random_model, other_model, adapters):
    flags = "--api-key", "sesame", "--max-queued", 2, "--enable-lora", "--lora-modules", f"a={adapters[0]}"
    with serve(random_model, *FLAGS, *flags) as server, ThreadPoolExecutor(2) as threads:
        assert {server.http.post(route).status_code for route in GUARDED} == {401}
        assert server.http.get("/flush_cache").status_code == 401
        server.http.headers["x-api-key"] = "sesame"
        server.post("/pause?mode=keep")
        queued = [threads.submit(sample, server, model=name) for name in ("base", "a")]
        wait_until(lambda: server.metric("waiting") == 2)
        assert refusal(server, TOKENS, **body_for(TOKENS))[0] == 429
        assert (server.http.get("/health").status_code, server.metric("paused")) == (200, 1)
        fingerprint = server.post("/update_weights", weight_dir=str(other_model))["system_fingerprint"]
        server.post("/reset_prefix_cache")
        loaded = server.post(LOAD, lora_name="b", lora_path=adapters[0])["system_fingerprint"]
        server.post("/resume")
        assert [future.result()[0] for future in queued] == [fingerprint, loaded]


def test_no_foreign_page_can_pause_or_flush(live):
    assert live.http.post("/pause", headers={"origin": "https://foe.test"}).status_code == 403
    sample(live)
    for headers in ({"origin": "https://foe.test"}, {"sec-fetch-site": "cross-site"}, {"user-agent": "Mozilla/5.0"}):
        assert live.http.get("/flush_cache", headers=headers).status_code == 403
    assert live.http.head("/flush_cache").status_code == 405
    assert (live.metric("paused"), live.metric("pages_used") > 0) == (0, True)
    assert live.http.get("/flush_cache").json() == {"status": "flushed"}
    assert live.metric("pages_used") == 0


def test_after_an_update_every_api_has_the_bits_and_the_fingerprint_of_a_fresh_server(live, fresh, other_model):
    before, updates = sample(live), live.metric("weight_updates_total")
    fingerprint = live.post("/update_weights", weight_dir=str(other_model))["system_fingerprint"]
    assert fingerprint == fresh.service.engine.fingerprint != before[0]
    assert [sample(live, route) for route in APIS] == [sample(fresh, route) for route in APIS]
    assert live.http.get("/v1/models").json()["data"][0]["system_fingerprint"] == fingerprint
    assert live.http.get("/activity").json()["system_fingerprint"] == fingerprint
    assert live.metric("weight_updates_total") == updates + 1


def test_what_cannot_be_loaded_gets_400_and_changes_nothing(live, other_model, adapters, tmp_path):
    live.post(LOAD, lora_name="a", lora_path=adapters[0])
    before = sample(live), sample(live, model="a")
    wide = write_checkpoint(tmp_path / "wide", hybrid_model(intermediate_size=192))
    cut, empty = shutil.copytree(other_model, tmp_path / "cut"), shutil.copytree(other_model, tmp_path / "empty")
    damaged = shutil.copytree(adapters[1], tmp_path / "damaged")
    (empty / "model.safetensors").unlink()
    for file in (cut / "model.safetensors", damaged / "adapter_model.safetensors"):
        file.write_bytes(file.read_bytes()[:-100])
    nowhere = ["owner/name", "", "a\0b", "x" * 5000, None, 5]
    for path in [str(wide), str(cut), str(empty), adapters[0], *nowhere]:
        assert refusal(live, "/update_weights", weight_dir=path)[0] == 400, path
    response = live.http.post("/update_weights_from_disk", json={"model_path": str(wide)})
    assert (response.status_code, response.json()["success"], "192" in response.json()["message"]) == (400, False, True)
    misfits = save_adapter(tmp_path / "misfit", 1, intermediate_size=192), save_adapter(tmp_path / "high", 1, rank=65)
    for path in [str(damaged), *misfits, str(other_model), *nowhere]:
        assert refusal(live, LOAD, lora_name="a", lora_path=path, load_inplace=True)[0] == 400, path
    assert "load_inplace" in refusal(live, LOAD, lora_name="a", lora_path=adapters[1])[1]
    for route, body in [("/update_weights", {"update_info": {}}), ("/init_weights_update_group", {})]:
        assert "weight_dir" in refusal(live, route, **body)[1]
    assert [refusal(live, f"/pause?{query}")[0] for query in ("mode=soon", "clear_cache=maybe")] == [400, 400]
    assert refusal(live, "/update_weights", weight_dir="x" * 70_000)[0] == 413
    assert (sample(live), sample(live, model="a")) == before


def test_every_api_chooses_an_adapter_by_its_model(live, adapters):
    base = {route: sample(live, route) for route in APIS}
    first = live.post(LOAD, lora_name="org/a", lora_path=adapters[0])["system_fingerprint"]
    second = live.post(LOAD, lora_name="b", lora_path=adapters[1])["system_fingerprint"]
    cards = [(card["id"], card["system_fingerprint"]) for card in live.http.get("/v1/models").json()["data"]]
    assert cards == [(live.service.name, base[CHAT][0]), ("org/a", first), ("b", second)]
    assert live.openai.models.retrieve("org/a").parent == live.service.name
    assert live.metric("adapters_loaded") == 2
    for route in APIS:
        a, b = (sample(live, route, model=name) for name in ("org/a", "b"))
        assert (a[0], b[0], len({tuple(each[1]) for each in (a, b, base[route])})) == (first, second, 3)
        assert sample(live, route, model="any") == base[route]
        assert route == SGLANG or live.post(route, **body_for(route, model="b"))["model"] == "b"
    assert {chunk["system_fingerprint"] for chunk in live.events(CHAT, **body_for(CHAT, model="b"))} == {second}
    assert sample(live, SGLANG, lora_path="b") == sample(live, model="b")

    live.post(LOAD, lora_name="org/a", lora_path=adapters[1], load_inplace=True)
    assert sample(live, model="org/a") == sample(live, model="b")
    live.post("/load_lora_adapter", lora_name="org/a", lora_path=adapters[0])
    assert sample(live, model="org/a")[0] == first

    live.post(UNLOAD, lora_name="b")
    assert {refusal(live, route, **body_for(route, model="b", stream=True))[0] for route in APIS} == {404}
    assert refusal(live, SGLANG, **body_for(SGLANG, lora_path="never"))[0] == 404
    assert (refusal(live, UNLOAD, lora_name="b")[0], live.http.get("/v1/models/b").status_code) == (404, 404)
    live.post(LOAD, lora_name="b", lora_path=adapters[0])
    assert sample(live, model="b")[0] == first


@pytest.mark.parametrize(
    ("modules", "message"), [(["a=nowhere"], "--lora-modules a: there is no"), (["a=x", "a=y"], "two adapters a")]
)
def test_a_bad_adapter_stops_the_start(random_model, modules, message):
    with pytest.raises(CommandError, match=message), serve(random_model, *FLAGS, "--lora-modules", *modules):
        pass


def test_a_reply_that_is_not_streamed_starts_again_whole(live, fresh, other_model, adapters):
    """Even with an adapter that has been unloaded, and with one choice that had ended under the old weights."""
    for server in (live, fresh):
        server.post(LOAD, lora_name="kept", lora_path=adapters[0])
    pair = body_for(COMPLETIONS, LONG, n=2, return_token_ids=True)
    pair["stop_token_ids"] = live.post(COMPLETIONS, **pair | {"max_tokens": 1})["choices"][0]["token_ids"]

    def calls(server):
        single = [functools.partial(sample, server, route, LONG) for route in APIS]
        return [
            *single,
            lambda: sample(server, TOKENS, LONG, model="kept"),
            lambda: server.post(COMPLETIONS, **pair)["choices"],
        ]

    restarts = live.metric("restarted_replies_total")
    with half_done(live, calls(live), choices=9) as futures:
        live.post(UNLOAD, lora_name="kept")
        live.post("/update_weights", weight_dir=str(other_model))
    assert [future.result() for future in futures] == [call() for call in calls(fresh)]
    wait_until(lambda: live.metric("restarted_replies_total") == restarts + 8)


def test_a_reply_that_updates_keep_overtaking_ends_with_what_it_has(live, random_model, other_model):
    engine, expected = live.service.engine, sample(live, tokens=1)
    read = engine.stats().prompt_tokens
    with send_raw(live, TOKENS, body_for(TOKENS, 8000)) as connection:
        for update in range(9):
            wait_until(lambda update=update: engine.stats().prompt_tokens > read + update * len(PROMPT))
            engine.update_weights(random_model if update % 2 else other_model)
        reply = json.load(reply_on(connection))
    assert reply["interrupted"] == "weights_updated"
    assert (reply["system_fingerprint"], scored_tokens(TOKENS, reply)[:1]) == expected


@pytest.mark.parametrize("reason", ["weights_updated", "abort"])
def test_a_stream_ends_with_its_tokens_so_far_and_a_reason(live, other_model, reason):
    expected = {route: sample(live, route, 40) for route in APIS}
    extras = {route: body_for(route, LONG, return_token_ids=True) for route in APIS}
    hello = {"model": "any", "messages": extras[CHAT]["messages"], "max_tokens": LONG}

    def chat():
        with live.openai.chat.completions.stream(**hello, extra_body=extras[CHAT]) as stream:
            return stream.get_final_completion()

    def message():
        with live.anthropic.messages.stream(**hello, extra_body=extras[MESSAGES]) as stream:
            return stream.get_final_message()

    def response():
        return [*live.openai.responses.create(model="any", stream=True, extra_body=extras[RESPONSES])][-1]

    calls = [functools.partial(live.events, route, **extras[route]) for route in APIS]
    with half_done(live, [*calls, chat, message, response]) as futures:
        live.post(*["/pause"] if reason == "abort" else ["/update_weights"], weight_dir=str(other_model))
        *streams, completion, turn, event = (future.result() for future in futures)
    assert (completion.choices[0].finish_reason, turn.stop_reason) == ("abort", "pause_turn")
    assert (event.type, event.response.incomplete_details.reason) == ("response.incomplete", reason)
    for route, events in zip(APIS, streams, strict=True):
        last = events[-2] if route == MESSAGES else events[-1].get("response", events[-1])
        if route == SGLANG:
            assert last["meta_info"]["finish_reason"] == {"type": "abort", "message": reason}
        else:
            assert last["interrupted"] == reason
        parts = events if "choices" in last else [last]
        tokens = [
            token
            for part in parts
            if route != CHAT or part["choices"][0]["token_ids"]
            for token in scored_tokens(route, part)
        ]
        fingerprint, whole = expected[route]
        assert (last.get("meta_info", last)["system_fingerprint"], tokens) == (
            fingerprint,
            whole[: len(tokens) or None],
        )


def test_aborting_ends_the_replies_that_are_named_with_what_they_have(live):
    batch = body_for(SGLANG, LONG, input_ids=[[5], [6]], rid=["x", "y"])
    calls = [
        lambda: live.post(SGLANG, **batch),
        lambda: live.post(TOKENS, **body_for(TOKENS, LONG, request_id="z")),
        lambda: live.post(TOKENS, **body_for(TOKENS, LONG)),
    ]
    with half_done(live, calls, choices=4) as (pair, named, other):
        assert live.post("/abort_request", rid="y")["aborted"] == 1
        assert live.post("/abort_requests", request_ids=["z", "unknown"])["aborted"] == 1
        (choice,) = named.result()["choices"]
        assert (choice["finish_reason"], 0 < len(choice["token_ids"]) < LONG) == ("abort", True)
    assert [each["meta_info"]["finish_reason"]["type"] for each in pair.result()] == ["length", "abort"]
    assert other.result()["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_aborted_before_it_has_begun_is_empty(live, stream):
    live.post("/pause_generation", mode="in_place")
    with ThreadPoolExecutor(len(APIS)) as threads:
        futures = [threads.submit(live.http.post, route, json=body_for(route, stream=stream)) for route in APIS]
        wait_until(lambda: live.http.get("/v1/loads").json()["loads"][0]["num_waiting_reqs"] == len(APIS))
        wait_until(lambda: live.post("/abort_request", abort_all=True) and all(future.done() for future in futures))
    for response in (future.result() for future in futures):
        assert (response.status_code, '"abort"' in response.text) == (200, True), response.text
        assert live.service.engine.fingerprint not in response.text
    assert live.http.get("/is_paused").json() == {"is_paused": True}


def test_an_update_outlives_its_client_and_holds_up_no_other_route(live, fresh, other_model, monkeypatch):
    engine, began, go_on = live.service.engine, threading.Event(), threading.Event()
    update = engine.update_weights
    monkeypatch.setattr(engine, "update_weights", lambda path: (began.set(), go_on.wait(60), update(path))[-1])
    with send_raw(live, "/update_weights_from_disk", {"model_path": str(other_model), "weight_version": "7"}):
        assert began.wait(60)
    live.post("/pause_generation")
    live.post("/continue_generation")
    old = live.post(SGLANG, **body_for(SGLANG))["meta_info"]
    assert old["weight_version"] == old["system_fingerprint"] != fresh.service.engine.fingerprint
    go_on.set()
    wait_until(lambda: live.http.get("/get_weight_version").json()["weight_version"] == "7")
    assert sample(live) == sample(fresh)
    assert live.post(SGLANG, **body_for(SGLANG))["meta_info"]["weight_version"] == "7"


def test_a_reply_of_an_adapter_names_the_version_of_its_base_weights(live, other_model, adapters):
    live.post(LOAD, lora_name="before", lora_path=adapters[0])
    live.post("/update_weights", weight_dir=str(other_model), weight_version="8")
    live.post(LOAD, lora_name="after", lora_path=adapters[1])
    for name in ("before", "after"):
        assert live.post(SGLANG, **body_for(SGLANG, lora_path=name))["meta_info"]["weight_version"] == "8"


def test_a_pause_that_waits_can_be_cut_short(live):
    with send_raw(live, TOKENS, body_for(TOKENS, 8000)) as reply:
        wait_until(lambda: live.metric("running"))
        with send_raw(live, "/pause?mode=wait", {}) as waiting:
            wait_until(lambda: live.service.engine.paused)
            live.post("/pause?mode=abort&clear_cache=true")
            assert reply_on(waiting).status == 200
        assert b'"finish_reason":"abort"' in reply_on(reply).read()
    assert live.metric("pages_used") == 0


def test_too_many_waiting_pauses_get_429_and_do_not_hold_up_resume(live, monkeypatch):
    waiting, resumed = [], threading.Event()
    with monkeypatch.context() as patch, ThreadPoolExecutor(WAITING_PAUSES) as threads:
        patch.setattr(live.service.engine, "pause", lambda mode: (waiting.append(mode), resumed.wait(60)))
        patch.setattr(live.service.engine, "resume", resumed.set)
        pauses = [threads.submit(live.post, "/pause?mode=wait") for _ in range(WAITING_PAUSES)]
        wait_until(lambda: len(waiting) == WAITING_PAUSES)
        assert refusal(live, "/pause?mode=wait")[0] == 429
        live.post("/resume")
    assert {pause.result()["status"] for pause in pauses} == {"paused"}


def test_the_server_says_what_it_is(live, server):
    assert live.http.get("/version").json() == {"server": "samebits", "version": __version__}
    modes = [
        each.http.get("/server_info").json()["vllm_config"]["model_config"]["logprobs_mode"] for each in (server, live)
    ]
    assert modes == ["raw_logprobs", "processed_logprobs"]


def test_a_handoff_never_mixes_weights_or_adapters(random_model, other_model, adapters, live, tmp_path, monkeypatch):
    flags = *FLAGS, "--store", tmp_path, "--logprobs-mode", "processed_logprobs"
    with (
        serve(random_model, *flags, "--role", "prefill") as prefill,
        serve(
            random_model, *flags, "--role", "decode", "--prefill-url", prefill.url, "--prefill-threshold", 64
        ) as decode,
    ):
        seeds = iter(range(10, 100))

        def handoff(model):
            body = body_for(TOKENS, token_ids=text(next(seeds), 300), model=model)
            reply, alone = decode.post(TOKENS, **body), live.post(TOKENS, **body)
            assert (reply["system_fingerprint"], reply["choices"]) == (alone["system_fingerprint"], alone["choices"])
            return reply["cache_report"]["handoff"]

        for server in (live, decode):
            server.post(LOAD, lora_name="a", lora_path=adapters[0])
        assert (handoff("base"), handoff("a")) == ("complete", "mismatch")
        for path, outcome in [(adapters[1], "mismatch"), (adapters[0], "complete")]:
            prefill.post(LOAD, lora_name="a", lora_path=path, load_inplace=True)
            assert handoff("a") == outcome
        computed = prefill.metric("computed_tokens_total")
        for server in (live, decode):
            server.post("/update_weights", weight_dir=str(other_model))
        assert (handoff("base"), handoff("a")) == ("mismatch", "mismatch")
        prefill.post("/pause")
        prefill.post("/update_weights", weight_dir=str(other_model))
        assert (handoff("base"), prefill.metric("computed_tokens_total")) == ("prefill_failed", computed)
        prefill.post("/resume")
        assert (handoff("base"), handoff("a")) == ("complete", "complete")

        engine = prefill.service.engine
        submit = engine.submit
        monkeypatch.setattr(engine, "submit", lambda *arguments: (engine.pause(), submit(*arguments))[-1])
        decode.http.timeout = 20
        assert handoff("base") == "prefill_failed"
        wait_until(lambda: prefill.http.get("/activity").text.count('"kind":"unavailable"') == 2)
