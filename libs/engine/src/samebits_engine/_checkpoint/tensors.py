"""A checkpoint's language-model tensors. Shards are mapped piece by piece, so the weights are never resident twice."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch

from .files import CheckpointError, read_json

_INDEX = "model.safetensors.index.json"
_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.")
_SKIPPED = ("visual.", "mtp.")
_DTYPES = ("BF16", "F16", "F32")
_PIECE_VALUES = 1 << 24


def _open(shard: Path) -> Any:
    try:
        return safetensors.safe_open(shard, "pt")  # type: ignore[no-untyped-call]
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{shard} cannot be read; is it missing or cut short? {error}") from error


def _find_shards(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        names = read_json(folder / _INDEX).get("weight_map")
        if not isinstance(names, dict):
            raise CheckpointError(f"{folder / _INDEX} has no weight_map")
        return [folder / name for name in sorted(set(map(str, names.values())))]
    if not (folder / "model.safetensors").exists():
        raise CheckpointError(f"{folder} holds neither model.safetensors nor {_INDEX}")
    return [folder / "model.safetensors"]


class Tensors:
    """Tensors go by their names without the model's prefix, such as `layers.0.mlp.up_proj.weight`."""

    def __init__(self, folder: Path) -> None:
        self.shards = _find_shards(folder)
        self._places: dict[str, tuple[Path, str]] = {}
        for shard in self.shards:
            for stored in _open(shard).keys():  # noqa: SIM118 (not a mapping)
                name = stored.removeprefix(next((prefix for prefix in _PREFIXES if stored.startswith(prefix)), ""))
                if name in self._places:
                    raise CheckpointError(f"{stored} is in both {self._places[name][0]} and {shard}")
                if not name.startswith(_SKIPPED) and not name.endswith("rotary_emb.inv_freq"):
                    self._places[name] = shard, stored
        self._unread = set(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor, which must have the shape that the configuration implies. Drop it soon: it maps its shard."""
        if name not in self._places:
            raise CheckpointError(f"config.json calls for a tensor {name} of {list(shape)}, but the weights have none")
        shard, stored = self._places[name]
        file = _open(shard)
        header = file.get_slice(stored)
        if header.get_shape() != list(shape):
            raise CheckpointError(
                f"config.json gives {stored} the shape {list(shape)}, but in {shard.name} it has {header.get_shape()}"
            )
        if header.get_dtype() not in _DTYPES:
            raise CheckpointError(f"{stored} is {header.get_dtype()}, but only {', '.join(_DTYPES)} are supported")
        self._unread.discard(name)
        tensor: torch.Tensor = file.get_tensor(stored)
        return tensor

    def pieces(self, name: str, *shape: int) -> Iterator[tuple[int, torch.Tensor]]:
        """(first row, rows) for a tensor that is too large to map in one go."""
        rows = max(1, _PIECE_VALUES // math.prod(shape[1:]))
        for first in range(0, shape[0], rows):
            yield first, self.read(name, *shape)[first : first + rows]

    def check_all_read(self) -> None:
        if self._unread:
            stored = self._places[min(self._unread)][1]
            raise CheckpointError(
                f"the weights hold {len(self._unread)} tensors for which config.json has no place, such as {stored}"
            )
