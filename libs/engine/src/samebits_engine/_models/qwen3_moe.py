"""Qwen3 with experts, such as Qwen3-30B-A3B. It has no shared expert, and some layers may have a dense MLP."""

from .._checkpoint.hf_config import HfConfig
from .._layers.attention import AttentionConfig
from .._layers.decoder_layer import DecoderLayerConfig
from .._layers.moe import read_sparse_and_dense
from .config import ModelConfig


def qwen3_moe(hf: HfConfig) -> ModelConfig:
    hf.refuse_sliding_windows(on_all_layers=True)
    # Published configs say num_experts, and `transformers` saves that as num_local_experts.
    hf = HfConfig(hf.path, {"num_experts": hf.values.get("num_local_experts")} | hf.values)
    attention = AttentionConfig.read(hf, qk_norm=True)
    mlps = read_sparse_and_dense(hf, shared_expert=False, renormalize=hf.flag("norm_topk_prob"))
    return ModelConfig.read(hf, [DecoderLayerConfig(attention, mlp) for mlp in mlps], attention)
