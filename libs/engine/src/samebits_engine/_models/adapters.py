"""Checks an adapter against a model's config, which says what there is to adapt. No weights are needed."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .._checkpoint.adapter import Adapter
from .._checkpoint.files import CheckpointError
from .._checkpoint.peft_adapter import Shapes, read_peft_adapter
from .._layers.attention import AttentionConfig
from .._layers.gated_delta_net import GdnConfig
from .._layers.mlp import MlpConfig
from .._layers.moe import MoeConfig
from .._layers.olmo import OlmoGdnConfig
from .._layers.sparse_attention import SparseAttentionConfig
from .config import ModelConfig

_PART_OF = [
    (re.compile(r"in_proj_(qkv|z)$"), "in_proj_qkvz"),
    (re.compile(r"in_proj_[ab]$"), "in_proj_ba"),
    (re.compile(r"\d+\.(gate|up)_proj$"), "gate_up_proj"),
    (re.compile(r"\d+\.down_proj$"), "down_proj"),
]
"""The projections that may also be adapted as part of a larger one."""


def read_adapter(
    source: Path | Mapping[str, torch.Tensor], config: Mapping[str, Any] | None, model: ModelConfig
) -> Adapter:
    """Raises `CheckpointError` for an adapter that is damaged, not supported, or made for another shape of model."""
    adapter = read_peft_adapter(source, config, adaptable_shapes(model))
    for name in adapter.modules:
        for part, whole in _PART_OF:
            if (larger := part.sub(whole, name)) != name and larger in adapter.modules:
                raise CheckpointError(f"the adapter has both {name} and {larger}, which includes it")
    return adapter


def adaptable_shapes(model: ModelConfig) -> Shapes:
    """Where checkpoints have two layouts, both are listed: an adapter need not have its base's."""
    return (
        {
            f"layers.{number}.{module}.{name}": shape
            for number, layer in enumerate(model.layers)
            for module, part in ((layer.mixer.module, layer.mixer), ("mlp", layer.mlp))
            for name, shape in _shapes(part, model.hidden_size).items()
        }
        | _stream_shapes(model)
        | {"lm_head": (model.vocab_size, model.hidden_size)}
    )


def _stream_shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    if not (streams := model.streams):
        return {}
    width, layers = model.residual_size, range(len(model.layers))
    reading = {"input_mix_weight_down": (streams.rank, width), "input_mix_weight_up": (width, streams.rank)}
    shapes: dict[str, tuple[int, ...]] = {f"hyper_connection_mixer.{name}": shape for name, shape in reading.items()}
    for name, shape in (reading | {"block_inject_weight": (streams.count, width)}).items():
        shapes |= {f"layers.{n}.{block}_hyper_connection.{name}": shape for n in layers for block in ("attn", "mlp")}
    for number, ngrams in model.ngrams.items():
        shapes[f"layers.{number}.ple.key_proj"] = width, ngrams.size
        shapes[f"layers.{number}.ple.value_proj"] = model.hidden_size, ngrams.size
    return shapes


def _shapes(part: object, hidden: int) -> dict[str, tuple[int, ...]]:
    match part:
        case AttentionConfig():
            queries, keys = part.num_heads * part.head_dim, part.num_kv_heads * part.head_dim
            outputs = {"q_proj": queries * (2 if part.output_gate else 1), "k_proj": keys, "v_proj": keys}
            return {name: (size, hidden) for name, size in outputs.items()} | {"o_proj": (hidden, queries)}
        case OlmoGdnConfig():
            output: dict[str, tuple[int, ...]] = {part.output_name: (hidden, part.qkv_sizes[2])}
            return {name: (size, hidden) for name, size in part.input_sizes.items()} | output
        case SparseAttentionConfig():
            return _shapes(part.attention, hidden) | {"indexer.index_qk_proj": (part.indexer_outputs, hidden)}
        case GdnConfig():
            qkv, z, heads = sum(part.qkv_sizes), part.qkv_sizes[2], part.num_value_heads
            outputs = {"qkv": qkv, "z": z, "a": heads, "b": heads, "qkvz": qkv + z, "ba": 2 * heads}
            return {f"in_proj_{name}": (size, hidden) for name, size in outputs.items()} | {"out_proj": (hidden, z)}
        case MlpConfig(intermediate_size=size):
            return _mlp("", size, hidden)
        case MoeConfig(num_experts=count, intermediate_size=size, shared_intermediate_size=shared):
            shapes: dict[str, tuple[int, ...]] = {
                "gate": (count, hidden),
                "experts.gate_up_proj": (count, 2 * size, hidden),
                "experts.down_proj": (count, hidden, size),
            }
            for expert in range(count):
                shapes |= _mlp(f"experts.{expert}.", size, hidden)
            if shared:
                shapes |= _mlp("shared_expert.", shared, hidden) | {"shared_expert_gate": (1, hidden)}
            return shapes
    return {}


def _mlp(prefix: str, size: int, hidden: int) -> dict[str, tuple[int, ...]]:
    shapes = {"gate_proj": (size, hidden), "up_proj": (size, hidden), "down_proj": (hidden, size)}
    return {prefix + name: shape for name, shape in shapes.items()}
