"""The header of one GGUF file: its metadata and its list of tensors. Nothing in it is trusted.

The constants are the `gguf` package's, but its `GGUFReader` is not used. That makes numpy arrays for each of half a
million strings, which takes many seconds; it maps the file, so it cannot read one on the hub, and dies with a file that
is truncated; and it loops for as long as a damaged count says.
"""

import math
import struct
from array import array
from pathlib import Path
from typing import Any, Protocol

import attrs
import gguf
import numpy as np
from gguf import GGUFValueType

from ..files import CheckpointError
from .block_types import TYPES, BlockType

_VERSIONS = 2, 3
_LFS_POINTER = b"version https://git-lfs"
_FIRST_READ, _LARGEST_HEADER = 1 << 16, 1 << 28
_MOST_ENTRIES, _MOST_ELEMENTS, _MOST_DIMENSIONS = 1 << 17, 1 << 24, 4
_LENGTH = struct.Struct("<Q")


class Readable(Protocol):
    """A file on this machine or on the hub."""

    path: Path
    size: int

    def read_into(self, buffer: memoryview, offset: int) -> None: ...


@attrs.frozen(eq=False)
class Strings:
    """An array of strings, of which only those that are asked for are decoded."""

    _data: bytearray = attrs.field(repr=False)
    _bounds: "array[int]" = attrs.field(repr=False)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> str:
        return self._data[self._bounds[index] + _LENGTH.size : self._bounds[index + 1]].decode(errors="replace")


@attrs.frozen
class StoredTensor:
    name: str
    type: BlockType
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    path: Path
    offset: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.values * self.type.layout.itemsize

    def read_rows(self, file: Readable, first: int, count: int) -> np.ndarray:
        """uint8 [count, bytes of a row]."""
        data = np.empty(count * self.row_bytes, np.uint8)
        file.read_into(data.data, self.offset + first * self.row_bytes)
        return data.reshape(count, self.row_bytes)


@attrs.frozen(eq=False)
class Header:
    path: Path
    metadata: dict[str, Any]
    """An array is a numpy array or `Strings`."""
    tensors: list[StoredTensor]
    data: bytearray = attrs.field(repr=False)
    """The bytes that it was parsed from."""


def read_header(file: Readable, *, only_start: bool = False) -> Header:
    """With `only_start`, it has no tensors, and its metadata ends before the tokenizer, which is nearly all of it."""
    cursor = _Cursor(file)
    _check_signature(cursor)
    tensor_count, key_count = cursor.count("tensors", _MOST_ENTRIES), cursor.count("settings", _MOST_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.string()) in metadata:
            raise cursor.damaged(f"it has {key!r} twice")
        if only_start and key.startswith("tokenizer."):
            break
        metadata[key] = cursor.value(key)
    entries = [_read_tensor(cursor) for _ in range(0 if only_start else tensor_count)]
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged(f"general.alignment is {alignment!r}, which is no power of two")
    start = cursor.position + -cursor.position % alignment
    tensors = [attrs.evolve(entry, offset=start + entry.offset) for entry in entries]
    if (needed := max((each.offset + each.rows * each.row_bytes for each in tensors), default=0)) > file.size:
        raise CheckpointError(f"{file.path} is cut short: it has {file.size:,} bytes, but its tensors need {needed:,}")
    del cursor.data[cursor.position :]
    return Header(file.path, metadata, tensors, cursor.data)


def _check_signature(cursor: "_Cursor") -> None:
    path = cursor.file.path
    cursor.reach(min(cursor.file.size, len(_LFS_POINTER)))
    if cursor.data.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if cursor.integer(4) != gguf.GGUF_MAGIC:
        # The message may reach an HTTP client, so it quotes nothing from the file.
        is_page = cursor.data[:16].lower().startswith((b"<!doctype html", b"<html"))
        raise CheckpointError(f"{path} is not a GGUF file" + (", but a web page" if is_page else ""))
    if (version := cursor.integer(4)) not in _VERSIONS:
        if int.from_bytes(cursor.data[4:8], "big") in _VERSIONS:
            raise CheckpointError(f"{path} is big-endian; convert it with gguf-convert-endian")
        raise CheckpointError(f"{path} is in version {version} of GGUF, but only versions 2 and 3 are supported")


def _read_tensor(cursor: "_Cursor") -> StoredTensor:
    name, path = cursor.string(), cursor.file.path
    shape = [cursor.integer(8) for _ in range(cursor.count(f"dimensions for {name!r}", _MOST_DIMENSIONS, size=4))][::-1]
    number, offset = cursor.integer(4), cursor.integer(8)
    if (kind := TYPES.get(number)) is None:
        spelled = next((each.name for each in gguf.GGMLQuantizationType if each == number), f"number {number}")
        known = ", ".join(sorted(each.name for each in TYPES.values()))
        raise CheckpointError(f"{path}: {name!r} has the type {spelled}, which is not supported; these are: {known}")
    if not shape or not all(shape) or shape[-1] % kind.values:
        raise cursor.damaged(f"{name!r} has the shape {shape}, which blocks of {kind.name} cannot fill")
    return StoredTensor(name, kind, tuple(shape), path, offset)


class _Cursor:
    """Reads the start of a file in a few growing pieces, since only parsing finds where the header ends."""

    def __init__(self, file: Readable) -> None:
        self.file, self.data, self.position = file, bytearray(), 0

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.file.path} is damaged: {cause}")

    def reach(self, end: int) -> None:
        if end <= (have := len(self.data)):
            return
        if end > _LARGEST_HEADER:
            raise self.damaged(f"its header would have more than {end:,} bytes")
        if end > self.file.size:
            raise CheckpointError(f"{self.file.path} is cut short: it ends in its header, at {self.file.size:,} bytes")
        more = bytearray(min(max(end, 2 * have, _FIRST_READ), self.file.size) - have)
        self.file.read_into(memoryview(more), have)
        self.data += more

    def take(self, size: int) -> bytearray:
        self.reach(end := self.position + size)
        self.position = end
        return self.data[end - size : end]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, things: str, most: int, size: int = 8) -> int:
        if (count := self.integer(size)) > most:
            raise self.damaged(f"it claims {count:,} {things}")
        return count

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self, key: str) -> object:
        if (kind := self.integer(4)) == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            (number,) = self._numbers(key, kind, 1)
            # The shortest decimal that gives this FP32 is what the original config said: 1e-06, not 9.9999999747e-07.
            return float(np.format_float_scientific(number)) if kind == GGUFValueType.FLOAT32 else number.item()
        kind, count = self.integer(4), self.count(f"elements for {key!r}", _MOST_ELEMENTS)
        return self._strings(count) if kind == GGUFValueType.STRING else self._numbers(key, kind, count)

    def _numbers(self, key: str, kind: Any, count: int) -> np.ndarray:
        if (dtype := gguf.GGUFReader.gguf_scalar_to_np.get(kind)) is None:
            raise self.damaged(f"{key!r} has the unknown type {kind}")
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), dtype)

    def _strings(self, count: int) -> Strings:
        data, end, length_at = self.data, self.position, _LENGTH.unpack_from
        bounds = [end]
        while len(bounds) <= count:
            self.reach(end + 8)
            try:
                for _ in range(count + 1 - len(bounds)):
                    bounds.append(end := end + 8 + length_at(data, end)[0])
            except (struct.error, OverflowError):
                continue  # The next length lies beyond what has been read.
        self.reach(end)
        self.position = end
        return Strings(data, array("q", bounds))
