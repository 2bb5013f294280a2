"""Qwen2 and Qwen2.5: the Llama layout, with a bias on the query, key and value projections."""

from .._checkpoint.hf_config import HfConfig
from .._layers.attention import AttentionConfig
from .._layers.decoder_layer import DecoderLayerConfig
from .._layers.mlp import MlpConfig
from .config import ModelConfig


def qwen2(hf: HfConfig) -> ModelConfig:
    hf.refuse_sliding_windows()
    attention = AttentionConfig.read(hf, qkv_bias=True, o_bias=False)
    layers = [DecoderLayerConfig(attention, MlpConfig.read(hf)) for _ in hf.layer_types(["full_attention"])]
    return ModelConfig.read(hf, layers, attention)
