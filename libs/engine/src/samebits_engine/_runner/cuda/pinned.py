"""Page-locked blocks for the host tier.

torch rounds each pinned allocation up to a power of two, and a block with its header is just over one. So blocks are
cut from larger slabs, and a freed block waits for the next of its size. Any thread may take or drop one.
"""

import collections
import weakref

import numpy as np
import torch
from numpy.typing import NDArray

from samebits_hicache import TierOptions

_SMALLEST_SLAB = 64 << 20
_FEWEST_BLOCKS = 4
_ALIGNMENT = 256


class PinnedBlocks:
    def __init__(self, tiers: TierOptions, *, pin: bool) -> None:
        self._pin = pin
        self._free: dict[int, collections.deque[NDArray[np.uint8]]] = {}

    def take(self, size: int) -> memoryview:
        free = self._free.setdefault(size, collections.deque())
        try:
            block = free.pop()
        except IndexError:
            block, *others = self._cut_slab(size)
            free.extend(others)
        lent = block[:size]
        weakref.finalize(lent, free.append, block)
        return lent.data

    def _cut_slab(self, size: int) -> list[NDArray[np.uint8]]:
        stride = size + -size % _ALIGNMENT
        length = max(_SMALLEST_SLAB, 1 << (_FEWEST_BLOCKS * stride - 1).bit_length())
        slab = torch.empty(length, dtype=torch.uint8, pin_memory=self._pin).numpy()
        return [slab[first : first + stride] for first in range(0, length - stride + 1, stride)]
