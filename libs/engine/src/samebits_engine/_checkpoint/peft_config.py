"""PEFT's `adapter_config.json`. A setting that could change the result is either implemented or refused by name.

Which projections are adapted is read from the tensors, so the settings that select them are not needed.
"""

import math
import re
import reprlib
from collections.abc import Mapping
from typing import Generic, Self, TypeVar

import attrs

from .._api.validators import Check, instance, integer, number, one_of
from .hf_config import HfConfig

Value = TypeVar("Value")

_RANK, _ALPHA = integer(1, 1 << 16), number(-1e30, 1e30)
_READ = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"}
_DESCRIPTIVE = {"auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"}
_SELECTING = {"target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"}
_FOR_TRAINING = {"inference_mode", "lora_dropout", "megatron_config", "megatron_core", "runtime_config"}
# PEFT ignores fan_in_fan_out on linear layers. The others matter only beside a setting or a tensor that is refused.
_WITHOUT_EFFECT = {"fan_in_fan_out", "ensure_weight_tying", "qalora_group_size"} | {
    f"{method}_config" for method in ("astra", "corda", "eva", "loftq", "lora_ga")
}
_KNOWN = _READ | _DESCRIPTIVE | _SELECTING | _FOR_TRAINING | _WITHOUT_EFFECT
_FEATURES = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "Activated LoRA",
    "lora_bias": "a bias on lora_B",
    "modules_to_save": "replacing whole modules",
    "trainable_token_indices": "replacing tokens' embeddings",
    "layer_replication": "repeating layers",
}
_UNKNOWN = "no such setting is supported; remove it if it does not change the result"
_KEEPING_THE_BASE = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
"""The other initialisations, such as PiSSA's, subtract the first adapter from the base's weights."""


@attrs.frozen
class _ByModule(Generic[Value]):
    """As in PEFT, the first pattern that matches the end of a module's path decides."""

    default: Value
    patterns: list[tuple[re.Pattern[str], Value]]

    def of(self, path: str) -> Value:
        return next((value for pattern, value in self.patterns if pattern.match(path)), self.default)


@attrs.frozen(kw_only=True)
class PeftConfig:
    ranks: _ByModule[int]
    alphas: _ByModule[float]
    rank_stabilized: bool
    targets_parameters: bool

    @classmethod
    def read(cls, settings: HfConfig) -> Self:
        settings.require(peft_type="LORA", bias="none")
        for name, value in settings.values.items():
            if name not in _KNOWN and (value or (value == {} and name not in _FEATURES)):
                cause = f"{_FEATURES[name]} is not supported" if name in _FEATURES else _UNKNOWN
                raise settings.error(f"{name} is {reprlib.repr(value)}, but {cause}")
        if (start := settings.values.get("init_lora_weights")) not in (None, *_KEEPING_THE_BASE):
            raise settings.error(
                f"init_lora_weights is {reprlib.repr(start)}, so the adapter belongs to changed base weights; "
                "convert it with save_pretrained(path_initial_model_for_weight_conversion=...)"
            )
        return cls(
            ranks=_by_module(settings, "r", "rank_pattern", _RANK),
            alphas=_by_module(settings, "lora_alpha", "alpha_pattern", _ALPHA),
            rank_stabilized=bool(settings.get("use_rslora", one_of(True, False), False)),
            targets_parameters=bool(settings.values.get("target_parameters")),
        )

    def scaling(self, path: str) -> float:
        rank = self.ranks.of(path)
        return self.alphas.of(path) / (math.sqrt(rank) if self.rank_stabilized else rank)


def _by_module(settings: HfConfig, default: str, exceptions: str, check: Check) -> _ByModule[Value]:
    patterns = []
    for key, value in settings.get(exceptions, instance(Mapping), {}).items():
        name = f"{exceptions}[{reprlib.repr(key)}]"
        try:
            patterns.append((re.compile(rf"(.*\.)?({key})$"), HfConfig(settings.path, {name: value}).get(name, check)))
        except re.error as error:
            raise settings.error(f"the key of {name} is no regular expression: {error.msg}") from None
    return _ByModule(settings.get(default, check), patterns)
