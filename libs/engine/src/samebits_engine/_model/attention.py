"""A full-attention layer's mixer."""

import math

import torch

from samebits_row_kernels import rotary_frequencies

from .._checkpoint import ModelConfig
from .loader import Loader
from .step import Step


def scaled_frequencies(config: ModelConfig) -> torch.Tensor:
    """In Python floats, whose arithmetic is the same everywhere."""
    rope, scaled = config.rope, []
    for frequency in rotary_frequencies(rope.dimensions, rope.base).tolist():
        kept = 0.0
        if rope.ramp is not None:
            fast, slow = (math.tau / wavelength for wavelength in rope.ramp)
            kept = float(frequency >= fast) if not slow < frequency < fast else (frequency - slow) / (fast - slow)
        scaled.append(frequency * (kept + (1 - kept) / rope.factor))
    return torch.tensor(scaled, dtype=torch.float32)


class Attention:
    def __init__(self, load: Loader, index: int) -> None:
        """`index` counts attention layers only."""
        config = self._config = load.config
        self._index, kernels = index, load.device.kernels
        size, hidden = config.head_size, config.hidden
        queries, keys = config.heads * size, config.kv_heads * size
        self._norms = [load.norm_scale(name, size) for name in ("q_norm", "k_norm") if config.qwen]
        self._output = load.stacked(queries, o_proj=hidden)

        # The columns are q | k | v | gate. Qwen stores each head's gate right after its query.
        parts = 2 if config.qwen else 1
        self._projection = kernels.empty_weight(parts * queries + 2 * keys, hidden)
        stored = load.read("q_proj.weight", parts * queries, hidden).view(config.heads, parts, size, hidden)
        for head in range(config.heads):
            for part in range(parts):
                kernels.fill(self._projection, part * (queries + 2 * keys) + head * size, stored[head, part])
        kernels.fill(self._projection, queries, load.read("k_proj.weight", keys, hidden))
        kernels.fill(self._projection, queries + keys, load.read("v_proj.weight", keys, hidden))

    def add_to(self, residual: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, step: Step) -> None:
        config, kernels, cache = self._config, step.kernels, step.kv[self._index]
        projected = kernels.linear(x, self._projection, out=step.buffer("projected", self._projection.outputs))
        heads = projected.unflatten(1, (-1, config.head_size))  # [rows, heads of q, k, v and gate, size]
        rotated = config.heads + config.kv_heads
        q, k, v, gate = heads.tensor_split([config.heads, rotated, rotated + config.kv_heads], dim=1)
        for part, scale in zip((q, k), self._norms, strict=False):
            kernels.rms_norm(part.flatten(1), scale, config.eps, out=part.flatten(1))
        kernels.rotate(heads[:, :rotated], angles)
        kernels.store_kv(k, v, cache, step.paged)
        mixed = step.operand("mixed", self._output.inputs)
        kernels.attend(q, cache, step.paged, gate=gate if config.qwen else None, out=mixed.view(q.shape))
        kernels.linear(mixed, self._output, out=residual, add=True)
