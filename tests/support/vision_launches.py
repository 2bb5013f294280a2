"""Launches each Triton kernel of a vision tower on meta tensors, so that it can be compiled for a GPU."""

import torch

from samebits_row_kernels import triton_vision

TOWERS = {"small": (12, 64, 3072), "large": (16, 72, 4304)}
"""The heads, their size and the MLP's width, in the 0.8B model's tower and in the 9B's."""


def launch(name, rows=3072):
    heads, size, width = TOWERS[name]
    with torch.device("meta"):
        residual, floats = torch.empty(rows, heads * size), torch.empty(heads * size)
        x, places = residual.bfloat16(), torch.empty(rows, 2, dtype=torch.int32)
        pixels, patches = torch.empty(768, 1024, 3, dtype=torch.uint8), x.new_empty(rows, 3, 2, 16, 16)
        triton_vision.cut_patches(pixels, torch.empty(3, 256), places, patches)
        triton_vision.add_positions(residual, torch.empty(48, 48, heads * size), places, (48, 64))
        triton_vision.layer_norm(residual, floats, floats, 1e-6, x)
        for tanh in (True, False):
            triton_vision.gelu(x.new_empty(rows, width), torch.empty(width), tanh=tanh)
        q, kv = x.unflatten(1, (heads, size)), x.new_empty(triton_vision.kv_shape(rows, heads, size))
        triton_vision.store_full_kv(q, q, kv, 0, rows)
        triton_vision.attend_fully(q, kv, rows)
