"""Norms, attention and MLPs, with their parameters named and shaped as in `transformers`.

Each repeats the engine's layer of the same name: the same kernels in the same order, rounding to the backend's
`operand` type in the same places. Only the fusing of projections is left out, which changes no bit.
"""

from typing import cast

import torch
from torch import Tensor, nn

from samebits_engine.modeling import (
    AttentionConfig,
    ModelConfig,
    MoeConfig,
    NormConfig,
    OlmoAttentionConfig,
)

from . import _ops
from ._backend import Backend
from ._batch import Batch
from ._linear import Experts, Linear, parameter


class RmsNorm(nn.Module):
    def __init__(self, size: int, config: NormConfig) -> None:
        super().__init__()
        self.weight, self.config = parameter(size), config

    @property
    def scale(self) -> Tensor:
        return self.weight.float() + 1 if self.config.zero_centered else self.weight

    def forward(self, x: Tensor, backend: Backend, dtype: torch.dtype) -> Tensor:
        return _ops.rms_norm(x, self.scale, self.config.eps, backend, dtype)


class Attention(nn.Module):
    def __init__(self, config: AttentionConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config, size, hidden = config, config.head_dim, model.hidden_size
        self.q_proj = Linear(hidden, config.num_heads * size * (2 if config.output_gate else 1), bias=config.qkv_bias)
        self.k_proj = Linear(hidden, config.num_kv_heads * size, bias=config.qkv_bias)
        self.v_proj = Linear(hidden, config.num_kv_heads * size, bias=config.qkv_bias)
        self.o_proj = Linear(config.num_heads * size, hidden, bias=config.o_bias)
        olmo = isinstance(config, OlmoAttentionConfig)
        self.qk_norm, self.rotary = config.qk_norm or olmo, getattr(config, "rotary", True)
        if self.qk_norm:
            self.q_norm = RmsNorm(config.num_heads * size if olmo else size, model.norm)
            self.k_norm = RmsNorm(config.num_kv_heads * size if olmo else size, model.norm)

    def forward(self, residual: Tensor | None, x: Tensor, batch: Batch) -> Tensor:
        backend, heads = batch.backend, (-1, self.config.head_dim)
        q, k, v = (each(x, backend, backend.operand) for each in (self.q_proj, self.k_proj, self.v_proj))
        gate = None
        if self.config.output_gate:  # Each head's gate follows its query.
            q, gate = (each.contiguous() for each in q.unflatten(1, (self.config.num_heads, 2, -1)).unbind(2))
        if self.qk_norm:
            q, k = self.q_norm(q.flatten(1), backend, q.dtype), self.k_norm(k, backend, k.dtype)
        q, k = (each.flatten(1).unflatten(1, heads) for each in (q, k))
        if self.rotary:
            q, k = _ops.rotate(q, batch), _ops.rotate(k, batch)
        mixed = self._attend(x, q, k, v.unflatten(1, heads), gate, batch)
        return cast(Tensor, self.o_proj(mixed.flatten(1), backend, onto=residual))

    def _attend(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, batch: Batch) -> Tensor:
        return _ops.attend(q, k, v, gate, batch)


class Mlp(nn.Module):
    def __init__(self, size: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = Linear(hidden, size), Linear(hidden, size), Linear(size, hidden)

    def forward(self, residual: Tensor | None, x: Tensor, backend: Backend) -> Tensor:
        expanded = _ops.silu_and_mul(self.gate_proj(x, backend), self.up_proj(x, backend), backend)
        return cast(Tensor, self.down_proj(expanded, backend, onto=residual))


class Moe(nn.Module):
    def __init__(self, config: MoeConfig, hidden: int) -> None:
        super().__init__()
        self.config, self.gate, self.experts = config, Linear(hidden, config.num_experts), Experts(config, hidden)
        if config.shared_intermediate_size:
            self.shared_expert = Mlp(config.shared_intermediate_size, hidden)
            self.shared_expert_gate = Linear(hidden, 1)

    def forward(self, residual: Tensor, x: Tensor, backend: Backend) -> Tensor:
        chosen, shares = _ops.route(self.gate(x, backend), self.config, backend)
        shared = gate = None
        if self.config.shared_intermediate_size:
            shared, gate = self.shared_expert(None, x, backend), self.shared_expert_gate(x, backend)
        return _ops.add_experts(residual, self.experts(x, chosen, backend), shares, shared, gate, backend)
