"""The shapes to which a GPU pads its batches. They are few, so all their CUDA graphs are captured at start-up.

Each bucket of rows has two shapes: one with a sequence for every row, as in decode, and one with an eighth of that, as
in prefill. Page tables always have their full width. The largest steps run eagerly, since the GPU needs longer to
compute one than the host to launch it.
"""

import gc
from collections.abc import Iterator, Sequence

import torch

from ..._backend import ScheduledChunk
from ..graph_runner import GraphRunner, Pass, Shape
from .device import CudaDevice

_MOST_CAPTURED_ROWS = 2048
_ROWS_PER_PREFILL = 8


class CudaGraphRunner(GraphRunner):
    _device: CudaDevice

    def warm_up(self, compute: Pass, most_rows: int) -> None:
        """Each shape runs on an empty batch, which touches no KV and no state."""
        if self._context:
            self._context.connect()
        if not self._device.warms_up:
            return
        self.load([])
        compiled = set()
        for shape in self._shapes(most_rows):
            variant = (shape.rows - 1).bit_length(), (shape.sequences - 1).bit_length()  # All that selects a kernel.
            if self._device.captures and shape.rows <= _MOST_CAPTURED_ROWS:
                if (compute, shape) not in self._graphs:
                    self._graphs[compute, shape] = self._record(compute, shape)
                    self._graphs[compute, shape]()
            elif variant not in compiled:
                self._launch(compute, shape, self._device.kernels)
            compiled.add(variant)

    def forget_adapted(self) -> None:
        """A graph that was collected in the middle of a capture would break it."""
        super().forget_adapted()
        gc.collect()

    def run(self, compute: Pass) -> torch.Tensor:
        replay = self._graphs.get((compute, self._shape))
        return replay() if replay else self._launch(compute, self._shape, self._device.kernels)

    def _shapes(self, most_rows: int) -> Iterator[Shape]:
        """The largest first, so that later graphs find their scratch memory in the pool that they share."""
        for rows in sorted({self._device.bucket(count + 1) for count in range(most_rows)}, reverse=True):
            yield from dict.fromkeys(self._padded(rows, sequences) for sequences in (rows, 1))

    def _shape_of(self, chunks: Sequence[ScheduledChunk], rows: int) -> Shape:
        return self._padded(self._device.bucket(rows), len(chunks))

    def _padded(self, rows: int, sequences: int) -> Shape:
        few = rows // _ROWS_PER_PREFILL
        most, width = self.pages.in_batch_order.shape
        return Shape(rows, min(few if sequences <= few else rows, most), width)
