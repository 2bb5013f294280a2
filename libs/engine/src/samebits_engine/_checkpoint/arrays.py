"""Tensors as numpy arrays, and back. Loading computes with numpy, since torch's threads would compete with its own."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

Array = npt.NDArray[Any]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits_of(tensor: torch.Tensor) -> Array:
    """Integers of the same width, since numpy has neither bfloat16 nor FP8."""
    return tensor.view(_INTEGERS[tensor.itemsize]).numpy()


def from_bits(bits: Array, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(bits).reshape(-1)).view(dtype).view(bits.shape)


def floats_of(tensor: torch.Tensor) -> Array:
    """FP32, from any float of at most 32 bits."""
    if tensor.itemsize == 1:
        values: Array = torch.arange(256, dtype=torch.uint8).view(tensor.dtype).float().numpy()
        return values.take(bits_of(tensor))
    if tensor.dtype == torch.bfloat16:
        return np.left_shift(bits_of(tensor), 16, dtype=np.int32).view(np.float32)
    return tensor.numpy().astype(np.float32, copy=False)
