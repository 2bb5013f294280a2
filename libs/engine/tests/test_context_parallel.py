"""Context parallelism against one process, with random weights and ranks that are threads.

`test_distributed` has it in real processes, with MTP and handoffs, and `test_parallel_layouts` with other models.
"""

import json
import random

import pytest

from checkpoints import hybrid_model, write_checkpoint
from mtp_oracle import PlainMtp, add_mtp
from published_shapes import SHAPES
from samebits_engine import Engine, EngineOptions, TierOptions
from samebits_engine._cache.page_allocator import RankedPageAllocator
from samebits_engine._distributed.sharding import shard_of
from samebits_engine._distributed.worker import Worker
from samebits_engine._layers.shard import Shard
from samebits_engine._models.registry import read_config
from samebits_engine._runner.cache_layout import CacheLayout
from samebits_engine._runner.context_plan import ContextPlanner
from stepping import account, bits, request, text
from thread_ranks import thread_ranks
from tier_rig import MemoryStore

pytestmark = pytest.mark.slow

POOLS = {"device": "cpu", "threads": 1, "kv_tokens": 4096, "snapshots": 64, "max_running": 4}
LOOPING = {"logit_bias": {20: 30, 21: 30, 22: 30}, "top_logprobs": 2}
PROMPT = text(1, 1100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), hybrid_model())


@pytest.fixture
def start(tmp_path, monkeypatch):
    with thread_ranks(tmp_path, monkeypatch, POOLS) as make:
        yield make


@pytest.fixture
def rounds(monkeypatch):
    """For each step that rank 0 has planned, its chunks and its rounds."""
    plan, seen = ContextPlanner.plan, []

    def watched(planner, chunks, rows):
        planned = plan(planner, chunks, rows)
        if planner.rank == 0:
            seen.append((chunks, planned))
        return planned

    monkeypatch.setattr(ContextPlanner, "plan", watched)
    return seen


def one_by_one(engine, requests):
    completions = [engine.generate([each])[0] for each in requests]
    return bits(completions), [account(each) for each in completions]


@pytest.mark.parametrize("ranks", [2, 3])
def test_prompts_that_end_or_part_around_every_split_have_the_same_bits_hits_and_blocks(start, folder, ranks):
    """Each turn extends the last, and each branch leaves the cached prompt at an anchor or between two."""
    lengths = [split + offset for split in (256, 512, 768) for offset in (-17, -16, -1, 0, 1, 15, 16, 17)]
    turns = [request(PROMPT[:length], 3, anchors=[length - 16]) for length in [17, *lengths]]
    branches = [request([*PROMPT[:length], 7, 7], 2) for length in lengths]
    found, stores = [], [MemoryStore(), MemoryStore()]
    for store, size in zip(stores, (1, ranks), strict=True):
        with start(folder, store=store, chunk_tokens=100, decode_context_parallel=size) as engine:
            found.append((engine.fingerprint, *one_by_one(engine, turns + branches)))
    assert found[1] == found[0]
    assert all(each["device"] >= 224 for each in found[1][2][2:])
    assert stores[1].values == stores[0].values


@pytest.mark.parametrize(("writers", "readers"), [(1, 2), (3, 1), (2, 3)])
def test_layouts_resume_from_each_other_s_store_and_from_the_host_cache(start, folder, writers, readers):
    store, asked = MemoryStore(), request(PROMPT[:790], 4)
    tiers = TierOptions(host_cache=1 << 24, prefetch_timeout=60)
    with start(folder, store=store, decode_context_parallel=writers) as engine:
        expected = bits(engine.generate([asked]))
    with start(folder, store=store, tiers=tiers, kv_tokens=1024, decode_context_parallel=readers) as engine:
        (first, _, again), accounts = one_by_one(engine, [asked, request(text(2, 1000)), asked])
    assert [first] == [again] == expected
    assert accounts[0]["storage"] == 784
    assert accounts[2]["host"] > 512


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_pool_can_outgrow_one_rank_s_memory_whether_or_not_the_states_are_copied(start, folder, monkeypatch, ranks):
    whole = CacheLayout(read_config(folder), Shard())
    monkeypatch.setattr(Worker, "free_bytes", lambda _: 1000 * whole.page_bytes + 2 * whole.state_bytes)
    pools = {"decode_context_parallel": ranks, "max_running": 1, "snapshots": 0}
    with start(folder, kv_tokens=ranks * 900 * 16, **pools) as engine:
        assert engine.stats().pages_total == ranks * 900
    twice_a_rank = 2000 * whole.page_bytes // whole.state_bytes + 4
    for more in ({"kv_tokens": ranks * 1100 * 16}, {"kv_tokens": 16, "snapshots": twice_a_rank}):
        with pytest.raises(ValueError, match="the pools need"):
            start(folder, **pools | more)


def test_every_rank_compiles_its_kernels_before_the_first_request(start, folder, monkeypatch):
    teams = set()
    monkeypatch.setattr("samebits_row_kernels.attend_splits", lambda *_, on, **__: teams.add(on))
    with start(folder, decode_context_parallel=3):
        assert len(teams) == 3


