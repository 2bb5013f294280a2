"""The stored format of a block: a header of 64 bytes, then the payload.

Every later release must read version 1. A block in memory has room for its header, so writing and verifying it copy
nothing. The checksum detects corruption; it is no defence against someone who can write to the store.
"""

import struct

import xxhash

from ._keys import Block

_MAGIC = b"SBHC"
_VERSION = 1
_FIELDS = struct.Struct("<4sIQQ32s")
HEADER_BYTES = _FIELDS.size + 8


def stored_size(block: Block) -> int:
    return HEADER_BYTES + block.component.size


def write_header(block: Block, data: memoryview) -> None:
    """Fill in the header. The payload must already be in `data`."""
    _FIELDS.pack_into(data, 0, _MAGIC, _VERSION, block.position, block.component.size, block.key)
    data[_FIELDS.size : HEADER_BYTES] = _checksum(data)


def find_corruption(block: Block, data: memoryview, length: int) -> str | None:
    """What is wrong with a stored value of `length` bytes, which was read into `data` as far as it fits."""
    if length < HEADER_BYTES:
        return f"it has {length} bytes, fewer than a header"
    magic, version, position, size, key = _FIELDS.unpack_from(data)
    fields = {
        "magic number": (magic, _MAGIC),
        "format version": (version, _VERSION),
        "key": (key.hex(), block.key.hex()),
        "position": (position, block.position),
        "declared size": (size, block.component.size),
        "length": (length, stored_size(block)),
    }
    for name, (found, expected) in fields.items():
        if found != expected:
            return f"its {name} is {found!r}, not {expected!r}"
    if data[_FIELDS.size : HEADER_BYTES] != _checksum(data):
        return "its checksum does not match its bytes"
    return None


def _checksum(data: memoryview) -> bytes:
    digest = xxhash.xxh3_64(data[: _FIELDS.size])
    digest.update(data[HEADER_BYTES:])  # Releases the GIL.
    return digest.digest()
