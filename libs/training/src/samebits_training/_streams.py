"""Qwen4's gated residual streams, and the n-gram embedding that adds to them. A row has its streams side by side."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samebits_engine.modeling import ModelConfig, NgramConfig, StreamsConfig

from ._backend import Backend
from ._batch import Batch
from ._linear import Linear, Weight
from ._ops import kernel_with_formula

_LEAST_SCORE = 1e-6


class StreamNorm(Weight):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model.residual_size)
        self.size, self.eps = model.hidden_size, model.norm.eps

    def forward(self, streams: Tensor, backend: Backend) -> Tensor:
        def kernel(x: Tensor, scale: Tensor) -> Tensor:
            return backend.kernels.norm_streams(x, scale, self.eps, out=backend.empty(x.shape, backend.operand))

        def formula(x: Tensor, scale: Tensor) -> Tensor:
            return (F.rms_norm(x.unflatten(1, scale.shape), [self.size], eps=self.eps) * scale).flatten(1)

        return kernel_with_formula(kernel, formula, streams, self.weight.float().view(-1, self.size) + 1)


class HyperConnection(nn.Module):
    """The way from the streams into one block, and back if it `writes`."""

    def __init__(self, config: StreamsConfig, model: ModelConfig, *, writes: bool = True) -> None:
        super().__init__()
        self.count, self.size, width = config.count, model.hidden_size, model.residual_size
        self.hc_norm = StreamNorm(model)
        self.input_mix_weight_down, self.input_mix_weight_up = Linear(width, config.rank), Linear(config.rank, width)
        if writes:
            self.block_inject_weight = Linear(width, config.count)

    def forward(
        self, streams: Tensor, backend: Backend, block: Callable[[Tensor, Tensor], Tensor] | None = None
    ) -> Tensor:
        """The streams after `block`, which is given zeros to add to and its input. Without one, that input in FP32."""
        normed = self.hc_norm(streams, backend)
        low = _scaled_silu(self.input_mix_weight_down(normed, backend), 1 / self.count, backend)
        gates = self.input_mix_weight_up(low, backend, backend.operand)
        x = _mix(normed, gates, self.size, backend, backend.operand if block else torch.float32)
        if block is None:
            return x
        output = block(backend.empty(x.shape).zero_(), x)
        return _spread(streams, output, self.block_inject_weight(normed, backend), backend)


class NgramEmbedding(nn.Module):
    """Its table is frozen, and no parameter: the batch brings the rows."""

    def __init__(self, config: NgramConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.key_proj, self.value_proj = Linear(config.size, config.channels), Linear(config.size, model.hidden_size)
        self.norm_key, self.norm_query, self.norm_conv = StreamNorm(model), StreamNorm(model), StreamNorm(model)
        self.conv1d = Weight(config.channels, 1, config.taps)

    def forward(self, streams: Tensor, rows: Tensor, batch: Batch) -> Tensor:
        backend = batch.backend
        k, value = (each(rows, backend, backend.operand) for each in (self.key_proj, self.value_proj))
        gated = _gate_value(self.norm_query(streams, backend), self.norm_key(k, backend), value, backend)
        convolved = _dilated_conv(self.norm_conv(gated, backend), self.conv1d.weight, self.config.hash.length, batch)
        return _spread(_spread(streams, gated, None, backend), convolved, None, backend)


def _scaled_silu(x: Tensor, scale: float, backend: Backend) -> Tensor:
    def kernel(x: Tensor) -> Tensor:
        return backend.kernels.scaled_silu(x, scale, out=backend.empty(x.shape, backend.operand))

    return kernel_with_formula(kernel, lambda x: F.silu(x * scale), x)


def _mix(streams: Tensor, gates: Tensor, size: int, backend: Backend, dtype: torch.dtype) -> Tensor:
    def kernel(streams: Tensor, gates: Tensor) -> Tensor:
        return backend.kernels.mix_streams(streams, gates, out=backend.empty((len(streams), size), dtype))

    def formula(streams: Tensor, gates: Tensor) -> Tensor:
        return torch.unflatten(streams * gates.sigmoid(), 1, (-1, size)).mean(1)

    return kernel_with_formula(kernel, formula, streams, gates)


def _spread(streams: Tensor, x: Tensor, gates: Tensor | None, backend: Backend) -> Tensor:
    """Adds `x` to each stream with its gate's weight. Without gates, `x` is as wide as all streams."""

    def kernel(streams: Tensor, x: Tensor, gates: Tensor | None = None) -> Tensor:
        backend.kernels.spread(x, out := backend.copy(streams), gates=gates)
        return out

    def formula(streams: Tensor, x: Tensor, gates: Tensor | None = None) -> Tensor:
        if gates is None:
            return streams + x
        return streams + (x[:, None] * (2 * (gates / gates.shape[1]).sigmoid())[..., None]).flatten(1)

    return kernel_with_formula(kernel, formula, streams, x, gates)


def _gate_value(q: Tensor, k: Tensor, value: Tensor, backend: Backend) -> Tensor:
    def formula(q: Tensor, k: Tensor, value: Tensor) -> Tensor:
        size = value.shape[1]
        scores = torch.unflatten(q * k, 1, (-1, size)).sum(2, keepdim=True) * size**-0.5
        gates = torch.sigmoid(scores.abs().clamp_min(_LEAST_SCORE).sqrt() * scores.sign())
        return (gates * value[:, None]).flatten(1)

    def kernel(q: Tensor, k: Tensor, value: Tensor) -> Tensor:
        return backend.kernels.gate_value(q, k, value, out=backend.empty(q.shape, backend.operand))

    return kernel_with_formula(kernel, formula, q, k, value)


def _dilated_conv(x: Tensor, weight: Tensor, dilation: int, batch: Batch) -> Tensor:
    backend, reach = batch.backend, (weight.shape[2] - 1) * dilation

    def kernel(x: Tensor, weight: Tensor) -> Tensor:
        taps, states = backend.copy(weight[:, 0].T), weight.new_zeros(batch.sequences, reach, len(weight))
        out = backend.empty(x.shape, backend.operand)
        return backend.kernels.dilated_conv(x, taps, states, batch.recurrent, dilation=dilation, out=out)

    def padded(weight: Tensor, x: Tensor) -> Tensor:
        return F.conv1d(F.pad(x.mT, (reach, 0)), weight, dilation=dilation, groups=len(weight)).mT

    def formula(x: Tensor, weight: Tensor) -> Tensor:
        return F.silu(batch.by_sequence(functools.partial(padded, weight), x))

    return kernel_with_formula(kernel, formula, x, weight.float())
