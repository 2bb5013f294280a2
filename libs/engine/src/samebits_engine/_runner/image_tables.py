"""The tables from which a graph reads what images change in a batch: RoPE positions, and some rows' embeddings.

A model that takes images reads them in every step, so images need no graphs of their own.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from .._backend import ScheduledChunk
from .._layers.device import Device
from .._layers.forward_batch import ImageBatch


class ImageTables:
    def __init__(self, mrope_section: tuple[int, int, int], rows: int, hidden_size: int, device: Device) -> None:
        self._mrope_section, self._device = mrope_section, device
        self._by_row = device.table(4, rows)
        """Three RoPE positions, and whether the row is an image's."""
        self._embeddings = device.table(rows, hidden_size // 2)
        """Each value holds two in bfloat16."""

    def load(self, chunks: Sequence[ScheduledChunk], indices: NDArray[np.int32]) -> None:
        """`indices` has the index of each row's token in its sequence."""
        positions, is_image, stop = self._by_row.host[:3], self._by_row.host[3], 0
        positions[:], is_image[:] = indices, 0
        for chunk in chunks:
            rows = slice(stop, stop := stop + len(chunk.tokens))
            if (images := chunk.images) is not None:
                positions[:, rows], is_image[rows] = images.rope_positions, images.is_image
                self._embeddings.host[rows][images.is_image] = images.embeddings.view(np.int32)
                self._device.send(self._embeddings, rows)
            elif chunk.rope_delta:
                positions[:, rows] += chunk.rope_delta
        self._device.send(self._by_row)

    def batch(self, rows: int) -> ImageBatch:
        return ImageBatch(
            rope_positions=self._by_row.device[:3, :rows],
            mrope_section=self._mrope_section,
            is_image=self._by_row.device[3, :rows],
            embeddings=self._embeddings.device[:rows].view(torch.bfloat16),
        )
