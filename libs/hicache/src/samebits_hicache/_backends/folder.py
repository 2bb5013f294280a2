"""The file backend: one file for each value, in a folder that several processes may share.

Readers take no lock: a file is written under another name and renamed. Writers lock `samebits.usage`, which holds the
number of bytes in use. That count is raised before a write and lowered after a removal, so a killed writer can only
leave it too high, and each scan corrects it. Eviction is LRU by modification time. Only files that are named like
blocks are counted or removed. There is no fsync: a file torn by a power cut fails its checksum.

When the disk or a quota is full, the oldest blocks make room. Every write first tries without that, so space that comes
back is used at once.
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
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_NO_ROOM = (*_DISK_FULL, errno.EFBIG)
_SCANNING_SHARE = 0.02
"""The share of the time that `measure` may spend on counting files."""
_SETTLED_NANOSECONDS = 2 * 10**9
"""A file system's clock is coarse: a folder whose time is younger than this may change again and keep that time."""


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
        self._scanned = False
        self._unchanged_since: int | None = None
        """The folder's modification time when `measure` last counted its files."""
        self._next_scan = 0.0
        self._too_much: int | None = None
        """A total for which the disk had no room. It is forgotten once the folder has reached it."""
        with self._errors(), os.fdopen(self._open_usage_file(), "rb") as usage_file:
            text = usage_file.read(_USAGE_DIGITS)
        self._report(int(text) if text.isdigit() else 0)

    def measure(self) -> None:
        """Count the files again if the folder has changed, since anyone may delete some."""
        with self._errors():
            try:
                changed = self._folder.stat().st_mtime_ns
            except FileNotFoundError:
                self._report(0)
                return
            if changed != self._unchanged_since and time.monotonic() >= self._next_scan:
                settled = time.time_ns() - changed > _SETTLED_NANOSECONDS
                with self._locked(scan=True):
                    self._unchanged_since = changed if settled else None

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
        """A value that is too large does not keep the smaller ones from being written."""
        refused: dict[int, str] = {}
        with self._errors(), self._locked() as usage_file:
            for key, value in zip(keys, values, strict=True):
                if len(value) not in refused:
                    try:
                        with self._errors():
                            self._write(self._path(key), value, usage_file)
                    except StoreFullError as error:
                        refused[len(value)] = str(error)
        if refused:
            raise StoreFullError(refused[min(refused)])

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
    def _locked(self, *, scan: bool = False) -> Iterator[int]:
        """The lock belongs to the open file, so it holds between threads too, and ends with a killed process."""
        usage_file = self._open_usage_file()
        try:
            fcntl.flock(usage_file, fcntl.LOCK_EX)
            self._incoming.unlink(missing_ok=True)
            text = os.pread(usage_file, _USAGE_DIGITS, 0)
            if self._scanned and text.isdigit() and not scan:
                self._used = int(text)
            else:
                self._scan()
            try:
                yield usage_file
            finally:
                if self._too_much is not None and self._used >= self._too_much:
                    self._too_much = None
                self._save_usage(usage_file)
        finally:
            os.close(usage_file)

    def _save_usage(self, usage_file: int) -> None:
        self._report(self._used)
        os.pwrite(usage_file, b"%0*d" % (_USAGE_DIGITS, max(self._used, 0)), 0)

    def _report(self, used: int) -> None:
        self.usage = used, min(self._capacity, self._too_much or self._capacity)

    def _scan(self) -> None:
        began, files = time.monotonic(), {}
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if _BLOCK_NAME.fullmatch(entry.name):
                    with contextlib.suppress(FileNotFoundError):
                        files[entry.name] = entry.stat()
        self._used = sum(_on_disk(status.st_size) for status in files.values())
        oldest_first = sorted((status.st_mtime_ns, name) for name, status in files.items())
        self._eviction_candidates = oldest_first[: len(files) // 4 + 1][::-1]
        self._scanned, self._next_scan = True, began + (time.monotonic() - began) / _SCANNING_SHARE

    def _write(self, path: Path, value: memoryview, usage_file: int) -> None:
        size = to_free = _on_disk(len(value))
        if size > self._capacity:
            raise StoreFullError(f"a block of {size} bytes is larger than the store's size of {self._capacity}")
        self._evict_down_to(self._capacity - size)
        while True:
            try:
                self._replace(path, value, usage_file)
                break
            except OSError as error:
                fitted = self._incoming.stat().st_size if self._incoming.exists() else 0
                self._incoming.unlink(missing_ok=True)
                if error.errno not in _DISK_FULL:
                    raise
                self._too_much = self._used + size
                if not self._used or self._used + fitted < len(value):  # Not even an empty folder would have room.
                    raise
            self._evict_down_to(max(self._used - to_free, 0))
            to_free *= 2  # A quota may have been lowered to far less than what is in use.

    def _evict_down_to(self, used: int) -> None:
        while self._used > used:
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

    def _replace(self, path: Path, value: memoryview, usage_file: int) -> None:
        self._used += _on_disk(len(value))
        try:
            self._save_usage(usage_file)
            self._write_incoming(value)
            self._touch(self._incoming)
            replaced = path.stat().st_size if path.exists() else 0
            self._incoming.replace(path)
        except OSError:
            self._used -= _on_disk(len(value))
            raise
        self._used -= _on_disk(replaced)

    def _write_incoming(self, value: memoryview) -> None:
        """Whole mebibytes are written with O_DIRECT where it is supported, which takes far less CPU time."""
        written = 0
        with self._incoming.open("wb") as file:
            if len(value) >= _DIRECT_BYTES:
                with contextlib.suppress(OSError):
                    fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
                # After a short write, writing the rest in the usual way raises the error that was its cause.
                while written % _DIRECT_BYTES == 0 and len(value) - written >= _DIRECT_BYTES:
                    self._aligned[:] = value[written : written + _DIRECT_BYTES]
                    written += os.write(file.fileno(), self._aligned)
                fcntl.fcntl(file, fcntl.F_SETFL, 0)
            file.write(value[written:])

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
