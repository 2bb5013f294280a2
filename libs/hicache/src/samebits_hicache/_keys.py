"""The schema of what is cached, and the keys of its blocks.

Keys are a hash chain over blocks of tokens, rooted in the fingerprint and the salt, so a key identifies the whole
prefix up to its position and the way it was computed. They are part of the stored format and must never change.
As in vLLM, what token ids do not identify, such as an image, enters the hash of its first block as an extra key.
"""

import hashlib
import struct
from collections.abc import Mapping, Sequence

import attrs
from attrs.validators import gt


@attrs.frozen
class Component:
    """One kind of opaque data, in blocks of `size` bytes."""

    name: str
    size: int = attrs.field(validator=gt(0))
    cumulative: bool = attrs.field(kw_only=True)
    """True if a prefix needs a block for all its tokens, as with KV. False if it needs one at its end alone."""


@attrs.frozen
class Schema:
    """The components of a cached prefix. `fingerprint` must cover everything that can change their bytes."""

    fingerprint: str
    block_tokens: int = attrs.field(validator=gt(0))
    components: tuple[Component, ...] = attrs.field(converter=tuple[Component, ...])
    grid: int = attrs.field(default=attrs.Factory(lambda self: self.block_tokens, takes_self=True), validator=gt(0))
    """A prefix is restored only to a multiple of this."""

    def __attrs_post_init__(self) -> None:
        names = [component.name for component in self.components]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"a schema needs components with distinct names, not {names}")
        if self.grid % self.block_tokens:
            raise ValueError(f"a grid of {self.grid} tokens is no multiple of blocks of {self.block_tokens}")


@attrs.frozen
class Block:
    """Identifies one component's data for the tokens that end at `position`."""

    key: bytes
    component: Component = attrs.field(eq=False)
    position: int = attrs.field(eq=False)
    fingerprint: str = attrs.field(default="", eq=False, kw_only=True)
    """That of its chain's schema."""


class Chain:
    """The blocks of one sequence of token ids. Positions are multiples of the schema's `block_tokens`."""

    def __init__(
        self, schema: Schema, tokens: Sequence[int] = (), salt: str = "", *, extra_keys: Mapping[int, str] | None = None
    ) -> None:
        """Each extra key changes the keys of the block that holds its position, and so of all later ones."""
        self.schema = schema
        self._extra: dict[int, bytes] = {}
        for position, key in sorted((extra_keys or {}).items()):
            index = position // schema.block_tokens
            self._extra[index] = self._extra.get(index, b"") + struct.pack("<Q", position) + _field(key)
        self._digests = [hashlib.sha256(_field("samebits") + _field(schema.fingerprint) + _field(salt)).digest()]
        self._suffixes = {each.name: _field(each.name) + struct.pack("<Q", each.size) for each in schema.components}
        self._rest: list[int] = []
        self.extend(tokens)

    def __len__(self) -> int:
        return (len(self._digests) - 1) * self.schema.block_tokens + len(self._rest)

    def extend(self, tokens: Sequence[int]) -> None:
        pending = [*self._rest, *tokens]
        whole = len(pending) - len(pending) % self.schema.block_tokens
        packed, stride = struct.pack(f"<{whole}I", *pending[:whole]), 4 * self.schema.block_tokens
        for offset in range(0, len(packed), stride):
            block = packed[offset : offset + stride] + self._extra.get(len(self._digests) - 1, b"")
            self._digests.append(hashlib.sha256(b"T" + self._digests[-1] + block).digest())
        self._rest = pending[whole:]

    def digest(self, position: int) -> bytes:
        """The hash of the fingerprint, the salt, and the tokens and extra keys before `position`."""
        index, rest = divmod(position, self.schema.block_tokens)
        if rest or not 0 <= index < len(self._digests):
            raise ValueError(f"no block of {self.schema.block_tokens} tokens ends at {position} of {len(self)}")
        return self._digests[index]

    def path(self, start: int, stop: int) -> list[Block]:
        """The cumulative components' blocks for the tokens from `start` to `stop`, in order of position."""
        step = self.schema.block_tokens
        components = [each for each in self.schema.components if each.cumulative]
        return [self._block(each, end) for end in range(start + step, stop + 1, step) for each in components]

    def state(self, position: int) -> list[Block]:
        """The other components' blocks, for a prefix that ends at `position`."""
        return [self._block(each, position) for each in self.schema.components if not each.cumulative]

    def _block(self, component: Component, position: int) -> Block:
        key = hashlib.sha256(b"K" + self.digest(position) + self._suffixes[component.name]).digest()
        return Block(key, component, position, fingerprint=self.schema.fingerprint)


def _field(text: str) -> bytes:
    """Length-prefixed, so that two pairs of fingerprint and salt never hash alike."""
    data = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(data)) + data
