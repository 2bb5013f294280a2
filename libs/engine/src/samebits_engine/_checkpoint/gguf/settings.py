"""From a GGUF file's metadata to the settings of a `config.json`. A key that would be ignored is refused."""

import itertools
import logging
import re
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from ..._api.validators import instance, integer, one_of
from ..files import CheckpointError
from ..hf_config import HfConfig
from .header import Header, StoredTensor, Strings

_log = logging.getLogger(__name__)

MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen4exp": "qwen4_exp_text",
}
HYBRIDS = "qwen3next", "qwen35", "qwen35moe", "qwen4exp"
_WITH_EXPERTS = "qwen3moe", "qwen3next", "qwen35moe", "qwen4exp"
_MOST_LAYERS = _MOST_EXPERTS = 4096
_PUBLISHED_POOL = 4

_NOT_MODELS = {
    "mmproj": "a vision projector (mmproj), not a language model; name the model's own file",
    "adapter": "a LoRA adapter, not a model; merge it into its base model first",
    "imatrix": "an importance matrix, not a model",
}
# For text, RoPE in sections is ordinary RoPE. Ollama keeps a vision tower in the model's own file.
_WITHOUT_EFFECT = re.compile(
    r"vocab_size|tensor_data_layout|rope\.scaling\.finetuned"
    r"|rope\.dimension_sections|(rope\.)?mrope_(sections?|interleaved)"
    r"|vision\..+|((ple\.)?image|video|vision_start|vision_end)_token_id"
)
_NEUTRAL = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_gating_func": gguf.ExpertGatingFuncType.SOFTMAX.value,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "nextn_predict_layers": 0,
    "pooling_type": gguf.PoolingType.NONE.value,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
"""Keys that may be left unread as long as they have these values."""
_YARN = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_END_KEYS = "eos", "eot", "eom"
_END_SPELLINGS = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "</s>"}


