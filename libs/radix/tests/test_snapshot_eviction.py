import pytest

from samebits_radix import Snapshots, Tree


class SnapshotCache:
    """Snapshots on runs of one token, named by that token and their position."""

    def __init__(self):
        self.freed = []
        self.snapshots = Snapshots(self.freed.append)
        self.tree = Tree(1, [self.snapshots])

    def add(self, token, position, **options):
        node = self.tree.insert([token] * position)
        self.snapshots.attach(node, (token, position), **options)
        return node

    def eviction_order(self):
        while self.snapshots.evict():
            self.tree.audit()
        return self.freed


@pytest.fixture
def cache():
    return SnapshotCache()


def test_among_equals_the_least_recently_used_goes_first(cache):
    first, _, _ = (cache.add(token, 100) for token in (1, 2, 3))
    cache.snapshots.use(first)
    assert cache.eviction_order() == [(2, 100), (3, 100), (1, 100)]


def test_dropping_a_snapshot_leaves_the_tokens(cache):
    cache.add(1, 100)
    assert cache.eviction_order() == [(1, 100)]
    match = cache.tree.match([1] * 100)
    assert (match.usable, match.matched) == (0, 100)


def test_one_that_saves_little_goes_before_an_older_one_that_saves_much(cache):
    cache.add(1, 4000)
    cache.add(1, 4016)
    assert cache.eviction_order() == [(1, 4016), (1, 4000)]


def test_age_outweighs_benefit_in_the_end(cache):
    cache.add(1, 100_000)
    for token in range(2, 6):
        cache.add(token, 16)
    assert cache.eviction_order().index((1, 100_000)) < 4


def test_a_hit_refreshes_only_the_snapshot_that_it_used(cache):
    cache.add(1, 100)
    cache.add(1, 200)
    cache.add(2, 100)
    cache.snapshots.use(cache.tree.match([1] * 200).node)
    assert cache.eviction_order() == [(1, 100), (2, 100), (1, 200)]


def test_a_snapshot_gains_benefit_when_its_ancestors_is_evicted(cache):
    cache.add(1, 4000)
    deep = cache.add(1, 4002)
    cache.add(2, 16)
    cache.snapshots.supersede_above(deep)
    assert cache.eviction_order() == [(1, 4000), (2, 16), (1, 4002)]


def test_superseded_snapshots_go_first_unless_lasting_kept_or_shared(cache):
    cache.add(2, 100)
    cache.add(1, 100, lasting=True)
    cache.add(1, 200)
    shared = cache.add(1, 300)
    cache.snapshots.use(shared)
    cache.snapshots.use(shared)
    cache.add(1, 400)
    cache.snapshots.supersede_above(cache.add(1, 500), keep=[250, 600])
    assert cache.eviction_order()[:2] == [(1, 400), (2, 100)]


def test_a_pin_covers_one_snapshot(cache):
    cache.add(1, 100)
    pinned = cache.add(1, 200)
    cache.tree.lock(pinned)
    cache.snapshots.pin(pinned)
    assert cache.eviction_order() == [(1, 100)]
    cache.snapshots.unpin(pinned)
    assert cache.eviction_order() == [(1, 100), (1, 200)]
