"""Every layout on several machines, and what networks and operators do to it. Run by `hatch run test:network`."""

import re
import shutil
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file

import samebits_engine
from adapters import write_adapter
from checkpoints import hybrid_model, write_checkpoint
from samebits_engine import Engine, EngineOptions
from served_machines import ENDLESS, POOLS, PROMPT, Cluster, bits, question
from servers import serve
from waiting import wait_until

TIMEOUT = 4
QUICK = ["--rank-timeout", TIMEOUT]
PIPELINE, TENSOR, CONTEXT = ["--pipeline-parallel", 2], ["--tensor-parallel", 2], ["--decode-context-parallel", 2]
SILENCE = "rank 1 has died or does not answer", "rank 0 has died or does not answer"
TRAINER = """
import sys, time
import torch.distributed as dist
from safetensors.torch import load_file
from samebits_engine import Engine, EngineOptions, follow_leader

old, new = sys.argv[1:]
dist.init_process_group("gloo")
pools = {"device": "cpu", "kv_tokens": 1024, "snapshots": 8, "max_running": 2}
for _ in range(2):
    if dist.get_rank():
        follow_leader(old)
    else:
        with Engine(old, EngineOptions(torchrun=True, tensor_parallel=2, rank_timeout=2, **pools)) as engine:
            began = time.monotonic()
            fingerprint = engine.update_weights(load_file(f"{new}/model.safetensors"))
            print(f"updated to {fingerprint} in {time.monotonic() - began} s", flush=True)
    dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def expected(hybrid):
    with serve(hybrid, *POOLS) as alone:
        return bits(alone.post("/v1/completions", **question(24)))


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("other"), hybrid_model(1))


@pytest.fixture
def cluster(hybrid, tmp_path):
    with Cluster(2, tmp_path, hybrid) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [(PIPELINE, 1), (CONTEXT, 1), ([*PIPELINE, *TENSOR], 2), ([*TENSOR, *CONTEXT], 2)],
    ids=["pipeline", "context", "pipeline and tensor", "tensor and context"],
)
def test_a_layout_has_the_same_bits_until_a_long_cut(cluster, hybrid, expected, tmp_path, layout, ranks):
    store = ["--store", tmp_path / "store"]
    cluster.start(*layout, *QUICK, *store, ranks=ranks, master="node0")
    cluster.ready()
    assert bits(cluster.ask(24).result()) == expected
    with serve(hybrid, *POOLS, *store) as alone:
        wait_until(lambda: len(list((tmp_path / "store").rglob("*"))) > len(PROMPT) // 16)
        assert bits(alone.post("/v1/completions", **question(24))) == expected
        alone.post("/v1/completions", **question(cache_salt="from one process"))

    cluster.round_trip = 0.01
    restored = cluster.ask(24, cache_salt="from one process").result()
    assert (bits(restored), restored["cache_report"]["reused"]["storage"]) == (expected, 592)
    reply = cluster.under_way(24)
    cluster.cut()
    time.sleep(0.9 * TIMEOUT)
    assert not reply.done()
    cluster.mend()
    assert bits(reply.result()) == expected

    reply = cluster.under_way(ENDLESS)
    cluster.cut()
    assert re.search(rf"rank [{ranks}-3] has died or does not answer", reply.result()["error"]["message"])
    cluster.fails("has died or does not answer")


def test_torchrun_restarts_the_ranks_after_a_cut_while_idle(cluster, expected):
    cluster.start(*TENSOR, *QUICK, "--threads", 2, options=["--max-restarts", 1])
    cluster.ready()
    cluster.cut()
    for job, cause in zip(cluster.jobs, SILENCE, strict=True):
        assert cause in job.expect("samebits: error: .*")
    cluster.mend()
    cluster.ready(times=2)
    assert bits(cluster.ask(24).result()) == expected


def test_torchrun_s_own_rendezvous_restarts_the_ranks_after_one_is_killed(cluster, expected):
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "node0", "--max-restarts", 1]
    for number, machine in enumerate(cluster.machines):
        with (machine.folder / "hosts").open("a") as hosts:  # This rendezvous needs the machine's name to resolve.
            hosts.write("10.0.0.2 node1\n")
        cluster.start(*PIPELINE, *QUICK, on=number, options=[*meeting, "--local-addr", machine.address])
    cluster.ready()
    cluster.ranks(1)[0].kill()
    cluster.ready(times=2)
    assert bits(cluster.ask(24).result()) == expected


def test_a_cut_between_two_followers_is_noticed(hybrid, tmp_path, expected):
    with Cluster(3, tmp_path, hybrid) as cluster:
        cluster.start("--pipeline-parallel", 3, *QUICK)
        cluster.ready()
        assert bits(cluster.ask(24).result()) == expected
        reply = cluster.under_way(ENDLESS)
        cluster.cut(1, 2)
        assert re.search("rank [12] reports that rank [12] has died", reply.result()["error"]["message"])
        cluster.fails("reports that rank")


def test_two_followers_that_never_reach_each_other_are_noticed(hybrid, tmp_path):
    with Cluster(3, tmp_path, hybrid) as cluster:
        cluster.cut(1, 2)
        cluster.start("--pipeline-parallel", 3, *QUICK)
        cluster.fails("rank 2: there is no connection from 10.0.0.3 to rank 1 at 10.0.0.2")


def test_a_cut_while_the_ranks_load(cluster):
    cluster.start(*TENSOR, *QUICK)
    cluster.jobs[0].expect("Rank 1 has joined")
    cluster.cut()
    cluster.fails(SILENCE[0], "rank 0 has")


def test_a_cut_before_the_ranks_have_met(cluster):
    cluster.start(*TENSOR, "--rank-timeout", 2)
    (leader,) = wait_until(lambda: cluster.ranks(0), 100)
    leader.suspend()
    cluster.jobs[1].expect("waits for rank 0")
    cluster.cut()
    leader.resume()
    cluster.fails("rank 1 has not joined in 20 s", "the torchrun of rank 0 has ended or is cut off")


def test_a_cut_during_shutdown(cluster):
    cluster.start(*PIPELINE, *QUICK)
    cluster.ready()
    cluster.ask().result()
    cluster.cut()
    cluster.jobs[0].process.terminate()
    cluster.fails("", SILENCE[1])
    assert f"did not all stop in good order: {SILENCE[0]}" in cluster.jobs[0].output


def test_a_machine_that_starts_late_is_waited_for_and_sigterm_to_the_first_drains_both(cluster, expected):
    cluster.start(*PIPELINE, *QUICK, on=0, GLOO_SOCKET_IFNAME="eth0")
    wait_until(cluster.machines[0].listening, 100)
    time.sleep(2 * TIMEOUT)
    cluster.start(*PIPELINE, *QUICK, on=1, GLOO_SOCKET_IFNAME="eth0")
    cluster.ready()
    cluster.round_trip = 0.02
    reply = cluster.under_way(24)
    cluster.jobs[0].process.terminate()
    assert bits(reply.result()) == expected
    (_, errors), second = cluster.ends()
    assert (errors, second) == ("", (0, ""))


def test_sigterm_to_every_machine_is_no_failure_though_the_first_gets_it_last(cluster, expected):
    cluster.start(*PIPELINE)
    cluster.ready()
    cluster.round_trip = 0.1
    reply = cluster.under_way(24)
    cluster.jobs[1].process.terminate()
    cluster.jobs[0].expect("Shutting down")
    cluster.jobs[0].process.terminate()
    assert bits(reply.result()) == expected
    assert [errors for _, errors in cluster.ends()] == ["", ""]


def test_a_trainer_sends_new_tensors_over_a_slow_link(cluster, hybrid, other_model):
    with Engine(hybrid, EngineOptions(device="cpu", kv_tokens=1024, snapshots=8, max_running=2)) as alone:
        expected = alone.update_weights(load_file(other_model / "model.safetensors"))
    cluster.machines[0].limit_rate(1_000_000)
    for number, machine in enumerate(cluster.machines):
        place = ["--nnodes", 2, "--node-rank", number, "--master-addr", "node0", "--no-python"]
        trainer = [sys.executable, "-c", TRAINER, hybrid, other_model]
        command = sys.executable, "-m", "torch.distributed.run", *place, *trainer
        cluster.jobs[number] = machine.start(*command, GLOO_SOCKET_IFNAME="eth0")
    fingerprint, seconds = cluster.jobs[0].expect(r"updated to (\S+) in (\S+) s")
    assert fingerprint == expected
    assert float(seconds) > 2
    assert cluster.ends() == [(0, "")] * 2


def test_a_machine_that_never_starts_ends_torchrun_s_own_wait(cluster):
    cluster.start(*PIPELINE, on=0, options=["--rdzv-conf", "timeout=2"])
    assert cluster.jobs[0].wait() == 1
    assert "1/2 clients joined" in cluster.jobs[0].output


@pytest.mark.parametrize("number", [0, 1])
def test_no_rank_outlives_a_torchrun_that_is_killed(cluster, number):
    cluster.start(*TENSOR, *QUICK)
    cluster.ready()
    cluster.jobs[number].process.kill()
    cluster.fails(f"the torchrun of rank {number} has died")


@pytest.mark.parametrize(
    ("interfaces", "cause"),
    [
        (["eth0", "ib0"], "GLOO_SOCKET_IFNAME names ib0, but the interfaces with an address are lo (127.0.0.1), eth0"),
        (["lo", "lo"], "there is no connection from 127.0.0.1 to rank 0 at 127.0.0.1"),
        (["eth0", "lo"], "there is no connection from 127.0.0.1 to rank 0 at 10.0.0.1"),
    ],
)
def test_a_wrong_interface_is_named_on_both_machines(cluster, interfaces, cause):
    for number, interface in enumerate(interfaces):
        cluster.start(*TENSOR, *QUICK, on=number, GLOO_SOCKET_IFNAME=interface)
    cluster.fails(cause)


def test_too_few_ranks(cluster):
    cluster.start(*TENSOR, *PIPELINE)
    cluster.fails("the parallel layout needs 4 ranks, but torchrun has 2")


def test_another_model(cluster, other_model):
    cluster.models[1] = other_model
    cluster.start(*PIPELINE)
    cluster.fails("the ranks differ in their weights")


def test_a_server_that_fails_once_its_engine_has_started(cluster, tmp_path):
    cluster.start(*PIPELINE, "--lora-modules", f"a={tmp_path / 'missing'}")
    cluster.fails("--lora-modules a: ")


@pytest.mark.parametrize("number", [0, 1])
def test_a_machine_that_lacks_the_model(cluster, number):
    cluster.models[number] = cluster.machines[number].folder / "missing"
    cluster.start(*PIPELINE)
    cluster.fails("missing", "missing" if number else "the torchrun of rank 0 has ended")


def test_another_version(cluster, tmp_path):
    package = shutil.copytree(Path(samebits_engine.__file__).parent, tmp_path / "later" / "samebits_engine")
    (package / "_feature.py").write_text("NEW = True\n")
    cluster.start(*PIPELINE, on=0)
    cluster.start(*PIPELINE, on=1, PYTHONPATH=f"{package.parent}:{':'.join(sys.path)}")
    cluster.fails("the ranks run different code")


def test_a_restore_and_an_adapter_may_outlast_the_timeout_on_a_slow_link(cluster, hybrid, tmp_path):
    flags = ["--store", tmp_path / "store", "--allow-weight-updates", "--max-lora-rank", 64]
    adapter = {"lora_name": "a", "lora_path": str(write_adapter(tmp_path / "adapter", hybrid_model(), r=64))}
    with serve(hybrid, *POOLS, *flags) as alone:
        alone.post("/v1/load_lora_adapter", **adapter)
        expected = [bits(alone.post("/v1/completions", **question(model=name))) for name in ("base", "a")]
    cluster.start(*PIPELINE, "--rank-timeout", 2, *flags)
    cluster.ready()
    cluster.machines[0].limit_rate(300_000)
    for route, body in [("/v1/completions", question()), ("/v1/load_lora_adapter", adapter)]:
        began = time.monotonic()
        assert "error" not in cluster.post(route, body).result()
        assert time.monotonic() - began > 2
    cluster.machines[0].limit_rate(100_000_000)
    assert [bits(cluster.ask(model=name).result()) for name in ("base", "a")] == expected
