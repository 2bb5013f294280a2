"""Each parallel layout on two ranks, as real processes, on a tiny MoE with an overfitted MTP module.

The reference is one process with no cache and no speculation. The ranks are started once, and each test gives them new
pools and a new scheduler.
"""

import contextlib
import functools
import itertools
import queue
import shutil
import signal
from concurrent.futures import Future, ThreadPoolExecutor

import attrs
import psutil
import pytest

from checkpoints import llama_model, moe_model, write_checkpoint
from mtp_oracle import SIX, overfitted_checkpoint
from samebits_engine import CheckpointError, Engine, EngineOptions, Finished, FinishReason, Generated, RankError
from samebits_engine._distributed.backend import DistributedBackend
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.cpu.runner import CpuRunner
from stepping import Stepper, bits, request, text
from tier_rig import MemoryStore

pytestmark = pytest.mark.slow

POOLS = {"kv_tokens": 8192, "snapshots": 32, "max_running": 6}
MTP = {"speculate": "mtp", "adaptive_drafts": False}
LAYOUTS = ["pipeline_parallel", "tensor_parallel", "decode_context_parallel"]
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return overfitted_checkpoint(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def expected(folder):
    with Engine(folder, EngineOptions(device="cpu", prefix_cache=False, max_running=1, kv_tokens=2048)) as engine:
        return bits(engine.generate(SIX))


@pytest.fixture(scope="module")
def backends(folder):
    with contextlib.ExitStack() as stack:
        found = {name: DistributedBackend(folder, EngineOptions(device="cpu", **MTP, **{name: 2})) for name in LAYOUTS}
        found["alone"] = CpuRunner(folder, 1, None, Shard(mtp=True))
        yield {name: stack.enter_context(contextlib.closing(backend)) for name, backend in found.items()}


@pytest.fixture
def start(backends):
    def make(layout, **options):
        stepper = Stepper(backends[layout], **POOLS | MTP | options)
        stack.callback(stepper.scheduler.close)
        return stepper

    with contextlib.ExitStack() as stack:
        yield make


def cached(completions):
    return [each.cache_report.cached_tokens for each in completions]


def accepted_and_rejected(stats):
    return 0 < stats.draft_tokens_accepted < stats.draft_tokens


def one_by_one(engine, requests=SIX):
    """The completions, and for each its drafts: (verified, accepted)."""
    completions, counts = [], []
    for each in requests:
        before = engine.stats
        completions.append(engine.one(each))
        after = engine.stats
        counts.append(
            (after.draft_tokens - before.draft_tokens, after.draft_tokens_accepted - before.draft_tokens_accepted)
        )
    return completions, counts


@each_layout
def test_six_prompts_in_a_batch(start, expected, layout):
    engine = start(layout)
    completions = engine.run(*SIX)
    assert cached(completions) == [0, 960, 960, 896, 896, 0]
    assert accepted_and_rejected(engine.stats)
    assert bits(completions) == expected


@each_layout
def test_six_prompts_from_six_threads(backends, expected, monkeypatch, layout):
    monkeypatch.setattr(Engine, "_load", lambda *_: backends[layout])
    monkeypatch.setattr(DistributedBackend, "close", lambda _: None)
    with Engine("loaded", EngineOptions(speculate="mtp", **POOLS)) as engine, ThreadPoolExecutor(6) as threads:
        for _ in range(2):
            completions = [each for (each,) in threads.map(engine.generate, [[asked] for asked in SIX])]
            assert bits(completions) == expected
        assert {896, 960} <= set(cached(completions))
        assert accepted_and_rejected(engine.stats())


@each_layout
@pytest.mark.parametrize(
    ("order", "gap", "hits"),
    [
        ([5, 4, 3, 2, 1, 0], 1, [960, 960, 896, 896, 0, 0]),
        ([2, 5, 0, 4, 1, 3], 3, [960, 960, 0, 896, 896, 0]),
        ([3, 1, 5, 0, 2, 4], 4, [960, 896, 960, 0, 896, 0]),
    ],
)
def test_six_prompts_in_a_forced_order(start, expected, layout, order, gap, hits):
    engine, tickets = start(layout, chunk_tokens=300), {}
    for index in order:
        tickets[index] = engine.submit(SIX[index])
        engine.step(gap)
    assert engine.stats.running + engine.stats.waiting > 1
    engine.drain()
    completions = [tickets[index].completions[0] for index in range(6)]
    assert cached(completions) == hits
    assert accepted_and_rejected(engine.stats)
    assert bits(completions) == expected


@pytest.fixture(scope="module")
def cold_counts(backends):
    counts = one_by_one(Stepper(backends["alone"], prefix_cache=False, **POOLS | MTP))[1]
    assert all(0 < accepted < verified for verified, accepted in counts)
    return counts


@each_layout
def test_as_many_drafts_are_accepted_cold_and_warm(start, expected, cold_counts, layout):
    engine = start(layout)
    apart = [attrs.evolve(each, cache_salt=str(number)) for number, each in enumerate(SIX)]
    for hits in ([0] * 6, [976, 960, 960, 928, 896, 16]):
        completions, counts = one_by_one(engine, apart)
        assert cached(completions) == hits
        assert (bits(completions), counts) == (expected, cold_counts)


def prefill_on(prefiller, asked):
    ticket = prefiller.submit(asked)
    prefiller.drain()
    (answer := Future()).set_result(ticket.events[-1].published)
    return answer


@pytest.mark.parametrize(("there", "here"), [*itertools.pairwise(LAYOUTS * 2)][:3])
def test_as_many_drafts_are_accepted_after_a_handoff(start, expected, cold_counts, there, here):
    store = MemoryStore()
    prefiller, decoder = start(there, store=store), start(here, store=store)
    decoder.scheduler.prefetcher.use_prefiller(functools.partial(prefill_on, prefiller), 256)
    completions, counts = one_by_one(decoder, [attrs.evolve(each, cache_salt=str(n)) for n, each in enumerate(SIX)])
    assert [each.cache_report.handoff for each in completions[:5]] == ["complete"] * 5
    assert [each.cache_report.reused["storage"] for each in completions] == [960, 960, 960, 896, 896, 0]
    assert (bits(completions), counts) == (expected, cold_counts)


def test_every_layout_stores_the_same_bytes(start, backends):
    stores = {layout: MemoryStore() for layout in backends}
    for layout, store in stores.items():
        engine = start(layout, store=store)
        engine.run(SIX[0])
        engine.flush()
    assert len(stores["alone"].values) > 64
    assert all(stores[layout].values == stores["alone"].values for layout in LAYOUTS)
    assert len({backend.info.fingerprint for backend in backends.values()}) == 1


@each_layout
def test_tensors_and_then_the_folder_reach_the_other_process(start, backends, folder, expected, layout):
    tensors, started, found = moe_model(1).state_dict(), backends[layout].info, []
    try:
        for name in (layout, "alone"):
            backends[name].update_weights(tensors)
            found.append((backends[name].info.state_format, bits(start(name).run(SIX[5]))))
    finally:
        for name in (layout, "alone"):
            backends[name].update_weights(folder)
    assert found[0] == found[1]
    assert found[0][1] != expected[5:] == bits(start(layout).run(SIX[5]))
    assert backends[layout].info == started


def test_a_pipeline_preempts_and_cancels_with_batches_under_way(start):
    requests = [request(text(n, 20 + n), 40) for n in range(4)]
    engine = start("pipeline_parallel", kv_tokens=144)
    doomed, others = engine.submit(request(text(9, 20), 99)), engine.submit(*requests)
    engine.step(7)
    engine.cancel(doomed)
    engine.drain()
    assert engine.stats.preemptions > 0
    assert doomed.completions[0].finish_reason == FinishReason.CANCELLED
    assert bits(others.completions) == bits(start("alone", prefix_cache=False).run(*requests))


@pytest.mark.parametrize(
    ("layout", "blow"), [("pipeline_parallel", signal.SIGKILL), ("tensor_parallel", signal.SIGSTOP)], ids=str
)
def test_a_dead_or_frozen_rank_ends_its_requests_and_the_engine(folder, tmp_path, layout, blow):
    before, events, causes = set(psutil.Process().children()), queue.SimpleQueue(), queue.SimpleQueue()
    with Engine(folder, EngineOptions(device="cpu", rank_timeout=4, store=tmp_path, **POOLS, **{layout: 2})) as engine:
        (rank,) = set(psutil.Process().children()) - before
        engine.on_failure(causes.put)
        engine.submit([request(text(1, 40), None)], lambda arrived: [events.put(each) for each in arrived])
        while not isinstance(events.get(timeout=60), Generated):
            pass
        rank.send_signal(blow)
        while not isinstance(last := events.get(timeout=60), Finished):
            pass
        assert last.reason == FinishReason.ERROR
        assert "rank 1 has died or does not answer" in last.error
        assert "rank 1 has died or does not answer" in causes.get(timeout=60)
        assert not engine.healthy
    assert not rank.is_running()


def test_a_rank_that_dies_while_nothing_runs_is_noticed(folder):
    before, causes = set(psutil.Process().children()), queue.SimpleQueue()
    with Engine(folder, EngineOptions(device="cpu", pipeline_parallel=2, **POOLS)) as engine:
        engine.on_failure(causes.put)
        (rank,) = set(psutil.Process().children()) - before
        rank.kill()
        assert "rank 1 has died" in causes.get(timeout=30)


def test_a_rank_that_cannot_start_is_named(folder, monkeypatch):
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    with pytest.raises(RankError, match="rank 1 ended with the status 1 as it started"):
        Engine(folder, EngineOptions(pipeline_parallel=2))


def test_a_later_stage_says_what_it_cannot_load(tmp_path):
    with pytest.raises(CheckpointError, match=r"rank 1: .* has no MTP module"):
        Engine(write_checkpoint(tmp_path, llama_model()), EngineOptions(speculate="mtp", pipeline_parallel=2))
