"""An engine with its thread, over a store that fails. No request is needed for it to recover."""

import pytest

from fake_backend import FakeEngine
from redis_servers import Redis
from samebits_engine import EngineOptions
from stepping import bits, request, text
from tier_rig import MemoryStore
from waiting import wait_until

ASK = request(text(1, 330), 1)
BLOCKS = 21


def test_an_idle_engine_fills_a_redis_that_comes_back_empty(tmp_path):
    both = [ASK, request(text(2, 330), 1)]
    with Redis(tmp_path) as redis, FakeEngine(EngineOptions(store=redis.url)) as engine:
        answers = engine.generate(both[:1])
        wait_until(lambda: engine.stats().tiers.writes["stored"] == BLOCKS)
        redis.kill()
        answers += engine.generate(both[1:])
        assert "Connection refused" in wait_until(lambda: engine.stats().tiers.store_error)
        redis.start()
        wait_until(lambda: redis.client.dbsize() == 2 * BLOCKS and not engine.stats().tiers.store_error)
        with FakeEngine(EngineOptions(store=redis.url)) as other:
            assert other.stats().tiers.store_used > 0
            restored = other.generate(both)
    assert (bits(restored), [each.cache_report.reused["storage"] for each in restored]) == (bits(answers), [320, 320])


def test_an_idle_engine_sleeps_while_its_store_is_down():
    store = MemoryStore()
    store.fail("write")
    with FakeEngine(EngineOptions(store=store)) as engine:
        engine.generate([ASK])
        wait_until(lambda: engine._core._longest_wait() > 0.1 and engine.stats().tiers.store_error)
        assert engine.stats().tiers.unwritten_blocks == BLOCKS
    assert engine.stats().tiers.lost_blocks == BLOCKS


@pytest.mark.parametrize(("back_in_time", "outcome", "lost"), [(True, "stored", 0), (False, "write_failed", BLOCKS)])
def test_a_flush_writes_what_is_held_or_reports_it_lost(back_in_time, outcome, lost):
    store = MemoryStore()
    store.fail("write")
    with FakeEngine(EngineOptions(store=store)) as engine:
        engine.generate([ASK])
        wait_until(lambda: engine.stats().tiers.store_error)
        if back_in_time:
            store.fail()
        assert (engine.flush_cache(), engine.stats().tiers.lost_blocks) == (outcome, lost)
        assert (engine.flush_cache(), len(store.values)) == ("stored", BLOCKS - lost)


def test_the_size_of_a_folder_is_known_from_the_start_and_follows_deletions(tmp_path):
    with FakeEngine(EngineOptions(store=tmp_path)) as engine:
        engine.generate([ASK])
    with FakeEngine(EngineOptions(store=tmp_path, store_size=2**20)) as engine:
        assert (engine.stats().tiers.store_used, engine.stats().tiers.store_capacity) == (22 * 4096, 2**20)
        for file in tmp_path.glob("*.block"):
            file.unlink()
        wait_until(lambda: engine.stats().tiers.store_used == 0)
