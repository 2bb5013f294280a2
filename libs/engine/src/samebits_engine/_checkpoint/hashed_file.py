"""A file of weights, whose SHA-256 is that of the bytes that were loaded from it.

The fingerprint is made from these digests, so a digest of other bytes would poison every store that the engine writes.
The file is therefore opened once, and read and hashed through that descriptor: renaming another file over it changes
neither. A file that is rewritten in place is refused. Tensors are read and not mapped, since truncating a mapped file
kills the process that reads it. Only an n-gram table is `mapped`, with guards of its own.
"""

import functools
import hashlib
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

from .files import CheckpointError, refuse_special_file
from .mapped_table import CLOCK_TICK, MappedFile

_log = logging.getLogger(__name__)

_HASH_BYTES, _HASHING_THREADS = 1 << 20, 4
_DIGEST_CHARACTERS = 2 * hashlib.sha256().digest_size


class HashedFile:
    def __init__(self, path: Path) -> None:
        self.path, self._hashing = path, True
        refuse_special_file(path)
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
        self._opened = os.fstat(self._descriptor)
        self.size = self._opened.st_size
        # A write in the same tick of the clock as the last one would leave the file's times as they are.
        time.sleep(min(max(self._opened.st_ctime + CLOCK_TICK - time.time(), 0), CLOCK_TICK))

    @functools.cached_property
    def mapped(self) -> MappedFile:
        """It stays valid after `close`, and learns the file's digest at the next `confirm`."""
        return MappedFile(self.path, self._descriptor, self._opened)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            try:
                count = os.preadv(self._descriptor, [buffer], offset)
            except OSError as error:
                raise CheckpointError(f"{self.path} cannot be read: {error.strerror}") from error
            if not count:
                raise self._changed()
            buffer, offset = buffer[count:], offset + count

    def confirm_start(self, expected: bytearray) -> None:
        """Refuse the file unless it still begins with these bytes, which were read before it was opened here."""
        self.read_into(memoryview(start := bytearray(len(expected))), 0)
        if start != expected:
            raise self._changed()

    def digest(self, *, memo: bool) -> str:
        """Safe to call while another thread reads. It can be trusted once `confirm` has passed."""
        # A memo that another process is still writing, or that was cut short, is too short for a digest.
        if memo and self._memo().exists() and len(remembered := self._memo().read_text()) == _DIGEST_CHARACTERS:
            return remembered
        return self._hash()

    def _hash(self) -> str:
        digest, buffer, size = hashlib.sha256(), memoryview(bytearray(_HASH_BYTES)), self.size
        for offset in range(0, size, _HASH_BYTES):
            if not self._hashing:
                raise CheckpointError(f"{self.path} was closed before it was hashed")
            self.read_into(piece := buffer[: size - offset], offset)
            digest.update(piece)
        return digest.hexdigest()

    def confirm(self, digest: str, *, memo: bool) -> None:
        """After the last read: refuse a file that has been written to, and remember the digest for later starts."""
        before, now = self._opened, os.fstat(self._descriptor)
        if "mapped" in vars(self):
            self.mapped.digest = digest
        if _identity(now) == _identity(before):
            if memo:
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
        return CheckpointError(f"{self.path} changed while it was being loaded; try again once it is complete")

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


class Hashing:
    """Hashes files in the background. Close it before them."""

    def __init__(self, files: Sequence[HashedFile], *, memo: bool = True) -> None:
        """With `memo`, a file that an earlier start has hashed is not hashed again."""
        self._memo = memo
        self._files, self._threads = files, ThreadPoolExecutor(_HASHING_THREADS, "samebits-hash")
        self._digests = [self._threads.submit(file.digest, memo=memo) for file in files]

    def confirmed_digests(self) -> list[str]:
        """To be called after the last read."""
        digests = [digest.result() for digest in self._digests]
        for file, digest in zip(self._files, digests, strict=True):
            file.confirm(digest, memo=self._memo)
        return digests

    def close(self) -> None:
        for file in self._files:
            file.stop_hashing()
        self._threads.shutdown()


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
