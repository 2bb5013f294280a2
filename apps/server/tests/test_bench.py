"""`samebits bench`, and the client that it shares with `samebits verify`. No test here depends on a speed."""

import json
import shlex
import socket

import pytest

from samebits_server.cli import main
from servers import serve
from toy_server import toy_server


@pytest.fixture
def bench(capfd):
    def run(url, *flags):
        status = main(["bench", url, "--json", "--repeats", "1", *flags])
        return status, json.loads(capfd.readouterr().out)

    return run


def test_prefill_and_decode_are_measured_on_uncached_prompts(server, bench):
    before = [server.metric(name) for name in ("prompt_tokens_total", "reused_tokens_total")]
    status, result = bench(server.url, "--only", "prefill", "decode", "long", "--long-tokens", "300")
    assert (status, result["refused"]) == (0, {})
    assert list(result["figures"]) == [
        "Prefill of 512 tokens (tokens/s)",
        "Prefill of 2,048 tokens (tokens/s)",
        "Decode at 100 tokens (tokens/s)",
        "Decode, 8 at once (tokens/s)",
        "Prefill of 300 tokens (tokens/s)",
        "Decode at 300 tokens (tokens/s)",
    ]
    assert all(value > 0 for value in result["figures"].values())
    assert server.metric("prompt_tokens_total") - before[0] == 64 + 512 + 2048 + 9 * 100 + 300
    assert server.metric("reused_tokens_total") == before[1]


def test_inter_token_latency_is_measured_during_a_prefill(server, bench):
    status, result = bench(server.url, "--only", "pace")
    assert status == 0
    assert list(result["figures"]) == [
        "Gap between tokens beside a 4,096-token prefill, p99 (ms)",
        "That prefill (tokens/s)",
    ]


def test_the_replay_restarts_once_and_counts_its_prompts(bench, tmp_path):
    restarts = tmp_path / "restarts"
    with toy_server() as toy:
        status, result = bench(toy.url, "--only", "replay", "--restart", f"echo x >> {shlex.quote(str(restarts))}")
    chats = [body["messages"] for body in toy.bodies if "messages" in body]
    assert (status, len(chats), restarts.read_text()) == (0, 48, "x\n")
    words = sum(len(message["content"].split()) for messages in chats for message in messages)
    assert result["figures"]["Its prompts, in all (tokens)"] == words
    assert result["figures"]["Agent replay with a restart (s)"] > 0


def test_a_refused_workload_is_named_and_the_others_are_kept(server, capfd):
    assert main(["bench", server.url, "--repeats", "1", "--only", "long", "prefill", "--long-tokens", "40000"]) == 1
    *figures, refusal = capfd.readouterr().out.splitlines()
    assert [line[:60].strip() for line in figures] == [f"Prefill of {n} tokens (tokens/s)" for n in ("512", "2,048")]
    assert refusal.startswith("long was not measured: /v1/completions answered 400")
    assert "prompt is too long" in refusal


@pytest.mark.parametrize(
    ("workload", "quirk", "cause"),
    [
        ("decode", "stops early", "gave 5 tokens instead of 96"),
        ("decode", "serial", "did not stream its answers side by side"),
        ("replay", "no usage", "reports no usage"),
    ],
)
def test_a_workload_that_cannot_be_measured_reports_no_figure(bench, workload, quirk, cause):
    with toy_server(quirk) as toy:
        status, result = bench(toy.url, "--only", workload)
    assert (status, result["figures"]) == (1, {})
    assert cause in result["refused"][workload]


def test_a_failed_restart_ends_the_run_and_keeps_the_figures_before_it(capfd):
    with toy_server() as toy:
        assert main(["bench", toy.url, "--only", "prefill", "replay", "--restart", "exit 3"]) == 1
    printed = capfd.readouterr()
    assert "Prefill of 512 tokens" in printed.out
    assert "the restart command ended with status 3" in printed.err


@pytest.mark.parametrize("flag", ["--repeats=0", "--long-tokens=-1", "--only=all"])
def test_a_bad_flag_is_named(flag, capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "unused", flag])
    assert f"argument {flag.partition('=')[0]}" in capfd.readouterr().err


@pytest.mark.parametrize("command", ["bench", "verify"])
def test_a_bad_address_is_an_error_that_names_its_cause(command, capfd):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        for url, cause in {
            address: "is not a URL such as",
            f"http://{address}x": "is not a URL such as",
            f"http://{address}": "/v1/models could not be reached",
        }.items():
            assert main([command, url]) == 1
            assert cause in capfd.readouterr().err


def test_a_non_ascii_api_key_is_sent_in_the_encoding_that_the_server_reads(random_model, capfd, monkeypatch):
    with serve(random_model, "--api-key", "sésame") as server:
        flags = ["bench", server.url, "--only", "prefill", "--repeats", "1"]
        assert main([*flags, "--api-key", "wrong"]) == 1
        assert "/v1/models answered 401" in capfd.readouterr().err
        monkeypatch.setenv("SAMEBITS_API_KEY", "sésame\n")
        assert main(flags) == 0
