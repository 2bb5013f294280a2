"""A full-attention layer's mixer."""

import math

import torch

from samebits_row_kernels import rotary_frequencies

from .._checkpoint.config import ModelConfig
from .forward_batch import ForwardBatch
from .loader import Loader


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
    def __init__(self, load: Loader, index: int, *, skip_first: bool = False) -> None:
        """`index` counts this rank's attention layers only."""
        config, shard, kernels = load.config, load.shard, load.device.kernels
        self._config, self._shard, self._index, self._skip_first = config, shard, index, skip_first
        self._heads, self._kv_heads = shard.size(config.heads), shard.size(config.kv_heads)
        size, hidden = config.head_size, config.hidden
        queries, keys = self._heads * size, self._kv_heads * size
        self._norms = [load.norm_scale(name, size) for name in ("q_norm", "k_norm") if config.qwen]
        self._output = load.strip(config.heads * size, o_proj=hidden)

        # The columns are q | k | v | gate. Qwen stores each head's gate right after its query.
        parts = 2 if config.qwen else 1
        self._projection = kernels.empty_weight(parts * queries + 2 * keys, hidden)
        stored = load.read("q_proj.weight", config.heads * parts * size, hidden).view(-1, parts, size, hidden)
        for number, head in enumerate(stored[shard.of(config.heads)]):
            for part in range(parts):
                kernels.fill(self._projection, part * (queries + 2 * keys) + number * size, head[part])
        for name, first in (("k_proj", queries), ("v_proj", queries + keys)):
            stored = load.read(f"{name}.weight", config.kv_heads * size, hidden)
            kernels.fill(self._projection, first, stored[shard.of(config.kv_heads, size)])

    def remember(self, x: torch.Tensor, angles: torch.Tensor, step: ForwardBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Write the rows' keys and values, and give their queries and gates."""
        config, kernels = self._config, step.kernels
        projected = kernels.linear(x, self._projection, out=step.buffer("projected", self._projection.outputs))
        heads = projected.unflatten(1, (-1, config.head_size))  # [rows, heads of q, k, v and gate, size]
        rotated = self._heads + self._kv_heads
        q, k, v, gate = heads.tensor_split([self._heads, rotated, rotated + self._kv_heads], dim=1)
        for part, scale in zip((q, k), self._norms, strict=False):
            kernels.rms_norm(part.flatten(1), scale, config.eps, out=part.flatten(1))
        kernels.rotate(heads[:, :rotated], angles)
        kernels.store_kv(k, v, step.kv[self._index], step.paged)
        return q, gate

    def add_to(self, residual: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, step: ForwardBatch) -> None:
        kernels, shard = step.kernels, self._shard
        q, gate = self.remember(x, angles, step)
        mixed = step.operand("mixed", self._output.inputs)
        kernels.attend(
            q,
            step.kv[self._index],
            step.paged,
            gate=gate if self._config.qwen else None,
            skip_first=self._skip_first,
            out=shard.own(mixed).view(q.shape),
        )
        shard.linear(shard.gather(mixed, kernels), self._output, residual, kernels, add=True)
