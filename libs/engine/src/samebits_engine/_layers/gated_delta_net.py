"""A Gated DeltaNet layer's mixer. Its state is the recurrent matrices followed by the convolution's last inputs."""

import torch

from .._checkpoint.config import DeltaShape
from .forward_batch import ForwardBatch
from .loader import Loader

_TAPS = 4


def state_sizes(shape: DeltaShape) -> list[int]:
    return [shape.value_heads * shape.key_size * shape.value_size, (_TAPS - 1) * shape.channels]


class GatedDeltaNet:
    def __init__(self, load: Loader, shape: DeltaShape, index: int) -> None:
        """`index` counts this rank's recurrent layers only."""
        shard = self._shard = load.shard
        self._shape, self._index, self._eps = shard.delta(shape), index, load.config.eps
        heads, values = shape.value_heads, shape.value_heads * shape.value_size
        channels, rest = shard.channels(shape), {"in_proj_z": values, "in_proj_a": heads, "in_proj_b": heads}
        parts = [("in_proj_qkv", shape.channels, rows) for rows in channels]
        parts += [(name, count, shard.of(count)) for name, count in rest.items()]
        self._widths = [self._shape.channels, *map(shard.size, rest.values())]
        self._projection = load.joined(load.config.hidden, parts)
        self._taps = load.floats("conv1d.weight", shape.channels, 1, _TAPS, rows=channels)[:, 0].T.contiguous()
        self._a_log, self._dt_bias = (load.floats(name, heads, rows=[shard.of(heads)]) for name in ("A_log", "dt_bias"))
        self._norm = load.floats("norm.weight", shape.value_size)
        self._output = load.strip(values, out_proj=load.config.hidden)

    def add_to(self, residual: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, step: ForwardBatch) -> None:
        shape, shard, kernels, batch = self._shape, self._shard, step.kernels, step.recurrent
        matrices, recent = step.states[:, self._index].split(state_sizes(shape), dim=1)
        matrices = matrices.unflatten(1, (shape.value_heads, shape.key_size, shape.value_size))
        recent = recent.unflatten(1, (_TAPS - 1, shape.channels))

        projected = kernels.linear(x, self._projection, out=step.buffer("projected", self._projection.outputs))
        qkv, z, a, b = projected.split(self._widths, dim=1)
        qkv = kernels.causal_conv(qkv, self._taps, recent, batch, out=step.buffer("convolved", shape.channels))
        keys = shape.key_heads * shape.key_size
        q, k = qkv[:, : 2 * keys].unflatten(1, (2, shape.key_heads, shape.key_size)).unbind(1)
        v = qkv[:, 2 * keys :].unflatten(1, (shape.value_heads, shape.value_size))
        g, beta = kernels.gates(a, b, self._a_log, self._dt_bias, out=(a, b))
        mixed = shard.own(step.buffer("mixed", self._output.inputs))
        kernels.gated_delta_rule(q, k, v, g, beta, matrices, batch, out=mixed.view(v.shape))
        normed = step.operand("mixed", self._output.inputs)
        kernels.rms_norm(mixed, self._norm, self._eps, gate=z, out=shard.own(normed))
        shard.linear(shard.gather(normed, kernels), self._output, residual, kernels, add=True)
