"""Prefixes that outlive the device pool and the process, over HTTP, on a tiny hybrid with random weights.

Every answer's log-probabilities are compared bit for bit with those of a server that has no cache.
"""

import contextlib
import fcntl
import os
import re
import resource
import signal
import subprocess

import pytest

from checkpoints import hybrid_model, write_checkpoint
from redis_servers import Redis, cluster
from servers import SERVE, serve, serve_in_process
from stepping import text
from tier_checks import account, assert_nothing_leaked, cold_server, same_bits

PROMPT = text(1, 600)
RESTORED = {"device": 0, "host": 0, "storage": 592}


@pytest.fixture(scope="module")
def ask(hybrid):
    with cold_server(hybrid) as cold:
        yield lambda server, prompt=PROMPT, **fields: same_bits(cold, server, prompt, **fields)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def start(hybrid, store, caplog):
    caplog.set_level("INFO")

    @contextlib.contextmanager
    def started(*flags, model=hybrid):
        with serve(model, "--store", store, *flags) as server:
            yield server
            assert_nothing_leaked(server)

    return started


def blocks_by_size(store):
    """Pages first, then snapshots."""
    return sorted(store.glob("*.block"), key=lambda file: file.stat().st_size)


def test_each_tier_in_turn_and_all_three_at_once(start, ask):
    with start("--host-cache", "16M", "--kv-tokens", 640) as server:
        assert ask(server)["prefetch"] == "cold"
        assert account(ask(server)) == (592, 0, 0)
        ask(server, text(2, 630))
        assert account(ask(server)) == (0, 592, 0)
        assert server.post("/flush_cache") == {"status": "flushed"}
        assert account(ask(server, PROMPT[:300])) == (0, 0, 0)
        server.post("/flush_cache")
        assert account(ask(server, PROMPT[:300])) == (0, 0, 288)
        ask(server, text(3, 470))
        assert account(ask(server)) == (160, 128, 304)
        assert server.metric("reused_tokens_total", tier="storage") == 592
        assert server.metric("prefetches_total", outcome="hit") == 2


def test_a_chat_goes_on_after_a_restart(start, hybrid):
    chat = [{"role": "system", "content": "Be exact. " * 50}, {"role": "user", "content": "Why?"}]
    later = [*chat, {"role": "assistant", "content": "Because."}, {"role": "user", "content": "And?"}]
    fields = {"max_tokens": 8, "temperature": 0, "logprobs": True}
    with start() as server:
        fork = server.post("/tokenize", messages=chat)["fork"]
        server.post("/v1/chat/completions", messages=chat, **fields)
    with start() as server, cold_server(hybrid) as cold:
        warm, expected = (each.post("/v1/chat/completions", messages=later, **fields) for each in (server, cold))
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == warm["cache_report"]["reused"]["storage"]
    assert warm["cache_report"]["reused"]["storage"] > fork - 16 > 500
    assert warm["choices"] == expected["choices"]


def test_sigterm_finishes_the_writes(start, hybrid, ask, store, tmp_path):
    flags = "--model", hybrid, "--store", store, "--write-policy", "back", "--kv-tokens", 4096
    with serve_in_process(tmp_path / "log", *flags) as server:
        ask(server)
        assert not blocks_by_size(store)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    with start() as server:
        assert ask(server)["reused"] == RESTORED


