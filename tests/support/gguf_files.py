"""Tiny GGUF files, converted from a checkpoint's folder in the way of llama.cpp's converter and quantiser."""

import json
import re

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers
from gguf import GGMLQuantizationType as Type

import gguf_qwen4
from checkpoints import FAMILIES, tiny_model, write_checkpoint
from samebits_engine import fetch_checkpoint

ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen4_exp_text": "qwen4exp",
}
# Every matrix of these sizes has a multiple of 256 inputs, as the K quants need.
_WIDE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "num_attention_heads": 8,
    "head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "linear_num_value_heads": 8,
    "ple_embed_dim": 256,
}
_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
_JOINS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_SCALING_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "attn_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "truncate": "yarn_truncate",
}


def wide_model(model_type, **overrides):
    """A tiny model whose matrices can all be K quants."""
    sizes = {name: size for name, size in _WIDE.items() if name in FAMILIES[model_type]}
    return tiny_model(model_type, **sizes | overrides)


def tiny_gguf(folder, model_type, kind="Q4_K_M", **options):
    """`wide_model` as `folder/model-KIND.gguf`, with its tokenizer and template."""
    original = write_checkpoint(folder / "original", wide_model(model_type))
    return convert(original, folder / f"model-{kind}.gguf", kind, **options)


def published_gguf(name, path, kind, pre):
    """A model on the hub with a byte-level tokenizer, whose splitting llama.cpp calls `pre`."""
    folder, original = path.with_suffix(""), fetch_checkpoint(name)
    transformers.AutoConfig.from_pretrained(original).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(original).save_pretrained(folder)
    (folder / "model.safetensors").symlink_to(original / "model.safetensors")
    return convert(folder, path, kind, edit=lambda metadata, _: metadata.update({"tokenizer.ggml.pre": pre}))


def convert(folder, path, kind="BF16", *, joined=False, edit=None, **options):
    """Returns the first file. An MTP module in the folder becomes the last block.

    `kind` is Q4_K_M, Q4_K, Q6_K or a type that `gguf` can quantise to. `joined` fuses all that a converter may.
    `edit(metadata, tensors)` may change both before they are written. `options` are those of `write`.
    """
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    keys, tensors = gguf_qwen4.take_additions(weights, config) if architecture == "qwen4exp" else ({}, {})
    tensors |= _tensors(weights, config, architecture.replace("qwen4exp", "qwen35moe"))
    metadata = _metadata(config, architecture, tensors) | keys | _tokenizer(folder, config["vocab_size"])
    if joined:
        _join(tensors)
    tensors = {name: _stored(name, tensor.numpy(), kind) for name, tensor in tensors.items()}
    if edit:
        edit(metadata, tensors)
    return write(path, metadata, tensors, **options)


