"""The model families, by the `model_type` in their `config.json`."""

from collections.abc import Callable
from pathlib import Path

from .._checkpoint.formats import read_checkpoint
from .._checkpoint.hf_config import HfConfig
from .._checkpoint.quantized.config import read_quantization
from .config import ModelConfig
from .llama import llama
from .olmo_hybrid import olmo_hybrid
from .qwen2 import qwen2
from .qwen3 import qwen3
from .qwen3_5 import qwen3_5, qwen3_5_moe
from .qwen3_moe import qwen3_moe
from .qwen3_next import qwen3_next
from .qwen4 import qwen4, qwen4_exp, qwen4_moe

FAMILIES: dict[str, Callable[[HfConfig], ModelConfig]] = {
    "llama": llama,
    "olmo_hybrid": olmo_hybrid,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen4": qwen4,
    "qwen4_text": qwen4,
    "qwen4_moe": qwen4_moe,
    "qwen4_moe_text": qwen4_moe,
    "qwen4_exp": qwen4_exp,
    "qwen4_exp_text": qwen4_exp,
}


def read_config(path: Path) -> ModelConfig:
    """Raises `CheckpointError` for a model that cannot be served. Only `config.json`, or a GGUF header, is read."""
    return model_config(read_checkpoint(path).config)


def model_config(outer: HfConfig) -> ModelConfig:
    model_type = outer.values.get("model_type")
    if (family := FAMILIES.get(str(model_type))) is None:
        known = ", ".join(FAMILIES)
        raise outer.error(f"the architecture {model_type!r} is not supported; model_type must be one of {known}")
    # A multimodal checkpoint nests its language model's settings, but the outer ones say whether the LM head is tied.
    tied = {name: value for name, value in outer.values.items() if name == "tie_word_embeddings"}
    hf = HfConfig(outer.path, outer.section("text_config").values | tied)
    read_quantization(outer)
    return family(hf)
