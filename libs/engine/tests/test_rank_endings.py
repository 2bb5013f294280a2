"""A follower ends with an error whenever its leader does, or else its supervisor would not restart it."""

import contextlib
import pickle
import queue
import time

import pytest

from checkpoints import hybrid_model, write_checkpoint
from samebits_engine import CheckpointError, RankError
from samebits_engine._distributed import follower
from samebits_engine._distributed.messages import Leaving
from thread_ranks import thread_ranks

POOLS = {"device": "cpu", "threads": 1, "kv_tokens": 1024, "snapshots": 8, "max_running": 2, "pipeline_parallel": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_checkpoint(tmp_path_factory.mktemp("model"), hybrid_model(seed)) for seed in range(2)]


@pytest.fixture
def start(tmp_path, monkeypatch):
    with thread_ranks(tmp_path, monkeypatch, POOLS) as make:
        yield make


@pytest.fixture
def ending(monkeypatch):
    """Gives the follower's error, or None."""
    endings, follow = queue.Queue(), follower.follow

    def recorded(*arguments):
        try:
            endings.put(follow(*arguments))
        except RankError as error:
            endings.put(str(error))

    monkeypatch.setattr(follower, "follow", recorded)
    return lambda: endings.get(timeout=60)


def test_an_engine_that_is_closed(start, folders, ending):
    start(folders[0]).close()
    assert ending() is None


def test_an_engine_may_be_closed_from_the_callback_for_a_rank_that_leaves(start, folders, ending, monkeypatch):
    followers, run, closed = [], follower._Follower.run, queue.Queue()
    monkeypatch.setattr(follower._Follower, "run", lambda self: [followers.append(self), run(self)][1])
    engine = start(folders[0])
    engine.on_rank_leaving(lambda cause: [engine.close(), closed.put(cause)])
    followers[0]._leader.send(pickle.dumps(Leaving()))
    assert closed.get(timeout=20) == "rank 1 was told to stop"
    assert ending() is None


def test_ranks_with_different_weights(start, folders, ending):
    with pytest.raises(ValueError, match="differ in their weights") as refusal:
        start(*folders)
    assert ending() == f"rank 0: {refusal.value}"


def test_options_that_are_refused_after_loading(start, folders, ending):
    with pytest.raises(ValueError, match="max_model_len") as refusal:
        start(folders[0], max_model_len=10**6)
    assert ending() == f"rank 0: {refusal.value}"


def test_an_engine_that_stops_by_itself(start, folders, ending):
    with start(folders[0]) as engine:
        engine._core.stop(RuntimeError("no step succeeds"))
        assert ending() == "rank 0: the engine stopped: RuntimeError: no step succeeds"


def test_a_caller_that_fails(start, folders, ending):
    with pytest.raises(OSError, match="in use"), start(folders[0]):
        raise OSError("the port is in use")
    assert ending() == "rank 0: the port is in use"


def test_a_download_may_outlast_the_timeout_and_its_failure_reaches_the_leader(start, folders, monkeypatch):
    def download():
        time.sleep(3)
        raise CheckpointError("the hub has gone")

    def follow(rendezvous, _):
        with contextlib.suppress(CheckpointError):
            follower._Follower(rendezvous, download).run()

    monkeypatch.setattr(follower, "follow", follow)
    with pytest.raises(CheckpointError, match="rank 1: the hub has gone"):
        start(folders[0], rank_timeout=2)
