"""Olmo Hybrid: Gated DeltaNet layers, with attention in every fourth by default. Its defaults are `transformers`'."""

import logging

import attrs

from .._api.validators import instance
from .._checkpoint.hf_config import HfConfig
from .._layers.mlp import MlpConfig
from .._layers.olmo import OlmoAttentionConfig, OlmoGdnConfig, PostNormLayerConfig, PreNormLayerConfig
from .config import ModelConfig

_log = logging.getLogger(__package__)

_LINEAR, _FULL = "linear_attention", "full_attention"
_INTERVAL = 4


def olmo_hybrid(hf: HfConfig) -> ModelConfig:
    attention, mlp, count = OlmoAttentionConfig.read(hf, rotary=_has_rope(hf)), MlpConfig.read(hf), hf.num_layers
    recurrent, full = PreNormLayerConfig(_gdn(hf), mlp), PostNormLayerConfig(attention, mlp)
    default = [_LINEAR if (layer + 1) % min(_INTERVAL, count) else _FULL for layer in range(count)]
    kinds = hf.layer_types([_LINEAR, _FULL], default)
    return ModelConfig.read(hf, [recurrent if kind == _LINEAR else full for kind in kinds], attention)


def _gdn(hf: HfConfig) -> OlmoGdnConfig:
    hf.require(output_gate_type="silu")
    heads = hf.size("num_attention_heads")
    key_heads = hf.size("linear_num_key_heads", heads)
    key_dim = hf.size("linear_key_head_dim", 3 * hf.size("hidden_size") // (4 * key_heads))
    sizes = {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": hf.size("linear_num_value_heads", heads),
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": hf.size("linear_value_head_dim", 2 * key_dim),
    }
    gdn = OlmoGdnConfig.read(HfConfig(hf.path, hf.values | sizes))
    return attrs.evolve(gdn, allow_neg_eigval=hf.flag("linear_allow_neg_eigval", True))


def _has_rope(hf: HfConfig) -> bool:
    """Only a `rope_theta` that is there and null turns RoPE off. One that is absent has its default."""
    older, newer = (hf.get(name, instance(dict), {}) for name in ("rope_scaling", "rope_parameters"))
    settings = hf.values | (older or newer)
    if "rope_theta" not in settings:
        advice = 'for a model that was trained without RoPE, add "rope_theta": null'
        _log.warning("%s has no rope_theta, so RoPE is on, as in transformers; %s", hf.path, advice)
    return settings.get("rope_theta", True) is not None
