"""Qwen3.5, dense and with experts: Gated DeltaNet layers, with gated attention in every fourth by default.

Only the language model is served. For text, its multimodal RoPE is ordinary RoPE on the first quarter of each head.
"""

from collections.abc import Sequence

from .._checkpoint.hf_config import HfConfig
from .._layers.attention import AttentionConfig
from .._layers.decoder_layer import DecoderLayerConfig, FeedForwardConfig
from .._layers.gated_delta_net import GdnConfig
from .._layers.mlp import MlpConfig
from .._layers.moe import MoeConfig
from .config import ModelConfig

_LINEAR, _FULL = "linear_attention", "full_attention"


def qwen3_5(hf: HfConfig) -> ModelConfig:
    return hybrid(hf, [MlpConfig.read(hf)] * hf.num_layers)


def qwen3_5_moe(hf: HfConfig) -> ModelConfig:
    hf.require(mlp_only_layers=[], decoder_sparse_step=1, norm_topk_prob=True)
    return hybrid(hf, [MoeConfig.read(hf, shared_expert=True, renormalize=True)] * hf.num_layers)


def hybrid(hf: HfConfig, mlps: Sequence[FeedForwardConfig]) -> ModelConfig:
    """The model with these MLPs, one for each layer."""
    hf.require(attn_output_gate=True)
    attention = AttentionConfig.read(hf, default_head_dim=256, qk_norm=True, output_gate=True)
    interval = hf.size("full_attention_interval", 4)
    default = [_LINEAR if (layer + 1) % interval else _FULL for layer in range(hf.num_layers)]
    layers = [
        DecoderLayerConfig(GdnConfig.read(hf) if kind == _LINEAR else attention, mlp)
        for kind, mlp in zip(hf.layer_types([_LINEAR, _FULL], default), mlps, strict=True)
    ]
    return ModelConfig.read(hf, layers, attention, partial_rotary_factor=0.25, zero_centered_norms=True)
