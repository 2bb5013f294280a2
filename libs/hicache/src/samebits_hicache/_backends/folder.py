"""The file backend: one file for each value, in a folder that several processes may share.

Readers take no lock: a file is written under another name and renamed. Writers lock `samebits.usage`, which holds the
number of bytes in use. That count is raised before a write and lowered after a removal, so a killed writer can only
leave it too high, and each scan corrects it. Eviction is LRU by modification time. Only files that are named like
blocks are counted or removed. There is no fsync: a file torn by a power cut fails its checksum.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from .store import StoreError, StoreFullError

_BLOCK_NAME = re.compile(r"[0-9a-f]{64}\.block")
_DISK_BLOCK = 4096
_DIRECT_BYTES = 2**20
_USAGE_DIGITS = 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class FolderStore:
    def __init__(self, folder: Path, capacity: int) -> None:
        self.name = str(folder)
        self.usage: tuple[int, int] | None = None
        self._folder = folder
        self._incoming = folder / "samebits.incoming"
        self._capacity = capacity
        self._aligned = mmap.mmap(-1, _DIRECT_BYTES)
        self._used = 0
        self._eviction_candidates: list[tuple[int, str]] = []
        """Times and names of the oldest files at the last scan, oldest last. Any file written since is newer."""
        with self._errors():
            os.close(self._open_usage_file())

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        with self._errors():
            return [self._path(key).exists() for key in keys]

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        with self._errors():
            return [self._touch(self._path(key)) for key in keys]

    def read(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        with self._errors(), contextlib.ExitStack() as stack:
            files = [self._start_reading(key, stack) for key in keys]
            return [None if file is None else _read(file, buffer) for file, buffer in zip(files, buffers, strict=True)]

    def write(self, keys: Sequence[bytes], values: Sequence[memoryview]) -> None:
        with self._errors(), self._locked() as usage_file:
            for key, value in zip(keys, values, strict=True):
                self._make_room(_on_disk(len(value)))
                self._used += _on_disk(len(value))
                self._save_usage(usage_file)
                self._replace(self._path(key), value)

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._errors(), self._locked():
            for key in keys:
                self._remove(self._path(key))

    def close(self) -> None:
        """No file stays open between calls."""

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}.block"

    def _touch(self, path: Path) -> bool:
        now = time.time_ns()  # The kernel's own stamp is too coarse to order the blocks of one prefix.
        try:
            os.utime(path, ns=(now, now))
        except FileNotFoundError:
            return False
        except PermissionError:
            os.utime(path)  # Only the owner may choose the time.
        return True

    def _start_reading(self, key: bytes, stack: contextlib.ExitStack) -> int | None:
        """Starts readahead, so that all the files of a batch are in flight before the first is read."""
        try:
            file = os.open(self._path(key), os.O_RDONLY)
        except FileNotFoundError:
            return None
        stack.callback(os.close, file)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_WILLNEED)
        return file

    def _open_usage_file(self) -> int:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return os.open(self._folder / "samebits.usage", os.O_RDWR | os.O_CREAT, 0o666)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """The lock belongs to the open file, so it holds between threads too, and ends with a killed process."""
        usage_file = self._open_usage_file()
        try:
            fcntl.flock(usage_file, fcntl.LOCK_EX)
            self._incoming.unlink(missing_ok=True)
            text = os.pread(usage_file, _USAGE_DIGITS, 0)
            if self.usage is not None and text.isdigit():
                self._used = int(text)
            else:
                self._scan()
            try:
                yield usage_file
            finally:
                self._save_usage(usage_file)
        finally:
            os.close(usage_file)

    def _save_usage(self, usage_file: int) -> None:
        self.usage = self._used, self._capacity
        os.pwrite(usage_file, b"%0*d" % (_USAGE_DIGITS, max(self._used, 0)), 0)

    def _scan(self) -> None:
        with os.scandir(self._folder) as entries:
            files = {entry.name: entry.stat() for entry in entries if _BLOCK_NAME.fullmatch(entry.name)}
        self._used = sum(_on_disk(status.st_size) for status in files.values())
        oldest_first = sorted((status.st_mtime_ns, name) for name, status in files.items())
        self._eviction_candidates = oldest_first[: len(files) // 4 + 1][::-1]

    def _make_room(self, size: int) -> None:
        if size > self._capacity:
            raise StoreFullError(f"a block of {size} bytes is larger than the store's size of {self._capacity}")
        while self._used + size > self._capacity:
            if not self._eviction_candidates:
                self._scan()
                continue
            last_used, name = self._eviction_candidates.pop()
            self._remove(self._folder / name, if_last_used=last_used)

    def _remove(self, path: Path, *, if_last_used: int | None = None) -> None:
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            if if_last_used in (None, status.st_mtime_ns):
                path.unlink()
                self._used -= _on_disk(status.st_size)

    def _replace(self, path: Path, value: memoryview) -> None:
        try:
            self._write_incoming(value)
            self._touch(self._incoming)
            replaced = path.stat().st_size if path.exists() else 0
            self._incoming.replace(path)
        except OSError:
            self._incoming.unlink(missing_ok=True)
            self._used -= _on_disk(len(value))
            raise
        self._used -= _on_disk(replaced)

    def _write_incoming(self, value: memoryview) -> None:
        """Whole mebibytes are written with O_DIRECT where it is supported, which takes far less CPU time."""
        whole = len(value) - len(value) % _DIRECT_BYTES
        with self._incoming.open("wb") as file:
            if whole:
                with contextlib.suppress(OSError):
                    fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
                for offset in range(0, whole, _DIRECT_BYTES):
                    self._aligned[:] = value[offset : offset + _DIRECT_BYTES]
                    if os.write(file.fileno(), self._aligned) < _DIRECT_BYTES:
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                fcntl.fcntl(file, fcntl.F_SETFL, 0)
            file.write(value[whole:])

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise (StoreFullError if error.errno in _NO_ROOM else StoreError)(str(error)) from error


def _read(file: int, buffer: memoryview) -> int:
    with open(file, "rb", closefd=False) as reader:
        filled = reader.readinto(buffer)
    return filled if filled < len(buffer) else os.fstat(file).st_size


def _on_disk(size: int) -> int:
    return size + -size % _DISK_BLOCK
