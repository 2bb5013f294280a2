"""What the layers work on in one step. Every tensor has a fixed address, so that a step can be replayed."""

import attrs
import torch

from .device import Device, Kernels

_PADDING = 16  # Rows that lie a power of two apart would compete for the same cache sets.


class Buffers:
    """Activations, shared by all layers and steps."""

    def __init__(self, device: Device, most_rows: int) -> None:
        self._device, self._most_rows = device, most_rows
        self._tensors: dict[tuple[str, int, torch.dtype], torch.Tensor] = {}

    def get(self, name: str, rows: int, width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if (name, width, dtype) not in self._tensors:
            stride = width + -width % _PADDING + _PADDING  # GPU kernels need aligned rows.
            self._tensors[name, width, dtype] = self._device.zeros((self._most_rows, stride), dtype)
        return self._tensors[name, width, dtype][:rows, :width]

    def operand(self, name: str, rows: int, width: int) -> torch.Tensor:
        return self.get(name, rows, width, self._device.operand)


@attrs.frozen(kw_only=True, eq=False)
class ForwardBatch:
    tokens: torch.Tensor
    positions: torch.Tensor
    live: torch.Tensor
    """One value: the number of rows that are not padding."""
    residual: torch.Tensor
    previous: torch.Tensor
    """For the MTP head: the hidden state before each row's token."""
    paged: object
    recurrent: object
    kv: torch.Tensor
    """[attention layers, 2, KV heads, pages, page]"""
    states: torch.Tensor
    """[slots, recurrent layers, state]"""
    buffers: Buffers
    kernels: Kernels

    def angles(self, frequencies: torch.Tensor) -> torch.Tensor:
        angles: torch.Tensor = self.buffer("angles", 2 * len(frequencies)).unflatten(1, (2, -1))
        self.kernels.rotary_angles(self.positions, frequencies, out=angles)
        return angles

    def buffer(self, name: str, width: int) -> torch.Tensor:
        return self.buffers.get(name, len(self.tokens), width)

    def operand(self, name: str, width: int) -> torch.Tensor:
        """A buffer that only `linear` reads. It may be the `buffer` of that name, or a bfloat16 one."""
        return self.buffers.operand(name, len(self.tokens), width)
