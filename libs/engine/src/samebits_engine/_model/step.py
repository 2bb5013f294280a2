"""What the layers work on in one step. Every tensor has a fixed address, so that a step can be replayed."""

import attrs
import torch

from samebits_gdn_kernels import StateBatch
from samebits_row_kernels import Graph, PagedBatch, allocate

_PADDING = 16  # Rows that lie a power of two apart would compete for the same cache sets.


class Buffers:
    """Activations, shared by all layers and steps."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self._tensors: dict[tuple[str, int], torch.Tensor] = {}

    def get(self, name: str, rows: int, width: int) -> torch.Tensor:
        if (name, width) not in self._tensors:
            self._tensors[name, width] = allocate((self._most_rows, width + _PADDING))
        return self._tensors[name, width][:rows, :width]


@attrs.frozen(kw_only=True, eq=False)
class Step:
    tokens: torch.Tensor
    positions: torch.Tensor
    paged: PagedBatch
    recurrent: StateBatch
    kv: torch.Tensor
    """[attention layers, 2, KV heads, pages, page]"""
    states: torch.Tensor
    """[slots, recurrent layers, state]"""
    buffers: Buffers
    on: Graph

    def buffer(self, name: str, width: int) -> torch.Tensor:
        return self.buffers.get(name, len(self.tokens), width)
