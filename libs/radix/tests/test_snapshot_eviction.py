import pytest

from samebits_radix import Snapshots, Tree


class Shelf:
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
def shelf():
    return Shelf()


def test_among_equals_the_least_recently_used_goes_first(shelf):
    first, _, _ = (shelf.add(token, 100) for token in (1, 2, 3))
    shelf.snapshots.use(first)
    assert shelf.eviction_order() == [(2, 100), (3, 100), (1, 100)]


def test_dropping_a_snapshot_leaves_the_tokens(shelf):
    shelf.add(1, 100)
    assert shelf.eviction_order() == [(1, 100)]
    match = shelf.tree.match([1] * 100)
    assert (match.usable, match.matched) == (0, 100)


def test_one_that_saves_little_goes_before_an_older_one_that_saves_much(shelf):
    shelf.add(1, 4000)
    shelf.add(1, 4016)
    assert shelf.eviction_order() == [(1, 4016), (1, 4000)]


def test_age_outweighs_worth_in_the_end(shelf):
    shelf.add(1, 100_000)
    for token in range(2, 6):
        shelf.add(token, 16)
    assert shelf.eviction_order().index((1, 100_000)) < 4


def test_a_hit_refreshes_only_the_snapshot_that_it_used(shelf):
    shelf.add(1, 100)
    shelf.add(1, 200)
    shelf.add(2, 100)
    shelf.snapshots.use(shelf.tree.match([1] * 200).node)
    assert shelf.eviction_order() == [(1, 100), (2, 100), (1, 200)]


def test_a_snapshot_gains_worth_when_the_one_above_it_goes(shelf):
    shelf.add(1, 4000)
    deep = shelf.add(1, 4002)
    shelf.add(2, 16)
    shelf.snapshots.supersede_above(deep)
    assert shelf.eviction_order() == [(1, 4000), (2, 16), (1, 4002)]


def test_superseded_snapshots_go_first_unless_lasting_kept_or_shared(shelf):
    shelf.add(2, 100)
    shelf.add(1, 100, lasting=True)
    shelf.add(1, 200)
    shared = shelf.add(1, 300)
    shelf.snapshots.use(shared)
    shelf.snapshots.use(shared)
    shelf.add(1, 400)
    shelf.snapshots.supersede_above(shelf.add(1, 500), keep=[250, 600])
    assert shelf.eviction_order()[:2] == [(1, 400), (2, 100)]


def test_a_pin_covers_one_snapshot(shelf):
    shelf.add(1, 100)
    pinned = shelf.add(1, 200)
    shelf.tree.lock(pinned)
    shelf.snapshots.pin(pinned)
    assert shelf.eviction_order() == [(1, 100)]
    shelf.snapshots.unpin(pinned)
    assert shelf.eviction_order() == [(1, 100), (1, 200)]
