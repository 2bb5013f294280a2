"""Encodes one image, in slices of bounded work, so that the language model can run between them.

Only attention joins an image's patches. So each block takes two passes over them, a few hundred at a time: the first
stores all keys and values, and the second does the rest. Beside those, only the residual stream is held for the whole
image. No bit depends on how the rows or heads are divided.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits_row_kernels import rotary_frequencies

from .._layers.device import Device
from .config import CHANNELS, TowerConfig, VisionConfig

ARITHMETIC_VERSION = 1
"""Raised whenever the bits of an encoding change."""

_EPS = 1e-6


class VisionTower:
    def __init__(self, config: VisionConfig, weights: Mapping[str, Any], device: Device) -> None:
        """`weights` are made by `tower_recipes`, and may be refilled in place while no encoding is open."""
        self.config, self.weights, self.device = config, weights, device
        self.levels = device.place(config.preprocessing.levels())
        self.frequencies = device.place(rotary_frequencies(config.tower.head_dim // 2, config.tower.rope_theta))

    def encode(self, pixels: Tensor, out: Tensor) -> Iterator[int]:
        """From uint8 pixels [height, width, 3] on the host into bfloat16 `out` [tokens, hidden size] on the device.

        Each `next` does one slice of the work, and gives its floating-point operations. `out` is complete with the
        last of them. Several encodings may be open at once, and any may be dropped.
        """
        grid, tower = self._grid(*pixels.shape[:2]), self.config.tower
        if out.shape != (shape := (math.prod(grid) // tower.merge_size**2, tower.out_hidden_size)):
            raise ValueError(f"out must have the shape {list(shape)}, not {list(out.shape)}")
        buffers = {name: self.device.zeros(*each) for name, each in self._buffers(math.prod(grid)).items()}
        done, limit = 0, self.device.kernels.vision.slice_operations
        for upcoming in _Encoding(self, grid, buffers).steps(pixels, out):
            if done and done + upcoming > limit:
                yield done
                done = 0
            done += upcoming
        yield done

    def operations(self, height: int, width: int) -> int:
        """The sum of what `encode` gives. Only matrix products count."""
        tower, patches = self.config.tower, math.prod(self._grid(height, width))
        block = 4 * tower.hidden_size + 2 * tower.intermediate_size + 2 * patches
        merger = tower.merged_size + tower.out_hidden_size
        return 2 * patches * tower.hidden_size * (math.prod(tower.patch_shape) + tower.depth * block + merger)

    def work_bytes(self, height: int, width: int) -> int:
        """The device memory that an encoding takes while it is open, beside `out`."""
        patches = math.prod(self._grid(height, width))
        buffers = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._buffers(patches).values())
        return buffers + CHANNELS * height * width + 2 * patches * torch.int32.itemsize

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        unit, patch = self.config.token_pixels, self.config.tower.patch_size
        if min(height, width) < 1 or height % unit or width % unit:
            raise ValueError(f"an image's sides must be multiples of {unit}, not {width} x {height}")
        return height // patch, width // patch

    def _buffers(self, patches: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        tower, kernels, operand = self.config.tower, self.device.kernels.vision, self.device.operand
        square, pairs = tower.merge_size**2, tower.head_dim // 4
        rows = min(patches, max(kernels.rows // square, 1) * square)
        widest = max(math.prod(tower.patch_shape), 2 * tower.hidden_size, tower.intermediate_size)
        return {
            "residual": ((patches, tower.hidden_size), torch.float32),
            "kv": (kernels.kv_shape(patches, tower.num_heads, tower.head_dim), torch.bfloat16),
            "angles": ((patches, 2, 2 * pairs), torch.float32),
            "axis_angles": ((2 * rows, 2, pairs), torch.float32),
            "normed": ((rows, tower.hidden_size), operand),
            "wide": ((rows * widest,), operand),
            "embeddings": ((rows // square, tower.out_hidden_size), torch.float32),
        }


class _Encoding:
    """Each generator gives the operations of the step that it is about to take."""

    def __init__(self, tower: VisionTower, grid: tuple[int, int], buffers: Mapping[str, Tensor]) -> None:
        self._tower, self._grid, self._buffers = tower, grid, buffers
        self._config, self._weights, self._patches = tower.config.tower, tower.weights, math.prod(grid)
        self._kernels, self._vision = tower.device.kernels, tower.device.kernels.vision
        self._heads = self._config.num_heads, self._config.head_dim

    def steps(self, pixels: Tensor, out: Tensor) -> Iterator[int]:
        device, count = self._tower.device, len(self._buffers["normed"])
        pixels, places = device.place(pixels), device.place(_places(self._config, *self._grid))
        chunks = [slice(first, min(first + count, self._patches)) for first in range(0, self._patches, count)]
        for rows in chunks:
            yield from self._embed(pixels, places[rows], rows)
        for block in (f"blocks.{number}" for number in range(self._config.depth)):
            for rows in chunks:
                yield from self._store_kv(block, rows)
            for rows in chunks:
                yield from self._attend(block, rows)
                yield from self._mlp(block, self._buffers["residual"][rows])
        for rows in chunks:
            yield from self._merge(rows, out)

    def _embed(self, pixels: Tensor, places: Tensor, rows: slice) -> Iterator[int]:
        config, x = self._config, self._buffers["residual"][rows]
        patches = self._wide(len(x), math.prod(config.patch_shape))
        self._vision.cut_patches(pixels, self._tower.levels, places, patches.unflatten(1, config.patch_shape))
        yield from self._linear("patch_embed.proj", patches, x)
        table = self._weights["pos_embed.weight"].unflatten(0, (config.table_side, -1))
        self._vision.add_positions(x, table, places, self._grid)
        # The first half of a head's pairs turn with the patch's row, and the second with its column.
        by_axis = self._buffers["axis_angles"][: 2 * len(x)]
        self._kernels.rotary_angles(places.flatten(), self._tower.frequencies, out=by_axis)
        angles = self._buffers["angles"][rows].unflatten(2, (2, -1))
        self._tower.device.assign(angles, by_axis.unflatten(0, (-1, 2)).transpose(1, 2))

    def _store_kv(self, block: str, rows: slice) -> Iterator[int]:
        normed = self._norm(f"{block}.norm1", self._buffers["residual"][rows])
        both = self._wide(len(normed), 2 * self._config.hidden_size)
        yield from self._linear(f"{block}.attn.kv", normed, both)
        k, v = both.unflatten(1, (2, *self._heads)).unbind(1)
        self._kernels.rotate(k, self._buffers["angles"][rows])
        self._vision.store_full_kv(k, v, self._buffers["kv"], rows.start, self._patches)

    def _attend(self, block: str, rows: slice) -> Iterator[int]:
        x = self._buffers["residual"][rows]
        joined = self._wide(*x.shape)
        yield from self._linear(f"{block}.attn.q", self._norm(f"{block}.norm1", x), joined)
        self._kernels.rotate(q := joined.unflatten(1, self._heads), self._buffers["angles"][rows])
        per_head = 4 * len(x) * self._patches * self._config.head_dim
        together = max(1, self._vision.slice_operations // per_head)
        for queries, kv in zip(q.split(together, 1), self._buffers["kv"].split(together), strict=True):
            yield per_head * len(kv)
            self._vision.attend_fully(queries, kv, self._patches)
        yield from self._linear(f"{block}.attn.proj", joined, x, add=True)

    def _mlp(self, block: str, x: Tensor) -> Iterator[int]:
        inner = self._wide(len(x), self._config.intermediate_size)
        normed = self._norm(f"{block}.norm2", x)
        yield from self._activated(f"{block}.mlp.linear_fc1", normed, inner, tanh=self._config.tanh_gelu)
        yield from self._linear(f"{block}.mlp.linear_fc2", inner, x, add=True)

    def _merge(self, rows: slice, out: Tensor) -> Iterator[int]:
        merged = self._norm("merger.norm", self._buffers["residual"][rows]).view(-1, self._config.merged_size)
        inner, embeddings = self._wide(*merged.shape), self._buffers["embeddings"][: len(merged)]
        yield from self._activated("merger.linear_fc1", merged, inner, tanh=False)
        yield from self._linear("merger.linear_fc2", inner, embeddings)
        first = rows.start // self._config.merge_size**2
        self._vision.store_bfloat16(embeddings, out[first : first + len(merged)])

    def _wide(self, rows: int, width: int) -> Tensor:
        return self._buffers["wide"][: rows * width].view(rows, width)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        out = self._buffers["normed"][: len(x)]
        self._vision.layer_norm(x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"], _EPS, out)
        return out

    def _linear(self, name: str, x: Tensor, out: Tensor, *, add: bool = False) -> Iterator[int]:
        yield 2 * x.numel() * out.shape[1]
        self._kernels.linear(x, self._weights[f"{name}.weight"], out=out, add=add)
        self._kernels.add_bias(out, self._weights[f"{name}.bias"])

    def _activated(self, name: str, x: Tensor, out: Tensor, *, tanh: bool) -> Iterator[int]:
        yield 2 * x.numel() * out.shape[1]
        self._kernels.linear(x, self._weights[f"{name}.weight"], out=out)
        self._vision.gelu(out, self._weights[f"{name}.bias"], tanh=tanh)


def _places(config: TowerConfig, rows: int, columns: int) -> Tensor:
    """int32 [patches, 2]: each patch's row and column. The patches of one token follow one another."""
    side = config.merge_size
    places = np.indices((rows, columns), np.int32).reshape(2, rows // side, side, columns // side, side)
    return torch.from_numpy(np.ascontiguousarray(places.transpose(1, 3, 2, 4, 0)).reshape(-1, 2))
