"""A matrix that stays in its files, which are memory-mapped: only the rows that are read take any memory.

Other weights are safe once they are loaded, but these files can change under the engine. A row from other bytes would
poison every store, so each read ends by confirming that its files are as they were hashed. Renaming or deleting them
does no harm. A process is killed if it touches a mapped page that a file has lost, so the system copies the rows
instead, in one call for many, and reports that as an error.
"""

import ctypes
import hashlib
import logging
import mmap
import os
import resource
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import numpy as np

from .arrays import Array
from .files import CheckpointError

_log = logging.getLogger(__name__)

CLOCK_TICK = 0.02  # Linux stamps files with a clock that moves at least every 10 ms.
_MOST_ROWS_PER_CALL = 1024  # IOV_MAX
_THREADS = 16  # They wait for the disk, so there may be more of them than cores.
_LEAST_ROWS = 16  # For a call or a thread.

_pwritev = ctypes.CDLL(None, use_errno=True).pwritev
_pwritev.argtypes, _pwritev.restype = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64), ctypes.c_ssize_t


class MappedFile:
    digest: str | None = None
    """The SHA-256 that stands for the file in the fingerprint, once that is known."""

    def __init__(self, path: Path, descriptor: int, status: os.stat_result) -> None:
        """It outlives `descriptor`. `status` is the file's from before it was hashed."""
        self._path, self._descriptor, self._good = path, os.dup(descriptor), status
        self._bad: os.stat_result | None = None
        weakref.finalize(self, os.close, self._descriptor)
        try:
            self._pages = mmap.mmap(descriptor, status.st_size, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path} cannot be mapped: {error}") from error
        self._pages.madvise(mmap.MADV_RANDOM)
        self.address: int = np.frombuffer(self._pages, np.uint8).ctypes.data

    def is_untouched(self) -> bool:
        """Since it was last found to have the right bytes. Linking or deleting it changes only its ctime and links."""
        now, good = os.fstat(self._descriptor), self._good
        if not self._bad and now.st_nlink != good.st_nlink and _stamps(now)[:2] == _stamps(good)[:2]:
            self._good = good = now
        return _stamps(now) == _stamps(good)

    def hash_again(self) -> None:
        """Raises `CheckpointError` unless the file has its old bytes, as after `touch` or `mv`."""
        now = os.fstat(self._descriptor)
        if now.st_size == self._good.st_size and not (self._bad and _stamps(self._bad) == _stamps(now)):
            _log.warning("%s has been touched while its n-gram table is in use, so it is hashed again", self._path)
            time.sleep(CLOCK_TICK)
            with open(self._descriptor, "rb", closefd=False) as file:
                file.seek(0)
                if hashlib.file_digest(file, "sha256").hexdigest() == self.digest:
                    self._good, self._bad = now, None
                    return
        self._bad = now
        raise CheckpointError(
            f"{self._path} has been overwritten while its n-gram table is in use; "
            "write its old bytes back into it, or update the weights"
        )


@attrs.frozen
class Extent:
    """Consecutive rows in one file."""

    file: MappedFile
    offset: int
    rows: int


class MappedTable:
    """For one thread at a time."""

    def __init__(self, extents: Sequence[Extent], row_bytes: int, decode: Callable[[Array], Array]) -> None:
        """`decode` turns uint8 [rows, row_bytes] into FP32 values."""
        self._row_bytes, self._decode = row_bytes, decode
        self._files = [extent.file for extent in extents]
        self._firsts = np.cumsum([0, *(extent.rows for extent in extents)])
        self._addresses = np.array([extent.file.address + extent.offset for extent in extents])
        self._scratch = [_scratch_file()]
        weakref.finalize(self, _close_all, self._scratch)

    def read(self, rows: Array) -> Array:
        """FP32 [rows, width]. Raises `CheckpointError` if a file no longer has the bytes that were hashed."""
        if len(rows) and not 0 <= rows.min() <= rows.max() < self._firsts[-1]:
            raise IndexError(f"rows {rows.min()} to {rows.max()} are asked of a table of {self._firsts[-1]}")
        extents = self._firsts.searchsorted(rows, "right") - 1
        addresses = self._addresses[extents] + (rows - self._firsts[extents]) * self._row_bytes
        files = {self._files[extent] for extent in np.unique(extents).tolist()}
        while True:
            data, complete = self._copy(addresses)
            if _confirm(files):
                break
        if not complete:
            raise CheckpointError("the n-gram table cannot be read from its files; is their disk still there?")
        return self._decode(data)

    def confirm(self) -> None:
        """Raises as `read` does, for a caller that has read the files in some other way."""
        _confirm(set(self._files))

    def _copy(self, addresses: Array) -> tuple[Array, bool]:
        """Also returns whether every row could be read.

        Threads cost more than rows in the page cache do, above all if another thread wants the GIL. So this thread
        copies ever more rows at a time, and shares out the rest only once it has had to wait for the disk.
        """
        data, waits = np.empty((len(addresses), self._row_bytes), np.uint8), _waits_for_disk()
        done, complete = 0, True
        while done < len(addresses) and _waits_for_disk() == waits:
            rows = slice(done, done + min(max(3 * done, _LEAST_ROWS), _MOST_ROWS_PER_CALL))
            complete &= _copy_rows(addresses[rows], data[rows], self._scratch[0])
            done = rows.stop
        if done < len(addresses):
            complete &= self._copy_in_threads(addresses[done:], data[done:])
        return data, complete

    def _copy_in_threads(self, addresses: Array, out: Array) -> bool:
        threads = min(-(-len(addresses) // _LEAST_ROWS), _THREADS)
        self._scratch += [_scratch_file() for _ in range(len(self._scratch), threads)]
        with ThreadPoolExecutor(threads, "samebits-table") as pool:
            shares = np.array_split(addresses, threads), np.array_split(out, threads)
            return all(list(pool.map(_copy_rows, *shares, self._scratch)))


def _confirm(files: Iterable[MappedFile]) -> bool:
    """Returns false if some had to be hashed again."""
    touched = [file for file in files if not file.is_untouched()]
    for file in touched:
        file.hash_again()
    return not touched


def _waits_for_disk() -> int:
    """How many page faults of this process have needed a read so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def _copy_rows(addresses: Array, out: Array, scratch: int) -> bool:
    vectors = np.empty((len(addresses), 2), np.int64)  # struct iovec
    vectors[:, 0], vectors[:, 1] = addresses, out.shape[1]
    for first in range(0, len(out), _MOST_ROWS_PER_CALL):
        rows = out[first : first + _MOST_ROWS_PER_CALL]
        if _pwritev(scratch, vectors[first:].ctypes.data, len(rows), 0) != rows.nbytes:
            return False
        os.preadv(scratch, [rows.data], 0)
    return True


def _scratch_file() -> int:
    """The descriptor of a file without a name, in memory if the system has those."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("samebits-rows")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _stamps(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
