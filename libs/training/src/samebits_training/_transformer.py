"""The decoder layers and their stack, with modules named as in `transformers`. Each repeats the engine's."""

import functools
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
    PostNormLayerConfig,
    SparseAttentionConfig,
    StreamsLayerConfig,
)

from . import _ops
from ._batch import Batch
from ._gated_delta_net import GatedDeltaNet
from ._layers import Attention, Mlp, Moe, RmsNorm
from ._linear import Matrix
from ._sparse_attention import SparseAttention
from ._streams import HyperConnection, NgramEmbedding


class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderLayerConfig, model: ModelConfig, *, fused_gdn: bool) -> None:
        super().__init__()
        self.mixer_name = config.mixer.module
        self.input_layernorm = RmsNorm(model.hidden_size, model.norm)
        self.add_module(self.mixer_name, _mixer(config, model, fused_gdn=fused_gdn))
        self.post_attention_layernorm = RmsNorm(model.hidden_size, model.norm)
        self.mlp = _mlp(config, model)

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


class StreamsLayer(nn.Module):
    def __init__(self, number: int, config: StreamsLayerConfig, model: ModelConfig, *, fused_gdn: bool) -> None:
        super().__init__()
        self.number, self.mixer_name = number, config.mixer.module
        self.add_module(self.mixer_name, _mixer(config, model, fused_gdn=fused_gdn))
        self.mlp = _mlp(config, model)
        self.ple = NgramEmbedding(config.ngrams, model) if config.ngrams else None
        self.attn_hyper_connection = HyperConnection(config.streams, model)
        self.mlp_hyper_connection = HyperConnection(config.streams, model)

    def forward(self, streams: Tensor, batch: Batch) -> Tensor:
        backend, mixer = batch.backend, self.get_submodule(self.mixer_name)
        if self.ple is not None:
            streams = self.ple(streams, batch.ngram_rows[self.number], batch)
        streams = self.attn_hyper_connection(streams, backend, functools.partial(mixer, batch=batch))
        return cast(Tensor, self.mlp_hyper_connection(streams, backend, functools.partial(self.mlp, backend=backend)))


class Transformer(nn.Module):
    """All but the LM head."""

    def __init__(self, config: ModelConfig, *, fused_gdn: bool) -> None:
        super().__init__()
        self.embed_tokens, self.streams = Matrix(config.hidden_size, config.vocab_size), config.streams
        self.layers = nn.ModuleList(_layer(number, config, fused_gdn=fused_gdn) for number in range(len(config.layers)))
        if config.streams:
            self.hyper_connection_mixer = HyperConnection(config.streams, config, writes=False)
        else:
            self.norm = RmsNorm(config.hidden_size, config.norm)
        self.gradient_checkpointing = False

    def forward(self, batch: Batch) -> Tensor:
        residual = _ops.embed(batch.tokens, self.embed_tokens.weight, batch.backend)
        if self.streams:
            residual = residual.repeat(1, self.streams.count)
        for layer in self.layers:
            if self.gradient_checkpointing and torch.is_grad_enabled():
                residual = torch.utils.checkpoint.checkpoint(layer, residual, batch, use_reentrant=False)
            else:
                residual = layer(residual, batch)
        if self.streams:
            return cast(Tensor, self.hyper_connection_mixer(residual, batch.backend))
        return cast(Tensor, self.norm(residual, batch.backend, torch.float32))


def _layer(number: int, model: ModelConfig, *, fused_gdn: bool) -> nn.Module:
    match config := model.layers[number]:
        case StreamsLayerConfig():
            return StreamsLayer(number, config, model, fused_gdn=fused_gdn)
        case PostNormLayerConfig():
            return PostNormLayer(config, model)
    return DecoderLayer(config, model, fused_gdn=fused_gdn)


def _mixer(layer: DecoderLayerConfig, model: ModelConfig, *, fused_gdn: bool) -> nn.Module:
    match layer.mixer:
        case AttentionConfig():
            return Attention(layer.mixer, model)
        case SparseAttentionConfig():
            return SparseAttention(layer.mixer, model)
        case GdnConfig():
            return GatedDeltaNet(layer.mixer, model, fused=fused_gdn)
    raise NotImplementedError(f"{type(layer.mixer).__name__} cannot be trained")


def _mlp(layer: DecoderLayerConfig, model: ModelConfig) -> nn.Module:
    match layer.mlp:
        case MlpConfig():
            return Mlp(layer.mlp.intermediate_size, model.hidden_size)
        case MoeConfig():
            return Moe(layer.mlp, model.hidden_size)
    raise NotImplementedError(f"{type(layer.mlp).__name__} cannot be trained")
