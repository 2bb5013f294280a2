from array import array

import pytest

from samebits_radix import AuditError, Component, Pages, Snapshots, Tree, common_prefix


class Cache:
    """A tree with blocks and pages of two tokens, and lists of what it has freed."""

    def __init__(self, *more):
        self.freed_pages, self.freed_snapshots = [], []
        self.pages = Pages(2, self.freed_pages.extend)
        self.snapshots = Snapshots(self.freed_snapshots.append)
        self.tree = Tree(2, [self.pages, self.snapshots, *more])

    def add(self, tokens, table, snapshot=None):
        node = self.tree.insert(tokens)
        self.pages.attach(node, table)
        if snapshot is not None:
            self.snapshots.attach(node, snapshot)
        self.tree.audit()
        return node


def test_a_refusal_does_not_stop_the_walk():
    cache = Cache()
    cache.add([1, 2], [10])
    usable = cache.add([1, 2, 3, 4], [10, 11], snapshot=0)
    cache.add([1, 2, 3, 4, 5, 6], [10, 11, 12])
    match = cache.tree.match([1, 2, 3, 4, 5, 6, 7])
    assert (match.node, match.usable, match.matched) == (usable, 4, 6)
    assert (match.refuser, match.reason) == (cache.snapshots, "no_snapshot")


def test_a_match_that_is_usable_throughout_names_no_refuser():
    cache = Cache()
    cache.add([1, 2], [10], snapshot=0)
    assert [(match.usable, match.reason) for match in map(cache.tree.match, ([1, 2, 3], [9, 9], []))] == [
        (2, None),
        (0, None),
        (0, None),
    ]


def test_the_first_refuser_alone_is_named():
    cache = Cache()
    cache.tree.insert([1, 2])
    assert cache.tree.match([1, 2]).reason == "no_kv"


def test_a_custom_component_can_refuse_and_is_told_of_splits_and_removals():
    heard = []

    class EveryFourth(Component):
        def refusal(self, node):
            return "off_grid" if node.end % 4 else None

        def split(self, parent, child):
            heard.append(("split", parent.end, child.end))

        def remove(self, leaf):
            heard.append(("remove", leaf.start, leaf.end))

    cache = Cache(EveryFourth())
    cache.add([1, 2, 3, 4, 5, 6], [10, 11, 12], snapshot=1)
    cache.add([1, 2, 3, 4], [10, 11], snapshot=0)
    match = cache.tree.match([1, 2, 3, 4, 5, 6])
    assert (match.usable, match.matched, match.reason) == (4, 6, "off_grid")
    cache.tree.evict(2)
    assert heard == [("split", 4, 6), ("remove", 4, 6)]


def test_a_split_gives_the_new_parent_its_pages_and_locks_but_no_snapshot():
    cache = Cache()
    child = cache.add([1, 2, 3, 4, 5, 6], [10, 11, 12], snapshot=0)
    cache.tree.lock(child)
    match = cache.tree.match([1, 2, 3, 4, 5, 9])
    assert (match.usable, match.matched) == (0, 4)
    assert (child.start, child.end, child.parent.locks) == (4, 6, 1)
    assert cache.pages.table(child.parent) == [10, 11]
    assert cache.snapshots.use(child) == 0
    cache.tree.unlock(child)
    assert cache.tree.evictable_tokens == 6


def test_salts_share_nothing():
    tree = Tree(1)
    tree.insert([1, 2, 3], "a")
    assert [tree.match([1, 2, 3], salt).matched for salt in ("a", "b", "")] == [3, 0, 0]


def test_duplicate_pages_are_freed_once_and_only_after_the_table_points_at_the_trees():
    table, seen = [20, 21, 22, 23], []
    pages = Pages(2, lambda losers: seen.append((list(losers), list(table))))
    tree = Tree(2, [pages])
    pages.attach(tree.insert([1, 2, 3, 4]), [10, 11])
    for _ in range(2):
        pages.attach(tree.insert([1, 2, 3, 4, 5, 6, 7]), table)
    assert seen == [([20, 21], [10, 11, 22, 23])]


def test_a_duplicate_snapshot_is_freed():
    cache = Cache()
    cache.add([1, 2], [10], snapshot=0)
    node = cache.add([1, 2], [10], snapshot=1)
    assert (cache.snapshots.use(node), cache.freed_snapshots) == (0, [1])


def test_eviction_trims_the_least_recently_used_end_and_spares_locks():
    cache = Cache()
    cache.tree.lock(cache.add([1, 1], [10]))
    cache.add([2, 2, 2, 2], [20, 21])
    cache.add([3, 3, 3, 3], [30, 31], snapshot=7)
    cache.tree.match([2, 2, 2, 2])
    assert cache.tree.evict(1) == 2
    assert (cache.freed_pages, cache.freed_snapshots) == ([31], [7])
    assert cache.tree.evict(100) == 6
    assert cache.freed_pages == [31, 30, 20, 21]
    assert cache.tree.match([1, 1]).matched == 2


def test_a_lock_moves_down():
    tree = Tree(2)
    parent = tree.insert([1, 2])
    tree.lock(parent)
    child = tree.insert([3, 4], after=parent)
    tree.lock(child, instead_of=parent)
    assert (parent.locks, child.locks, tree.match([1, 2, 3, 4]).node) == (1, 1, child)


def test_misuse_is_refused_and_changes_nothing():
    cache = Cache()
    evicted = cache.add([9, 9], [90])
    cache.tree.evict(2)
    first, second = cache.add([1, 2], [10], snapshot=0), cache.add([3, 4], [11])
    cache.tree.lock(second)
    for message, misuse in {
        "not locked": lambda: cache.tree.unlock(first),
        "only down": lambda: cache.tree.lock(first, instead_of=second),
        "a node of the tree": lambda: cache.tree.lock(evicted),
        "before inserting": lambda: cache.tree.insert([5, 6], after=first),
        "before pinning": lambda: cache.snapshots.pin(first),
        "not pinned": lambda: cache.snapshots.unpin(first),
        "takes no snapshot": lambda: cache.snapshots.attach(cache.tree.root, 5),
        "cannot end at": lambda: cache.pages.attach(first, []),
        "at least one token": lambda: Tree(0),
    }.items():
        with pytest.raises(ValueError, match=message):
            misuse()
        cache.tree.audit()


def test_the_audit_finds_a_page_with_two_owners():
    cache = Cache()
    cache.add([1, 2], [10])
    with pytest.raises(AuditError, match="no page is held twice"):
        cache.add([3, 4], [10])


def test_the_audit_finds_a_lock_that_stops_short_of_the_root():
    cache = Cache()
    cache.add([1, 2], [10])
    cache.add([1, 2, 3, 4], [10, 11]).locks += 1
    with pytest.raises(AuditError, match="locks run to the root"):
        cache.tree.audit()


def test_tokens_that_share_bytes_are_different_tokens():
    assert common_prefix([5, 0x0100, 7], array("I", [5, 0x010100, 7])) == 1
    assert [common_prefix([1, 2], other) for other in ([], [2], [1], [1, 2, 3])] == [0, 0, 1, 2]
