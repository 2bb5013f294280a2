"""Tiny checkpoints with seeded random weights, written by `transformers`."""

from importlib.metadata import distribution
from pathlib import Path

import tokenizers
import torch
import transformers

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
END_OF_TEXT, IM_START, IM_END = 256, 257, 258
VOCABULARY = 300  # As in published checkpoints, the embedding has more rows than the tokenizer has tokens.
_EXPERTS = {
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}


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


def _hybrid_settings():
    """More value heads than key heads, and keys and values of different sizes."""
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": 96,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "max_position_embeddings": 32768,
        "eos_token_id": END_OF_TEXT,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [2, 1, 1],
        },
    }


def hybrid_model(seed=0, **overrides):
    """A dense Qwen3.5."""
    config = transformers.Qwen3_5TextConfig(**_hybrid_settings() | {"intermediate_size": 176} | overrides)
    return _randomised(transformers.Qwen3_5ForCausalLM(config), seed)


def moe_model(seed=0, **overrides):
    """A Qwen3.5 with experts. They are saved one by one, or fused with `save_original_format=False`."""
    config = transformers.Qwen3_5MoeTextConfig(**_hybrid_settings() | _EXPERTS | overrides)
    return _randomised(transformers.Qwen3_5MoeForCausalLM(config), seed)


def next_model(seed=0, **overrides):
    """A Qwen3-Next whose second layer has a dense MLP."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    settings = {"intermediate_size": 176, "mlp_only_layers": [1], "rope_parameters": rope}
    config = transformers.Qwen3NextConfig(**_hybrid_settings() | _EXPERTS | settings | overrides)
    return _randomised(transformers.Qwen3NextForCausalLM(config), seed)


def llama_model(seed=0, **overrides):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 96,
        "intermediate_size": 176,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "bos_token_id": END_OF_TEXT,
        "eos_token_id": END_OF_TEXT,
        "tie_word_embeddings": True,
    }
    return _randomised(transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | overrides)), seed)


def write_checkpoint(folder, model, template="qwen3_5_think", **options):
    model.to(torch.bfloat16).save_pretrained(folder, **options)
    write_tokenizer(folder, template)
    return folder


@torch.no_grad()
def _randomised(model, seed):
    """Default weights forget their state within a few tokens, which would hide a wrong snapshot."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise, uniform = torch.randn(weight.shape, generator=generator), torch.rand(weight.shape, generator=generator)
        if name.endswith("dt_bias"):
            weight.copy_((1e-3 * 100**uniform).expm1().log())
        elif name.endswith("A_log"):
            weight.copy_((0.05 + uniform).log())
        elif "norm" in name:
            weight.add_(0.1 * noise)
        elif "conv1d" in name:
            weight.copy_(0.4 * noise)
        else:
            weight.copy_(noise * weight.shape[-1] ** -0.5)
    return model.eval()
