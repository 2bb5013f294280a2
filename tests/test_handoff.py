"""Prefill and decode servers over one store, on a tiny hybrid with random weights, against a server with no cache."""

import contextlib
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from checkpoints import hybrid_model, write_checkpoint
from samebits_server._errors import CommandError
from servers import serve, serve_in_process, wait_until
from stepping import text
from tier_checks import account, assert_nothing_leaked, cold_server, same_bits

PROMPT = text(1, 1100)


@pytest.fixture(scope="module")
def cold(hybrid):
    with cold_server(hybrid) as server:
        yield server


@pytest.fixture
def start(hybrid, tmp_path, caplog):
    """Starts a decode server if it is given prefill servers' URLs, and otherwise a prefill server."""
    caplog.set_level("INFO")

    @contextlib.contextmanager
    def checked(model, flags):
        with serve(model, "--store", tmp_path / "store", *flags) as server:
            if "--api-key" in flags:
                server.http.headers["x-api-key"] = flags[flags.index("--api-key") + 1]
            yield server
            assert_nothing_leaked(server)

    def started(*urls, flags=(), model=hybrid):
        role = ["--role", "decode", *(part for url in urls for part in ("--prefill-url", url))]
        return stack.enter_context(checked(model, [*(role if urls else ["--role", "prefill"]), *flags]))

    with contextlib.ExitStack() as stack:
        yield started


@pytest.fixture
def closed_url():
    """A port that is bound, so that nothing else takes it, but is not listening."""
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{ours.getsockname()[1]}"


def test_a_long_prompt_is_handed_off_and_a_short_one_is_prefilled_locally(start, cold, caplog):
    prefill = start(flags=["--api-key", "sesame"])
    decode = start(prefill.url, flags=["--api-key", "sesame"])
    report = same_bits(cold, decode, PROMPT)
    assert (account(report), report["handoff"]) == ((0, 0, 1088), "complete")
    assert (prefill.metric("computed_tokens_total"), decode.metric("computed_tokens_total")) == (1089, 12 + 5)
    assert "prefetch hit, handoff complete" in caplog.text
    wait_until(lambda: "stored up to 1088" in caplog.text)

    for prompt in (text(2, 1023), PROMPT + text(3, 500)):
        assert same_bits(cold, decode, prompt)["handoff"] == "below_threshold"
    assert prefill.metric("computed_tokens_total") == 1089
    assert (decode.metric("handoffs_total"), decode.metric("local_prefills_total")) == (1, 2)
    assert decode.metric("prefilled_twice_tokens_total") == 0
    assert "handoff" not in same_bits(cold, prefill, PROMPT)


def test_a_chat_is_handed_off_up_to_its_fork_and_its_next_turn_only_for_the_new_part(start, cold):
    prefill = start()
    decode = start(prefill.url)
    chat = [{"role": "user", "content": "Count the rivers. " * 70}]
    later = [*chat, {"role": "assistant", "content": "Many."}, {"role": "user", "content": "And the lakes? " * 80}]
    for messages in (chat, later):
        body = {"messages": messages, "max_tokens": 5, "temperature": 0, "logprobs": True}
        reply, fork = decode.post("/v1/chat/completions", **body), decode.post("/tokenize", **body)["fork"]
        assert (sum(account(reply["cache_report"])), reply["cache_report"]["handoff"]) == (fork - fork % 16, "complete")
        assert reply["choices"] == cold.post("/v1/chat/completions", **body)["choices"]
    assert prefill.metric("computed_tokens_total") == fork - fork % 16 + 2


