"""The forward pass against `transformers`, on random weights."""

import functools
import random

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

from checkpoints import FAMILIES, VOCABULARY, edit_config, hybrid_model, llama_model, tiny_model, write_checkpoint
from oracle import distances, engine_scores, oracle_scores, small_engine
from samebits_engine._models import registry

pytestmark = pytest.mark.slow

TOKENS = random.Random(0).choices(range(VOCABULARY), k=600)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}


def every_expert_chosen(model_type):
    """Otherwise rounding sends some rows to other experts, which `test_moe.py` covers with a wider bound."""
    experts = FAMILIES[model_type].get("num_experts")
    return tiny_model(model_type, **{"num_experts_per_tok": experts} if experts else {})


def with_yarn(model_type, **settings):
    rope = FAMILIES[model_type].get("rope_parameters", {}) | YARN | settings
    return lambda: tiny_model(model_type, rope_parameters=rope, max_position_embeddings=1024)


MODELS = {name: functools.partial(every_expert_chosen, name) for name in FAMILIES} | {
    "hybrid with a tied LM head": lambda: hybrid_model(tie_word_embeddings=True),
    "hybrid with the 27B's heads": lambda: hybrid_model(
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=24,
        num_key_value_heads=4,
        head_dim=256,
        linear_num_key_heads=4,
        linear_num_value_heads=12,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    ),
    "llama with attention biases": lambda: llama_model(attention_bias=True),
    "llama with its own LM head": lambda: llama_model(tie_word_embeddings=False, num_key_value_heads=6, head_dim=48),
    "llama 3": lambda: llama_model(
        rope_parameters=LLAMA3 | {"rope_theta": 5e3, "original_max_position_embeddings": 128}
    ),
    "llama, stretched": lambda: llama_model(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}),
    "qwen2 with a tied LM head": lambda: tiny_model("qwen2", tie_word_embeddings=True),
    "qwen2 with YaRN": with_yarn("qwen2"),
    "qwen3 with YaRN's betas and no truncation": with_yarn("qwen3", beta_fast=8, beta_slow=2, truncate=False),
    "qwen3 with YaRN's attention factor": with_yarn("qwen3", attention_factor=0.8),
    "llama with YaRN's two mscales": with_yarn("llama", mscale=2.0, mscale_all_dim=0.5),
    "hybrid with YaRN on a quarter of each head": with_yarn("qwen3_5_text"),
}


@pytest.mark.parametrize("name", MODELS)
def test_is_as_close_to_fp32_as_the_oracle_in_bfloat16(name, tmp_path):
    ours, theirs = distances(write_checkpoint(tmp_path, MODELS[name]()), TOKENS)
    assert 0 < ours <= 1.5 * theirs < 0.1


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2, "layer_types": None}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0, "layer_types": None}),
        ("qwen2", {"rope_parameters": YARN | {"truncate": None}}),
        ("llama", {"rope_parameters": None, "rope_type": "linear", "factor": 4.0}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("qwen3_next", {"rope_parameters": {"rope_type": "default"}, "partial_rotary_factor": None}),
    ],
    ids=["no layer slides", "no window", "null flag", "top-level rope_type", "partial llama", "null partial factor"],
)
def test_an_edited_config_means_what_it_does_in_transformers(model_type, changes, tmp_path):
    edit_config(write_checkpoint(tmp_path, every_expert_chosen(model_type)), **changes)
    ours, theirs = distances(tmp_path, TOKENS[:150])
    assert 0 < ours <= 1.5 * theirs < 0.1


def test_every_family_is_tested():
    assert {registry.FAMILIES[name] for name in FAMILIES} == set(registry.FAMILIES.values())


def test_yarn_added_to_a_published_config_as_qwen_instructs(tmp_path):
    folder = write_checkpoint(tmp_path, tiny_model("qwen2", max_position_embeddings=256))
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    edit_config(folder, rope_parameters=None, rope_theta=1e6, rope_scaling=scaling)
    with small_engine(folder) as engine:
        assert engine.context_limit == 1024
    ours, theirs = distances(folder, TOKENS)
    assert 0 < ours <= 1.5 * theirs < 0.1


def test_a_sigmoid_output_gate_is_honoured(tmp_path, monkeypatch):
    """The oracle's gated norm has that activation, but its Qwen3.5 config cannot select it."""
    folder = write_checkpoint(tmp_path, hybrid_model(output_gate_type="sigmoid"))
    assert (engine_scores(folder, TOKENS) - oracle_scores(folder, TOKENS, torch.float32)).abs().max() > 0.5
    sigmoid = property(lambda self: "sigmoid", lambda self, default: None)
    monkeypatch.setattr(Qwen3_5RMSNormGated, "activation", sigmoid, raising=False)
    ours, theirs = distances(folder, TOKENS)
    assert 0 < ours <= 1.5 * theirs < 0.1


def test_int8_stays_close(tmp_path):
    folder = write_checkpoint(tmp_path, hybrid_model())
    quantized, theirs = distances(folder, TOKENS, quantize="int8")
    assert distances(folder, TOKENS)[0] < quantized < 4 * theirs
