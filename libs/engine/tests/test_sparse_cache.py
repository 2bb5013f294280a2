"""Pooled keys and open pools in the caches of an engine on the CPU."""

import pytest

from samebits_engine import TierOptions
from samebits_engine._runner.cpu.runner import CpuRunner
from sparse_engines import DRAFTS, check_drafts_and_a_store, engines
from stepping import bits, request, text

POOLS = {"kv_tokens": 1024, "snapshots": 8, "max_running": 4}
ONLY_SPARSE = {"layer_types": ["full_attention"] * 2, "indexer_head_dim": 16}


@pytest.fixture
def start(tmp_path):
    """Without Gated DeltaNet, so the open pools are all of the model's state."""

    def make_backend(options, shard, weights):
        return CpuRunner(tmp_path, 1, shard=shard, weights=weights)

    with engines(tmp_path, make_backend, ONLY_SPARSE, POOLS) as start:
        yield start


def test_a_page_has_one_key_for_each_pool_and_two_copies_move_it(start):
    backend = start(**DRAFTS).backend
    assert backend.info.page_bytes == 3 * 2 * (16 * 2 * 2 * 32 + 4 * 16)  # Layers, bytes, and the KV and pooled values.
    assert [len(each) for each in backend.memory.kv] == [3, 3]


def test_drafts_and_a_store_change_no_answer_draft_or_stored_byte(start, monkeypatch):
    asked, store = check_drafts_and_a_store(start, monkeypatch, prompt_tokens=150, new_tokens=40)
    used = start(store=(other := type(store)()), chunk_tokens=23, **DRAFTS | {"draft_tokens": 5})
    for pool in (*used.backend.memory.kv, used.backend.memory.states.pool):
        pool.fill_(7)
    used.run(asked)
    used.flush()
    assert len(shared := other.values.keys() & store.values.keys()) > 10
    assert [key for key in shared if other.values[key] != store.values[key]] == []


@pytest.mark.parametrize("options", [{}, DRAFTS], ids=["plain", "drafts"])
def test_twins_preemption_and_the_host_cache_in_pools_that_are_too_small(start, options):
    """Each prompt comes twice at once, so its pages are shared or swapped for the cache's own."""
    requests = [request(text(n // 2, 97 + n // 2), 45) for n in range(6)]
    expected = bits(start(prefix_cache=False, max_running=1).run(*requests))
    engine = start(kv_tokens=272, chunk_tokens=37, tiers=TierOptions(host_cache=8 << 20), **options)
    assert bits(engine.run(*requests)) == expected
    assert engine.stats.preemptions > 0
    again = engine.one(requests[0])
    assert (again.cache_report.reused["host"], bits([again])) == (96, expected[:1])
