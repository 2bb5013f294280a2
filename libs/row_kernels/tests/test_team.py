import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from samebits_row_kernels import Graph, Team, Weight, embed, linear, rms_norm
from tensors import ints, normal, same_bits


def test_a_graph_runs_only_when_replayed_and_reads_its_tensors_afresh():
    x, weight, out = normal(9, 64), Weight.pack(normal(64, 64)), torch.zeros(9, 64)
    with Team(2) as team:
        graph = Graph(team)
        rms_norm(linear(linear(x, weight, on=graph), weight, on=graph), torch.ones(64), 1e-6, out=out, on=graph)
        assert not out.any()
        for seed in range(3):
            x.copy_(normal(9, 64, seed=seed))
            graph.replay()
            assert same_bits(out, rms_norm(linear(linear(x, weight), weight), torch.ones(64), 1e-6))


def test_a_graph_calls_python_between_its_kernels():
    x, weight, between, out = normal(2, 64), Weight.pack(normal(64, 64)), torch.zeros(2, 64), torch.zeros(2, 64)
    with Team(2) as team:
        graph = Graph(team)
        linear(x, weight, out=between, on=graph)
        graph.call(between.neg_)
        linear(between, weight, out=out, on=graph)
        for _ in range(2):
            graph.replay()
            assert same_bits(out, linear(-linear(x, weight), weight))


def test_a_graph_stops_at_a_bad_index_and_can_run_again():
    tokens, weight, out = ints([70]), Weight.pack(normal(64, 64)), torch.zeros(1, 64)
    with Team(2) as team:
        graph = Graph(team)
        linear(embed(tokens, weight, on=graph), weight, out=out, on=graph)
        with pytest.raises(IndexError, match="embed"):
            graph.replay()
        assert not out.any()
        tokens[0] = 3
        graph.replay()
    assert same_bits(out, linear(embed(tokens, weight), weight))


def test_callers_on_several_threads_may_share_a_team_even_a_closed_one():
    weight, inputs = Weight.pack(normal(200, 64)), [normal(1 + i % 40, 64, seed=i) for i in range(200)]
    with Team(3) as team, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: linear(x, weight, on=team), inputs))
    assert all(same_bits(got, linear(x, weight, on=team)) for got, x in zip(results, inputs, strict=True))


def test_flush_to_zero_on_the_calling_thread_changes_no_result():
    x, scale = torch.ones(1, 16), torch.full((16,), 1e-40)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor has no such mode")
    try:
        with Team(1) as team:
            got = rms_norm(x, scale, 0, on=team)
    finally:
        torch.set_flush_denormal(False)
    assert same_bits(got[0], scale)


def test_a_team_needs_a_thread():
    with pytest.raises(ValueError, match="not 0"):
        Team(0)


@pytest.mark.slow
def test_open_teams_stop_before_python_ends_their_threads_but_not_in_a_forked_child():
    script = """
import atexit, os, signal, sys, threading
atexit.register(lambda: print(threading.active_count(), flush=True))  # The first to be registered runs last.
import torch
from samebits_row_kernels import Team, rms_norm

rms_norm(torch.ones(1, 16), torch.ones(16), 0)
team = Team(4)
team._lock.acquire()  # As when another thread is running a kernel.
if os.fork() == 0:
    signal.alarm(30)
    sys.exit(3)
team._lock.release()
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "3", "1"]
