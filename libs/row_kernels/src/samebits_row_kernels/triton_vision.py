"""The kernels of `cpu_vision`, for NVIDIA GPUs. Needs the `triton` extra."""

from ._triton.full_attention import attend_fully, kv_shape, store_full_kv
from ._triton.vision import add_positions, cut_patches, gelu, layer_norm, store_bfloat16

ARITHMETIC_VERSION = 1
"""Raised whenever the bits of any result change."""

__all__ = [
    "ARITHMETIC_VERSION",
    "add_positions",
    "attend_fully",
    "cut_patches",
    "gelu",
    "kv_shape",
    "layer_norm",
    "store_bfloat16",
    "store_full_kv",
]
