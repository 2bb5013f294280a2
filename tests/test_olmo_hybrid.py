"""What only Olmo Hybrid has. The tests that run over all families cover the rest."""

import json
import logging
import random

import pytest
import safetensors.torch
import torch
import transformers

from checkpoints import FAMILIES, VOCABULARY, edit_config, tiny_model, write_checkpoint
from oracle import distances, engine_scores, small_engine
from samebits_engine import CheckpointError
from samebits_engine._checkpoint.quantize_on_load import QuantizeOnLoad
from samebits_engine._checkpoint.weights import SafetensorsWeights
from samebits_engine._models.registry import read_config
from samebits_training import Policy

TOKENS = random.Random(0).choices(range(VOCABULARY), k=150)
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
LAYER = "model.layers.0."


def write(folder, **settings):
    return write_checkpoint(folder, tiny_model("olmo_hybrid", **TWO_LAYERS | settings))


def as_published(model):
    """OLMo-core's names, in the GDN layers alone, and a convolution for each of q, k and v."""
    tensors = model.state_dict()
    tensors[f"{LAYER}attention_layer_norm.weight"] = tensors.pop(f"{LAYER}input_layernorm.weight")
    tensors[f"{LAYER}feedforward_layer_norm.weight"] = tensors.pop(f"{LAYER}post_attention_layernorm.weight")
    for letter, part in zip("qkv", tensors.pop(f"{LAYER}linear_attn.conv1d.weight").split([32, 32, 128]), strict=True):
        tensors[f"{LAYER}linear_attn.{letter}_conv1d.weight"] = part.clone()
    return tensors


def shapes(folder):
    return {name: each.shape for name, each in safetensors.torch.load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize(
    "settings",
    [
        {"linear_key_head_dim": 96, "linear_value_head_dim": 192, "linear_num_key_heads": 4, "head_dim": 128},
        {"rope_parameters": {"rope_theta": 500.0}, "linear_allow_neg_eigval": False, "attention_bias": True},
        {"rms_norm_eps": 0.01},  # The GDN's own norm keeps its 1e-5.
    ],
    ids=["published head sizes", "RoPE, biases and positive eigenvalues", "eps"],
)
def test_is_as_close_to_fp32_as_the_oracle_in_bfloat16(settings, tmp_path):
    ours, theirs = distances(write(tmp_path, **settings), TOKENS)
    assert 0 < ours <= 1.5 * theirs < 0.1


def test_every_naming_has_the_same_bits_and_is_saved_as_it_came(tmp_path):
    model = tiny_model("olmo_hybrid", **TWO_LAYERS).bfloat16()
    expected, layouts = engine_scores(write_checkpoint(tmp_path, model), TOKENS), [shapes(tmp_path)]
    for tensors in (as_published(model), model.state_dict()):
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
        layouts.append(layout := shapes(tmp_path))
        assert layouts.count(layout) == 1
        Policy.load(tmp_path).save(tmp_path)
        assert shapes(tmp_path) == layout
        assert engine_scores(tmp_path, TOKENS).equal(expected)


def test_a_convolution_of_the_wrong_size_is_named(tmp_path):
    model = tiny_model("olmo_hybrid", **TWO_LAYERS)
    damaged = as_published(model) | {f"{LAYER}linear_attn.k_conv1d.weight": torch.zeros(31, 1, 4)}
    safetensors.torch.save_file(damaged, write_checkpoint(tmp_path, model) / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"k_conv1d.weight the shape \[32, 1, 4\], but .* \[31, 1, 4\]"):
        small_engine(tmp_path)


@pytest.mark.parametrize(
    ("settings", "rotary", "warns"),
    [
        ({"rope_parameters": {"rope_theta": None}}, False, False),  # As published.
        ({"rope_theta": None}, False, False),  # As OLMo-core writes it.
        ({"rope_theta": None, "rope_parameters": {"rope_theta": 1e5}}, True, False),
        ({"rope_theta": 1e5, "rope_parameters": {"rope_theta": None}}, False, False),
        ({"rope_parameters": None}, True, True),
        ({}, True, True),
    ],
)
def test_rope_is_on_where_transformers_has_it(settings, rotary, warns, tmp_path, caplog):
    sizes = {name: value for name, value in FAMILIES["olmo_hybrid"].items() if name != "rope_parameters"}
    (tmp_path / "config.json").write_text(json.dumps(sizes | settings | {"model_type": "olmo_hybrid"}))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path).rope_parameters["rope_theta"]
    with caplog.at_level(logging.WARNING):
        ours = read_config(tmp_path)
    assert ours.attention.rotary == rotary == (ours.rope.theta == theirs)
    assert ("RoPE is on" in caplog.text) == warns


@pytest.mark.parametrize("layers", [2, 9])
def test_the_defaults_are_those_of_transformers(layers, tmp_path):
    sizes = {"hidden_size": 3840, "num_attention_heads": 30, "intermediate_size": 11008, "num_hidden_layers": layers}
    sizes |= {"vocab_size": 100352, "max_position_embeddings": 65536}
    transformers.OlmoHybridConfig(**sizes).save_pretrained(tmp_path)
    spelled_out = read_config(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "olmo_hybrid"}))
    assert read_config(tmp_path) == spelled_out
    assert spelled_out.layers[0].mixer.head_sizes == (30, 30, 96, 192)


def test_the_gates_keep_8_bits_under_int4(tmp_path):
    stored = SafetensorsWeights(write(tmp_path))
    source = QuantizeOnLoad(stored, "int4")
    bits = [source.format_of(f"layers.0.linear_attn.{letter}_proj.weight").bits for letter in "qkvgoab"]
    stored.close()
    assert bits == [4] * 5 + [8] * 2


def test_kv_heads_are_not_copied_between_ranks(tmp_path):
    edit_config(write(tmp_path), num_key_value_heads=1)
    with pytest.raises(ValueError, match="does not divide the model's num_key_value_heads of 1"):
        small_engine(tmp_path, tensor_parallel=2)
