import contextlib
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits_hicache import Component, Schema
from tier_rig import KV, PAGE, SNAPSHOT, STATE, MemoryStore, Rig, chain, prefix

A = chain(0)


def test_a_prefix_is_restored_from_the_host(rig):
    tiers = rig(None, host_cache=10**6)
    tiers.save(prefix(A, 40))
    result = tiers.restore(A)
    assert (result.tiers, result.outcome) == ({"device": 0, "host": 40, "storage": 0}, "no_store")


def test_a_prefix_is_restored_from_storage_by_another_instance(rig):
    rig().save(prefix(A, 40))
    reader = rig()
    result = reader.restore(A)
    assert (result.tiers, result.outcome) == ({"device": 0, "host": 0, "storage": 40}, "hit")
    assert reader.stats.read_bytes == 10 * PAGE + SNAPSHOT


def test_one_hit_draws_on_all_three_tiers(rig):
    rig().save(prefix(A, 40))
    reader = rig(host_cache=10**6)
    reader.save(A.path(0, 24))
    assert reader.restore(A, held=8).tiers == {"device": 8, "host": 16, "storage": 16}


def test_a_state_alone_is_fetched_and_counts_for_the_last_block(rig):
    rig().save(A.state(24))
    reader = rig()
    assert reader.restore(A, held=40).tiers == {"device": 20, "host": 0, "storage": 4}
    assert reader.stats.read_bytes == SNAPSHOT


@pytest.mark.parametrize(("limit", "length"), [(40, 36), (35, 20), (20, 20), (19, 0)])
def test_the_longest_restorable_length_within_the_limit_is_chosen(rig, limit, length):
    rig().save(A.path(0, 40) + A.state(20) + A.state(36))
    assert rig().restore(A, limit=limit).length == length


def test_a_state_beyond_a_gap_is_not_used(rig):
    rig().save(A.path(0, 24) + A.path(28, 40) + A.state(20) + A.state(40))
    result = rig().restore(A)
    assert (result.length, result.reach) == (20, 24)


def test_every_component_is_needed_and_the_grid_is_kept(rig):
    extra = [Component("draft_kv", 5, cumulative=True), Component("hidden", 7, cumulative=False)]
    schema = Schema("model", 4, [KV, STATE, *extra], grid=8)
    wide = chain(0, schema=schema)
    rig(schema=schema).save(wide.path(0, 40) + wide.state(16) + wide.state(20) + wide.state(32)[:1])
    assert rig(schema=schema).restore(wide).length == 16


def test_without_a_state_component_any_length_is_restorable(rig):
    schema = Schema("model", 4, [KV])
    plain = chain(0, schema=schema)
    rig(schema=schema).save(plain.path(0, 28))
    assert rig(schema=schema).restore(plain).length == 28


def test_a_prefix_far_larger_than_the_staging_area_passes_through_it(rig):
    long = chain(0, 1200)
    rig(staging=2 * SNAPSHOT).save(prefix(long, 1200))
    reader = rig(staging=2 * SNAPSHOT)
    fetches = [reader.tiers.fetch(long, lambda block: 0) for _ in range(2)]
    while reader.tiers.busy:
        reader.tiers.poll()
        assert reader.stats.staging_used <= SNAPSHOT
        time.sleep(0)
    assert [fetch.result.length for fetch in fetches] == [1200, 1200]
    assert reader.restore(long).length == 1200


def test_cold_and_no_snapshot_are_told_apart(rig):
    rig().save(A.path(0, 40))
    reader = rig()
    assert reader.restore(chain(1)).outcome == "cold"
    result = reader.restore(A)
    assert (result.length, result.reach, result.outcome) == (0, 40, "no_snapshot")


def test_the_threshold_counts_what_the_host_lacks(rig):
    rig().save(prefix(A, 40))
    reader = rig(host_cache=10**6, prefetch_threshold=21)
    assert reader.restore(A).outcome == "hit"
    reader.save(prefix(A, 20))
    result = reader.restore(A)
    assert (result.length, result.outcome) == (20, "below_threshold")
    assert reader.restore(A, expected=True).length == 40


def test_searches_are_rate_limited(rig):
    rig().save(prefix(A, 40))
    reader = rig(prefetch_rate=0.001)
    outcomes = [reader.restore(A, expected=expected).outcome for expected in (False, False, True)]
    assert outcomes == ["hit", "rate_limited", "hit"]


