"""One safetensors file, whose SHA-256 is that of the bytes that were loaded from it.

The fingerprint is made from these digests, so a digest of other bytes would poison every store that the engine writes.
The file is therefore opened once, and read and hashed through that descriptor: renaming another file over it changes
neither. A file that is rewritten in place is refused. Tensors are read and not mapped, since truncating a mapped file
kills the process that reads it.
"""

import hashlib
import json
import logging
import math
import os
from pathlib import Path
from typing import Any

import attrs
import platformdirs
import safetensors
import torch

from .files import CheckpointError

_log = logging.getLogger(__name__)

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}
_LENGTH_BYTES = 8
_HASH_BYTES = 1 << 20
_DIGEST_CHARACTERS = 2 * hashlib.sha256().digest_size


@attrs.frozen
class StoredTensor:
    file: "SafetensorsFile"
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read_rows(self, first: int, count: int, row_shape: tuple[int, ...]) -> torch.Tensor:
        """Consecutive rows, taking the tensor as a list of rows of that shape."""
        row_bytes = math.prod(row_shape) * DTYPES[self.dtype].itemsize
        data = torch.empty(count * row_bytes, dtype=torch.uint8)
        self.file.read_into(data.numpy().data, self.offset + first * row_bytes)
        return data.view(DTYPES[self.dtype]).view(count, *row_shape)


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path, self._hashing = path, True
        try:
            safetensors.safe_open(path, "np")  # Checks the header against the file's length.
            self._descriptor = os.open(path, os.O_RDONLY)
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"{path} cannot be read; is it missing or cut short? {error}") from error
        self._opened = os.fstat(self._descriptor)

    def tensors(self) -> list[StoredTensor]:
        self.read_into(memoryview(length := bytearray(_LENGTH_BYTES)), 0)
        size = min(int.from_bytes(length, "little"), self._opened.st_size)
        self.read_into(memoryview(header := bytearray(size)), _LENGTH_BYTES)
        entries: dict[str, Any] = json.loads(header)
        return [
            StoredTensor(
                self, name, each["dtype"], tuple(each["shape"]), _LENGTH_BYTES + size + each["data_offsets"][0]
            )
            for name, each in entries.items()
            if name != "__metadata__"
        ]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            try:
                count = os.preadv(self._descriptor, [buffer], offset)
            except OSError as error:
                raise CheckpointError(f"{self.path} cannot be read: {error.strerror}") from error
            if not count:
                raise self._changed()
            buffer, offset = buffer[count:], offset + count

    def digest(self) -> str:
        """Safe to call while another thread reads. It can be trusted once `confirm` has passed."""
        memo = self._memo()
        # A memo that another process is still writing, or that was cut short, is too short for a digest.
        if memo.exists() and len(remembered := memo.read_text()) == _DIGEST_CHARACTERS:
            return remembered
        return self._hash()

    def _hash(self) -> str:
        digest, buffer, size = hashlib.sha256(), memoryview(bytearray(_HASH_BYTES)), self._opened.st_size
        for offset in range(0, size, _HASH_BYTES):
            if not self._hashing:
                raise CheckpointError(f"{self.path} was closed before it was hashed")
            self.read_into(piece := buffer[: size - offset], offset)
            digest.update(piece)
        return digest.hexdigest()

    def confirm(self, digest: str) -> None:
        """After the last read: refuse a file that has been written to, and remember the digest for later starts."""
        before, now = self._opened, os.fstat(self._descriptor)
        if _identity(now) == _identity(before):
            self._remember(digest)
            return
        # Moving a file, or setting its owner or mode, changes its ctime too. Only the bytes can tell that from a write.
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns) or self._hash() != digest:
            raise self._changed()

    def stop_hashing(self) -> None:
        self._hashing = False

    def close(self) -> None:
        os.close(self._descriptor)

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path} changed while it was being loaded; start again once it is complete")

    def _memo(self) -> Path:
        return platformdirs.user_cache_path("samebits") / "digests" / "-".join(map(str, _identity(self._opened)))

    def _remember(self, digest: str) -> None:
        memo = self._memo()
        try:
            if not memo.exists() or memo.read_text() != digest:
                memo.parent.mkdir(parents=True, exist_ok=True)
                memo.write_text(digest)
        except OSError as error:
            _log.warning("the digest of %s cannot be kept for later starts: %s", self.path.name, error)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
