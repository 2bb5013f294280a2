"""The embeddings of images, by their keys: the most recently used in host memory, and all in the store.

A prefix that is reused holds its images already. This cache serves an image that comes back after other text, and one
in the middle of which a prefill resumes. That is common, since a turn's last snapshot lies just before its end.
"""

from collections import OrderedDict

from samebits_hicache import Block, Component, Lookup, Tiers

DEFAULT_BYTES = 512 * 2**20


class EncoderCache:
    def __init__(self, capacity: int, tiers: Tiers) -> None:
        self._capacity, self._tiers = capacity, tiers
        self._held: OrderedDict[str, bytes] = OrderedDict()
        self._used = 0

    def look_up(self, key: str, size: int) -> Lookup:
        """It is done at once, unless the store has to be asked."""
        return Lookup(done=True, payload=self._held[key]) if key in self._held else self._tiers.get(_block(key, size))

    def keep(self, key: str, embeddings: bytes) -> None:
        """They are in use, and so are the last to be evicted."""
        self._tiers.put(_block(key, len(embeddings)), embeddings)
        if len(embeddings) <= self._capacity:
            self._used += len(embeddings) - len(self._held.pop(key, b""))
            self._held[key] = embeddings
        while self._used > self._capacity:
            self._used -= len(self._held.popitem(last=False)[1])

    def flush(self) -> None:
        self._held.clear()
        self._used = 0


def _block(key: str, size: int) -> Block:
    return Block(bytes.fromhex(key), Component("image", size, cumulative=False), position=0)
