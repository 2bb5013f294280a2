"""Checked access to a `config.json` in the format of `transformers`. A setting that would be ignored is refused."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import attrs

from .._api.validators import Check, InvalidValueError, instance, integer, number, one_of
from .files import CheckpointError, read_json

LARGEST_SIZE = 1 << 24
_MOST_LAYERS = 4096
_OLDER_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


@attrs.frozen
class HfConfig:
    """A setting that is null counts as absent. Without a default, it is then refused as missing."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        if not path.exists() and (folder / "adapter_config.json").exists():
            advice = "start on its base model, and give it to --lora-modules or load_adapter"
            raise CheckpointError(f"{folder} holds a PEFT adapter and no model; {advice}")
        return cls(path, read_json(path))

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {cause}")

    def get(self, name: str, check: Check, default: object = None) -> Any:
        value: Any = default if self.values.get(name) is None else self.values[name]
        if value is None:
            raise self.error(f"{name} is missing")
        whole = isinstance(value, float) and value.is_integer()  # Some writers spell a size as 32768.0.
        try:
            return check(int(value) if whole else value, name)
        except InvalidValueError as invalid:
            raise self.error(str(invalid)) from None

    def number(self, name: str, default: float | None = None) -> float:
        """A positive number."""
        return float(self.get(name, number(1e-30, 1e30), default))

    def size(self, name: str, default: int | None = None, *, multiple: int = 1, most: int = LARGEST_SIZE) -> int:
        value: int = self.get(name, integer(1, most), default)
        if value % multiple:
            raise self.error(f"{name} must be a multiple of {multiple}, not {value}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        """Here null is false, as in `transformers`."""
        return bool(self.get(name, one_of(True, False), default and name not in self.values))

    def require(self, **supported: object) -> None:
        """Each of these settings must be absent or have the one value that is supported."""
        for name, value in supported.items():
            if self.values.get(name) not in (None, value):
                raise self.error(f"{name} is {self.values[name]!r}, but only {value!r} is supported")

    def section(self, name: str) -> "HfConfig":
        """These settings, overridden by those of the nested object of that name."""
        return HfConfig(self.path, self.values | self.get(name, instance(dict), {}))

    @property
    def num_layers(self) -> int:
        return self.size("num_hidden_layers", most=_MOST_LAYERS)

    def refuse_sliding_windows(self, *, on_all_layers: bool = False) -> None:
        """In the Qwen families, `use_sliding_window` gives a window to the layers from `max_window_layers` on."""
        first_layer = 0 if on_all_layers else self.get("max_window_layers", integer(0), 28)
        windowed = self.flag("use_sliding_window") and self.values.get("sliding_window", True) is not None
        if windowed and first_layer < self.num_layers:
            raise self.error("use_sliding_window is true, but sliding windows are not supported")

    def layer_types(self, known: Sequence[str], default: Sequence[str] | None = None) -> list[str]:
        """One of `known` for each layer; by default the first."""
        listed = self.get("layer_types", instance(list), list(default or [known[0]] * self.num_layers))
        types = [_OLDER_LAYER_TYPES.get(str(each), each) for each in listed]
        if unknown := [each for each in types if each not in known]:
            raise self.error(f"layer_types may list only {' and '.join(known)}, not {unknown[0]!r}")
        if len(types) != self.num_layers:
            raise self.error(f"num_hidden_layers is {self.num_layers}, but layer_types lists {len(types)}")
        return types