def test_several_prefill_and_decode_servers_share_a_store(start, cold, closed_url):
    prefills = [start(), start()]
    decodes = [start(closed_url, *(each.url for each in prefills)) for _ in range(2)]
    prompts = [text(seed, 1100) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        reports = list(pool.map(lambda prompt: same_bits(cold, decodes[0], prompt), prompts))
    assert [report["handoff"] for report in reports] == ["complete"] * 6
    assert all(each.metric("computed_tokens_total") for each in prefills)
    report = same_bits(cold, decodes[1], prompts[0])
    assert (account(report), report["handoff"]) == ((0, 0, 1088), "below_threshold")


@pytest.mark.parametrize("part", ["weights", "template", "render options", "arithmetic"])
def test_a_mismatch_is_refused_at_connection_by_name(start, hybrid, tmp_path, part):
    model = write_checkpoint(tmp_path / "tuned", hybrid_model(seed=1)) if part == "weights" else hybrid
    (template := tmp_path / "other.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    flags = {"template": ["--template", template], "render options": ["--inline-system", "hoist"]}
    flags["arithmetic"] = ["--quantize", "int8"]
    prefill = start(model=model, flags=flags.get(part, []))
    with pytest.raises(CommandError, match=rf"servers differ in {part} \(decode [^,]+, prefill [^,]+\)$"):
        start(prefill.url)


def test_a_pair_may_differ_in_served_names_and_context_length(start, cold, caplog):
    prefill = start(flags=["--served-model-name", "prefiller", "--max-model-len", 1200])
    decode = start(prefill.url, flags=["--served-model-name", "public"])
    assert same_bits(cold, decode, PROMPT)["handoff"] == "complete"
    assert same_bits(cold, decode, text(2, 1300))["handoff"] == "prefill_failed"
    # The prefill server is sent the prompt up to its last grid point, 1296, and one token more.
    assert 'answered 400: "prompt is too long: 1297 tokens > 1199 maximum' in caplog.text


def test_a_mismatch_late_in_a_value_is_shown(start):
    prefill = start(flags=["--date", "2030-01-01"])
    with pytest.raises(CommandError, match=r"render options \(decode .*date=2030-01-02, prefill .*date=2030-01-01\)"):
        start(prefill.url, flags=["--date", "2030-01-02"])


def test_an_unusable_prefill_url_is_refused_at_start_up(start, cold):
    with pytest.raises(CommandError, match="start it with --role prefill"):
        start(cold.url)
    with pytest.raises(CommandError, match="give both the same --api-key"):
        start(start(flags=["--api-key", "sesame"]).url)
    for address in ("127.0.0.1:8001", "http://127.0.0.1:99999"):
        with pytest.raises(CommandError, match="--prefill-url is not a URL"):
            start(address)


def test_the_identity_is_checked_again_on_every_handoff(start, cold, caplog, monkeypatch):
    """As if the prefill server had been replaced since the decode server connected."""
    prefill = start()
    identity = prefill.http.get("/handoff").json()["identity"]
    monkeypatch.setattr("samebits_server._serve.loading.identity_of", lambda service, *request: identity)
    decode = start(prefill.url)
    assert prefill.http.post("/handoff", json={"identity": identity, "token_ids": "abc"}).status_code == 400
    identity |= {"weights": "older"} | {f"part {number}": "x" * 80 for number in range(12)} | {"last part": "newer"}
    assert same_bits(cold, decode, PROMPT)["handoff"] == "mismatch"
    assert "A handoff ended with mismatch" in caplog.text
    assert "differ in weights (decode older" in caplog.text
    assert "last part (decode newer, prefill None)" in caplog.text
    assert prefill.metric("computed_tokens_total") == 0


def test_the_decode_server_prefills_locally_if_the_prefill_server_is_down(start, cold, closed_url, caplog):
    decode = start(closed_url)
    assert "cannot be reached" in caplog.text
    assert same_bits(cold, decode, PROMPT)["handoff"] == "prefill_failed"
    assert decode.metric("local_prefills_total", reason="prefill_failed") == 1


def test_a_prefill_that_cannot_be_stored_is_reported_as_not_stored(start, cold):
    decode = start(start(flags=["--store-size", "16K"]).url)
    report = same_bits(cold, decode, PROMPT)
    assert (report["handoff"], report["recomputed"]["handoff"]) == ("not_stored", 1088)
    assert decode.metric("prefilled_twice_tokens_total", cause="handoff") == 1088


def test_a_client_that_disconnects_cancels_the_prefill(start):
    prefill = start(flags=["--chunk-tokens", 16])
    decode = start(prefill.url)
    with decode.http.stream("POST", "/v1/completions", json={"prompt": text(2, 30000), "stream": True}):
        wait_until(lambda: prefill.metric("running"))
    wait_until(lambda: prefill.metric("finished_choices_total", reason="cancelled"))
    assert prefill.metric("requests_total", outcome="cancelled") == 1
    assert prefill.metric("computed_tokens_total") < 29000


def test_a_prefill_server_frozen_and_then_killed_in_mid_request(start, cold, hybrid, tmp_path, caplog):
    flags = "--model", hybrid, "--role", "prefill", "--store", tmp_path / "store", "--chunk-tokens", 16
    with serve_in_process(tmp_path / "log", *flags, "--kv-tokens", 16384) as prefill, ThreadPoolExecutor(1) as pool:
        impatient, decode = start(prefill.url, flags=["--prefill-timeout", 1]), start(prefill.url)
        prefill.process.send_signal(signal.SIGSTOP)
        assert [same_bits(cold, impatient, text(seed, 1100))["handoff"] for seed in (2, 3)] == ["timeout"] * 2
        prefill.process.send_signal(signal.SIGCONT)

        answer = pool.submit(same_bits, cold, decode, text(4, 4000))
        wait_until(lambda: prefill.metric("pages_used") >= 250)
        prefill.process.kill()
        assert answer.result()["handoff"] == "prefill_failed"
        assert "A handoff ended with prefill_failed" in caplog.text
        assert decode.metric("handoffs_total") == 0
