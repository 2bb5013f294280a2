"""The Redis and Valkey backend, for one server or a cluster.

A value is a string. One that is longer than the server allows is a hash of numbered parts under the same key, so it is
still written, evicted and deleted as a whole. The server handles capacity and eviction, unless a size is given.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from .redis_client import Client, Command
from .redis_index import LruIndex
from .store import StoreFullError

_PART_BYTES = 2**18
"""No server's limit can be set below 1 MiB."""
_IN_PARTS = object()


class ValkeyStore:
    def __init__(self, url: str, name: str, size: int | None = None) -> None:
        self.name = name
        self.usage: tuple[int, int] | None = None
        self._client = Client(url)
        self._index = None if size is None else LruIndex(self._client, size)

    def measure(self) -> None:
        """With a size, the usage is that of the blocks. Without one it is the whole server's."""
        nodes = [node for node in self._client.memory() if "used_memory" in node]
        limits = [node.get("maxmemory") or node.get("total_system_memory") for node in nodes]
        # Keys spread evenly over a cluster, so it is full when its fullest node is.
        rooms = [len(nodes) * (limit - node["used_memory"]) for node, limit in zip(nodes, limits, strict=True) if limit]
        if self._index is not None:
            with contextlib.suppress(StoreFullError):
                self._index.reconcile()
            used = self._index.used()
            self.usage = used, min([self._index.capacity, *(used + max(room, 0) for room in rooms)])
        elif rooms:
            used = sum(node["used_memory"] for node in nodes)
            self.usage = used, max(used + min(rooms), 1)

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [bool(count) for count in self._client.run(("EXISTS", _name(key)) for key in keys)]

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        present = [bool(count) for count in self._client.run(("TOUCH", _name(key)) for key in keys)]
        if self._index is not None:
            with contextlib.suppress(StoreFullError):  # A full server refuses even to change a score.
                self._index.touch([_name(key) for key in itertools.compress(keys, present)])
        return present

    def read(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        values = self._client.run((("GET", _name(key)) for key in keys), wrong_type=_IN_PARTS)
        lengths: list[int | None] = []
        for key, value, buffer in zip(keys, values, buffers, strict=True):
            parts = self._parts(key) if value is _IN_PARTS else [] if value is None else [value]
            rest = buffer
            for part in parts:
                rest[: len(part)] = part[: len(rest)]
                rest = rest[len(part) :]
            lengths.append(sum(map(len, parts)) if parts else None)
        return lengths

    def write(self, keys: Sequence[bytes], values: Sequence[memoryview]) -> None:
        named = dict(zip(map(_name, keys), values, strict=True))
        if self._index is None:
            self._set(named)
            return
        capacity = self._index.capacity
        sizes = {name: len(value) for name, value in named.items() if len(value) <= capacity}
        self._index.evict_down_to(max(capacity - sum(sizes.values()), 0))
        self._set({name: named[name] for name in sizes})
        self._index.add(sizes)
        self._index.evict_down_to(capacity)  # The batch may exceed the size, and other servers write too.
        if len(sizes) < len(named):
            largest = max(map(len, values))
            raise StoreFullError(f"a block of {largest} bytes is larger than the store's size of {capacity}")

    def delete(self, keys: Sequence[bytes]) -> None:
        self._client.run(("DEL", _name(key)) for key in keys)
        if self._index is not None:
            self._index.remove([_name(key) for key in keys])

    def close(self) -> None:
        self._client.close()

    def _set(self, values: dict[bytes, memoryview]) -> None:
        large = any(len(value) > _PART_BYTES for value in values.values())
        longest = self._client.longest_string() if large else _PART_BYTES
        self._client.run(command for name, value in values.items() for command in _commands(name, value, longest))

    def _parts(self, key: bytes) -> list[bytes]:
        """A key that holds neither a string nor a hash reads as an empty value, which is then deleted as corrupt."""
        (fields,) = self._client.run([("HGETALL", _name(key))], wrong_type={b"": b""})
        return [part for _, part in sorted(fields.items())]


def _commands(name: bytes, value: memoryview, longest: int) -> Iterator[Command]:
    if len(value) <= longest:
        yield "SET", name, value
    else:
        parts = ((f"{start:016}", value[start : start + _PART_BYTES]) for start in range(0, len(value), _PART_BYTES))
        yield "DEL", name
        yield "HSET", name, *itertools.chain.from_iterable(parts)


def _name(key: bytes) -> bytes:
    return f"samebits:{key.hex()}".encode()
