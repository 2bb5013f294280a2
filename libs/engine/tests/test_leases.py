"""The prefix cache refuses to publish what no step has written, whatever the scheduler asks of it."""

import pytest

from fake_backend import FakeBackend
from samebits_engine import EngineOptions
from samebits_engine._api.stats import Counters
from samebits_engine._cache.namespace import Namespace
from samebits_engine._cache.prefix_cache import PrefixCache
from samebits_engine._cache.write_through import open_tiers
from samebits_engine._config import resolve_config
from samebits_radix import AuditError

BASE = Namespace("fake", "")
PROMPT = list(range(64))


def tokens(start, stop):
    return PROMPT[start:stop]


@pytest.fixture
def cache():
    backend = FakeBackend()
    config = resolve_config(backend.info, EngineOptions(kv_tokens=256, snapshots=4), backend.free_bytes())
    return PrefixCache(config, open_tiers(backend, config), Counters())


@pytest.fixture
def lease(cache):
    return cache.lease(cache.match(PROMPT, BASE).node, BASE, len(PROMPT), spare_pages=0)


def test_a_committed_snapshot_is_published(cache, lease):
    slot = cache.reserve(lease, 32)
    assert cache.reserve(lease, 32) == slot
    cache.commit(lease, 40, [(32, slot)])
    cache.publish(lease, tokens, 32)
    assert cache.match(PROMPT, BASE).usable == 32
    cache.audit([lease])


def test_a_rolling_snapshot_behind_the_published_pages_is_not_kept(cache, lease):
    cache.commit(lease, 48, [(32, cache.rolling_slot(lease))])
    cache.publish(lease, tokens, 48)
    cache.publish_rolling(lease, tokens)
    assert cache.match(PROMPT, BASE).usable == 0
    cache.audit([lease])


def unwritten_snapshot(cache, lease):
    cache.reserve(lease, 32)
    cache.commit(lease, 32)
    cache.publish(lease, tokens, 32)


def snapshot_behind_the_published_pages(cache, lease):
    cache.commit(lease, 48, [(32, cache.reserve(lease, 32))])
    cache.publish(lease, tokens, 48)
    cache.publish(lease, tokens, 32)


def slot_of_another_position(cache, lease):
    cache.commit(lease, 48, [(48, cache.reserve(lease, 32))])


def pages_that_were_not_computed(cache, lease):
    cache.commit(lease, 31)
    cache.publish(lease, tokens, 32)


def more_tokens_than_pages(cache, lease):
    cache.commit(lease, 65)


@pytest.mark.parametrize(
    ("mistake", "invariant"),
    [
        (unwritten_snapshot, "attached at the position of its state"),
        (snapshot_behind_the_published_pages, "attached at the position of its state"),
        (slot_of_another_position, "the slot that was reserved for it"),
        (pages_that_were_not_computed, "only computed pages"),
        (more_tokens_than_pages, "has pages for all that it computes"),
    ],
)
def test_a_mistake_never_becomes_a_hit(cache, lease, mistake, invariant):
    with pytest.raises(AuditError, match=invariant):
        mistake(cache, lease)
    assert cache.match(PROMPT, BASE).usable == 0
