"""Servers on several ranks, started locally and by torchrun, on a tiny MoE with an overfitted MTP module."""

import contextlib
import re
import subprocess
import sys

import psutil
import pytest

from mtp_oracle import SIX, overfitted_checkpoint
from samebits_server._errors import CommandError
from servers import PATIENCE, Server, serve, serve_in_process, wait_until

POOLS = ["--device", "cpu", "--kv-tokens", "8192", "--snapshots", "16", "--max-running", "4"]
MTP = ["--speculate", "mtp", "--fixed-drafts"]

# torchrun's own store would listen on every interface. It shares one that is already open on its port.
TORCHRUN_ON_LOOPBACK = """
import socket, sys
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main(["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return overfitted_checkpoint(tmp_path_factory.getbasetemp())


@contextlib.contextmanager
def serve_by_torchrun(log, *flags):
    command = [sys.executable, "-c", TORCHRUN_ON_LOOPBACK, "--nproc-per-node=2", "-m", "samebits_server", "serve"]
    with log.open("w") as output:
        agent = subprocess.Popen([*command, "--port", "0", *map(str, flags)], stdout=output, stderr=output)

    def announced():
        assert agent.poll() is None, log.read_text()
        return re.search(r"Serving \S+ at (http://\S+)", log.read_text())

    try:
        with Server(wait_until(announced, PATIENCE)[1]) as server:
            server.process = agent
            yield server
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*psutil.Process(agent.pid).children(), agent]:
                process.kill()
        agent.wait()


def answer(server, **fields):
    reply = server.post(
        "/v1/completions", prompt=SIX[0].prompt, max_tokens=40, temperature=0, logprobs=1, ignore_eos=True, **fields
    )
    return reply["choices"], reply["system_fingerprint"], reply["cache_report"]


def drafts(server):
    return server.metric("draft_tokens_total"), server.metric("draft_tokens_accepted_total")


def test_a_pipeline_under_torchrun_hands_off_to_tensor_parallel_ranks(model, tmp_path):
    log, common = tmp_path / "log", [*POOLS, "--store", tmp_path / "store"]
    with serve(model, *POOLS, "--no-prefix-cache") as plain, serve(model, *POOLS, *MTP) as alone:
        expected, _ = answer(plain), answer(alone)
        verified, accepted = drafts(alone)
    assert 0 < accepted < verified

    with serve_by_torchrun(log, model, *common, *MTP, "--role", "prefill", "--pipeline-parallel", 2) as there:
        common += ["--role", "decode", "--prefill-url", there.url, "--prefill-threshold", 256]
        with serve(model, *common, *MTP, "--tensor-parallel", 2) as here:
            choices, fingerprint, report = answer(here)
            assert (report["handoff"], report["reused"]["storage"]) == ("complete", 976)
            assert (choices, fingerprint) == expected[:2]
            assert drafts(here) == (verified, accepted)
        with pytest.raises(CommandError, match="--speculate mtp"), serve(model, *common):
            pass

        ranks = psutil.Process(there.process.pid).children()
        there.process.terminate()
        assert psutil.wait_procs(ranks, timeout=25)[1] == []  # torchrun would kill them after 30 s.
    assert "samebits: error" not in log.read_text()


def test_a_server_whose_rank_dies_ends_its_requests_and_exits_with_1(model, tmp_path):
    log = tmp_path / "log"
    with serve_in_process(log, "--model", model, *POOLS, "--tensor-parallel", 2) as server:
        (rank,) = psutil.Process(server.process.pid).children()
        assert {each.laddr.ip for each in rank.net_connections()} == {"127.0.0.1"}
        body = {"prompt": [1, 2, 3], "max_tokens": 8000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.iter_lines()
            next(lines)
            rank.kill()
            assert "rank 1 has died or does not answer" in "".join(lines)
        assert server.process.wait(60) == 1
    assert "samebits: error: the engine stopped: RankError: rank 1 has died" in log.read_text()


def test_no_rank_outlives_a_leader_that_is_killed(model, tmp_path):
    with serve_in_process(tmp_path / "log", "--model", model, *POOLS, "--pipeline-parallel", 2) as server:
        (rank,) = psutil.Process(server.process.pid).children()
        server.process.kill()
        wait_until(lambda: has_ended(rank))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
