import random
import weakref

import pytest

from samebits_hicache import StoreError, StoreFullError, TierOptions
from tier_rig import PAGE, SNAPSHOT, Rig, chain, content, prefix

A, B = chain(0), chain(1)
WHOLE = 10 * PAGE + SNAPSHOT


def keys(blocks):
    return {block.key for block in blocks}


def test_write_through_reaches_both_tiers_while_the_device_has_the_blocks(rig, store):
    tiers = rig(host_cache=10**6)
    tiers.compute(prefix(A, 40))
    tiers.settle()
    assert (store.values.keys(), tiers.stats.host_used) == (keys(prefix(A, 40)), WHOLE)


def test_a_state_added_later_gets_its_own_write(rig):
    tiers = rig()
    tiers.compute(A.path(0, 40))
    tiers.settle()
    tiers.compute(prefix(A, 40))
    tiers.settle()
    assert tiers.stats.written_bytes == WHOLE


def test_write_back_moves_a_block_down_one_eviction_at_a_time(rig, store):
    tiers = rig(host_cache=WHOLE, write_policy="back")
    tiers.compute(prefix(A, 40))
    tiers.settle()
    assert (tiers.stats.host_used, store.values) == (0, {})
    tiers.evict(prefix(A, 40))
    tiers.settle()
    assert (tiers.stats.host_used, store.values) == (WHOLE, {})
    tiers.save(prefix(B, 40))
    assert store.values.keys() == keys(prefix(A, 40))
    assert (tiers.restore(A).tiers["storage"], tiers.restore(B).tiers["host"]) == (40, 40)


def test_closing_writes_what_write_back_still_holds(rig, store):
    tiers = Rig(store, host_cache=WHOLE, write_policy="back", staging=2 * SNAPSHOT)
    tiers.save(prefix(A, 40))
    tiers.compute(prefix(B, 40))
    assert tiers.tiers.close() == "stored"
    assert [rig().restore(each).length for each in (A, B)] == [40, 40]


def test_restored_blocks_are_not_written_again(rig):
    tiers = rig()
    tiers.tiers.offer(prefix(A, 40), range(11), restored=True)
    assert tiers.stats.unwritten_blocks == 0


def test_a_slot_cannot_hold_two_blocks(rig):
    tiers = rig(None)
    with pytest.raises(ValueError, match="slot 3 of kv is offered again"):
        tiers.tiers.offer(A.path(0, 8), [3, 3])


def test_a_block_in_two_slots_stays_on_the_device_until_both_are_released(rig, store):
    tiers, (block,) = rig(write_policy="back"), A.path(0, 4)
    tiers.device.slots = {("kv", 0): content(block), ("kv", 1): content(block)}
    tiers.tiers.offer([block, block], [0, 1])
    for slot, stored in enumerate([set(), {block.key}]):
        tiers.tiers.release("kv", [slot])
        del tiers.device.slots["kv", slot]
        tiers.settle()
        assert store.values.keys() == stored


def test_the_host_evicts_the_end_of_the_least_recently_used_prefix(rig):
    tiers = rig(None, host_cache=2 * WHOLE + SNAPSHOT)
    tiers.save(A.path(0, 40) + A.state(40) + A.state(8))
    tiers.save(prefix(B, 40))
    tiers.tiers.keep(prefix(A, 40) + A.state(8))
    tiers.tiers.keep(prefix(B, 40))
    tiers.tiers.keep(prefix(A, 8))
    tiers.save(prefix(chain(2), 20))
    assert (tiers.restore(A).length, tiers.restore(B).length) == (8, 40)


def test_clearing_empties_the_host_and_loses_no_write(rig):
    tiers = rig(host_cache=10**6, write_policy="back")
    tiers.save(prefix(A, 40))
    tiers.compute(prefix(B, 40))
    with tiers.tiers.clearing():
        tiers.evict(prefix(B, 40))
    tiers.settle()
    assert tiers.stats.host_used == 0
    assert [tiers.restore(each).tiers["storage"] for each in (A, B)] == [40, 40]


