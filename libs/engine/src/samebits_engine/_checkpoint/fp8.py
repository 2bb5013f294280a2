"""FP8 (E4M3) matrices with a scale for each block. A value times its scale is rounded to FP32, then to bfloat16."""

from collections.abc import Sequence

import torch

BLOCK = 128
SCALES_SUFFIX = "_scale_inv"
_NAN = 0x7F


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:-2], *(-(-size // BLOCK) for size in shape[-2:])


def dequantize(values: torch.Tensor, scales: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    """`values` are these `rows` of the matrix that `scales` belong to."""
    factors = scales.float()[torch.tensor(rows) // BLOCK].repeat_interleave(BLOCK, dim=1)[:, : values.shape[1]]
    return _widened(values).mul_(factors).bfloat16()


def _widened(values: torch.Tensor) -> torch.Tensor:
    """`values.float()`, which torch computes one value at a time. Moved into FP16's fields, they are 256 times less."""
    codes = values.view(torch.int8)
    if (codes & _NAN).max() == _NAN:
        return values.float()
    return codes.short().mul_(1 << 7).bitwise_and_(~0x4000).view(torch.float16).float().mul_(256)
