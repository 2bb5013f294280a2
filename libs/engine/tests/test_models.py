"""The forward pass against `transformers`, on random weights."""

import random

import pytest

from checkpoints import VOCABULARY, hybrid_model, llama_model, write_checkpoint
from oracle import distances

pytestmark = pytest.mark.slow

TOKENS = random.Random(0).choices(range(VOCABULARY), k=600)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

MODELS = {
    "hybrid": hybrid_model,
    "hybrid with a tied head": lambda: hybrid_model(tie_word_embeddings=True),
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
    "llama": llama_model,
    "llama with its own head": lambda: llama_model(tie_word_embeddings=False, num_key_value_heads=6, head_dim=48),
    "llama 3": lambda: llama_model(
        rope_parameters=LLAMA3 | {"rope_theta": 5e3, "original_max_position_embeddings": 128}
    ),
    "llama, stretched": lambda: llama_model(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}),
}


@pytest.mark.parametrize("name", MODELS)
def test_is_as_close_to_fp32_as_the_oracle_in_bfloat16(name, tmp_path):
    ours, theirs = distances(write_checkpoint(tmp_path, MODELS[name]()), TOKENS)
    assert 0 < ours <= 1.5 * theirs < 0.1


def test_int8_stays_close(tmp_path):
    folder = write_checkpoint(tmp_path, hybrid_model())
    quantized, theirs = distances(folder, TOKENS, quantize="int8")
    assert distances(folder, TOKENS)[0] < quantized < 4 * theirs
