"""Stores that fail, fill up or come back empty: what is still held gets written, and every loss is reported."""

import errno
import os
import shutil
import time
from pathlib import Path

import pytest

from redis_servers import Redis
from samebits_hicache import StoreError, StoreFullError, _backoff, _store_monitor, open_store
from tier_rig import PAGE, SNAPSHOT, Rig, chain, prefix

A, B = chain(0), chain(1)
BLOCKS = 11
EVERY_CALL = "contains", "touch", "read", "write"


class Clock:
    """The time by which retries and checks fall due. It stands still unless a test moves it."""

    now = 0.0

    def monotonic(self):
        return self.now

    def run(self, tiers, seconds):
        for _ in range(int(4 * seconds)):
            self.now += 0.25
            tiers.until(lambda: not tiers.tiers.busy and tiers.tiers._monitor._check is None)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    for module in (_backoff, _store_monitor):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path / "redis") as server:
        yield server


def sync(tiers):
    receipt = tiers.tiers.sync()
    return tiers.until(lambda: receipt.outcome)


def state(tiers):
    return tiers.stats.unwritten_blocks, tiers.stats.lost_blocks, tiers.stats.store_error


@pytest.mark.parametrize("error", [StoreError, StoreFullError])
@pytest.mark.parametrize("holder", ["device", "host"])
def test_failed_writes_are_retried_with_growing_pauses_until_they_succeed(rig, store, clock, error, holder):
    tiers, attempts = rig(host_cache=10**6 if holder == "host" else 0, staging=2 * SNAPSHOT), []

    def refuse(call):
        if call == "write":
            attempts.append(clock.now)
            raise error("no")

    store.before = refuse
    (tiers.save if holder == "host" else tiers.compute)(prefix(A, 40))
    tiers.settle()
    clock.run(tiers, 24)
    assert [when for when in attempts if when] == [0.25, 0.75, 1.75, 3.75, 7.75, 15.75, 23.75]
    assert state(tiers) == (BLOCKS, 0, "memory: no")
    store.fail()
    clock.run(tiers, 8)
    assert (state(tiers), rig().restore(A).length) == ((0, 0, None), 40)


@pytest.mark.parametrize("policy", ["through", "back"])
@pytest.mark.parametrize("finish", [sync, lambda tiers: tiers.tiers.close()], ids=["sync", "close"])
def test_syncing_and_closing_do_not_wait_for_the_next_retry(rig, store, policy, finish):
    tiers = rig(write_policy=policy)
    store.fail(*EVERY_CALL)
    tiers.compute(prefix(A, 40))
    assert sync(tiers) == "write_failed"
    store.fail()
    assert (finish(tiers), state(tiers), rig().restore(A).length) == ("stored", (0, 0, None), 40)


def test_an_eviction_is_a_last_chance(rig, store):
    tiers = rig()
    store.fail("write")
    tiers.compute(prefix(A, 40))
    tiers.settle()
    store.fail()
    tiers.evict(prefix(A, 40))
    tiers.settle()
    assert (state(tiers), rig().restore(A).length) == ((0, 0, None), 40)


@pytest.mark.parametrize("host_cache", [0, SNAPSHOT])
@pytest.mark.parametrize("staging", [2 * SNAPSHOT, None])
def test_a_loss_is_counted_logged_and_reported_by_the_next_sync_alone(rig, store, caplog, host_cache, staging):
    tiers = rig(host_cache=host_cache, staging=staging)
    store.fail("write")
    tiers.save(prefix(A, 40))
    store.fail()
    assert [sync(tiers), sync(tiers)] == ["write_failed", "stored"]
    assert tiers.stats.lost_blocks == BLOCKS - len(store.values) >= BLOCKS - 1
    assert "they left memory unwritten (write_failed)" in caplog.text


def test_a_write_that_fails_while_its_blocks_are_being_evicted(rig, store):
    tiers = rig(staging=2 * SNAPSHOT)
    store.fail("write")
    store.open.clear()
    tiers.compute(A.path(0, 40))
    tiers.tiers.poll()
    store.open.set()
    next(iter(tiers.tiers._writer._operations)).future.exception()
    tiers.evict(A.path(0, 40))
    assert (sync(tiers), state(tiers)) == ("write_failed", (0, 10, "memory: unplugged"))


def test_clearing_after_a_failed_sync_loses_the_blocks_at_once_and_is_not_reported_again(rig, store):
    tiers = rig(host_cache=10**6)
    store.fail("write")
    tiers.save(prefix(A, 40))
    tiers.compute(prefix(B, 40))
    assert sync(tiers) == "write_failed"
    with tiers.tiers.clearing():
        tiers.evict(prefix(B, 40))
    assert state(tiers)[:2] == (0, 2 * BLOCKS)
    assert sync(tiers) == "stored"


def test_closing_reports_its_own_losses_and_not_earlier_ones(rig, store, caplog):
    earlier, closing = rig(), rig()
    store.fail("write")
    earlier.save(prefix(A, 40))
    closing.compute(prefix(B, 40))
    assert [each.tiers.close() for each in (earlier, closing)] == ["stored", "write_failed"]
    assert state(earlier) == state(closing) == (0, BLOCKS, "memory: unplugged")
    assert caplog.text.count("11 blocks were lost at closing: memory: unplugged") == 1


def test_the_error_ends_even_if_no_block_is_left_to_retry(rig, store, clock):
    tiers = rig()
    store.fail("write")
    tiers.save(prefix(A, 40))
    clock.run(tiers, 3)
    assert state(tiers) == (0, BLOCKS, "memory: unplugged")
    store.fail()
    clock.run(tiers, 3)
    assert (tiers.stats.store_error, store.values) == (None, {})


