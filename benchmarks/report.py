"""Turns the figures of compare.py into a Markdown table, and optionally a plot, which needs matplotlib.

usage: python benchmarks/report.py MODEL RESULTS.json [PLOT.png]

Each figure is a median. Its share is of what the median limits allow: prefill counts the layers' and attention's
products in bfloat16, and decode the weights that a token reads, the KV and the recurrent state, which is read and
written. For a GGUF file, only the decode of one stream has a share.
"""

import json
import re
import statistics
import sys
from pathlib import Path

import gguf

from samebits_engine import fetch_checkpoint
from samebits_engine._layers.gated_delta_net import GdnConfig
from samebits_engine._layers.moe import MoeConfig
from samebits_engine._models.registry import read_config

DECODE_CONTEXT = 150
"""The mean over the short decode workloads."""


def layer_weights(config):
    """Of a dense model."""
    return config.hidden_size * sum(mixer_rows(each.mixer) + 3 * each.mlp.intermediate_size for each in config.layers)


def mixer_rows(mixer):
    if isinstance(mixer, GdnConfig):
        return sum(mixer.qkv_sizes) + 2 * mixer.num_value_heads * (mixer.value_dim + 1)
    return ((2 + mixer.output_gate) * mixer.num_heads + 2 * mixer.num_kv_heads) * mixer.head_dim


def gguf_bytes(file, config):
    """What one token reads: only its own experts, and the embedding only if that is the head."""
    sizes, moe = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors}, config.find(MoeConfig)
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    return sum(size * (moe.top_k / moe.num_experts if "_exps" in name else 1) for name, size in sizes.items())


def ceiling(label, config, limits):
    """The most tokens a second for a row, or None."""
    attention, gdns = config.attention, [each.mixer for each in config.layers if isinstance(each.mixer, GdnConfig)]
    attention_layers = len(config.layers) - len(gdns)
    match = re.match(r"(Prefill of|Decode at|Decode,) ([\d,]+)", label)
    if match is None or ("GGUF bytes" in limits and match[1] != "Decode at"):
        return None
    number = int(match[2].replace(",", ""))
    if match[1] == "Prefill of":
        operations = (
            2 * layer_weights(config) + 2 * number * attention_layers * attention.num_heads * attention.head_dim
        )
        return 1e9 * limits["Products (GFLOP/s)"] / operations
    streams, context = (number, DECODE_CONTEXT) if match[1] == "Decode," else (1, max(number, DECODE_CONTEXT))
    state = sum(gdn.num_value_heads * gdn.key_dim * gdn.value_dim for gdn in gdns)
    each = 8 * state + 4 * context * attention_layers * attention.num_kv_heads * attention.head_dim
    weights = limits.get("GGUF bytes") or 2 * (layer_weights(config) + config.vocab_size * config.hidden_size)
    return streams * 1e9 * limits["Memory (GB/s)"] / (weights + streams * each)


def lead(label, ours, theirs):
    return ours / max(theirs) if label.endswith("/s)") else min(theirs) / ours


def table(servers, config, limits):
    ours, *peers = servers.values()
    yield "| | " + " | ".join(servers) + " | Against the best other |"
    yield "| --- " * (len(servers) + 2) + "|"
    for label, value in ours.items():
        most = ceiling(label, config, limits)
        cells = [
            f"{each[label]:,.1f}" + (f" ({each[label] / most:.0%})" if most else "") if label in each else ""
            for each in servers.values()
        ]
        others = [each[label] for each in peers if label in each]
        yield f"| {label} | " + " | ".join(cells) + (f" | {lead(label, value, others):.2f} |" if others else " | |")


def plot(servers, config, limits, path):
    import matplotlib.pyplot as plt

    labels = sorted(label for label in next(iter(servers.values())) if ceiling(label, config, limits))
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    height = 0.8 / len(servers)
    for index, (name, figures) in enumerate(servers.items()):
        places = [row + index * height for row in range(len(labels))]
        bars = axes.barh(
            places, [100 * figures[label] / ceiling(label, config, limits) for label in labels], height, label=name
        )
        axes.bar_label(bars, [f"{figures[label]:,.1f}" for label in labels], padding=3, fontsize=8)
    axes.set_yticks([row + 0.4 - height / 2 for row in range(len(labels))], [label.split(" (")[0] for label in labels])
    axes.set(xlabel="Share of the machine's limit (%); labels are tokens a second", xlim=(0, 110))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(servers), frameon=False)
    figure.savefig(path, dpi=100)


def main(model, results, picture=None):
    runs, config = json.loads(Path(results).read_text()), read_config(path := fetch_checkpoint(model))
    servers = {
        name: {label: statistics.median(values) for label, values in each.items()} for name, each in runs.items()
    }
    limits = servers.pop("limits") | ({} if path.is_dir() else {"GGUF bytes": gguf_bytes(path, config)})
    print(*table(servers, config, limits), sep="\n")
    for label, values in runs["limits"].items():
        print(f"{label}: {limits[label]:.0f}, from {min(values):.0f} to {max(values):.0f}")
    if picture:
        plot(servers, config, limits, picture)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
