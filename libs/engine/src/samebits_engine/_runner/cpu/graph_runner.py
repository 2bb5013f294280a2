"""A CPU pads no batch. It records a graph when a shape first occurs, and keeps those that were used last."""

from collections.abc import Sequence

import torch

from samebits_row_kernels import PAGE_TOKENS

from ..._backend import ScheduledChunk
from ..graph_runner import GraphRunner, Pass, Shape

_GRAPHS_KEPT = 96
_NARROWEST_TABLE = 16


class CpuGraphRunner(GraphRunner):
    def run(self, compute: Pass) -> torch.Tensor:
        key = compute, self._shape
        self._graphs[key] = replay = self._graphs.pop(key, None) or self._record(*key)
        if len(self._graphs) > _GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        return replay()

    def _shape_of(self, chunks: Sequence[ScheduledChunk], rows: int) -> Shape:
        widest = -(-max(chunk.end for chunk in chunks) // PAGE_TOKENS)
        return Shape(rows, len(chunks), 1 << (max(widest, _NARROWEST_TABLE) - 1).bit_length())
