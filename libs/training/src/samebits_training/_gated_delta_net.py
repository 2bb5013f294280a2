"""Gated DeltaNet. All between its projections is one operation, so none of it is kept for the backward pass."""

import functools
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samebits_engine.modeling import CONV_WIDTH, GdnConfig, ModelConfig, OlmoGdnConfig

from . import _delta_rule, _ops
from ._backend import Backend
from ._batch import Batch
from ._linear import Linear, Weight, parameter

_BFLOAT16_ALIGNMENT = 8  # On a GPU, the engine convolves into FP32 unless k would start at a multiple of 16 bytes.


class GatedDeltaNet(nn.Module):
    def __init__(self, config: GdnConfig, model: ModelConfig, *, fused: bool) -> None:
        """`fused` is Qwen3-Next's layout: two input projections, whose outputs are grouped by key head."""
        super().__init__()
        self.config, self.eps, self.fused = config, config.norm_eps or model.norm.eps, fused
        hidden, heads = model.hidden_size, config.num_value_heads
        channels, values = sum(config.qkv_sizes), config.qkv_sizes[2]
        if isinstance(config, OlmoGdnConfig):
            for name, size in config.input_sizes.items():
                self.add_module(name, Linear(hidden, size))
        elif fused:
            self.in_proj_qkvz, self.in_proj_ba = Linear(hidden, channels + values), Linear(hidden, 2 * heads)
        else:
            self.in_proj_qkv, self.in_proj_z = Linear(hidden, channels), Linear(hidden, values)
            self.in_proj_a, self.in_proj_b = Linear(hidden, heads), Linear(hidden, heads)
        self.conv1d = Weight(channels, 1, CONV_WIDTH)
        self.A_log, self.dt_bias = parameter(heads), parameter(heads)
        self.add_module(config.norm_name, Weight(config.value_dim))  # Never zero-centred.
        self.add_module(config.output_name, Linear(values, hidden))

    def forward(self, residual: Tensor, x: Tensor, batch: Batch) -> Tensor:
        norm, out_proj = (getattr(self, name) for name in (self.config.norm_name, self.config.output_name))
        weights = (each.float() for each in (self.conv1d.weight, self.A_log, self.dt_bias, norm.weight))
        kernel, formula = (functools.partial(each, batch) for each in (self._kernel, self._formula))
        mixed = _ops.kernel_with_formula(kernel, formula, *self._project(x, batch.backend), *weights)
        return cast(Tensor, out_proj(mixed, batch.backend, onto=residual))

    def _project(self, x: Tensor, backend: Backend) -> list[Tensor]:
        """q, k and v side by side; z; a; b."""
        if isinstance(self.config, OlmoGdnConfig):
            *qkv, z, a, b = (getattr(self, name)(x, backend, backend.operand) for name in self.config.input_sizes)
            return [torch.cat(qkv, dim=1), z, a, b]
        if not self.fused:
            separate = self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b
            return [each(x, backend, backend.operand) for each in separate]
        groups = self.config.num_key_heads
        keys, _, values = (size // groups for size in self.config.qkv_sizes)
        qkvz = self.in_proj_qkvz(x, backend, backend.operand).unflatten(1, (groups, -1))
        ba = self.in_proj_ba(x, backend, backend.operand).unflatten(1, (groups, -1))
        q, k, v, z, b, a = (each.flatten(1) for each in (*qkvz.split([keys, keys, values, values], 2), *ba.chunk(2, 2)))
        return [torch.cat([q, k, v], dim=1), z, a, b]

    def _kernel(self, batch: Batch, *inputs: Tensor) -> Tensor:
        qkv, z, a, b, conv, a_log, dt_bias, norm = inputs
        config, backend, kernels = self.config, batch.backend, batch.backend.kernels
        qkv, z = backend.aligned(qkv), backend.aligned(z)
        convolved = backend.empty(qkv.shape, torch.float32 if config.qkv_sizes[0] % _BFLOAT16_ALIGNMENT else qkv.dtype)
        conv_states = conv.new_zeros(batch.sequences, CONV_WIDTH - 1, len(conv))
        kernels.causal_conv(qkv, backend.copy(conv[:, 0].T), conv_states, batch.recurrent, out=convolved)

        (q, k, v), mixed = self._heads(convolved), backend.empty(z.shape, backend.operand)
        states = conv.new_zeros(batch.sequences, config.num_value_heads, config.key_dim, config.value_dim)
        memory = states, batch.recurrent, kernels.open_chunks(batch.sequences, *config.head_sizes)
        inputs = q, k, v, backend.copy(a), backend.copy(b)
        kernels.gated_delta_rule(
            inputs, (a_log, dt_bias), *memory, allow_neg_eigval=config.allow_neg_eigval, out=mixed.view(v.shape)
        )
        return kernels.rms_norm(mixed, norm, self.eps, gate=z, activation=config.output_gate, out=mixed)

    def _formula(self, batch: Batch, *inputs: Tensor) -> Tensor:
        qkv, z, a, b, conv, a_log, dt_bias, norm = inputs

        def padded(qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
            # As an image of one row, whose channels stay last in memory.
            image = F.pad(qkv, (0, 0, CONV_WIDTH - 1, 0))[:, None].permute(0, 3, 1, 2)
            convolved = F.conv2d(image, conv[:, None], groups=len(conv)).permute(0, 2, 3, 1).flatten(1, 2)
            q, k, v = self._heads(F.silu(convolved))
            return _delta_rule.for_device(qkv.device)(q, k, v, log_decay, beta)

        beta = b.sigmoid() * (2 if self.config.allow_neg_eigval else 1)
        mixed = batch.by_sequence(padded, qkv, -a_log.exp() * F.softplus(a + dt_bias), beta).float()
        gate = F.silu(z) if self.config.output_gate == "silu" else z.sigmoid()
        return F.rms_norm(mixed, norm.shape, norm, self.eps).flatten(1) * gate

    def _heads(self, convolved: Tensor) -> list[Tensor]:
        """q, k and v, each as [..., heads, size]."""
        sizes = self.config.key_dim, self.config.key_dim, self.config.value_dim
        parts = convolved.split(self.config.qkv_sizes, dim=-1)
        return [each.unflatten(-1, (-1, size)) for each, size in zip(parts, sizes, strict=True)]
