"""Dense Qwen3: the Llama layout, with each head's query and key normalised."""

from .._checkpoint.hf_config import HfConfig
from .._layers.attention import AttentionConfig
from .._layers.decoder_layer import DecoderLayerConfig
from .._layers.mlp import MlpConfig
from .config import ModelConfig


def qwen3(hf: HfConfig) -> ModelConfig:
    hf.refuse_sliding_windows()
    attention = AttentionConfig.read(hf, default_head_dim=128, qk_norm=True)
    layers = [DecoderLayerConfig(attention, MlpConfig.read(hf)) for _ in hf.layer_types(["full_attention"])]
    return ModelConfig.read(hf, layers, attention)
