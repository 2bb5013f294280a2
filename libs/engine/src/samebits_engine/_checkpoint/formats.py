"""A checkpoint in either format: a folder of safetensors files, or a GGUF file."""

from pathlib import Path
from typing import Protocol

from .end_tokens import read_end_tokens
from .hf_config import HfConfig
from .weight_source import WeightSource
from .weights import SafetensorsWeights

_CONFIGS = "config.json", "adapter_config.json"


class OpenWeights(WeightSource, Protocol):
    def close(self) -> None: ...


class Checkpoint(Protocol):
    config: HfConfig

    def end_tokens(self) -> frozenset[int]: ...

    def open_weights(self, *, memo: bool = True) -> OpenWeights:
        """Without `memo`, digests are neither taken from earlier starts nor kept for later ones."""


class _Folder:
    def __init__(self, folder: Path, config: HfConfig) -> None:
        self._folder, self.config = folder, config

    def end_tokens(self) -> frozenset[int]:
        return read_end_tokens(self._folder)

    def open_weights(self, *, memo: bool = True) -> OpenWeights:
        return SafetensorsWeights(self._folder, self.config, memo=memo)


def read_checkpoint(path: Path, *, fallback: HfConfig | None = None) -> Checkpoint:
    """`path` is as `fetch_checkpoint` gives it. No weights are read yet.

    `fallback` has the settings for a folder of weights alone, without a `config.json`, as some trainers write it.
    """
    if fallback and path.is_dir() and not any((path / name).exists() for name in _CONFIGS):
        return _Folder(path, HfConfig(fallback.path, fallback.values | {"transformers_weights": None}))
    if not path.is_file():
        return _Folder(path, HfConfig.read(path))
    from .gguf.checkpoint import GgufCheckpoint  # Importing `gguf` would slow every other start.

    return GgufCheckpoint(path)
