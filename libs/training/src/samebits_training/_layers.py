"""The model, with its modules and parameters named and shaped as in `transformers`.

Each layer repeats the engine's layer of the same name: the same kernels in the same order, rounding to the backend's
`operand` type in the same places. Only the fusing of projections is left out, which changes no bit.
"""

from typing import cast

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from samebits_engine.modeling import (
    AttentionConfig,
    DecoderLayerConfig,
    GdnConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    NormConfig,
    OlmoAttentionConfig,
    PostNormLayerConfig,
)

from . import _ops
from ._backend import Backend
from ._batch import Batch
from ._gated_delta_net import GatedDeltaNet
from ._linear import Experts, Linear, Matrix, parameter


class RmsNorm(nn.Module):
    def __init__(self, size: int, config: NormConfig) -> None:
        super().__init__()
        self.weight, self.config = parameter(size), config

    def forward(self, x: Tensor, backend: Backend, dtype: torch.dtype) -> Tensor:
        scale = self.weight.float() + 1 if self.config.zero_centered else self.weight
        return _ops.rms_norm(x, scale, self.config.eps, backend, dtype)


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
        mixed = _ops.attend(q, k, v.unflatten(1, heads), gate, batch)
        return cast(Tensor, self.o_proj(mixed.flatten(1), backend, onto=residual))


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


class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderLayerConfig, model: ModelConfig, *, fused_gdn: bool) -> None:
        super().__init__()
        self.mixer_name, hidden = config.mixer.module, model.hidden_size
        self.input_layernorm = RmsNorm(hidden, model.norm)
        match config.mixer:
            case AttentionConfig():
                self.add_module(self.mixer_name, Attention(config.mixer, model))
            case GdnConfig():
                self.add_module(self.mixer_name, GatedDeltaNet(config.mixer, model, fused=fused_gdn))
            case _:
                raise NotImplementedError(f"{type(config.mixer).__name__} cannot be trained")
        self.post_attention_layernorm = RmsNorm(hidden, model.norm)
        match config.mlp:
            case MlpConfig():
                self.mlp: nn.Module = Mlp(config.mlp.intermediate_size, hidden)
            case MoeConfig():
                self.mlp = Moe(config.mlp, hidden)
            case _:
                raise NotImplementedError(f"{type(config.mlp).__name__} cannot be trained")

    def forward(self, residual: Tensor, batch: Batch) -> Tensor:
        backend, mixer = batch.backend, self.get_submodule(self.mixer_name)
        residual = mixer(residual, self.input_layernorm(residual, backend, backend.operand), batch)
        return cast(
            Tensor, self.mlp(residual, self.post_attention_layernorm(residual, backend, backend.operand), backend)
        )


class PostNormLayer(nn.Module):
    def __init__(self, config: PostNormLayerConfig, model: ModelConfig) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(config.mixer, model), Mlp(config.mlp.intermediate_size, model.hidden_size)
        self.post_attention_layernorm = RmsNorm(model.hidden_size, model.norm)
        self.post_feedforward_layernorm = RmsNorm(model.hidden_size, model.norm)

    def forward(self, residual: Tensor, batch: Batch) -> Tensor:
        backend = batch.backend
        out = self.post_attention_layernorm(self.self_attn(None, residual, batch), backend, torch.float32)
        residual = _ops.add_bias(residual, out, backend)
        out = self.post_feedforward_layernorm(self.mlp(None, residual, backend), backend, torch.float32)
        return _ops.add_bias(residual, out, backend)


class Transformer(nn.Module):
    """All but the LM head."""

    def __init__(self, config: ModelConfig, *, fused_gdn: bool) -> None:
        super().__init__()
        self.embed_tokens = Matrix(config.hidden_size, config.vocab_size)
        self.layers = nn.ModuleList(
            PostNormLayer(layer, config)
            if isinstance(layer, PostNormLayerConfig)
            else DecoderLayer(layer, config, fused_gdn=fused_gdn)
            for layer in config.layers
        )
        self.norm = RmsNorm(config.hidden_size, config.norm)
        self.gradient_checkpointing = False

    def forward(self, batch: Batch) -> Tensor:
        residual = _ops.embed(batch.tokens, self.embed_tokens.weight, batch.backend)
        for layer in self.layers:
            if self.gradient_checkpointing and torch.is_grad_enabled():
                residual = torch.utils.checkpoint.checkpoint(layer, residual, batch, use_reentrant=False)
            else:
                residual = layer(residual, batch)
        return cast(Tensor, self.norm(residual, batch.backend, torch.float32))
