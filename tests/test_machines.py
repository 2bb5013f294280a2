"""The command for several machines, in network namespaces. `network_faults.py` has the faults that take longer."""

import time

import pytest

from served_machines import ENDLESS, POOLS, Cluster, bits, question
from servers import serve

pytestmark = pytest.mark.slow

TIMEOUT = 4


def test_two_machines_give_the_same_bits_through_delay_and_a_short_cut_and_stop_at_a_long_one(hybrid, tmp_path):
    store = ["--store", tmp_path / "store"]
    with Cluster(2, tmp_path, hybrid) as cluster:
        with serve(hybrid, *POOLS, *store) as alone:
            expected = bits(alone.post("/v1/completions", **question(12)))
        cluster.start("--tensor-parallel", 2, "--rank-timeout", TIMEOUT, *store, master="node0")
        cluster.ready()
        first, second = (machine.listening() for machine in cluster.machines)
        assert {address for address, port in first if port not in ("8000", "29500")} == {"10.0.0.1"}
        assert {address for address, _ in second} == {"10.0.0.2"}

        cluster.round_trip = 0.004
        reply = cluster.under_way(12)
        cluster.cut()
        time.sleep(TIMEOUT / 2)
        assert not reply.done()
        cluster.mend()
        assert bits(reply.result()) == expected
        assert reply.result()["cache_report"]["reused"]["storage"] == 592

        reply = cluster.under_way(ENDLESS)
        cluster.cut()
        assert "rank 1 has died or does not answer" in reply.result()["error"]["message"]
        cluster.fails("rank 1 has died or does not answer", "rank 0 has died or does not answer")


def test_a_pipeline_is_restarted_by_torchrun_and_drains_when_the_other_machine_is_told_to_stop(hybrid, tmp_path):
    flags = "--pipeline-parallel", 2, "--no-prefix-cache"
    with Cluster(2, tmp_path, hybrid) as cluster:
        with serve(hybrid, *POOLS) as alone:
            expected = bits(alone.post("/v1/completions", **question(40)))
        cluster.start(*flags, on=0, options=["--max-restarts", 1])
        cluster.start(*flags, on=1)
        cluster.ready()
        cluster.jobs[1].process.kill()
        assert "the torchrun of rank 1 has died" in cluster.jobs[0].expect("samebits: error: .*")

        cluster.start(*flags, on=1)  # It counts no restart, and the first machine counts one.
        cluster.ready(times=2)
        cluster.round_trip = 0.02
        reply = cluster.under_way(40)
        cluster.jobs[1].process.terminate()
        assert bits(reply.result()) == expected
        cluster.fails("rank 1 was told to stop")
