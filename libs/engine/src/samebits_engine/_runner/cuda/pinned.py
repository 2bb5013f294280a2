"""Page-locked memory for the blocks of the host tier, and for those on their way to or from a store.

Pinning stalls the GPU, so there is one arena, pinned at start-up. It is divided into equal cells, about one page each.
A block takes any free cells, and is lent as one piece for each run of them. So pages and snapshots share the whole
arena, and it cannot become too fragmented for either. Any thread may take or drop a block. Whoever issues a copy keeps
the block until that has completed, as `Tiers` does.
"""

import collections
import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samebits_hicache import HEADER_BYTES, Move, TierOptions

from ..host_memory import HostTiers, require_free

MOST_PADDING = 0.02
"""The share by which whole cells may exceed a block, unless it is so small that alignment adds more."""
_ALIGNMENT = 64
_TAKEN, _FREE = b"\0", b"\1"
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU.


class _Piece(np.ndarray[Any, np.dtype[np.uint8]]):
    """Keeps a run of cells taken for as long as any view of it lives."""

    owner: "PinnedBlocks"
    span: tuple[int, int]

    def __del__(self) -> None:
        """The garbage collector may call this on a thread that holds the owner's lock, so it takes none."""
        if "owner" in vars(self):  # Slices of a piece have none.
            self.owner._dropped.append(self.span)


class PinnedBlocks:
    def __init__(self, payloads: Sequence[int], budget: int, *, pin: bool) -> None:
        """Room for any mix of blocks with payloads of these sizes, up to `budget` bytes with their headers."""
        sizes = [HEADER_BYTES + payload for payload in payloads if payload] or [HEADER_BYTES]
        self._cell = _choose_cell(sizes)
        cells = max(math.ceil(budget * self.padded(size) / size / self._cell) for size in sizes)
        self.memory = _allocate(cells * self._cell)
        self._cells = bytearray(_FREE) * cells
        self._free, self._next = cells, 0
        self._dropped = collections.deque[tuple[int, int]]()
        self._lock = threading.Lock()
        self._unpin: Callable[[], object] = lambda: None
        if pin and cells:
            _pin(self.memory)
            self._unpin = finalizer = weakref.finalize(self, _unpin, self.memory)
            finalizer.atexit = False

    def padded(self, size: int) -> int:
        """The bytes of the whole cells that a block of this size takes."""
        return size + -size % self._cell

    def take(self, size: int) -> list[memoryview]:
        """Pieces that together have `size` bytes.

        An I/O thread may hold its blocks for a moment after their room in the budget has gone to others. If the arena
        is full for that reason, the block is ordinary memory, whose copies are slower but the same.
        """
        with self._lock:
            spans = self._claim(self.padded(size) // self._cell)
        pieces = []
        for start, stop in spans:
            piece = self.memory[start : min(stop, start + size)].view(_Piece)
            piece.owner, piece.span, size = self, (start, stop), size - len(piece)
            pieces.append(piece.data)
        return pieces or [np.empty(size, np.uint8).data]

    def spans(self, move: Move) -> list[tuple[int, int]] | None:
        """Where the cells of a move's block start and stop in `memory`, or None if it is not a block from here."""
        spans, skipped = [], HEADER_BYTES
        for view in (move.data, *move.rest):
            piece = view.obj
            if not isinstance(piece, _Piece) or piece.owner is not self or len(piece) != skipped + len(view):
                return None
            spans.append(piece.span)
            skipped = 0
        return spans

    def close(self) -> None:
        """No copy may be in flight. Blocks that are still held stay readable, and the memory goes with the last."""
        self._unpin()
        with self._lock:
            self.memory, self._cells, self._free = _allocate(0), bytearray(), 0

    def _claim(self, count: int) -> list[tuple[int, int]]:
        """The search goes on from where the last one ended, so blocks that are taken together tend to be adjacent."""
        cells, cell, spans = self._cells, self._cell, list[tuple[int, int]]()
        while cells and self._dropped:
            start, stop = (offset // cell for offset in self._dropped.popleft())
            cells[start:stop] = _FREE * (stop - start)
            self._free += stop - start
        if count > self._free:
            return spans
        self._free -= count
        if count > 1 and (run := self._find(_FREE * count)) >= 0:
            self._next = run
        while count:
            start = self._find(_FREE)
            if (stop := cells.find(_TAKEN, start, start + count)) < 0:
                stop = min(start + count, len(cells))
            cells[start:stop] = _TAKEN * (stop - start)
            spans.append((start * cell, stop * cell))
            self._next, count = stop, count - (stop - start)
        return spans

    def _find(self, run: bytes) -> int:
        found = self._cells.find(run, self._next)
        return found if found >= 0 else self._cells.find(run)


def host_budget(tiers: TierOptions, payloads: Sequence[int], *, store: bool) -> int:
    """The most bytes of blocks that the tiers hold at once. Raises `ValueError` if the host has fewer."""
    needs = HostTiers(tiers, store).needs(payloads)
    budget = sum(needs.values())
    require_free(needs | {"padding": math.ceil(budget * MOST_PADDING)})
    return budget


def _choose_cell(sizes: Sequence[int]) -> int:
    """The smallest block, or else the largest whole fraction of it, that leaves little padding in every block."""
    parts = 0
    while True:
        parts += 1
        cell = -(-min(sizes) // (parts * _ALIGNMENT)) * _ALIGNMENT
        if cell == _ALIGNMENT or all(-size % cell <= MOST_PADDING * size for size in sizes):
            return cell


def _allocate(size: int) -> NDArray[np.uint8]:
    """torch would round a pinned allocation up to a power of two, and never give it back."""
    if not size:
        return np.empty(0, np.uint8)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Huge pages are faster to pin, where the system has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _pin(memory: NDArray[np.uint8]) -> None:
    runtime = torch.cuda.cudart()
    if int(error := runtime.cudaHostRegister(memory.ctypes.data, len(memory), _PORTABLE)):
        raise ValueError(
            f"CUDA cannot pin {len(memory) / 2**20:,.0f} MiB for the host cache and the staging buffer: "
            f"{runtime.cudaGetErrorString(error)}"
        )


def _unpin(memory: NDArray[np.uint8]) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)
