"""A model's settings, as they are spelled in its fingerprint.

The fingerprint keys stored state, so this spelling is released: no key here may be renamed, whatever the configs call
it. A new setting gets a key only in models that use it, and so leaves every other model's fingerprint as it is.
"""

import json
from typing import Any

from .._layers.attention import AttentionConfig
from .._layers.gated_delta_net import GdnConfig
from .._layers.mlp import MlpConfig
from .._layers.moe import MoeConfig
from .._layers.ngram_embedding import NgramConfig
from .._layers.olmo import OlmoAttentionConfig
from .._layers.rotary import Llama3Scaling, RopeConfig, YarnScaling
from .._layers.sparse_attention import SparseAttentionConfig
from .config import ModelConfig


def config_numerics(config: ModelConfig) -> dict[str, str]:
    """Every setting that may change a bit of a logit. The context length is none of them."""
    attention, gdn, mlp, moe = config.attention, config.find(GdnConfig), config.find(MlpConfig), config.find(MoeConfig)
    sparse = config.find(SparseAttentionConfig)
    for layer in config.layers:
        if layer.mixer not in (sparse or attention, gdn) or layer.mlp not in (mlp, moe):
            raise NotImplementedError(f"the fingerprint has no spelling for {layer}")
    settings: dict[str, Any] = {
        "qwen": config.norm.zero_centered,
        "recurrent": [layer.mixer == gdn for layer in config.layers],
        "vocabulary": config.vocab_size,
        "hidden": config.hidden_size,
        "intermediate": mlp.intermediate_size if mlp else 0,
        "heads": attention.num_heads,
        "kv_heads": attention.num_kv_heads,
        "head_size": attention.head_dim,
        "eps": config.norm.eps,
        "tied_head": config.tie_word_embeddings,
        "rope": _rope(config.rope),
        "delta": gdn and _gdn(gdn),
    }
    if moe:
        settings["experts"] = _moe(moe, [number for number, layer in enumerate(config.layers) if layer.mlp == moe])
    if isinstance(attention, OlmoAttentionConfig):  # This key stands for the family's norms too.
        settings["olmo"] = {"rotary": attention.rotary}
    if sparse:
        settings["indexer"] = {
            "heads": sparse.num_heads,
            "size": sparse.head_dim,
            "budget": sparse.budget,
            "pool": sparse.pool,
        }
    if config.streams:
        settings["streams"] = {"count": config.streams.count, "rank": config.streams.rank}
    if config.ngrams:
        settings["ngrams"] = [_ngrams(ngrams, layer) for layer, ngrams in config.ngrams.items()]
    # Without this key, "qwen" stands for the q/k norm and the output gate too.
    if (features := _features(attention)) != (["qk_norm", "output_gate"] if config.norm.zero_centered else []):
        settings["attention"] = features
    return {f"config.{name}": json.dumps(value, sort_keys=True) for name, value in settings.items()}


def _features(attention: AttentionConfig) -> list[str]:
    features = {
        "qk_norm": attention.qk_norm,
        "output_gate": attention.output_gate,
        "qkv_bias": attention.qkv_bias,
        "o_bias": attention.o_bias,
    }
    return [name for name, present in features.items() if present]


def _rope(rope: RopeConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {"dimensions": rope.rotary_dim, "base": rope.theta, "factor": rope.factor, "ramp": None}
    if rope.divisors:
        settings["divisors"] = rope.divisors
    match rope.scaling:
        case None:
            return settings
        case Llama3Scaling(short=short, long=long):
            return settings | {"ramp": [short, long]}
        case YarnScaling(low=low, high=high, attention_factor=attention_factor):
            return settings | {"yarn": [low, high, attention_factor]}


def _gdn(gdn: GdnConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "key_heads": gdn.num_key_heads,
        "value_heads": gdn.num_value_heads,
        "key_size": gdn.key_dim,
        "value_size": gdn.value_dim,
    }
    if gdn.allow_neg_eigval:
        settings["allow_neg_eigval"] = True
    return settings if gdn.output_gate == "silu" else settings | {"output_gate": gdn.output_gate}


def _ngrams(ngrams: NgramConfig, layer: int) -> dict[str, Any]:
    return {
        "layer": layer,
        "multipliers": ngrams.hash.multipliers,
        "head_rows": ngrams.hash.sizes,
        "end_token": ngrams.hash.end_token,
        "table_rows": ngrams.table_rows,
        "size": ngrams.size,
        "channels": ngrams.channels,
        "taps": ngrams.taps,
    }


def _moe(moe: MoeConfig, layers: list[int]) -> dict[str, Any]:
    return {
        "layers": layers,
        "count": moe.num_experts,
        "top": moe.top_k,
        "size": moe.intermediate_size,
        "shared_size": moe.shared_intermediate_size,
        "normalize": moe.renormalize,
    }
