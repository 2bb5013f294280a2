"""Random operations, checked against dictionaries of prefixes and audited after each."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from samebits_radix import Pages, Snapshots, Tree

BLOCK = 2
sequences = st.lists(st.sampled_from([0, 256]), max_size=13).map(tuple)
salts = st.sampled_from(["", "other"])


def blocks(salt, tokens):
    return [(salt, tokens[:end]) for end in range(BLOCK, len(tokens) + 1, BLOCK)]


class TreeMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.numbers = itertools.count()
        self.page_contents, self.snapshot_contents = {}, {}
        self.pages = Pages(BLOCK, lambda pages: [self.page_contents.pop(page) for page in pages])
        self.snapshots = Snapshots(self.snapshot_contents.pop)
        self.tree = Tree(BLOCK, [self.pages, self.snapshots])
        self.locks = []

    def fill(self, contents, prefix):
        number = next(self.numbers)
        contents[number] = prefix
        return number

    @rule(tokens=sequences, salt=salts, snapshot=st.booleans(), lasting=st.booleans())
    def insert(self, tokens, salt, snapshot, lasting):
        prefixes = blocks(salt, tokens)
        table = [self.fill(self.page_contents, prefix) for prefix in prefixes]
        node = self.tree.insert(tokens, salt)
        self.pages.attach(node, table)
        assert [self.page_contents[page] for page in table] == prefixes
        if snapshot and prefixes:
            self.snapshots.attach(node, self.fill(self.snapshot_contents, prefixes[-1]), lasting=lasting)

    @rule(tokens=sequences, salt=salts, lock=st.booleans(), supersede=st.booleans())
    def match(self, tokens, salt, lock, supersede):
        held = [prefix for prefix in blocks(salt, tokens) if prefix in self.page_contents.values()]
        usable = max((len(prefix[1]) for prefix in held if prefix in self.snapshot_contents.values()), default=0)
        match = self.tree.match(tokens, salt)
        assert (match.matched, match.usable) == (len(held) * BLOCK, usable)
        assert match.reason == (None if match.usable == match.matched else "no_snapshot")
        if not usable:
            return
        assert self.snapshot_contents[self.snapshots.use(match.node)] == (salt, tokens[:usable])
        if supersede:
            self.snapshots.supersede_above(match.node, keep={2})
        if lock:
            self.tree.lock(match.node)
            self.snapshots.pin(match.node)
            self.locks.append((match.node, blocks(salt, tokens[:usable])))

    @precondition(lambda self: self.locks)
    @rule(data=st.data())
    def unlock(self, data):
        node, _ = self.locks.pop(data.draw(st.integers(0, len(self.locks) - 1)))
        self.snapshots.unpin(node)
        self.tree.unlock(node)

    @rule(count=st.integers(0, 5))
    def evict(self, count):
        expected = min(count * BLOCK, self.tree.evictable_tokens)
        assert self.tree.evict(count * BLOCK) == expected

    @rule()
    def evict_snapshot(self):
        unpinned = len(self.snapshots) - len({node for node, _ in self.locks})
        assert (self.snapshots.evict() is not None) == (unpinned > 0)

    @invariant()
    def ledgers_balance_and_locked_prefixes_stay(self):
        self.tree.audit()
        assert set(self.pages) == set(self.page_contents)
        assert set(self.snapshots) == set(self.snapshot_contents)
        assert self.tree.tokens == len(self.page_contents) * BLOCK
        for node, prefixes in self.locks:
            assert [self.page_contents[page] for page in self.pages.table(node)] == prefixes
            assert prefixes[-1] in self.snapshot_contents.values()


TestTree = TreeMachine.TestCase
TestTree.settings = settings(max_examples=120, stateful_step_count=40, derandomize=True, deadline=None, database=None)
