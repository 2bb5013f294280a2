"""Digests of two small models' results. Run as a script, it prints them for the instruction set that numba is told of.

The weights come from a hash, since torch's random numbers differ between processors. They include subnormals.
"""

import hashlib
import itertools
import json
import struct
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from samebits_engine import Engine, EngineOptions, Request, Sampling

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


def write_models(folder):
    write_model(folder / "hybrid")
    write_model(folder / "qwen3_moe", QWEN3_MOE, QWEN3_MOE_SHAPES)


def write_model(folder, config=CONFIG, shapes=SHAPES):
    tensors = {}
    for name, shape in shapes.items():
        values = np.frombuffer(hashlib.shake_128(name.encode()).digest(int(np.prod(shape))), np.int8) / 512
        values[5::7] *= 2.0**-126
        tensors[f"model.{name}"] = torch.from_numpy(values - 3 * name.endswith("A_log")).bfloat16().view(shape)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def digests(folder, threads):
    prompt, found = [byte % 150 for byte in hashlib.shake_128(b"prompt").digest(300)], {}
    sampling = Sampling(max_tokens=20, seed=1, top_k=100, top_p=0.95, top_logprobs=150, repetition_penalty=1.1)
    for model, quantize in itertools.product(folder.iterdir(), (None, "int8", "int4", "fp8")):
        with Engine(model, EngineOptions(device="cpu", threads=threads, quantize=quantize, kv_tokens=1024)) as engine:
            (completion,) = engine.generate([Request(prompt, sampling, score_prompt=True)])
        assert len(completion.tokens) == 20
        digest = hashlib.sha256(bytes(completion.token_ids))
        for token in completion.prompt_scores + completion.tokens:
            digest.update(b"".join(struct.pack("<if", *pair) for pair in token.top))
        found[engine.fingerprint] = digest.hexdigest()[:16]
    return found


if __name__ == "__main__":
    print(json.dumps(digests(Path(sys.argv[1]), threads=3)))