def test_a_write_refused_for_staging_is_the_reason_for_the_later_miss(rig, store, caplog):
    tiers = rig(staging=2 * SNAPSHOT)
    store.open.clear()
    tiers.compute(prefix(A, 40))
    tiers.tiers.poll()
    tiers.evict(prefix(A, 40))
    store.open.set()
    tiers.settle()
    assert (tiers.stats.writes["stored"], tiers.stats.writes["staging_full"]) == (4, 7)
    assert tiers.restore(A).outcome == "staging_full"
    assert "for the reason staging_full" in caplog.text


def test_a_frozen_store_leaves_the_host_tier_working(rig, store):
    tiers = rig(staging=2 * SNAPSHOT, host_cache=10**6, prefetch_timeout=0.05)
    store.open.clear()
    tiers.compute(prefix(A, 40))
    tiers.tiers.poll()
    tiers.evict(prefix(A, 40))
    assert tiers.restore(A).tiers["host"] == 40
    store.open.set()
    tiers.settle()
    assert store.values.keys() == keys(prefix(A, 40))


@pytest.mark.parametrize(("error", "reason"), [(StoreFullError, "store_full"), (StoreError, "write_failed")])
def test_a_failed_write_is_reported_and_retried_at_the_next_use(rig, store, error, reason):
    tiers = rig()
    store.fail("write", error=error)
    tiers.compute(prefix(A, 40))
    receipt = tiers.tiers.publish(prefix(A, 40))
    assert tiers.until(lambda: receipt.outcome) == reason
    assert tiers.restore(A).outcome == reason
    store.fail()
    tiers.tiers.keep(prefix(A, 40))
    tiers.settle()
    assert tiers.restore(A).length == 40


@pytest.mark.parametrize("policy", ["through", "back"])
def test_publishing_writes_again_what_the_store_has_dropped(rig, store, policy):
    tiers = rig(write_policy=policy)
    tiers.compute(prefix(A, 40))
    for _ in range(2):
        receipt = tiers.tiers.publish(prefix(A, 40))
        assert tiers.until(lambda receipt=receipt: receipt.outcome) == "stored"
        assert store.values.keys() == keys(prefix(A, 40))
        del store.values[A.path(0, 4)[0].key]
    assert tiers.stats.written_bytes == WHOLE + PAGE
    assert store.touched[-1] == A.path(0, 4)[0].key


def test_a_block_in_no_tier_cannot_be_published(rig):
    tiers = rig()
    tiers.compute(A.path(0, 40))
    receipt = tiers.tiers.publish(prefix(A, 40))
    assert tiers.until(lambda: receipt.outcome) == "missing"


def test_closing_gives_up_on_a_frozen_store(store):
    tiers = Rig(store, write_timeout=0.05)
    store.open.clear()
    tiers.compute(prefix(A, 40))
    assert tiers.tiers.close() == "timeout"
    store.open.set()


class Counted(bytearray):
    """Can be referred to weakly."""


@pytest.mark.parametrize("policy", ["through", "back"])
def test_live_buffers_keep_to_the_budgets_under_far_more_traffic(rig, policy):
    host, staging = 3 * WHOLE, 4 * SNAPSHOT
    tiers = rig(host_cache=host, staging=staging, write_policy=policy)
    live, peaks = {}, []

    def host_buffer(size):
        memory = Counted(size)
        live[id(memory)] = size
        weakref.finalize(memory, live.pop, id(memory))
        peaks.append(sum(list(live.values())))
        return memoryview(memory)

    tiers.device.host_buffer = host_buffer
    chance = random.Random(0)
    for seed in range(60):
        tiers.save(prefix(chain(seed), 40))
        tiers.restore(chain(chance.randint(0, seed)))
        assert tiers.stats.host_used <= host
    assert tiers.stats.host_evictions > 10 * 33
    assert host < max(peaks) <= host + staging


@pytest.mark.parametrize(
    "options",
    [{"host_cache": -1}, {"write_policy": "around"}, {"prefetch_timeout": float("nan")}, {"prefetch_rate": 0}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        TierOptions(**options)


def test_budgets_too_small_for_a_block_are_refused_or_warned_about(rig, caplog):
    with pytest.raises(ValueError, match="staging is 2047 bytes, but needs 2048"):
        rig(staging=2047)
    tiers = rig(None, host_cache=SNAPSHOT - 1)
    assert "cannot hold one state" in caplog.text
    tiers.save(prefix(A, 8))
    assert tiers.stats.host_used == 2 * PAGE
