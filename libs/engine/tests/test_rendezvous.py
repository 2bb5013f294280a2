"""Where ranks listen and whom they wait for, under the variables that torchrun and other launchers set."""

import contextlib
import os
import shutil
import socket
from pathlib import Path

import pytest
from torch.distributed import TCPStore

import samebits_engine
from samebits_engine import RankError, follow_leader
from samebits_engine._distributed import handshake
from samebits_engine._distributed.background import in_background
from samebits_engine._distributed.rendezvous import Rendezvous
from waiting import wait_until


@pytest.fixture
def launch(monkeypatch):
    """Opens torchrun's store, and gives a function that sets the variables of one of two ranks."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)

    def set_variables(rank, **others):
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
        for name, value in (common | {"RANK": rank, "WORLD_SIZE": 2} | others).items():
            monkeypatch.setenv(name, str(value))
        return store

    return set_variables


def test_ranks_meet_without_local_world_size(launch):
    for rank in (1, 0):
        launch(rank, LOCAL_RANK=rank)
        assert Rendezvous.by_torchrun(1).addresses == ["127.0.0.1"]


def test_ranks_on_one_machine_listen_on_loopback_whatever_its_name_stands_for(launch, monkeypatch):
    launch(1, LOCAL_RANK=1, LOCAL_WORLD_SIZE=2)
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("10.0.0.1", 1))
    assert Rendezvous.by_torchrun(1).addresses == ["127.0.0.1"]


def test_a_rank_that_waits_for_the_leader_ends_with_its_torchrun(launch, tmp_path, monkeypatch):
    store = launch(1, TORCHELASTIC_RUN_ID="run")
    following = in_background(lambda: follow_leader(tmp_path))
    wait_until(lambda: store.check(["samebits/master"]))
    monkeypatch.setattr(os, "getppid", lambda: -1)
    with pytest.raises(RankError, match="the torchrun of rank 1 has died"):
        following.result(30)


def test_a_rank_may_outlive_a_shell_that_started_it(launch, monkeypatch):
    launch(1)
    rendezvous = Rendezvous.by_torchrun(1)
    monkeypatch.setattr(os, "getppid", lambda: -1)
    assert rendezvous.torchrun_failure() is None


@pytest.mark.parametrize(("restarts", "posted"), [(0, ""), (1, "rank 1: no model")])
def test_a_rank_that_will_be_restarted_leaves_no_failure_for_the_next_leader(launch, restarts, posted):
    launch(1, TORCHELASTIC_RESTART_COUNT=restarts, TORCHELASTIC_MAX_RESTARTS=1)
    rendezvous = Rendezvous.by_torchrun(1)
    with contextlib.suppress(ValueError), rendezvous.posting_failure():
        raise ValueError("no model")
    assert rendezvous.posted("failure/1") == posted


def test_a_leader_takes_all_failures_so_that_none_ends_the_next(tmp_path):
    leader = Rendezvous.at_file(str(tmp_path / "store"), 0, 3)
    for rank in (1, 2):
        leader.post(f"failure/{rank}", f"rank {rank}: no model")
    for cause in ("rank 1: no model", "ranks 1, 2 have not joined"):
        with pytest.raises(RankError, match=cause):
            handshake.admit(leader, [1, 2], 1, print, lambda: None, patience=0)


def test_only_modules_count_as_the_engine_s_code(tmp_path, monkeypatch):
    source, expected = Path(samebits_engine.__file__).parent, handshake._code()
    copy = shutil.copytree(source, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(handshake, "__file__", str(copy / "_distributed" / "handshake.py"))
    (copy / ".#_engine.py").symlink_to("an editor's lock")
    (copy / ".ipynb_checkpoints").mkdir()
    (copy / ".ipynb_checkpoints" / "_engine.py").write_text("OLD = True\n")
    assert handshake._code() == expected
    (copy / "_feature.py").write_text("NEW = True\n")
    assert handshake._code() != expected


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="only Linux has this scheduling policy")
def test_only_gloo_s_network_thread_becomes_a_batch_thread(tmp_path):
    def policies():
        new = set(Path("/proc/self/task").iterdir()) - before
        return [os.sched_getscheduler(int(each.name)) for each in new if name_of(each) == "gloo_tcp_loop"]

    def name_of(task):
        with contextlib.suppress(OSError):
            return (task / "comm").read_text().strip()

    before, own = set(Path("/proc/self/task").iterdir()), os.sched_getscheduler(0)
    group = Rendezvous.at_file(str(tmp_path / "ranks"), 0, 1).group("test", [0])
    assert (wait_until(policies), os.sched_getscheduler(0), group.size()) == ([os.SCHED_BATCH], own, 1)
