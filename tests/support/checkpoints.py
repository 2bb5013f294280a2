"""Tiny checkpoints with seeded random weights, written by `transformers`."""

import copy
import functools
import json
import sys
from importlib.metadata import distribution
from pathlib import Path

import tokenizers
import torch
import transformers

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
END_OF_TEXT, IM_START, IM_END = 256, 257, 258
VOCABULARY = 300  # As in published checkpoints, the embedding has more rows than the tokenizer has tokens.

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "max_position_embeddings": 32768,
    "eos_token_id": END_OF_TEXT,
}
_ATTENTION = _COMMON | {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
# More value heads than key heads, and keys and values of different sizes.
_HYBRID = _COMMON | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": _ROPE | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
}
_DENSE = {"intermediate_size": 176}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 96}
# A row reads 8 of its pools, and 3 streams leave no size a power of two.
_QWEN4 = _HYBRID | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 16,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}
_NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 64,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 3,
}
_FEW_EXPERTS = _EXPERTS | _SHARED_EXPERT | {"num_experts": 4}

FAMILIES = {
    "llama": _ATTENTION | _DENSE | {"bos_token_id": END_OF_TEXT, "tie_word_embeddings": True},
    "olmo_hybrid": _HYBRID | _DENSE | {"rope_parameters": {"rope_theta": None}, "pad_token_id": None},
    "qwen2": _ATTENTION | _DENSE,
    "qwen3": _ATTENTION | _DENSE | {"head_dim": 32},
    "qwen3_moe": _ATTENTION | _DENSE | _EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "qwen3_next": _HYBRID | _DENSE | _EXPERTS | _SHARED_EXPERT | {"mlp_only_layers": [1], "rope_parameters": _ROPE},
    "qwen3_5_text": _HYBRID | _DENSE,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | _SHARED_EXPERT,
    "qwen4_text": _QWEN4 | _DENSE,
    "qwen4_moe_text": _QWEN4 | _FEW_EXPERTS | _NGRAMS | {"ngram_size": 2, "ple_conv_kernel_size": 3, "seed": 7},
    "qwen4_exp_text": _QWEN4 | _FEW_EXPERTS | _NGRAMS | {"hc_count": 4},
}
"""A tiny config for each `model_type`. A line here adds a family to the oracle's tests and to the invariance suite."""
DISTINCT_FAMILIES = {name: config for name, config in FAMILIES.items() if name not in ("qwen4_text", "qwen4_moe_text")}
"""For the other suites: without the families that have no kind of weight of their own."""


def tiny_model(model_type, seed=0, **overrides):
    """Experts are saved one by one, or fused with `save_original_format=False`."""
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(FAMILIES[model_type] | overrides))
    return _randomised(transformers.AutoModelForCausalLM.from_config(config), seed)


hybrid_model = functools.partial(tiny_model, "qwen3_5_text")
moe_model = functools.partial(tiny_model, "qwen3_5_moe_text")
next_model = functools.partial(tiny_model, "qwen3_next")
llama_model = functools.partial(tiny_model, "llama")


def published_template(name):
    """A model's original chat template, from the `trl` wheel."""
    return Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")).read_text(encoding="utf-8")


def write_tokenizer(folder, template="qwen3_5_think"):
    """One token for each byte, then Qwen's added tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in MARKUP_TOKENS])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=published_template(template),
    ).save_pretrained(folder)


def write_checkpoint(folder, model, template="qwen3_5_think", **options):
    model.to(torch.bfloat16).save_pretrained(folder, **options)
    write_tokenizer(folder, template)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@functools.cache
def _break_ties_by_position(modeling):
    """An indexer's scores are often 0. Among equal ones the engine takes the earliest, and `torch.topk` any."""
    if hasattr(modeling, "select_topk_indices"):
        modeling.select_topk_indices = functools.partial(modeling.select_topk_indices, deterministic=True)


@torch.no_grad()
def _randomised(model, seed):
    """Default weights forget their state within a few tokens, which would hide a wrong snapshot."""
    _break_ties_by_position(sys.modules[type(model).__module__])
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise, uniform = torch.randn(weight.shape, generator=generator), torch.rand(weight.shape, generator=generator)
        if name.endswith("dt_bias"):
            weight.copy_((1e-3 * 100**uniform).expm1().log())
        elif name.endswith("A_log"):
            weight.copy_((0.05 + uniform).log())
        elif "norm" in name:
            weight.add_(0.1 * noise)
        elif "conv1d" in name or name.endswith(".bias"):
            weight.copy_(0.4 * noise)
        else:
            weight.copy_(noise * weight.shape[-1] ** -0.5)
    return model.eval()
