"""A model's shape, read from config.json. A setting that we would have to ignore is refused."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from .files import CheckpointError, read_json
from .fp8 import BLOCK

_NEXT = "qwen3_next"
_MIXTURES = ("qwen3_5_moe", "qwen3_5_moe_text", _NEXT)
_HYBRIDS = ("qwen3_5", "qwen3_5_text", *_MIXTURES)
_LLAMA = "llama"
_RECURRENT, _ATTENTION = "linear_attention", "full_attention"
_SUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
}
_FP8 = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK], "fmt": "e4m3", "activation_scheme": "dynamic"}
_MOST_EXPERTS = 4096
_MULTIPLE = 16
_LARGEST = 1 << 24


@attrs.frozen(kw_only=True)
class Rope:
    dimensions: int
    base: float
    factor: float = 1.0
    """Divides the frequencies."""
    ramp: tuple[float, float] | None = None
    """Llama 3: the factor applies in full above the second of these wavelengths, and not at all below the first."""


@attrs.frozen(kw_only=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def channels(self) -> int:
        """Of q, k and v together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@attrs.frozen(kw_only=True)
class ExpertShape:
    layers: tuple[int, ...]
    """Those that have experts. The others have a dense MLP."""
    count: int
    top: int
    size: int
    shared_size: int
    normalize: bool
    """The shares of a row's chosen experts add up to 1."""


@attrs.frozen(kw_only=True)
class ModelConfig:
    qwen: bool
    """Norms scale by 1 + w, queries and keys are normalised, and attention has an output gate."""
    recurrent: tuple[bool, ...]
    """For each layer, whether it is Gated DeltaNet rather than attention."""
    vocabulary: int
    context: int
    hidden: int
    intermediate: int
    """Of a dense MLP, or 0 if no layer has one."""
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    tied_head: bool
    rope: Rope
    delta: DeltaShape | None
    experts: ExpertShape | None

    def numerics(self) -> dict[str, Any]:
        """The settings that may change a bit. A later kind of layer adds nothing to those of a model without it."""
        return attrs.asdict(self, filter=attrs.filters.exclude("context", *([] if self.experts else ["experts"])))