@pytest.mark.parametrize("victim", [A.path(28, 32)[0], A.state(40)[0]], ids=["kv", "state"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda value, other: value[:100] + bytes([value[100] ^ 4]) + value[101:],
        lambda value, other: value[:-1],
        lambda value, other: b"",
        lambda value, other: value + b"\0",
        lambda value, other: other,
    ],
    ids=["flipped", "truncated", "empty", "longer", "foreign"],
)
def test_damage_falls_back_to_the_next_length_and_is_removed(rig, store, caplog, victim, damage):
    salted = chain(0, salt="other")
    rig().save(prefix(A, 40) + A.state(20) + prefix(salted, 40))
    twin = prefix(salted, 40)[prefix(A, 40).index(victim)]
    store.values[victim.key] = damage(store.values[victim.key], store.values[twin.key])
    reader = rig()
    result = reader.restore(A)
    assert (result.length, result.promised, result.outcome) == (20, 40, "corrupt")
    assert victim.key.hex() in caplog.text
    assert reader.restore(A).outcome == "hit"
    reader.settle()


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_whatever_the_store_holds_the_longest_whole_prefix_is_restored(data):
    store, ends = MemoryStore(), (8, 20, 40)
    blocks = [*A.path(0, 40), *(block for end in ends for block in A.state(end))]
    writer, reader = Rig(store), Rig(store, prefetch_threshold=0)
    with contextlib.closing(writer.tiers), contextlib.closing(reader.tiers):
        writer.save(blocks)
        written = dict(store.values)
        for victim in data.draw(st.lists(st.sampled_from(blocks), max_size=3)):
            front, back = (written[block.key] for block in (victim, data.draw(st.sampled_from(blocks))))
            cut, resume = data.draw(st.integers(0, len(front))), data.draw(st.integers(0, len(back)))
            store.values[victim.key] = front[:cut] + data.draw(st.binary(max_size=8)) + back[resume:]
        whole = [end for end in ends if all(store.values[each.key] == written[each.key] for each in prefix(A, end))]
        assert reader.restore(A).length == max(whole, default=0)
        reader.settle()


def test_a_block_evicted_after_the_search_is_reported_as_vanished(rig, store):
    rig().save(prefix(A, 40))
    store.before = lambda call: call == "read" and store.values.pop(A.path(8, 12)[0].key, None)
    assert rig().restore(A).outcome == "vanished"


@pytest.mark.parametrize("failing", ["contains", "read"])
def test_a_dead_store_does_not_prevent_a_host_hit(rig, store, failing):
    rig().save(prefix(A, 40))
    reader = rig(host_cache=10**6)
    reader.save(prefix(A, 20))
    store.fail(failing)
    result = reader.restore(A)
    assert (result.tiers["host"], result.outcome) == (20, "store_down")
    store.before = lambda call: None
    assert reader.restore(A).length == 40


@pytest.mark.parametrize("hanging", ["contains", "read"])
def test_a_hung_store_times_out_once_and_is_skipped_until_it_answers(rig, store, hanging):
    rig().save(prefix(A, 40))
    reader = rig(prefetch_timeout=0.3)
    store.before = lambda call: call == hanging and (store.open.clear(), store.open.wait())
    assert reader.restore(A).outcome == "timeout"
    time.sleep(0.05)
    assert reader.until(lambda: reader.tiers.fetch(A, lambda block: 0).result).outcome == "store_down"
    store.before = lambda call: None
    store.open.set()
    reader.settle()
    assert reader.restore(A).outcome == "hit"


def test_a_block_without_a_slot_is_declined(rig):
    rig().save(prefix(A, 40))
    reader = rig()
    fetch = reader.tiers.fetch(A, lambda block: 0 if block.component is KV else None)
    result = reader.until(lambda: fetch.result)
    assert (result.length, result.promised, result.outcome) == (0, 40, "declined")


def test_a_cancelled_fetch_writes_no_slot_and_frees_its_staging(rig, store):
    rig().save(prefix(A, 40))
    reader = rig()
    store.before = lambda call: call == "read" and (store.open.clear(), store.open.wait())
    fetch = reader.tiers.fetch(A, lambda block: 0)
    reader.until(lambda: not store.open.is_set())
    fetch.cancel()
    assert reader.stats.staging_used > 0
    store.open.set()
    reader.settle()
    assert (fetch.result.outcome, reader.device.slots) == ("declined", {})


def test_the_first_outcome_of_each_kind_is_logged_and_all_are_counted(rig, caplog):
    caplog.set_level("INFO")
    reader = rig()
    for seed in range(5):
        reader.restore(chain(seed))
    assert caplog.messages == ["A prefetch ended with cold (1 so far)"]
    assert (reader.stats.prefetches["cold"], reader.stats.prefetches["corrupt"]) == (5, 0)
