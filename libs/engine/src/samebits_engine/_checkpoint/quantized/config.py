"""What the `quantization_config` in `config.json` says about the weights. What would give wrong answers is refused.

Its lists of modules are not matched against names, which differ between the tool, `transformers` and the file. The
config lists the schemes that may occur, and the types and shapes of a matrix's tensors tell which of them it has.
Settings for activations and the KV cache are not applied, since only the weights are computed with as quantised.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Set
from typing import Literal

import attrs

from ..._api.validators import instance, integer, naturals, one_of
from ..files import CheckpointError, read_json
from ..hf_config import LARGEST_SIZE, HfConfig

Layout = Literal["rows", "gptq", "gptq_v2", "awq"]


@attrs.frozen(order=True)
class Scheme:
    type: Literal["int", "float"]
    bits: int
    rows: int
    """How many rows share a scale. 0 stands for all."""
    group: int
    """How many inputs share a scale. 0 stands for all."""
    symmetric: bool = True


@attrs.frozen
class Quantization:
    layout: Layout
    schemes: Set[Scheme]

    def digests(self) -> list[str]:
        """For the fingerprint, since the same bytes read differently under another config. Plain FP8 has none."""
        if self.schemes <= _PLAIN_FP8:
            return []
        spelled = [[each.type, each.bits, each.rows, each.group, each.symmetric] for each in sorted(self.schemes)]
        return [hashlib.sha256(json.dumps([self.layout, spelled]).encode()).hexdigest()]


_FP8_BLOCKS, _FP8_ROWS, _FP8_TENSOR = Scheme("float", 8, 128, 128), Scheme("float", 8, 1, 0), Scheme("float", 8, 0, 0)
_PLAIN_FP8 = frozenset({_FP8_BLOCKS, _FP8_ROWS, _FP8_TENSOR})
_NVFP4 = Scheme("float", 4, 1, 16)
_FLOAT_BITS = 16

_COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
)
_MODELOPT_ALGORITHMS = {
    "FP8": _FP8_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_ROWS,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
_AUTO_ROUND_LAYOUTS: dict[str, Layout] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_UNSUPPORTED = {
    "transform_config": "transforms",
    "rotation": "rotations",
    "rotation_config": "rotations",
    "spinquant_config": "rotations",
    "adapter": "adapters",
}


class _Settings(HfConfig):
    def error(self, cause: str) -> CheckpointError:
        return super().error(f"in quantization_config, {cause}")


def read_quantization(outer: HfConfig, tensors: Iterable[str] = ()) -> Quantization:
    """From all of `config.json`. Raises `CheckpointError` for weights that cannot be served.

    Many of ModelOpt's checkpoints have their settings in a file of their own. It counts if the `tensors` need it.
    """
    hf = outer.section("text_config")
    values = hf.get("quantization_config", instance(dict), {}) or hf.get("compression_config", instance(dict), {})
    if not values:
        path = hf.path.with_name("hf_quant_config.json")
        if any(name.endswith(".weight_scale") for name in tensors) and path.exists():
            return _modelopt(HfConfig(path, read_json(path)))
        return Quantization("rows", {_FP8_BLOCKS})
    config = _Settings(hf.path, values)
    for name, what in _UNSUPPORTED.items():
        if values.get(name):
            raise hf.error(f"quantization_config has a {name}, but {what} are not supported")
    if values.keys() & {"weight_block_size", "fmt", "activation_scheme"}:
        implied = "fp8"
    else:
        implied = "modelopt" if "quant_algo" in values else ""
    method = values.get("quant_method") or implied
    if (read := _METHODS.get(str(method).lower())) is None:
        found = f"quant_method is {method!r}" if method else "quantization_config has no quant_method"
        raise hf.error(f"{found}, but only {', '.join(_METHODS)} are supported")
    return read(config)


def _compressed_tensors(config: HfConfig) -> Quantization:
    if (sparse := _nested(config, "sparsity_config").values.get("format")) not in (None, "dense"):
        raise config.error(f"sparsity_config has the format {sparse!r}, but sparse weights are not supported")
    schemes = set()
    for group in _entries(config, "config_groups"):
        if not (weights := _nested(group, "weights")).values:
            continue
        group.get("format", one_of(*_COMPRESSED_FORMATS), config.values.get("format"))
        kind = weights.get("type", one_of("int", "float"), "int")
        bits = weights.get("num_bits", one_of(2, 3, 4, 5, 6, 8) if kind == "int" else one_of(4, 8), 8)
        if kind == "float":
            weights.require(symmetric=True)
        schemes.add(Scheme(kind, bits, *_strategy(weights), weights.flag("symmetric", True)))
    return Quantization("rows", schemes)


def _strategy(weights: HfConfig) -> tuple[int, int]:
    implied = "tensor" if weights.values.get("group_size") is None else "group"
    match weights.get("strategy", one_of("tensor", "channel", "group", "tensor_group", "block"), implied):
        case "tensor":
            return 0, 0
        case "channel":
            return 1, 0
        case "block":
            return _block(weights, "block_structure")
        case _:
            return 1, _group_size(weights)


def _fp8(config: HfConfig) -> Quantization:
    config.require(fmt="e4m3", expert_dtype="fp8")
    if "weight_scale_semantics" in config.values:
        raise config.error("weight_scale_semantics is set, but scales that divide are not supported")
    if config.values.get("weight_block_size") is None:
        return Quantization("rows", _PLAIN_FP8)
    return Quantization("rows", {Scheme("float", 8, *_block(config, "weight_block_size"))})


def _modelopt(config: HfConfig) -> Quantization:
    config = attrs.evolve(config, values=config.section("quantization").values)
    mixed = config.values.get("quant_algo") == "MIXED_PRECISION"
    layers = _entries(config, "quantized_layers") if mixed else [config]
    algorithms = (each.get("quant_algo", one_of(*_MODELOPT_ALGORITHMS)) for each in layers)
    return Quantization("rows", {_MODELOPT_ALGORITHMS[each] for each in algorithms})


def _gptq(config: HfConfig) -> Quantization:
    config.require(is_marlin_format=False)
    name = "checkpoint_format" if config.values.get("checkpoint_format") else "format"
    layout = config.get(name, one_of("gptq", "gptq_v2"), "gptq")
    overrides = _entries(config, "dynamic")
    for each in overrides:
        each.require(format=layout, checkpoint_format=layout)
    return _transposed(layout, config, overrides)


def _awq(config: HfConfig) -> Quantization:
    for name in ("version", "format", "checkpoint_format"):
        if str(config.values.get(name) or "gemm").lower() != "gemm":
            raise config.error(f"{name} is {config.values[name]!r}, but only AWQ's layout 'gemm' is supported")
    if config.values.get("backend") == "llm-awq":
        raise config.error("backend is 'llm-awq', but only AWQ's layout 'gemm' is supported")
    return _transposed("awq", config, _entries(config, "dynamic"))


def _auto_round(config: HfConfig) -> Quantization:
    name = "backend" if "packing_format" not in config.values and "backend" in config.values else "packing_format"
    layout = _AUTO_ROUND_LAYOUTS[config.get(name, one_of(*_AUTO_ROUND_LAYOUTS), "auto_round:auto_gptq")]
    return _transposed(layout, config, _entries(config, "extra_config"))


def _transposed(layout: Layout, config: HfConfig, overrides: Iterable[HfConfig]) -> Quantization:
    schemes = set()
    for override in ({}, *(each.values for each in overrides)):
        each = _Settings(config.path, config.values | override)
        if each.get("bits", integer(1)) >= _FLOAT_BITS:
            continue
        each.require(pack_dtype="int32", data_type="int")
        if layout == "awq":
            each.require(bits=4)
        bits = each.get("bits", one_of(2, 3, 4, 8))
        schemes.add(Scheme("int", bits, 1, _group_size(each), layout != "awq" and each.flag("sym", True)))
    return Quantization(layout, schemes)


_METHODS: dict[str, Callable[[HfConfig], Quantization]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
}


def _nested(config: HfConfig, name: str) -> HfConfig:
    return _Settings(config.path, config.get(name, instance(dict), {}))


def _entries(config: HfConfig, name: str) -> list[HfConfig]:
    """The objects within the object of that name."""
    parent = _nested(config, name)
    return [_nested(parent, key) for key, value in parent.values.items() if value]


def _group_size(config: HfConfig) -> int:
    size: int = config.get("group_size", integer(-1, LARGEST_SIZE), 128)
    if size != -1 and not _is_group(size):
        raise config.error(f"group_size must be -1, 16 or a multiple of 32, not {size}")
    return max(size, 0)


def _block(config: HfConfig, name: str) -> tuple[int, int]:
    block = list(config.get(name, naturals))
    if len(block) != 2 or not 0 < block[0] <= LARGEST_SIZE or not _is_group(block[1]):
        raise config.error(f"{name} must be some rows by 16 inputs or a multiple of 32, not {block}")
    return block[0], block[1]


def _is_group(size: int) -> bool:
    return size == 16 or (size > 0 and size % 32 == 0)
