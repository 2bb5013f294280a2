"""Qwen3-Next: Qwen3.5's mixers, with experts and a shared expert. Some layers may have a dense MLP."""

from .._checkpoint.hf_config import HfConfig
from .._layers.moe import read_sparse_and_dense
from .config import ModelConfig
from .qwen3_5 import hybrid


def qwen3_next(hf: HfConfig) -> ModelConfig:
    return hybrid(hf, read_sparse_and_dense(hf, shared_expert=True, renormalize=hf.flag("norm_topk_prob", True)))