@attrs.frozen
class _Settings:
    path: Path
    values: dict[str, Any]

    def refusal(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {cause}")

    def number(self, name: str, default: float | None = None) -> float:
        value = default if self.values.get(name) is None else self.values[name]
        if value is None:
            raise self.refusal(f"{name} is missing")
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self.refusal(f"{name} must be a positive number, not {value!r}")
        return float(value)

    def size(self, name: str, default: int | None = None, *, multiple: int = 1) -> int:
        value = self.number(name, default)
        if value > _LARGEST:
            raise self.refusal(f"{name} is {value:.0f}, but at most {_LARGEST} is supported")
        if value % multiple:
            wanted = f"a multiple of {multiple}" if multiple > 1 else "a whole number"
            raise self.refusal(f"{name} must be {wanted}, not {value:g}")
        return int(value)

    def require(self, wanted: Mapping[str, object]) -> None:
        """Each of these settings must be absent or have this value."""
        for name, value in wanted.items():
            if self.values.get(name, value) != value:
                raise self.refusal(f"{name} is {self.values[name]!r}, but only {value!r} is supported")

    def section(self, *names: str) -> "_Settings":
        """These settings, overridden by those of the named objects."""
        values = dict(self.values)
        for name in names:
            inner = self.values.get(name) or {}
            if not isinstance(inner, dict):
                raise self.refusal(f"{name} must be an object, not {inner!r}")
            values |= inner
        return _Settings(self.path, values)


def read_config(folder: Path) -> ModelConfig:
    outer = _Settings(folder / "config.json", read_json(folder / "config.json"))
    kind = outer.values.get("model_type")
    if kind not in (*_HYBRIDS, _LLAMA):
        known = ", ".join((*_HYBRIDS, _LLAMA))
        raise outer.refusal(f"the architecture {kind!r} is not supported; model_type must be one of {known}")
    settings, qwen = outer.section("text_config"), kind != _LLAMA
    settings.require(_SUPPORTED)
    if settings.values.get("quantization_config") is not None:
        settings.section("quantization_config").require(_FP8)
    hidden, heads = settings.size("hidden_size", multiple=_MULTIPLE), settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise settings.refusal(f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})")
    head_size = settings.size("head_dim", None if qwen else hidden // heads, multiple=_MULTIPLE)
    recurrent = _layer_kinds(settings, qwen)
    experts = _expert_shape(settings, len(recurrent), kind == _NEXT) if kind in _MIXTURES else None
    all_sparse = experts and len(experts.layers) == len(recurrent)
    return ModelConfig(
        qwen=qwen,
        recurrent=recurrent,
        vocabulary=settings.size("vocab_size"),
        context=settings.size("max_position_embeddings"),
        hidden=hidden,
        intermediate=0 if all_sparse else settings.size("intermediate_size", multiple=_MULTIPLE),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=settings.number("rms_norm_eps", 1e-6),
        tied_head=bool((settings.values | outer.values).get("tie_word_embeddings")),
        rope=_rope(settings.section("rope_parameters", "rope_scaling"), head_size, qwen),
        delta=_delta_shape(settings) if any(recurrent) else None,
        experts=experts,
    )


def _layer_kinds(settings: _Settings, qwen: bool) -> tuple[bool, ...]:
    layers, kinds = settings.size("num_hidden_layers"), settings.values.get("layer_types")
    if kinds is None:
        interval = settings.size("full_attention_interval", 4) if qwen else 1
        return tuple((layer + 1) % interval > 0 for layer in range(layers))
    known = (_RECURRENT, _ATTENTION) if qwen else (_ATTENTION,)
    if not isinstance(kinds, list) or any(kind not in known for kind in kinds):
        raise settings.refusal(f"layer_types may list only {' and '.join(known)}, not {kinds!r}")
    if len(kinds) != layers:
        raise settings.refusal(f"num_hidden_layers is {layers}, but layer_types lists {len(kinds)}")
    return tuple(kind == _RECURRENT for kind in kinds)


def _delta_shape(settings: _Settings) -> DeltaShape:
    key_heads = settings.size("linear_num_key_heads")
    return DeltaShape(
        key_heads=key_heads,
        value_heads=settings.size("linear_num_value_heads", multiple=key_heads),
        key_size=settings.size("linear_key_head_dim"),
        value_size=settings.size("linear_value_head_dim", multiple=_MULTIPLE),
    )


def _expert_shape(settings: _Settings, layers: int, qwen_next: bool) -> ExpertShape | None:
    """Only Qwen3-Next may have dense layers, or leave the shares as they are."""
    if not qwen_next:
        settings.require({"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True})
    dense, step = settings.values.get("mlp_only_layers") or [], settings.size("decoder_sparse_step", 1)
    if not isinstance(dense, list) or not all(isinstance(layer, int) for layer in dense):
        raise settings.refusal(f"mlp_only_layers must list numbers of layers, not {dense!r}")
    sparse = tuple(sorted(set(range(step - 1, layers, step)).difference(dense)))
    if not sparse or (qwen_next and settings.values.get("num_experts") == 0):
        return None
    count, top = settings.size("num_experts"), settings.size("num_experts_per_tok")
    if count > _MOST_EXPERTS:
        raise settings.refusal(f"num_experts is {count}, but at most {_MOST_EXPERTS} is supported")
    if top > count:
        raise settings.refusal(f"num_experts_per_tok ({top}) is more than num_experts ({count})")
    return ExpertShape(
        layers=sparse,
        count=count,
        top=top,
        size=settings.size("moe_intermediate_size", multiple=_MULTIPLE),
        shared_size=settings.size("shared_expert_intermediate_size", multiple=_MULTIPLE),
        normalize=bool(settings.values.get("norm_topk_prob", True)),
    )


def _rope(settings: _Settings, head_size: int, qwen: bool) -> Rope:
    dimensions = int(head_size * settings.number("partial_rotary_factor", 0.25 if qwen else 1))
    if not 0 < dimensions <= head_size or dimensions % 2:
        raise settings.refusal(f"partial_rotary_factor would rotate {dimensions} of a head's {head_size} dimensions")
    rope = Rope(dimensions=dimensions, base=settings.number("rope_theta", 10_000))
    match settings.values.get("rope_type") or settings.values.get("type") or "default":
        case "default":
            return rope
        case "linear":
            return attrs.evolve(rope, factor=settings.number("factor"))
        case "llama3":
            context = settings.number("original_max_position_embeddings")
            ramp = context / settings.number("high_freq_factor"), context / settings.number("low_freq_factor")
            return attrs.evolve(rope, factor=settings.number("factor"), ramp=ramp)
        case other:
            raise settings.refusal(f"rope_type is {other!r}, but only default, linear and llama3 are supported")


def read_end_tokens(folder: Path) -> frozenset[int]:
    """Those of the configuration and the tokenizer's own, which is the one that ends Qwen3.5's turns."""

    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = read_json(folder / "config.json")
    tokens: list[object] = []
    for source in (config, config.get("text_config") or {}, optional("generation_config.json")):
        given = source.get("eos_token_id")
        tokens += given if isinstance(given, list) else [given]
    spelling = optional("tokenizer_config.json").get("eos_token")
    spelling = spelling.get("content") if isinstance(spelling, dict) else spelling
    tokens += (added["id"] for added in _added_tokens(folder / "tokenizer.json") if added["content"] == spelling)
    return frozenset(token for token in tokens if isinstance(token, int))


def _added_tokens(path: Path) -> list[dict[str, Any]]:
    """Parses that list alone: the vocabulary beside it would take a second."""
    try:
        text = path.read_text("utf-8") if path.exists() else ""
        key = re.search(r'"added_tokens"\s*:\s*(?=\[)', text)
        return json.JSONDecoder().raw_decode(text, key.end())[0] if key else []
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
