"""The contents of `config.json` for models of published sizes. Needs no torch."""


def _model(model_type, layers, hidden, heads, kv_heads, **settings):
    return {
        "model_type": model_type,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "eos_token_id": 0,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": False,
    } | settings


def _hybrid(value_heads):
    return {
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    }


def _experts(count, size):
    sizes = dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], size)
    return {"num_experts": count, "num_experts_per_tok": 8} | sizes


_YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}

_OLMO = {"linear_key_head_dim": 96, "linear_value_head_dim": 192, "rope_parameters": {"rope_theta": None}}

_QWEN4 = _hybrid(32) | {"output_gate_type": "sigmoid"}
_QWEN4_MOE = _QWEN4 | _experts(512, 512) | {"num_experts_per_tok": 10, "ple_layer_ids": [1]}

SHAPES = {
    "0.8B": _model("qwen3_5_text", 24, 1024, 8, 2, intermediate_size=3584, tie_word_embeddings=True, **_hybrid(16)),
    "9B": _model("qwen3_5_text", 32, 4096, 16, 4, intermediate_size=12288, **_hybrid(32)),
    "27B": _model("qwen3_5_text", 64, 5120, 24, 4, intermediate_size=17408, **_hybrid(48)),
    "35B-A3B": _model("qwen3_5_moe_text", 40, 2048, 16, 2, **_hybrid(32), **_experts(256, 512)),
    # Qwen3-30B-A3B, but with a bias and YaRN, which covers the kernels that only attention-only families use.
    "30B-A3B": _model(
        "qwen3_moe", 48, 2048, 32, 4, head_dim=128, attention_bias=True, rope_parameters=_YARN, **_experts(128, 768)
    ),
    # Olmo-Hybrid-7B, whose heads are no powers of two.
    "Olmo-7B": _model("olmo_hybrid", 32, 3840, 30, 30, intermediate_size=11008, vocab_size=100352, **_OLMO),
    # The sizes that `transformers` has as its defaults, and one layer with n-gram embeddings.
    "Qwen4": _model("qwen4_text", 40, 2048, 16, 2, intermediate_size=12288, **_QWEN4),
    "Qwen4-MoE": _model("qwen4_moe_text", 40, 2048, 16, 2, **_QWEN4_MOE),
}


def shortened(config):
    """With one layer of each kind, which launches the same kernels as all of them."""
    if "full_attention_interval" in config:
        return config | {"num_hidden_layers": 2, "full_attention_interval": 2}
    return config | {"num_hidden_layers": 2 if config["model_type"] == "olmo_hybrid" else 1}
