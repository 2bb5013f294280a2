"""A model's shape, read from config.json. A setting that we would have to ignore is refused."""

import math
from pathlib import Path
from typing import Any

import attrs

from .files import CheckpointError, read_json

_HYBRIDS = ("qwen3_5", "qwen3_5_text")
_LLAMA = "llama"
_RECURRENT, _ATTENTION = "linear_attention", "full_attention"
_SUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "quantization_config": None,
}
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
class ModelConfig:
    qwen: bool
    """Norms scale by 1 + w, queries and keys are normalised, and attention has an output gate."""
    recurrent: tuple[bool, ...]
    """For each layer, whether it is Gated DeltaNet rather than attention."""
    vocabulary: int
    context: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    tied_head: bool
    rope: Rope
    delta: DeltaShape | None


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
    for name, wanted in _SUPPORTED.items():
        if settings.values.get(name, wanted) != wanted:
            raise settings.refusal(f"{name} is {settings.values[name]!r}, but only {wanted!r} is supported")
    hidden, heads = settings.size("hidden_size", multiple=_MULTIPLE), settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise settings.refusal(f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})")
    head_size = settings.size("head_dim", None if qwen else hidden // heads, multiple=_MULTIPLE)
    recurrent = _layer_kinds(settings, qwen)
    return ModelConfig(
        qwen=qwen,
        recurrent=recurrent,
        vocabulary=settings.size("vocab_size"),
        context=settings.size("max_position_embeddings"),
        hidden=hidden,
        intermediate=settings.size("intermediate_size", multiple=_MULTIPLE),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=settings.number("rms_norm_eps", 1e-6),
        tied_head=bool((settings.values | outer.values).get("tie_word_embeddings")),
        rope=_rope(settings.section("rope_parameters", "rope_scaling"), head_size, qwen),
        delta=_delta_shape(settings) if any(recurrent) else None,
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
    tokens += (
        added["id"] for added in optional("tokenizer.json").get("added_tokens", ()) if added["content"] == spelling
    )
    return frozenset(token for token in tokens if isinstance(token, int))
