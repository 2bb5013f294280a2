"""The images that were decoded last. An agent sends all of its screenshots again at every step.

Their pixels are not kept: the engine knows an image by its digest, and rarely needs them twice.
"""

import threading
from collections import OrderedDict

import attrs

from samebits_engine import Image

Key = tuple[str, bytes]
"""A request's `cache_salt`, and the SHA-256 of the file."""

_ENTRY_BYTES = 2**10


@attrs.frozen(eq=False)
class Decoded:
    image: Image
    file: bytes = attrs.field(repr=False)
    """It is far smaller than the pixels, so it is what a prefill server is sent."""

    @property
    def size(self) -> int:
        return len(self.image.pixels) + len(self.file)


class DecodedCache:
    """Evicts the least recently used. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = self.misses = 0
        """A miss is a run of the decoder."""
        self._entries = OrderedDict[Key, Decoded]()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Decoded | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def count_miss(self) -> None:
        with self._lock:
            self.misses += 1

    def put(self, key: Key, decoded: Decoded) -> None:
        with self._lock:
            if key in self._entries or _cost(key, decoded) > self.capacity:
                return
            self._entries[key] = decoded
            self.used += _cost(key, decoded)
            while self.used > self.capacity:
                self.used -= _cost(*self._entries.popitem(last=False))

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.used = 0


def _cost(key: Key, decoded: Decoded) -> int:
    return decoded.size + 4 * len(key[0]) + _ENTRY_BYTES