def test_decode_sends_partials_and_prefill_gathers_pages(start, folder, rounds):
    with start(folder, decode_context_parallel=2) as engine:
        rounds.clear()
        engine.generate([request(PROMPT[:1020], 7)])
    prefills, decodes = ([plan for chunks, plan in rounds if chunks[0].decode == kind] for kind in (False, True))
    assert [(each.counts, len(each.windows)) for (each,) in prefills] == [([0, 0], 2), ([0, 0], 4)]
    assert [(each.counts, each.windows) for (each,) in decodes] == [([2, 2], [])] * 4 + [([3, 2], [])] * 2


@pytest.mark.parametrize("strays", [0.02, 1])
def test_no_bit_depends_on_where_pages_lie(start, folder, monkeypatch, rounds, strays):
    """The pool is too small for the requests, and its buffers for one request's drafts."""
    requests = [request([*PROMPT[:length], *[20, 21, 22] * 4], 40, sampling=LOOPING) for length in (740, 490, 235)]
    requests += [request(text(3, 500), 40, sampling=LOOPING, score_prompt=True)]
    with start(folder, prefix_cache=False) as engine:
        expected = bits(engine.generate(requests))

    chance, preferred = random.Random(0), RankedPageAllocator._rank_for
    monkeypatch.setattr(
        RankedPageAllocator,
        "_rank_for",
        lambda *given: chance.randrange(3) if chance.random() < strays else preferred(*given),
    )
    with start(folder, decode_context_parallel=3, kv_tokens=1312, speculate="ngram", adaptive_drafts=False) as engine:
        assert bits(engine.generate(requests)) == expected
        assert min(engine.stats().draft_tokens_accepted, engine.stats().preemptions) > 0
    decodes = [plan for chunks, plan in rounds if all(chunk.decode for chunk in chunks)]
    assert any(each.windows for plan in decodes for each in plan)
    assert strays == 1 or any(len(plan) > 1 for plan in decodes)


def test_sequences_that_part_within_a_split_borrow_its_first_pages(start, folder, rounds):
    requests = [request([*PROMPT[:290], *text(seed, 180)], 3) for seed in range(4)]
    with start(folder, prefix_cache=False) as engine:
        expected = bits(engine.generate(requests))
    with start(folder, decode_context_parallel=2) as engine:
        engine.generate([request(PROMPT[:290], 1, anchors=[288])])
        assert bits(engine.generate(requests)) == expected
    decodes = [each for chunks, plan in rounds if all(chunk.decode for chunk in chunks) for each in plan]
    assert max(sum(each.borrowed.counts) for each in decodes) == 2
    assert not any(each.windows for each in decodes)


def test_mtp_drafts_across_a_split_up_to_the_last_position_on_a_stage_with_no_other_attention(start, tmp_path):
    layers = ["full_attention", "linear_attention"]
    model = hybrid_model(num_hidden_layers=2, layer_types=layers, max_position_embeddings=272)
    folder = add_mtp(write_checkpoint(tmp_path / "model", model), PlainMtp(hybrid_model().float()))
    found, stores = [], [MemoryStore(), MemoryStore()]
    for store, layout in zip(stores, ({}, {"pipeline_parallel": 2, "decode_context_parallel": 2}), strict=True):
        with start(folder, store=store, kv_tokens=288, speculate="mtp", adaptive_drafts=False, **layout) as engine:
            answer = bits(engine.generate([request(PROMPT[:250], 22, sampling=LOOPING)]))
            found.append((answer, (stats := engine.stats()).draft_tokens, stats.draft_tokens_accepted))
    assert 0 < stats.draft_tokens_accepted < stats.draft_tokens
    assert (found[1], stores[1].values) == (found[0], stores[0].values)


@pytest.mark.parametrize(
    ("tp_size", "cp_size", "shards"),
    [(1, 2, [0, 1]), (1, 3, [0, 0, 0]), (1, 4, [0, 0, 1, 1]), (2, 2, [0, 0, 1, 1]), (1, 6, [0, 0, 0, 1, 1, 1])],
)
def test_the_weights_are_sharded_as_far_as_the_model_allows(folder, tp_size, cp_size, shards):
    options = EngineOptions(tensor_parallel=tp_size, decode_context_parallel=cp_size)
    assert [shard_of(rank, options, read_config(folder)).tp_rank for rank in range(options.ranks)] == shards


@pytest.mark.parametrize(
    ("model", "ranks", "message"),
    [
        (SHAPES["0.8B"], 0, "decode_context_parallel must be an integer from 1 to 256"),
        (SHAPES["0.8B"] | {"num_hidden_layers": 3}, 2, "decode_context_parallel is 2, but the model has no attention"),
        (SHAPES["Qwen4"], 2, "decode_context_parallel is 2, but the model has sparse attention"),
    ],
)
def test_layouts_that_cannot_work_are_refused(tmp_path, model, ranks, message):
    (tmp_path / "config.json").write_text(json.dumps(model))
    with pytest.raises(ValueError, match=message):
        Engine(tmp_path, EngineOptions(decode_context_parallel=ranks))
