"""What the layers work on in one step. Every tensor has a fixed address, so that a graph can replay the step."""

import functools
from typing import Protocol

import attrs
import torch

from .device import Device
from .kernels import Kernels, PagedBatch, StateBatch


class Buffers:
    """Activation buffers, shared by all layers and steps."""

    def __init__(self, device: Device, most_rows: int) -> None:
        self._device, self._most_rows = device, most_rows
        self._tensors: dict[tuple[str, int, torch.dtype], torch.Tensor] = {}

    def get(self, name: str, rows: int, width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if (name, width, dtype) not in self._tensors:
            unit = self._device.row_alignment
            stride = width + -width % unit + unit  # Rows a power of two apart would compete for the same cache sets.
            self._tensors[name, width, dtype] = self._device.zeros((self._most_rows, stride), dtype)
        return self._tensors[name, width, dtype][:rows, :width]

    def operand(self, name: str, rows: int, width: int) -> torch.Tensor:
        return self.get(name, rows, width, self._device.operand)


@attrs.frozen(kw_only=True, eq=False)
class ImageBatch:
    """What every batch has in a model that takes images."""

    rope_positions: torch.Tensor
    """[3, rows]: for time, height and width. They are equal for text, and after an image less than its index."""
    mrope_section: tuple[int, int, int]
    is_image: torch.Tensor
    embeddings: torch.Tensor
    """[rows, hidden size], valid in the rows of images."""


class ContextParallel(Protocol):
    def attend(
        self, q: torch.Tensor, cache: torch.Tensor, *, gate: torch.Tensor | None, skip_first: bool, out: torch.Tensor
    ) -> None:
        """`q` and `cache` have the heads of `Shard.attention`, and `gate` and `out` this rank's own."""


@attrs.frozen(kw_only=True, eq=False)
class ForwardBatch:
    """The tokens of all sequences, packed one to a row."""

    tokens: torch.Tensor
    positions: torch.Tensor
    """Each token's index in its sequence."""
    live: torch.Tensor
    """One value: the number of rows that are not padding."""
    residual: torch.Tensor
    previous: torch.Tensor
    """For the MTP module: the hidden state before each row's token."""
    paged: PagedBatch
    """Each sequence's rows and KV pages."""
    recurrent: StateBatch
    """Each sequence's rows and recurrent state, and the snapshots to write."""
    buffers: Buffers
    kernels: Kernels
    adapters: torch.Tensor | None = None
    """Each row's adapter slot, or -1. None if no row has an adapter."""
    images: ImageBatch | None = None
    context_parallel: ContextParallel | None = None

    def attend(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        *,
        gate: torch.Tensor | None = None,
        skip_first: bool = False,
        out: torch.Tensor,
    ) -> None:
        """Attention over each row's sequence, on whichever ranks its pages lie."""
        if ranks := self.context_parallel:
            self.kernels.call(functools.partial(ranks.attend, q, cache, gate=gate, skip_first=skip_first, out=out))
        else:
            self.kernels.attend(q, cache, self.paged, gate=gate, skip_first=skip_first, out=out)

    def buffer(self, name: str, width: int) -> torch.Tensor:
        return self.buffers.get(name, len(self.tokens), width)

    def operand(self, name: str, width: int) -> torch.Tensor:
        """A buffer that a GPU may round to bfloat16. On a CPU it is the `buffer` of that name."""
        return self.buffers.operand(name, len(self.tokens), width)
