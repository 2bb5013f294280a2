"""Memory for weights. They lie end to end, so that huge pages cover them whole and none is half empty.

A step reads every weight, and with small pages that costs a few percent in TLB misses, and loading a page fault for
every 4 KiB. Each weight's pages go back to the system as soon as it is dropped.
"""

import math
import mmap
import threading
import weakref

import torch

from ..simd.memory import reserve

_REGION_BYTES = 256 << 20


class _Arena:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._region: mmap.mmap | None = None
        self._used = 0

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A zeroed, page-aligned CPU tensor that is not empty."""
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if self._region is None or self._used + size > len(self._region):
                self._region, self._used = reserve(max(size, _REGION_BYTES)), 0
            region, start = self._region, self._used
            self._used += size + -size % mmap.PAGESIZE
        pages = memoryview(region)[start : start + size]
        weakref.finalize(pages, region.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
        return torch.frombuffer(pages, dtype=dtype).view(shape)


allocate_weight = _Arena().allocate
