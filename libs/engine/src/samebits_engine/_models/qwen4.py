"""Qwen4: Gated DeltaNet layers and sparse attention, on gated residual streams.

`qwen4` is dense. `qwen4_moe` and `qwen4_exp` have experts and n-gram embeddings, and differ only in that the first has
defaults for the indexer.
"""

import attrs

from .._api.validators import naturals
from .._checkpoint.hf_config import HfConfig
from .._layers.attention import AttentionConfig
from .._layers.decoder_layer import FeedForwardConfig
from .._layers.gated_delta_net import GdnConfig
from .._layers.mlp import MlpConfig
from .._layers.moe import MoeConfig
from .._layers.ngram_embedding import NgramConfig
from .._layers.sparse_attention import SparseAttentionConfig
from .._layers.streams import StreamsConfig
from .._layers.streams_layer import StreamsLayerConfig
from .config import ModelConfig

_LINEAR = "linear_attention"
_SPARSE = "indexed_attention", "full_attention", "qwen_sparse_attention"


def qwen4(hf: HfConfig) -> ModelConfig:
    hf.require(ple_layer_ids=[])
    return _model(hf, MlpConfig.read(hf), indexer_heads=16)


def qwen4_moe(hf: HfConfig) -> ModelConfig:
    return _model(hf, _experts(hf), indexer_heads=4)


def qwen4_exp(hf: HfConfig) -> ModelConfig:
    return _model(hf, _experts(hf), indexer_heads=None)


def _experts(hf: HfConfig) -> MoeConfig:
    hf.require(mlp_only_layers=[], decoder_sparse_step=1)
    return MoeConfig.read(hf, shared_expert=True, renormalize=hf.flag("norm_topk_prob", True))


def _model(hf: HfConfig, mlp: FeedForwardConfig, indexer_heads: int | None) -> ModelConfig:
    hf.require(attn_output_gate=True)
    attention = AttentionConfig.read(hf, default_head_dim=256, qk_norm=True, output_gate=True)
    sparse, streams = SparseAttentionConfig.read(hf, attention, default_heads=indexer_heads), StreamsConfig.read(hf)
    interval = hf.size("full_attention_interval", 4)
    default = [_LINEAR if (layer + 1) % interval else _SPARSE[0] for layer in range(hf.num_layers)]
    kinds, gdn = hf.layer_types([_LINEAR, *_SPARSE], default), GdnConfig.read(hf)
    layers = [StreamsLayerConfig(gdn if kind == _LINEAR else sparse, mlp, streams) for kind in kinds]
    for index, number in enumerate(sorted(set(hf.get("ple_layer_ids", naturals, [])))):
        if not 0 < number <= len(layers) or kinds[number - 1] != _LINEAR:
            raise hf.error(f"ple_layer_ids counts from 1 and may list only {_LINEAR} layers, which {number} is not")
        layers[number - 1] = attrs.evolve(layers[number - 1], ngrams=NgramConfig.read(hf, index, streams))
    model = ModelConfig.read(hf, layers, attention, partial_rotary_factor=1.0, zero_centered_norms=True)
    return attrs.evolve(model, streams=streams)
