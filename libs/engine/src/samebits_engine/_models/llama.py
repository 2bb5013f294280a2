"""The Llama layout, as in Llama 2 and 3 and SmolLM2: plain attention and a dense MLP in every layer."""

from .._checkpoint.hf_config import HfConfig
from .._layers.attention import AttentionConfig
from .._layers.decoder_layer import DecoderLayerConfig
from .._layers.mlp import MlpConfig
from .config import ModelConfig


def llama(hf: HfConfig) -> ModelConfig:
    attention = AttentionConfig.read(hf)
    layers = [DecoderLayerConfig(attention, MlpConfig.read(hf)) for _ in hf.layer_types(["full_attention"])]
    return ModelConfig.read(hf, layers, attention)
