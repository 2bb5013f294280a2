"""The tokens of the text between added tokens. A chat sends all of its earlier messages again with every turn.

Each segment is tokenized alone in any case, so a hit gives exactly the tokens of a miss. Keys include a scope, so that
one tenant cannot tell from the time that a chat takes what another has sent.
"""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence

_ENTRY_BYTES = 256
"""The key, the array's header and their place in the dictionary."""


class SegmentCache:
    """Holds at most `capacity` bytes, and evicts the least recently used. Threads and templates may share one."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._entries: OrderedDict[bytes, array[int]] = OrderedDict()
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.used = 0

    def _get(self, key: bytes) -> "array[int] | None":
        with self._lock:
            if (tokens := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return tokens

    def _put(self, key: bytes, tokens: "array[int]") -> None:
        with self._lock:
            if key in self._entries or _size(tokens) > self.capacity:
                return
            self._entries[key] = tokens
            self.used += _size(tokens)
            while self.used > self.capacity:
                self.used -= _size(self._entries.popitem(last=False)[1])


class ScopedCache:
    """The part of a cache that belongs to one tokenizer and one tenant."""

    def __init__(self, cache: SegmentCache, scope: str) -> None:
        self._cache, self._scope = cache, hashlib.sha256(scope.encode(errors="surrogatepass")).digest()

    def known(self, segments: Iterable[str]) -> dict[str, list[int]]:
        found = ((segment, self._cache._get(self._key(segment))) for segment in segments)
        return {segment: tokens.tolist() for segment, tokens in found if tokens is not None}

    def keep(self, encodings: Mapping[str, Sequence[int]]) -> None:
        for segment, tokens in encodings.items():
            self._cache._put(self._key(segment), array("I", tokens))

    def _key(self, segment: str) -> bytes:
        return hashlib.sha256(self._scope + segment.encode()).digest()


def _size(tokens: "array[int]") -> int:
    return len(tokens) * tokens.itemsize + _ENTRY_BYTES