class _Keys:
    """The keys that begin with the architecture's name. It notes which were read."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._prefix = f"{architecture}."
        own = {key: _plain(value) for key, value in header.metadata.items() if key.startswith(self._prefix)}
        counts = own.get(kv_heads := f"{architecture}.attention.head_count_kv")
        if architecture in HYBRIDS and isinstance(counts, list) and len({*counts} - {0}) == 1:
            own[kv_heads] = max(counts)  # Ollama gives a recurrent layer no KV heads.
            own.setdefault(f"{architecture}.attention.recurrent_layers", [not count for count in counts])
        self.checked, self._unread = HfConfig(header.path, own), set(own)

    def name(self, key: str) -> str:
        self._unread.discard(self._prefix + key)
        return self._prefix + key

    def peek(self, key: str) -> Any:
        return self.checked.values.get(self.name(key))

    def size(self, key: str, default: int | None = None, **limits: int) -> int:
        return self.checked.size(self.name(key), default, **limits)

    def number(self, key: str, default: float | None = None) -> float:
        return self.checked.number(self.name(key), default)

    def integers(self, key: str, most: int, count: int | None = None) -> tuple[int, ...]:
        """A list, by default of any length. One whose values are all equal has been cut to a single one."""
        listed = self.checked.get(
            name := self.name(key), lambda value, _: value if isinstance(value, list) else [value] * (count or 1)
        )
        if count not in (None, len(listed)):
            raise self.checked.error(f"{name} has {len(listed)} values, but the other settings imply {count}")
        return tuple(HfConfig(self.checked.path, {name: each}).get(name, integer(0, most)) for each in listed)

    def require(self, key: str, value: object) -> None:
        self.checked.require(**{self.name(key): value})

    def refuse_unread(self) -> None:
        for name in sorted(self._unread):
            if (key := name.removeprefix(self._prefix)) in _NEUTRAL:
                self.require(key, _NEUTRAL[key])
            elif not _WITHOUT_EFFECT.fullmatch(key):
                raise self.checked.error(f"the setting {name!r} is not supported")


def read_architecture(header: Header) -> str:
    kind, architecture = (header.metadata.get(f"general.{key}") for key in ("type", "architecture"))
    if cause := _NOT_MODELS.get("mmproj" if str(architecture) == "clip" else str(kind)):
        raise CheckpointError(f"{header.path} is {cause}")
    if str(architecture) not in MODEL_TYPES:
        raise CheckpointError(
            f"{header.path}: the architecture {architecture!r} is not supported; "
            f"general.architecture must be one of {', '.join(MODEL_TYPES)}"
        )
    if rotated := next((key for key in header.metadata if key.startswith("prism.hadamard.")), None):
        raise CheckpointError(f"{header.path}: its weights need rotated inputs ({rotated!r}), which is not supported")
    return str(architecture)


def read_settings(header: Header, architecture: str, tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """As in llama.cpp, the tensors tell whether the head is tied and whether there are biases."""
    keys, hybrid = _Keys(header, architecture), architecture in HYBRIDS
    layers = keys.size("block_count", most=_MOST_LAYERS)
    if hybrid:
        layers -= keys.checked.get(keys.name("nextn_predict_layers"), integer(0, layers - 1), 0)
    if "token_embd.weight" not in tensors:
        raise keys.checked.error("the tensor token_embd.weight is missing")
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden // heads)
    keys.require("attention.value_length", head_dim)
    settings = {
        "model_type": MODEL_TYPES[architecture],
        "vocab_size": tensors["token_embd.weight"].rows,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": architecture != "qwen2" and any(name.endswith("attn_output.bias") for name in tensors),
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": keys.size("context_length"),
        "rope_parameters": _rope(keys, head_dim, partial=hybrid),
    }
    dense = [layer for layer in range(layers) if f"blk.{layer}.ffn_gate.weight" in tensors]
    if architecture in _WITH_EXPERTS:
        settings |= _experts(keys, shared=hybrid) | {"mlp_only_layers": dense}
    if dense or architecture not in _WITH_EXPERTS:
        settings["intermediate_size"] = keys.size("feed_forward_length")
    keys.name("feed_forward_length")  # It is written even where every layer has experts.
    if hybrid:
        settings |= _gated_delta_net(keys, layers)
        keys.require("ssm.v_head_reordered", architecture != "qwen3next")
    if architecture == "qwen4exp":
        settings |= _qwen4(keys) | _ngram_embedding(keys, tensors, settings)
    keys.refuse_unread()
    return settings


def read_end_tokens(header: Header) -> frozenset[int]:
    """Those that the metadata names, and the special tokens that end a turn, which it often leaves out."""
    named = (header.metadata.get(f"tokenizer.ggml.{key}_token_id") for key in _END_KEYS)
    ends = {token for token in named if isinstance(token, int)}
    tokens, kinds, listed = (
        header.metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type", "eos_token_ids")
    )
    if isinstance(listed, np.ndarray) and np.issubdtype(listed.dtype, np.integer):
        ends.update(listed.tolist())
    if isinstance(tokens, Strings):
        ends = {token for token in ends if 0 <= token < len(tokens)}  # Some writers spell "none" as 2**32 - 1.
        if isinstance(kinds, np.ndarray):
            special = np.isin(kinds[: len(tokens)], [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED])
            ends |= {token for token in np.flatnonzero(special).tolist() if tokens[token] in _END_SPELLINGS}
    return frozenset(ends)


def _plain(value: object) -> object:
    """A setting may be given once for each layer."""
    if not isinstance(value, np.ndarray):
        return value
    return value[0].item() if value.dtype != bool and len(np.unique(value)) == 1 else value.tolist()


def _rope(keys: _Keys, head_dim: int, *, partial: bool) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 10_000)}
    if partial:  # The half keeps the product with head_dim from being rounded down too far.
        rope["partial_rotary_factor"] = (keys.size("rope.dimension_count", head_dim) + 0.5) / head_dim
    else:
        keys.require("rope.dimension_count", head_dim)
    kind = keys.checked.get(keys.name("rope.scaling.type"), one_of("none", "linear", "yarn"), "linear")
    factors = [key for key in ("rope.scaling.factor", "rope.scale_linear") if keys.peek(key)]
    original = keys.peek("rope.scaling.original_context_length")
    if factors and kind != "none":
        rope |= {"rope_type": kind, "factor": keys.number(factors[0])}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = original
        rope |= {name: value for key, name in _YARN.items() if (value := keys.peek(f"rope.scaling.{key}")) is not None}
        # The converter puts vLLM's `attn_factor` under the same key. That one lowers YaRN's own factor, and neither
        # `transformers` nor llama.cpp applies it.
        if "attention_factor" in rope and keys.number("rope.scaling.yarn_attn_factor") < 1:
            del rope["attention_factor"]
    return rope


def _experts(keys: _Keys, *, shared: bool) -> dict[str, Any]:
    ollamas_renormalize = keys.checked.flag(keys.name("norm_top_k_prob"), True)
    settings = {
        "num_experts": keys.size("expert_count", most=_MOST_EXPERTS),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "norm_topk_prob": keys.checked.flag(keys.name("expert_weights_norm"), ollamas_renormalize),
    }
    if shared:
        settings["shared_expert_intermediate_size"] = keys.size("expert_shared_feed_forward_length")
    return settings


def _gated_delta_net(keys: _Keys, layers: int) -> dict[str, Any]:
    key_heads, interval = keys.size("ssm.group_count"), keys.size("full_attention_interval", 4)
    value_heads = keys.size("ssm.time_step_rank", multiple=key_heads)
    by_interval = [(layer + 1) % interval for layer in range(layers)]
    recurrent = keys.checked.get(listed := keys.name("attention.recurrent_layers"), instance(list), by_interval)
    if len(recurrent) < layers:
        raise keys.checked.error(f"{listed} lists {len(recurrent)} of {layers} layers")
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[:layers]],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size", multiple=value_heads) // value_heads,
    }


def _qwen4(keys: _Keys) -> dict[str, Any]:
    """The converter drops the GDN's gate, and beside a recent `transformers` gives attention layers a pool of 0."""
    pools = set(keys.integers("attention.compress_ratios", _MOST_LAYERS)) - {0}
    if len(pools) > 1:
        raise keys.checked.error(f"the layers differ in their {keys.name('attention.compress_ratios')}")
    if not pools:
        _log.warning(
            "%s gives no compress ratio for its indexers, so it is taken to be %d", keys.checked.path, _PUBLISHED_POOL
        )
    return {
        "output_gate_type": "sigmoid",
        "hc_count": keys.size("hyper_connection.count"),
        "hc_lowrank": keys.size("hyper_connection.low_rank"),
        "indexer_n_heads": keys.size("attention.indexer.head_count"),
        "indexer_head_dim": keys.size("attention.indexer.key_length"),
        "indexer_budget": keys.size("attention.indexer.top_k"),
        "indexer_compress_ratio": min(pools, default=_PUBLISHED_POOL),
    }


