"""A Gated DeltaNet layer's mixer. Its state is the recurrent matrices followed by the convolution's last inputs."""

import torch

from .._checkpoint.config import DeltaShape
from .loader import Loader
from .step import Step

_TAPS = 4


def state_sizes(shape: DeltaShape) -> list[int]:
    return [shape.value_heads * shape.key_size * shape.value_size, (_TAPS - 1) * shape.channels]


class GatedDelta:
    def __init__(self, load: Loader, shape: DeltaShape, index: int) -> None:
        """`index` counts recurrent layers only."""
        self._shape, self._index, self._eps = shape, index, load.config.eps
        heads, values = shape.value_heads, shape.value_heads * shape.value_size
        parts = {"in_proj_qkv": shape.channels, "in_proj_z": values, "in_proj_a": heads, "in_proj_b": heads}
        self._widths = list(parts.values())
        self._projection = load.stacked(load.config.hidden, **parts)
        self._taps = load.floats("conv1d.weight", shape.channels, 1, _TAPS)[:, 0].T.contiguous()
        self._a_log, self._dt_bias = load.floats("A_log", heads), load.floats("dt_bias", heads)
        self._norm = load.floats("norm.weight", shape.value_size)
        self._output = load.stacked(values, out_proj=load.config.hidden)

    def add_to(self, residual: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, step: Step) -> None:
        shape, kernels, batch = self._shape, step.kernels, step.recurrent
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
        mixed = step.buffer("mixed", self._output.inputs)
        kernels.gated_delta_rule(q, k, v, g, beta, matrices, batch, out=mixed.view(v.shape))
        mixed = kernels.rms_norm(mixed, self._norm, self._eps, gate=z, out=step.operand("mixed", self._output.inputs))
        kernels.linear(mixed, self._output, out=residual, add=True)
