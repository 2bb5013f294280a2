"""Writing files that a server may be reading. Each appears whole or not at all, and a failure keeps the old one."""

import contextlib
import json
import os
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_METADATA = {"format": "pt"}
_LENGTH_BYTES = 8  # A safetensors file is the length of a header, that header in JSON, and the tensors' bytes.
_COPY_BYTES = 1 << 24


class OpenFile:
    """A safetensors file whose tensors are copied without being loaded, even after it has lost its name."""

    def __init__(self, path: Path, confirm: Callable[[], None]) -> None:
        """`confirm` raises if the file has been overwritten."""
        self._descriptor, self._confirm = os.open(path, os.O_RDONLY), confirm
        weakref.finalize(self, os.close, self._descriptor)
        length = int.from_bytes(os.pread(self._descriptor, _LENGTH_BYTES, 0), "little")
        self.entries: dict[str, Any] = json.loads(os.pread(self._descriptor, length, _LENGTH_BYTES))
        self._data = _LENGTH_BYTES + length

    def size(self, name: str) -> int:
        start, end = self.entries[name]["data_offsets"]
        return int(end - start)

    def copy(self, name: str, target: BinaryIO) -> None:
        start, end = (self._data + offset for offset in self.entries[name]["data_offsets"])
        for first in range(start, end, _COPY_BYTES):
            target.write(os.pread(self._descriptor, min(_COPY_BYTES, end - first), first))
        self._confirm()


def gathered(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """A parameter's own memory. Or, if FSDP has sharded it, a copy on the CPU that all ranks put together."""
    values = parameter.detach()
    return values.full_tensor().to("cpu", dtype) if isinstance(values, DTensor) else values


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    with _replacing(path) as partial:
        partial.touch()
        usual = partial.stat().st_mode
        safetensors.torch.save_file(tensors, partial, metadata=_METADATA)
        partial.chmod(usual)  # safetensors lets only the owner read, and a server may run as another user.


def write_with_copies(tensors: dict[str, Tensor], copied: Mapping[str, OpenFile], path: Path) -> None:
    """`write_tensors`, and after those the tensors of these names from other files."""
    saved = memoryview(safetensors.torch.save(tensors, _METADATA))
    data = _LENGTH_BYTES + int.from_bytes(saved[:_LENGTH_BYTES], "little")
    entries, end = json.loads(bytes(saved[_LENGTH_BYTES:data])), len(saved) - data
    for name, source in copied.items():
        entries[name] = source.entries[name] | {"data_offsets": [end, end + source.size(name)]}
        end += source.size(name)
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)  # This aligns the tensors.
    with _replacing(path) as partial, partial.open("wb") as file:
        file.writelines([len(header).to_bytes(_LENGTH_BYTES, "little"), header, saved[data:]])
        for name, source in copied.items():
            source.copy(name, file)


def write_bytes(content: bytes, path: Path) -> None:
    with _replacing(path) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")  # Ranks on several hosts may write the same file.
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