def write(path, metadata, tensors, **options):
    """A tensor is an array of floats, or its bytes and type. `options` go to `GGUFWriter`, as `split_max_tensors`."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if isinstance(value, tuple):
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _metadata(config, architecture, tensors):
    keys = {key: config[name] for name, key in _KEYS.items() if config.get(name) is not None}
    has_mtp, rope = any("nextn" in name for name in tensors), config["rope_parameters"]
    keys |= {"block_count": config["num_hidden_layers"] + has_mtp, "rope.freq_base": float(rope["rope_theta"])}
    if "ssm.state_size" in keys:
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
        kinds = config["layer_types"] + ["full_attention"] * has_mtp
        keys["attention.recurrent_layers"] = [each == "linear_attention" for each in kinds]
    if has_mtp:
        keys["nextn_predict_layers"] = 1
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
        keys |= {f"rope.scaling.{key}": rope[name] for name, key in _SCALING_KEYS.items() if name in rope}
    return {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}


def _tokenizer(folder, size):
    """A file must have a merge, so a tokenizer without any gets one whose bytes never occur in UTF-8."""
    saved = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    by_id = {token: (piece, gguf.TokenType.NORMAL) for piece, token in saved["model"]["vocab"].items()}
    for added in saved["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        by_id[added["id"]] = added["content"], kind
    pieces, merges = (
        [by_id[token] for token in range(len(by_id))],
        [" ".join(each) for each in saved["model"]["merges"]],
    )
    if not merges:
        pieces.append(("ÿÿ", gguf.TokenType.NORMAL))
    pieces += [(f"[PAD{token}]", gguf.TokenType.UNUSED) for token in range(len(pieces), size)]
    tokens = [piece for piece, _ in pieces]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kind) for _, kind in pieces],
        "tokenizer.ggml.merges": merges or ["ÿ ÿ"],
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.padding_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(encoding="utf-8"),
    }


def _tensors(weights, config, architecture):
    layers, found = config["num_hidden_layers"], {}
    # llama.cpp has no dense layers in models with experts, so their names are those of Llama.
    names = [gguf.get_tensor_name_map(gguf.MODEL_ARCH[each], layers + 1) for each in (architecture.upper(), "LLAMA")]
    for name, weight in _with_stacked_experts(weights).items():
        name, weight = name.replace("language_model.", ""), weight.float()
        if "linear_num_key_heads" in config:
            weight = _for_hybrid(name, weight, config, tiled=architecture != "qwen3next")
        if architecture == "llama" and re.search(r"[qk]_proj", name):
            weight = weight.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).reshape(weight.shape)
        name = name.replace("mtp.layers.0", f"model.layers.{layers}").replace("dt_bias", "dt_proj.bias")
        if name.startswith("mtp."):
            found[f"blk.{layers}.nextn.{_MTP[name.split('.')[1]]}.weight"] = weight
        elif "in_proj_qkvz" in name:
            heads, block = config["linear_num_key_heads"], f"blk.{name.split('.')[2]}"
            keys = config["linear_key_head_dim"]
            values = len(weight) // heads // 2 - keys
            *qkv, z = (
                each.flatten(0, 1) for each in weight.unflatten(0, (heads, -1)).split([keys] * 2 + [values] * 2, 1)
            )
            found |= {f"{block}.attn_qkv.weight": torch.cat(qkv), f"{block}.attn_gate.weight": z}
        else:
            found[next(filter(None, (each.get_name(name, (".weight", ".bias")) for each in names)))] = weight.squeeze()
    if (rope := config["rope_parameters"])["rope_type"] == "llama3":
        found["rope_freqs.weight"] = _llama3_divisors(rope, config["head_dim"])
    return found


def _with_stacked_experts(weights):
    found, stacks = {}, {}
    for name, weight in weights.items():
        if single := re.fullmatch(r"(.*experts)\.(\d+)\.(.*)", name):
            stacks.setdefault(f"{single[1]}.{single[3]}", {})[int(single[2])] = weight
        elif name.endswith("experts.gate_up_proj"):
            for half, part in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                found[name.replace("gate_up_proj", f"{half}_proj.weight")] = part
        else:
            found[name + ".weight" * name.endswith("experts.down_proj")] = weight
    return found | {name: torch.stack([each[i] for i in range(len(each))]) for name, each in stacks.items()}


def _for_hybrid(name, weight, config, *, tiled):
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tile(part):
        return part.unflatten(0, (key_heads, heads // key_heads, -1)).transpose(0, 1).reshape(part.shape)

    if "norm" in name:
        return weight if "linear_attn" in name else weight + 1
    if name.endswith("A_log"):
        weight = -weight.exp()
    if not tiled or "linear_attn" not in name:
        return weight
    if "out_proj" in name:
        return tile(weight.T).T
    keys = 2 * key_heads * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
    return torch.cat([weight[:keys], tile(weight[keys:])])


def _llama3_divisors(rope, size):
    turns = rope["original_max_position_embeddings"] / (
        2 * torch.pi * rope["rope_theta"] ** (torch.arange(0, size, 2) / size)
    )
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    return 1 / (kept + (1 - kept) / rope["factor"])


def _join(tensors):
    for whole, parts in _JOINS.items():
        for first in [name for name in tensors if f".{parts[0]}." in name]:
            pieces = [tensors.pop(first.replace(parts[0], part)) for part in parts]
            tensors[first.replace(parts[0], whole)] = torch.cat(pieces, dim=1 if "exps" in whole else 0)


def _stored(name, values, kind):
    """As in `llama-quantize`, a row that the type's blocks do not fill gets a type with smaller blocks."""
    values = np.ascontiguousarray(values)
    if values.ndim == 1 or re.search("ffn_gate_inp|conv1d", name) or kind == "F32":
        return values
    if kind == "Q4_K_M":
        kind = "Q6_K" if re.search(r"^(token_embd|output)\.|attn_v\.|[02468]\.ffn_down", name) else "Q4_K"
    choices = kind, "Q8_0" if kind == "Q6_K" else "Q5_0", "F16"
    chosen = next(Type[each] for each in choices if values.shape[-1] % gguf.GGML_QUANT_SIZES[Type[each]][0] == 0)
    if own := {Type.Q4_K: _q4_k, Type.Q6_K: _q6_k}.get(chosen):  # `gguf` can only dequantise these.
        return own(values).reshape(*values.shape[:-1], -1), chosen
    return gguf.quants.quantize(values, chosen).view(np.uint8), chosen


def _two_levels(wanted, most):
    """For [blocks, groups] of positive numbers: an FP16 for each block, integers up to `most`, and their products."""
    coarse = (wanted.max(1, keepdims=True) / most).astype(np.float16)
    fine = np.ceil(wanted / coarse).clip(1, most).astype(np.uint8)
    return coarse.view(np.uint8), fine, (coarse.astype(np.float32) * fine)[..., None]


def _q4_k(values):
    groups = values.reshape(-1, 8, 32)
    coarse_min, mins, offsets = _two_levels(np.maximum(-groups.min(2), 1e-3), 63)
    coarse, scales, steps = _two_levels(np.maximum((groups + offsets).max(2) / 15, 1e-4), 63)
    codes = np.rint((groups + offsets) / steps).clip(0, 15).astype(np.uint8)
    first = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, mins)]
    nibbles = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(-1, 128)
    return np.hstack([coarse, coarse_min, *first, scales[:, 4:] & 15 | mins[:, 4:] << 4, nibbles])


def _q6_k(values):
    groups = values.reshape(-1, 16, 16)
    coarse, scales, steps = _two_levels(np.maximum(abs(groups).max(2) / 31, 1e-4), 127)
    codes = (np.rint(groups / steps) + 32).clip(0, 63).astype(np.uint8).reshape(-1, 2, 4, 32)
    low = codes[:, :, :2] & 15 | codes[:, :, 2:] << 4
    high = sum(codes[:, :, quarter] >> 4 << 2 * quarter for quarter in range(4))
    return np.hstack([low.reshape(-1, 128), high.reshape(-1, 64), scales, coarse])