def test_sigterm_after_an_outage_writes_what_is_held_and_during_one_reports_the_loss(start, hybrid, ask, tmp_path):
    logs = tmp_path / "survivor", tmp_path / "loser"
    with Redis(tmp_path / "redis", password="hunter2") as redis, contextlib.ExitStack() as stack:
        flags = "--model", hybrid, "--store", redis.url, "--store-size", "64M", "--kv-tokens", 4096, "--threads", 1
        redis.kill()
        survivor, loser = (stack.enter_context(serve_in_process(log, *flags)) for log in logs)
        ask(survivor, max_tokens=1)
        ask(loser, max_tokens=1)
        loser.process.send_signal(signal.SIGTERM)
        assert loser.process.wait(60) == 1
        redis.start()
        survivor.process.send_signal(signal.SIGTERM)
        assert survivor.process.wait(60) == 0
        with start("--store", redis.url) as server:
            assert ask(server)["reused"] == RESTORED
    last_line = logs[1].read_text().splitlines()[-1]
    assert last_line.startswith(f"samebits: error: 38 blocks were lost at shutdown: redis://127.0.0.1:{redis.port}: ")
    assert "hunter2" not in logs[1].read_text()


@pytest.mark.parametrize("victim", [0, -1], ids=["page", "snapshot"])
@pytest.mark.parametrize("damage", ["flip", "truncate"])
def test_a_damaged_file_is_named_and_mended(start, ask, store, caplog, victim, damage):
    with start() as server:
        ask(server, max_tokens=1)
        server.post("/flush_cache")
        file = blocks_by_size(store)[victim]
        data = file.read_bytes()
        file.write_bytes(data[:-9] + bytes([data[-9] ^ 16]) + data[-8:] if damage == "flip" else data[:5000])
        report = ask(server)
        assert (report["prefetch"], report["recomputed"]["corrupt"]) == ("corrupt", 592)
        assert server.metric("prefetches_total", outcome="corrupt") == 1
        assert server.metric("prefilled_twice_tokens_total", cause="restore") == 592
        assert re.search(f"ended with corrupt .* {file.stem}", caplog.text)
        server.post("/flush_cache")
        assert ask(server)["reused"] == RESTORED


def test_kv_without_its_snapshot(start, ask, store):
    with start() as server:
        ask(server, max_tokens=1)
        server.post("/flush_cache")
        blocks_by_size(store)[-1].unlink()
        report = ask(server)
        assert (report["prefetch"], report["recomputed"]["no_snapshot"]) == ("no_snapshot", 592)


@pytest.mark.parametrize("other", ["salt", "weights"])
def test_foreign_data_is_not_found_and_is_refused_under_our_names(start, ask, hybrid, store, tmp_path, other):
    model = write_checkpoint(tmp_path / "tuned", hybrid_model(seed=1)) if other == "weights" else hybrid
    with start(model=model) as server:
        server.post("/v1/completions", prompt=PROMPT, max_tokens=1, cache_salt="theirs" if other == "salt" else "")
    theirs = blocks_by_size(store)
    with start() as server:
        assert ask(server, max_tokens=1)["prefetch"] == "cold"
        server.post("/flush_cache")
        ours = [file for file in blocks_by_size(store) if file not in theirs]
        for source, target in zip(theirs, ours, strict=True):
            target.write_bytes(source.read_bytes())
        report = ask(server)
        assert (report["prefetch"], account(report)) == ("corrupt", (0, 0, 0))


def test_a_full_disk_and_then_kill_9_during_a_write(start, hybrid, ask, store, tmp_path):
    """One process serves for both, since a start takes seconds. A limit on the size of files stands for the disk."""
    log, incoming = tmp_path / "log", store / "samebits.incoming"
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # Under the limit it would leave cut .pyc files for others.
    with serve_in_process(log, "--model", hybrid, "--store", store, "--kv-tokens", 65536, env=env) as server:
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (8000, limits[1]))
        ask(server)
        assert server.post("/flush_cache")["writes_lost"] == "store_full"
        assert ask(server)["prefetch"] == "store_full"
        assert server.metric("store_writes_total", outcome="store_full") >= 38
        assert "Blocks were not stored, for the reason store_full" in log.read_text()
        assert_nothing_leaked(server)
        assert [file.name for file in store.iterdir()] == ["samebits.usage"]
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        ask(server)
        server.post("/flush_cache")

        interrupted = kill_during_a_write(server, incoming)
    with start() as server:
        assert ask(server)["reused"] == RESTORED
        assert ask(server, interrupted)["prefetch"] in ("cold", "no_snapshot")
        server.post("/flush_cache")
        assert not incoming.exists()
        assert account(ask(server, interrupted)) == (0, 0, 1984)


