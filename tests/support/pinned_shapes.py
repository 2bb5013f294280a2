"""The configs and tensors of the models whose bits are pinned. Changing one changes its fingerprint."""

CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": 150,
    "hidden_size": 80,
    "intermediate_size": 144,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 48,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
}
SHAPES = {
    "embed_tokens.weight": (150, 80),
    "norm.weight": (80,),
    "layers.0.linear_attn.in_proj_qkv.weight": (128, 80),
    "layers.0.linear_attn.in_proj_z.weight": (96, 80),
    "layers.0.linear_attn.in_proj_a.weight": (2, 80),
    "layers.0.linear_attn.in_proj_b.weight": (2, 80),
    "layers.0.linear_attn.conv1d.weight": (128, 1, 4),
    "layers.0.linear_attn.A_log": (2,),
    "layers.0.linear_attn.dt_bias": (2,),
    "layers.0.linear_attn.norm.weight": (48,),
    "layers.0.linear_attn.out_proj.weight": (80, 96),
    "layers.1.self_attn.q_proj.weight": (256, 80),
    "layers.1.self_attn.k_proj.weight": (64, 80),
    "layers.1.self_attn.v_proj.weight": (64, 80),
    "layers.1.self_attn.o_proj.weight": (80, 128),
    "layers.1.self_attn.q_norm.weight": (32,),
    "layers.1.self_attn.k_norm.weight": (32,),
} | {
    f"layers.{layer}.{name}.weight": shape
    for layer in range(2)
    for name, shape in {
        "input_layernorm": (80,),
        "post_attention_layernorm": (80,),
        "mlp.gate_proj": (144, 80),
        "mlp.up_proj": (144, 80),
        "mlp.down_proj": (80, 144),
    }.items()
}


# What the hybrid lacks: biases, YaRN, plain norms, and experts without a shared one.
QWEN3_MOE = CONFIG | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 1,
    "attention_bias": True,
    "rope_parameters": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128},
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
_PROJECTIONS = {"q": (128, 80), "k": (64, 80), "v": (64, 80), "o": (80, 128)}
_EXPERT = {"gate": (32, 80), "up": (32, 80), "down": (80, 32)}
QWEN3_MOE_SHAPES = {
    "embed_tokens.weight": (150, 80),
    "norm.weight": (80,),
    "layers.0.mlp.gate.weight": (3, 80),
    **{f"layers.0.{name}_layernorm.weight": (80,) for name in ("input", "post_attention")},
    **{f"layers.0.self_attn.{name}_norm.weight": (32,) for name in "qk"},
    **{f"layers.0.self_attn.{name}_proj.weight": shape for name, shape in _PROJECTIONS.items()},
    **{f"layers.0.self_attn.{name}_proj.bias": shape[:1] for name, shape in _PROJECTIONS.items()},
    **{f"layers.0.mlp.experts.{n}.{name}_proj.weight": shape for n in range(3) for name, shape in _EXPERT.items()},
}


def _within(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _with_biases(**shapes):
    return _weights(**shapes) | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


# Residual streams, n-gram embeddings, sparse attention far past its budget, and a vision tower.
QWEN4 = {
    "model_type": "qwen4_exp",
    "image_token_id": 149,
    "tie_word_embeddings": True,
    "text_config": CONFIG
    | {"model_type": "qwen4_exp_text", "eos_token_id": 3, "output_gate_type": "sigmoid"}
    | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    | {"hc_count": 3, "hc_lowrank": 16, "indexer_budget": 48, "indexer_compress_ratio": 4}
    | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 1, "ngram_vocab_size_base": 50}
    | {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}},
    "vision_config": {"depth": 1, "hidden_size": 48, "num_heads": 2, "intermediate_size": 32, "patch_size": 4}
    | {"num_position_embeddings": 9, "out_hidden_size": 80},
}
_MIXING = _weights(hc_norm=(240,), input_mix_weight_down=(16, 240), input_mix_weight_up=(240, 16))
_MLP = _weights(gate_proj=(32, 80), up_proj=(32, 80), down_proj=(80, 32))
_QWEN4_LAYER = {
    **_within("attn_hyper_connection", _MIXING | _weights(block_inject_weight=(3, 240))),
    **_within("mlp_hyper_connection", _MIXING | _weights(block_inject_weight=(3, 240))),
    **_within("mlp", _weights(gate=(2, 80), shared_expert_gate=(1, 80)) | _within("shared_expert", _MLP)),
    **_within("mlp.experts", _within(0, _MLP) | _within(1, _MLP)),
}
QWEN4_SHAPES = {
    **{name: shape for name, shape in SHAPES.items() if "_attn." in name or name.startswith("embed")},
    **_within("hyper_connection_mixer", _MIXING),
    **_within("layers", _within(0, _QWEN4_LAYER) | _within(1, _QWEN4_LAYER)),
    **_within("layers.0.ple", _weights(conv1d=(240, 1, 4), key_proj=(240, 32), value_proj=(80, 32))),
    **_within("layers.0.ple", _weights(norm_conv=(240,), norm_key=(240,), norm_query=(240,))),
    "layers.0.ple.ple_embedding.ngram_embedding.weight": (128, 16),
    **_within("layers.1.self_attn.indexer", _weights(index_qk_proj=(96, 80), q_layernorm=(32,), k_layernorm=(32,))),
    **_within("visual.patch_embed", _with_biases(proj=(48, 3, 2, 4, 4))),
    "visual.pos_embed.weight": (9, 48),
    **_within("visual.blocks.0", _with_biases(norm1=(48,), norm2=(48,))),
    **_within("visual.blocks.0.attn", _with_biases(qkv=(144, 48), proj=(48, 48))),
    **_within("visual.blocks.0.mlp", _with_biases(linear_fc1=(32, 48), linear_fc2=(48, 32))),
    **_within("visual.merger", _with_biases(norm=(48,), linear_fc1=(192, 192), linear_fc2=(80, 192))),
}

OLMO = CONFIG | {"model_type": "olmo_hybrid", "rope_theta": None}
_OLMO_GDN = _weights(q_proj=(16, 80), k_proj=(16, 80), v_proj=(96, 80), g_proj=(96, 80), o_proj=(80, 96), o_norm=(48,))
OLMO_SHAPES = {
    **{name: shape for name, shape in SHAPES.items() if ".mlp." in name or not name.startswith("layers")},
    **_within("layers.0", _weights(attention_layer_norm=(80,), feedforward_layer_norm=(80,))),
    **_within("layers.0.linear_attn", _OLMO_GDN | _weights(a_proj=(2, 80), b_proj=(2, 80))),
    **_within("layers.0.linear_attn", _weights(q_conv1d=(16, 1, 4), k_conv1d=(16, 1, 4), v_conv1d=(96, 1, 4))),
    **_within("layers.0.linear_attn", {"A_log": (2,), "dt_bias": (2,)}),
    **_within("layers.1", _weights(post_attention_layernorm=(80,), post_feedforward_layernorm=(80,))),
    **{f"layers.1.self_attn.{name}_proj.weight": shape for name, shape in _PROJECTIONS.items()},
    **_within("layers.1.self_attn", _weights(q_norm=(128,), k_norm=(64,))),
}
