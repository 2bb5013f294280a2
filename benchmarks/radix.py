"""The prefix tree: a long match, and insertion and eviction as the tree grows. Exits with 1 if a target is missed."""

import random
import statistics
import sys
import time
from array import array

from samebits_radix import Pages, Snapshots, Tree

BLOCK = 16
MATCH_TARGET_MS = 1.0
GROWTH_TARGET = 2.0
"""A hundred times the nodes may cost this much more, for the processor's cache misses."""


class Cache:
    def __init__(self) -> None:
        self.pages = Pages(BLOCK, lambda pages: None)
        self.snapshots = Snapshots(lambda slot: None)
        self.tree = Tree(BLOCK, [self.pages, self.snapshots])
        self._numbers = 0

    def insert(self, tokens: "array[int]") -> None:
        count = len(tokens) // BLOCK
        node = self.tree.insert(tokens)
        self.pages.attach(node, list(range(self._numbers, self._numbers + count)))
        self.snapshots.attach(node, self._numbers)
        self._numbers += count


def random_tokens(chance: random.Random, count: int) -> "array[int]":
    return array("I", chance.randbytes(4 * count))


def match_ms(node_tokens: int) -> float:
    tokens, cache = random_tokens(random.Random(0), 100_000), Cache()
    for end in (*range(node_tokens, len(tokens), node_tokens), len(tokens)):
        cache.insert(tokens[:end])
    times = []
    for _ in range(200):
        start = time.perf_counter()
        match = cache.tree.match(tokens)
        times.append(time.perf_counter() - start)
        assert match.usable == len(tokens)
    return statistics.median(times) * 1e3


def operations_us(nodes: int) -> list[float]:
    """Median times to insert a chat under one of 100 system prompts, to evict a snapshot, and to evict a leaf."""
    chance, cache = random.Random(0), Cache()
    prefixes = [random_tokens(chance, 256) for _ in range(100)]
    while cache.tree.nodes < nodes:
        cache.insert(chance.choice(prefixes) + random_tokens(chance, 64))
    times = []
    for _ in range(500):
        tokens = chance.choice(prefixes) + random_tokens(chance, 64)
        start = time.perf_counter()
        cache.insert(tokens)
        inserted = time.perf_counter()
        evicted_snapshot = cache.snapshots.evict()
        between = time.perf_counter()
        evicted_tokens = cache.tree.evict(64)
        times.append((inserted - start, between - inserted, time.perf_counter() - between))
        assert evicted_snapshot is not None
        assert evicted_tokens == 64
    return [statistics.median(column) * 1e6 for column in zip(*times, strict=True)]


def main() -> int:
    matches = {node_tokens: match_ms(node_tokens) for node_tokens in (100_000, 4096, 512)}
    for node_tokens, milliseconds in matches.items():
        print(f"match of 100,000 tokens in nodes of {node_tokens:>7,}: {milliseconds:.3f} ms")
    costs = {nodes: operations_us(nodes) for nodes in (1000, 10_000, 100_000)}
    for nodes, (insert, snapshot, leaf) in costs.items():
        print(f"{nodes:>7,} nodes: insert {insert:.1f} us, evict a snapshot {snapshot:.1f} us, a leaf {leaf:.1f} us")
    growth = sum(costs[100_000]) / sum(costs[1000])
    print(f"growth of the three together from 1,000 to 100,000 nodes: {growth:.2f}x")
    return int(max(matches.values()) >= MATCH_TARGET_MS or growth > GROWTH_TARGET)


if __name__ == "__main__":
    sys.exit(main())
