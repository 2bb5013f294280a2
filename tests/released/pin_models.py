"""Tiny checkpoints whose files are the same bytes on every machine, and the bits that an engine computes with them.

A fingerprint hashes the weight files. So the weights come from a hash (torch's random numbers differ between
processors), and the safetensors format is written here (a library may order or pad its header as it likes).
Add cases freely, but never change one that a release has recorded.
"""

import hashlib
import json
import math
import struct

import attrs
import numpy as np

from samebits_engine import Engine, EngineOptions, Request, Sampling, TierOptions

VOCABULARY, HIDDEN, INTERMEDIATE, EXPERT = 272, 48, 144, 32
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
}
_HYBRID = _COMMON | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5},
}
_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": EXPERT,
    "shared_expert_intermediate_size": 16,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def _within(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _matrices(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _mlp(size=INTERMEDIATE):
    return _matrices(gate_proj=(size, HIDDEN), up_proj=(size, HIDDEN), down_proj=(HIDDEN, size))


def _moe(*, fused):
    shapes = _matrices(gate=(5, HIDDEN), shared_expert_gate=(1, HIDDEN)) | _within("shared_expert", _mlp(16))
    if fused:
        return shapes | {"experts.gate_up_proj": (5, 2 * EXPERT, HIDDEN), "experts.down_proj": (5, HIDDEN, EXPERT)}
    for number in range(5):
        shapes |= _within(f"experts.{number}", _mlp(EXPERT))
    return shapes


def _attention(*, gated=True):
    shapes = _matrices(q_proj=(64, HIDDEN), k_proj=(32, HIDDEN), v_proj=(32, HIDDEN), o_proj=(HIDDEN, 64))
    if gated:
        shapes |= _matrices(q_proj=(128, HIDDEN), q_norm=(16,), k_norm=(16,))
    return _within("self_attn", shapes)


def _delta_net(*, fused=False):
    shapes = {"A_log": (4,), "dt_bias": (4,)} | _matrices(conv1d=(96, 1, 4), norm=(16,), out_proj=(HIDDEN, 64))
    rows = {"qkvz": 160, "ba": 8} if fused else {"qkv": 96, "z": 64, "a": 4, "b": 4}
    return _within("linear_attn", shapes | {f"in_proj_{name}.weight": (n, HIDDEN) for name, n in rows.items()})


def _layer(mixer, mlp):
    return mixer | _within("mlp", mlp) | _matrices(input_layernorm=(HIDDEN,), post_attention_layernorm=(HIDDEN,))


def _decoder(first, second, prefix="model"):
    ends = _matrices(embed_tokens=(VOCABULARY, HIDDEN), norm=(HIDDEN,))
    return _within(prefix, ends | _within("layers.0", first) | _within("layers.1", second))


_LM_HEAD = _matrices(lm_head=(VOCABULARY, HIDDEN))
_MTP = _within(
    "mtp",
    _matrices(fc=(HIDDEN, 2 * HIDDEN), norm=(HIDDEN,), pre_fc_norm_embedding=(HIDDEN,), pre_fc_norm_hidden=(HIDDEN,))
    | _within("layers.0", _layer(_attention(), _mlp())),
)


@attrs.frozen
class Case:
    config: dict
    shapes: dict
    options: dict = attrs.field(factory=dict)
    dtype: str = "BF16"
    """Of the projections. All other tensors are BF16."""
    shards: int = 1
    stored: bool = True
    """Whether a release records the blocks that it writes, beside the bits."""


_DENSE = Case(
    {"model_type": "qwen3_5_text", "tie_word_embeddings": True, **_HYBRID},
    _decoder(_layer(_delta_net(), _mlp()), _layer(_attention(), _mlp())),
)
_MOE = Case(
    {"model_type": "qwen3_5_moe", "text_config": {"model_type": "qwen3_5_moe_text", **_HYBRID, **_EXPERTS}},
    _decoder(_layer(_delta_net(), _moe(fused=True)), _layer(_attention(), _moe(fused=True)), "model.language_model")
    | _LM_HEAD
    | {"model.visual.pos_embed.weight": (4, 16)},
)
_NEXT = Case(
    {"model_type": "qwen3_next", **_HYBRID, **_EXPERTS, "mlp_only_layers": [1], "norm_topk_prob": False},
    _decoder(_layer(_delta_net(fused=True), _moe(fused=False)), _layer(_attention(), _mlp())) | _LM_HEAD,
)
_LLAMA = Case(
    {"model_type": "llama", **_COMMON, "rms_norm_eps": 1e-5, "rope_theta": 500.0, "rope_scaling": _LLAMA3_ROPE},
    _decoder(*[_layer(_attention(gated=False), _mlp())] * 2) | _LM_HEAD,
)
_FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
_LINEAR_ROPE = {"rope_scaling": {"type": "linear", "factor": 4.0}}
CASES = {
    "dense": _DENSE,
    "dense-int8": attrs.evolve(_DENSE, options={"quantize": "int8"}),
    "dense-mtp": attrs.evolve(_DENSE, shapes=_DENSE.shapes | _MTP, options={"speculate": "mtp"}),
    "moe": _MOE,
    "qwen3-next": _NEXT,
    "llama3": _LLAMA,
    "moe-int8": attrs.evolve(_MOE, options={"quantize": "int8"}, stored=False),
    "dense-fp8": attrs.evolve(_DENSE, config=_DENSE.config | _FP8, dtype="F8_E4M3", stored=False),
    "dense-sharded": attrs.evolve(_DENSE, shards=3, stored=False),
    "dense-unused-mtp": attrs.evolve(_DENSE, shapes=_DENSE.shapes | _MTP, stored=False),
    "llama-linear-rope-fp32": attrs.evolve(_LLAMA, config=_LLAMA.config | _LINEAR_ROPE, dtype="F32", stored=False),
}


def _noise(name, shape, dtype):
    data = hashlib.shake_128(name.encode()).digest(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


def _tensors(case):
    """(name, dtype, array). The values are exact in FP32, and bfloat16 is their upper half."""
    for name, shape in case.shapes.items():
        dtype = case.dtype if name.endswith("_proj.weight") else "BF16"
        if dtype == "F8_E4M3":
            yield name, dtype, _noise(name, shape, "u1") & 0xBF  # Below 2, and so never NaN.
            blocks = [-(-size // 128) for size in shape]
            yield f"{name}_scale_inv", "F32", (0.25 + _noise(name, blocks, "<u2") / 2**18).astype("<f4")
            continue
        offset = -3 if name.endswith("A_log") else int("norm" in name)  # A state that decays slowly shows its faults.
        values = (_noise(name, shape, "<i2") / 2**17 + offset).astype("<f4")
        yield name, dtype, values if dtype == "F32" else (values.view("<u4") >> 16).astype("<u2")


def _safetensors(tensors):
    header, data = {}, b""
    for name, dtype, array in tensors:
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [len(data), len(data) + array.nbytes]}
        data += array.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + data


def write_model(folder, case):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(case.config))
    tensors = list(_tensors(case))
    if case.shards == 1:
        (folder / "model.safetensors").write_bytes(_safetensors(tensors))
        return folder
    weight_map = {}
    for number in range(case.shards):
        file, part = f"model-{number + 1:05}-of-{case.shards:05}.safetensors", tensors[number :: case.shards]
        (folder / file).write_bytes(_safetensors(part))
        weight_map |= {name: file for name, *_ in part}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def _requests():
    """A greedy one, and a sampled one with a salt."""
    prompt = list(hashlib.shake_128(b"prompt").digest(53))
    greedy = Sampling(max_tokens=8, temperature=0, top_logprobs=VOCABULARY)
    sampled = attrs.evolve(greedy, temperature=0.9, seed=1, top_k=100, top_p=0.95, repetition_penalty=1.1)
    return [Request(prompt, greedy), Request(prompt[:21], sampled, cache_salt="tenant")]


def run(folder, case, store=None):
    """(the fingerprint with its parts and a digest of the output, each prompt's tokens that came from the store)"""
    options = EngineOptions(device="cpu", threads=1, kv_tokens=256, snapshots=4, max_running=2, **case.options)
    if store:
        tiers = TierOptions(prefetch_threshold=0, prefetch_timeout=120, write_timeout=120, staging=2**20)
        options = attrs.evolve(options, store=store, tiers=tiers)
    with Engine(write_model(folder, case), options) as engine:
        completions = [engine.generate([request])[0] for request in _requests()]
    digest = hashlib.sha256()
    for completion in completions:
        assert len(completion.tokens) == 8, completion.error
        for token in completion.tokens:
            assert math.isfinite(token.logprob)
            digest.update(b"".join(struct.pack("<if", *pair) for pair in [(token.id, token.logprob), *token.top]))
    bits = {"fingerprint": engine.fingerprint, "numerics": dict(engine.numerics), "output": digest.hexdigest()[:32]}
    return bits, [completion.cache_report.reused["storage"] for completion in completions]