def test_a_store_that_hangs_keeps_nobody_busy_or_waiting(store):
    tiers = Rig(store, write_timeout=0.05, staging=2 * SNAPSHOT)
    store.open.clear()
    tiers.compute(prefix(A, 40))
    tiers.until(lambda: not tiers.tiers.busy)
    assert (sync(tiers), state(tiers)) == ("timeout", (BLOCKS, 0, "memory does not answer"))
    assert (tiers.tiers.close(), tiers.stats.lost_blocks) == ("timeout", BLOCKS)
    store.open.set()


def test_closing_does_not_wait_for_each_batch_to_fail_slowly(store):
    tiers, writes = Rig(store, write_timeout=0.2, staging=2 * SNAPSHOT), []
    store.before = lambda call: call == "write" and (writes.append(time.sleep(0.02)), 1 / 0)
    tiers.compute(chain(0, 4000).path(0, 4000))
    assert tiers.tiers.close() != "stored"
    assert (tiers.stats.lost_blocks, len(writes) < 20) == (1000, True)


def test_a_block_that_can_never_be_stored_does_not_take_its_batch_with_it(rig, redis, clock, caplog):
    tiers = rig(open_store(redis.url, SNAPSHOT - 1))
    tiers.compute([*A.state(8), *A.path(0, 8)])
    clock.run(tiers, 2)
    assert (tiers.stats.unwritten_blocks, tiers.stats.written_bytes) == (1, 2 * PAGE)
    assert "larger than the store's size" in tiers.stats.store_error
    assert "cannot hold one state" in caplog.text


def test_a_store_without_a_usage_is_filled_again_only_after_an_outage(rig, store, clock):
    tiers = rig()
    tiers.compute(prefix(A, 40))
    tiers.settle()
    store.values.clear()
    clock.run(tiers, 3)
    assert (sync(tiers), store.values) == ("stored", {})
    store.fail(*EVERY_CALL)
    clock.run(tiers, 2)
    assert state(tiers) == (0, 0, "memory: unplugged")
    store.fail()
    clock.run(tiers, 2)
    assert (state(tiers), rig().restore(A).length) == ((0, 0, None), 40)


@pytest.mark.parametrize("then", ["idle", "close"])
@pytest.mark.parametrize("kind", ["folder", "redis", "redis with a size"])
def test_a_store_that_is_emptied_between_two_calls_is_filled_again(rig, request, tmp_path, clock, kind, then):
    redis = None if kind == "folder" else request.getfixturevalue("redis")
    url = redis.url if redis else tmp_path / "store"
    tiers = rig(open_store(url, None if kind == "redis" else 2**20), host_cache=10**6)
    tiers.save(prefix(A, 40))
    tiers.compute(prefix(B, 40))
    tiers.settle()
    if redis:
        redis.kill()
        redis.start()
    else:
        shutil.rmtree(url)
    if then == "idle":
        clock.run(tiers, 2)
    else:
        assert tiers.tiers.close() == "stored"
    reader = rig(open_store(url))
    assert [reader.restore(each).length for each in (A, B)] == [40, 40]


def test_two_servers_on_a_small_folder_do_not_evict_each_other_for_ever(rig, tmp_path, clock):
    servers = [rig(open_store(tmp_path, 15 * 4096)) for _ in range(2)]
    for server, each in zip(servers, (A, B), strict=True):
        server.compute(prefix(each, 40))
        server.settle()
    for server in servers * 2:
        clock.run(server, 2)
        assert (sync(server), server.stats.writes["stored"]) == ("stored", BLOCKS)


def test_a_store_that_keeps_dropping_blocks_is_filled_ever_more_rarely(rig, store, clock):
    store.usage = 0, 2**20
    tiers = rig()
    tiers.compute(prefix(A, 40))
    for _ in range(40):
        clock.run(tiers, 1)
        store.values.clear()
    assert 2 * BLOCKS < tiers.stats.writes["stored"] <= 6 * BLOCKS


@pytest.mark.parametrize("size", [None, 2**20])
def test_redis_at_its_maxmemory(rig, redis, clock, size):
    tiers = rig(open_store(redis.url, size))
    tiers.save(prefix(B, 40))
    redis.client.config_set("maxmemory", 1)
    tiers.compute(prefix(A, 40))
    assert sync(tiers) == "store_full"
    clock.run(tiers, 2)
    assert "set maxmemory-policy to allkeys-lru" in tiers.stats.store_error
    receipt = tiers.tiers.publish(prefix(B, 40))
    assert (tiers.until(lambda: receipt.outcome), tiers.restore(B).length) == ("stored", 40)
    redis.client.config_set("maxmemory", 0)
    clock.run(tiers, 4)
    assert (state(tiers), tiers.restore(A).length) == ((0, 0, None), 40)


def test_a_folder_that_is_read_only_for_a_while(rig, tmp_path, clock, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    tiers = rig(open_store(tmp_path))
    tiers.save(prefix(B, 40))
    with monkeypatch.context() as read_only:
        read_only.setattr(Path, "open", refuse)
        tiers.compute(prefix(A, 40))
        clock.run(tiers, 2)
        assert state(tiers) == (BLOCKS, 0, f"{tmp_path}: [Errno 30] Read-only file system")
        assert tiers.restore(B).length == 40
    clock.run(tiers, 4)
    assert (state(tiers), tiers.restore(A).length) == ((0, 0, None), 40)