def _ngram_embedding(keys: _Keys, tensors: Mapping[str, StoredTensor], model: Mapping[str, Any]) -> dict[str, Any]:
    """A file has room for one."""
    if keys.peek("ple.layers") in (None, []):
        return {"ple_layer_ids": []}
    (layer,) = keys.integers("ple.layers", model["num_hidden_layers"] - 1, 1)
    if (table := tensors.get("per_layer_token_embd.weight")) is None:
        raise keys.checked.error("the tensor per_layer_token_embd.weight is missing")
    length, per_ngram = (
        keys.checked.get(keys.name("ple.ngram_size"), integer(2, 16)),
        keys.size("ple.heads_per_ngram", most=256),
    )
    heads, largest_product = (length - 1) * per_ngram, np.iinfo(np.int64).max
    multipliers = keys.integers("ple.layer_multipliers", largest_product // model["vocab_size"], length)
    sizes, offsets = (keys.integers(f"ple.head_{name}", table.rows, heads) for name in ("vocab_sizes", "offsets"))
    if 0 in sizes or sum(sizes) > table.rows or offsets != tuple(itertools.accumulate(sizes[:-1], initial=0)):
        raise keys.checked.error(
            f"the n-gram heads must follow one another within the {table.rows} rows of {table.name}"
        )
    return {
        "ple_layer_ids": [layer + 1],
        "ple_embed_dim": heads * keys.size("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": keys.size("ple.conv_kernel"),
        "ngram_size": length,
        "heads_per_ngram": per_ngram,
        "ngram_hash": (multipliers, sizes),
        "make_ngram_vocab_size_divisible_by": table.rows,
        "eos_token_id": keys.checked.get(keys.name("ple.eos_token_id"), integer(0)),
    }
