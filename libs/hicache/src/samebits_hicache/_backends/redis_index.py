"""Keeps the blocks in Redis to a size, by evicting the least recently used.

The index lives in Redis, so all servers that are given a size share it. For each size of block, a sorted set holds the
keys by their last use. The bytes in use follow from the sets' lengths, so there is no count that could drift, and no
command needs a transaction. `reconcile` mends what crashes, Redis's own evictions and writers without an index leave.
"""

import itertools
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .redis_client import Client

_SIZES = "samebits:index"
_BLOCK_NAME = re.compile(rb"samebits:[0-9a-f]{64}")
_PAGE = 256
_RECONCILE_SECONDS = 0.02


class LruIndex:
    def __init__(self, client: Client, capacity: int) -> None:
        self.capacity = capacity
        self._client = client
        self._pass: Iterator[None] | None = None

    def used(self) -> int:
        return self._bytes_in(self._sizes())

    def add(self, sizes: Mapping[bytes, int], *, oldest: bool = False) -> None:
        """Enter blocks as just used, one after another, or else as older than all that have an entry."""
        now = _now()
        entries = (
            ("ZADD", _set_of(size), *(("NX", 0) if oldest else (now + index,)), name)
            for index, (name, size) in enumerate(sizes.items())
        )
        if sizes:
            self._client.run([("SADD", _SIZES, *set(sizes.values())), *entries])

    def touch(self, names: Sequence[bytes]) -> None:
        if scored := [each for pair in zip(itertools.count(_now()), names) for each in pair]:
            self._client.run([("ZADD", _set_of(size), "XX", *scored) for size in self._sizes()])

    def remove(self, names: Sequence[bytes]) -> None:
        if names:
            self._client.run([("ZREM", _set_of(size), *names) for size in self._sizes()])

    def evict_down_to(self, limit: int) -> None:
        sizes = self._sizes()
        while (excess := self._bytes_in(sizes) - limit) > 0:
            pages = self._client.run(("ZRANGE", _set_of(size), 0, _PAGE - 1, "WITHSCORES") for size in sizes)
            entries = [
                (score, name, size) for size, page in zip(sizes, pages, strict=True) for name, score in _pairs(page)
            ]
            victims = []
            for _, name, size in sorted(entries)[:_PAGE]:
                if excess > 0:
                    victims.append((name, size))
                    excess -= size
            self._client.run(each for name, size in victims for each in (("DEL", name), ("ZREM", _set_of(size), name)))

    def reconcile(self) -> None:
        """Go on for a moment with a pass that compares the index with the keys. One thread calls this."""
        deadline = time.monotonic() + _RECONCILE_SECONDS
        steps, self._pass = self._pass or self._compare(), None
        for _ in steps:
            if time.monotonic() > deadline:
                self._pass = steps
                return

    def _compare(self) -> Iterator[None]:
        indexed: set[bytes] = set()
        for size in self._sizes():
            for names in _pages(self._client.members(_set_of(size), _PAGE)):
                present = self._client.run(("EXISTS", name) for name in names)
                self.remove([name for name, there in zip(names, present, strict=True) if not there])
                indexed.update(itertools.compress(names, present))
                yield
        for names in _pages(self._client.keys(_PAGE)):
            unknown = [name for name in names if name not in indexed and _BLOCK_NAME.fullmatch(name)]
            lengths = self._client.run((("STRLEN", name) for name in unknown), wrong_type=-1)
            sizes = {
                name: self._hash_size(name) if each < 0 else each for name, each in zip(unknown, lengths, strict=True)
            }
            self.add({name: size for name, size in sizes.items() if size}, oldest=True)
            yield

    def _hash_size(self, name: bytes) -> int:
        (fields,) = self._client.run([("HKEYS", name)], wrong_type=[])
        return sum(self._client.run(("HSTRLEN", name, field) for field in fields))

    def _sizes(self) -> list[int]:
        return [int(size) for size in self._client.run([("SMEMBERS", _SIZES)])[0]]

    def _bytes_in(self, sizes: Sequence[int]) -> int:
        counts = self._client.run(("ZCARD", _set_of(size)) for size in sizes)
        return sum(size * count for size, count in zip(sizes, counts, strict=True))


def _set_of(size: int) -> str:
    return f"{_SIZES}:{size}"


def _now() -> int:
    """In microseconds, which a score holds exactly."""
    return time.time_ns() // 1000


def _pairs(reply: Sequence[Any]) -> Iterator[tuple[bytes, float]]:
    """Members with their scores. Version 3 of the protocol nests each pair, and version 2 does not."""
    pairs = reply if reply and isinstance(reply[0], list) else zip(reply[::2], reply[1::2], strict=True)
    return ((name, float(score)) for name, score in pairs)


def _pages(names: Iterator[bytes]) -> Iterator[list[bytes]]:
    while page := list(itertools.islice(names, _PAGE)):
        yield page
