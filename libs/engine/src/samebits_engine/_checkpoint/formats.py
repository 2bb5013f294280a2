"""A checkpoint in either format: a folder of safetensors files, or a GGUF file."""

from pathlib import Path
from typing import Protocol

from .end_tokens import read_end_tokens
from .hf_config import HfConfig
from .weight_source import WeightSource
from .weights import SafetensorsWeights


class OpenWeights(WeightSource, Protocol):
    def close(self) -> None: ...


class Checkpoint(Protocol):
    config: HfConfig

    def end_tokens(self) -> frozenset[int]: ...

    def open_weights(self) -> OpenWeights: ...


class _Folder:
    def __init__(self, folder: Path) -> None:
        self._folder, self.config = folder, HfConfig.read(folder)

    def end_tokens(self) -> frozenset[int]:
        return read_end_tokens(self._folder)

    def open_weights(self) -> OpenWeights:
        return SafetensorsWeights(self._folder)


def read_checkpoint(path: Path) -> Checkpoint:
    """`path` is as `fetch_checkpoint` gives it. No weights are read yet."""
    if not path.is_file():
        return _Folder(path)
    from .gguf.checkpoint import GgufCheckpoint  # Importing `gguf` would slow every other start.

    return GgufCheckpoint(path)