def kill_during_a_write(server, incoming):
    """Returns the prompt whose write was cut short. The server is stopped first, to see that it is in a write."""
    for seed in range(2, 90):
        prompt = text(seed, 2000)
        with server.http.stream("POST", "/v1/completions", json={"prompt": prompt, "stream": True, "max_tokens": 1}):
            for _ in range(200_000):
                if incoming.exists():
                    server.process.send_signal(signal.SIGSTOP)
                    os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)
                    if incoming.exists():
                        server.process.kill()
                        return prompt
                    server.process.send_signal(signal.SIGCONT)
        server.post("/flush_cache")
    raise AssertionError("no write was caught")


def test_redis_stopped_frozen_and_restarted(start, ask, tmp_path, caplog):
    with (
        Redis(tmp_path / "redis", password="hunter2") as redis,
        start("--store", redis.url, "--prefetch-timeout", 1, "--write-timeout", 1) as server,
    ):
        ask(server)
        server.post("/flush_cache")
        redis.stop()
        assert ask(server)["prefetch"] == "store_down"
        assert_nothing_leaked(server)
        assert server.metric("store_writes_total", outcome="write_failed") > 0

        redis.start()
        assert ask(server)["reused"] == RESTORED
        server.post("/flush_cache")

        with redis.frozen():
            assert ask(server)["prefetch"] == "timeout"
            assert ask(server, text(2, 600))["prefetch"] == "store_down"
            assert server.post("/flush_cache") == {"status": "flushed", "writes_lost": "timeout"}
        assert_nothing_leaked(server)
        assert [ask(server, prompt)["reused"] for prompt in (PROMPT, text(2, 600))] == [RESTORED, RESTORED]
        assert "hunter2" not in caplog.text + server.http.get("/metrics").text
        assert f"redis://127.0.0.1:{redis.port} did not answer" in caplog.text


def test_two_servers_share_a_cluster(start, ask, tmp_path):
    with cluster(tmp_path) as nodes, start("--store", nodes[0].url) as first, start("--store", nodes[1].url) as second:
        ask(first)
        first.post("/flush_cache")
        assert ask(second)["reused"] == RESTORED


@pytest.mark.parametrize("policy", ["through", "back"])
def test_budgets_hold_under_ten_times_their_size(start, ask, store, policy):
    host, disk, peaks = 2**19, 2**20, []
    with start("--host-cache", "512K", "--store-size", "1M", "--kv-tokens", 640, "--write-policy", policy) as server:
        for seed in range(2, 42):
            server.post("/v1/completions", prompt=text(seed, 600), max_tokens=1)
            with (store / "samebits.usage").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                on_disk = sum(file.stat().st_blocks * 512 for file in store.glob("*.block"))
            peaks.append((server.metric("host_cache_used_bytes"), on_disk))
        assert server.metric("store_written_bytes_total") > 10 * disk
        assert 0.9 * host < max(used for used, _ in peaks) <= host
        assert 0.9 * disk < max(used for _, used in peaks) <= disk
        server.post("/flush_cache")
        assert ask(server, text(41, 600))["reused"] == RESTORED
        assert ask(server, text(2, 600))["prefetch"] == "cold"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host-cache", "lots"], "'lots' is not a size such as 512M or 4G"),
        (["--prefetch-timeout", "nan"], "'nan' is not a positive number"),
        (["--role", "prefill"], "--role prefill needs a --store"),
        (["--role", "decode", "--store", "folder"], "--role decode and --prefill-url need each other"),
    ],
)
def test_flags_that_cannot_work_are_refused_at_once(flags, message, tmp_path):
    result = subprocess.run([*SERVE, *flags], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
