"""What llama.cpp's converter writes for the parts of Qwen4 that Qwen3.5 lacks, which `gguf` does not know."""

import re

import torch

_STREAMS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_NAMES = {
    r"layers\.(\d+)\.attn_hyper_connection\.": r"blk.\1.hc_attn_",
    r"layers\.(\d+)\.mlp_hyper_connection\.": r"blk.\1.hc_ffn_",
    r"layers\.(\d+)\.ple\.(key|value|conv1d|norm_\w+)(_proj)?": r"blk.\1.ple_\2",
    r"layers\.(\d+)\.self_attn\.indexer\.(.)_(layer)?": r"blk.\1.indexer.\2_",
    r"layers\.(\d+)\.pre_fc_norm_(.)\w+": r"blk.\1.nextn.\2norm",
    r"layers\.(\d+)\.hyper_connection_mixer\.": r"blk.\1.nextn.hc_head_",
    r"layers\.(\d+)\.eh_proj": r"blk.\1.nextn.eh_proj",
    r"hyper_connection_mixer\.": "output_hc_",
}
_KEYS = {
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
    "eos_token_id": "ple.eos_token_id",
}
_CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "ngram_heads_offsets": "head_offsets",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
}


def take_additions(weights, config):
    """Their metadata and tensors. They are taken out of `weights`."""
    (layer,), size = config["ple_layer_ids"], config["indexer_head_dim"]
    (module,) = {name.split("ngram_embedding")[0] for name in weights if ".shard_" in name}
    shards = [weights.pop(f"{module}ngram_embedding.shard_{n}.weight") for n in range(config["split_ngram_parts"])]
    keys = {key: config[name] for name, key in _KEYS.items()}
    keys |= {f"ple.{key}": tuple(weights.pop(module + name).tolist()) for name, key in _CONSTANTS.items()}
    keys |= {"ple.layers": [layer - 1], "embedding_length_per_layer_input": shards[0].shape[1]}
    pools = [config["indexer_compress_ratio"] * (kind != "linear_attention") for kind in config["layer_types"]]
    keys["attention.compress_ratios"] = pools

    for name in [name for name in weights if "index_qk_proj" in name]:
        both = weights.pop(name)
        weights |= {name.replace("index_qk", "q"): both[:-size], name.replace("index_qk", "k"): both[-size:]}
    if "mtp.fc_hidden.weight" in weights:
        weights["mtp.eh_proj.weight"] = torch.cat(
            [weights.pop(f"mtp.fc_{n}.weight") for n in ("embedding", "hidden")], 1
        )
    tensors = {"per_layer_token_embd.weight": torch.cat(shards).float()}
    for name in [*weights]:
        plain = re.sub(
            r"^mtp\.(layers\.0\.)?", f"layers.{len(pools)}.", re.sub(r"^model\.(language_model\.)?", "", name)
        )
        if pattern := next((each for each in _NAMES if re.match(each, plain)), None):
            stored = re.sub("|".join(_STREAMS), lambda part: _STREAMS[part[0]], re.sub(pattern, _NAMES[pattern], plain))
            weight = weights.pop(name).float().squeeze()
            tensors[stored] = weight + 1 if "norm" in name else weight
    return {f"qwen4exp.{key}": value for key, value in keys.items()}, tensors
