"""A checkpoint's language-model tensors. Shards are mapped piece by piece, so the weights are never resident twice."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
import safetensors
import torch

from . import fp8
from .config import ModelConfig
from .files import CheckpointError, read_json
from .fused import Part, fused_part

_INDEX = "model.safetensors.index.json"
_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.")
_SKIPPED = "visual."
_DTYPES = ("BF16", "F16", "F32")
_FP8 = "F8_E4M3"
_PIECE_VALUES = 1 << 24


def _open(shard: Path) -> Any:
    try:
        return safetensors.safe_open(shard, "pt")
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


class SafetensorsWeights:
    """Tensors go by their names without the model's prefix, such as `layers.0.mlp.up_proj.weight`.

    Fused matrices read as separate ones, and FP8 reads as bfloat16.
    """

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._config = config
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
        self._open_shards: dict[Path, Any] = {}
        self._values_mapped = 0

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def count_values(self, prefixes: Iterable[str]) -> int:
        """In all the tensors whose names begin with one of these. Only headers are read."""
        starts, shards = tuple(prefixes), {shard: _open(shard) for shard in self.shards}
        places = (place for name, place in self._places.items() if name.startswith(starts))
        return sum(math.prod(shards[shard].get_slice(stored).get_shape()) for shard, stored in places)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor, which must have the shape that the configuration implies. Drop it soon: it maps its shard."""
        return self._rows(self._locate(name, shape))

    def pieces(self, name: str, *shape: int) -> Iterator[tuple[int, torch.Tensor]]:
        """(first row, rows) for a tensor that is too large to map in one go."""
        part, rows = self._locate(name, shape), max(1, _PIECE_VALUES // math.prod(shape[1:]))
        for first in range(0, shape[0], rows):
            yield first, self._rows(attrs.evolve(part, rows=part.rows[first : first + rows]))

    def _locate(self, name: str, shape: tuple[int, ...]) -> Part:
        if name not in self and (part := fused_part(name, self._config)) and part.name in self:
            return part
        return Part(name, shape, range(shape[0]))

    def _rows(self, part: Part) -> torch.Tensor:
        # Pages stay resident while their shard is open, but opening one parses a header of thousands of tensors.
        if self._values_mapped >= _PIECE_VALUES:
            self._close_shards()
        expert = ... if part.expert is None else part.expert
        rows = slice(part.rows.start, part.rows.stop) if isinstance(part.rows, range) else list(part.rows)
        values = self._stored(part.name, part.shape, (*_DTYPES, _FP8))[expert][rows]
        self._values_mapped += values.numel()
        if values.dtype != torch.float8_e4m3fn:
            return values
        scales = part.name + fp8.SCALES_SUFFIX
        if values.ndim != 2 or scales not in self:
            raise CheckpointError(f"{part.name} is {_FP8}, so it must be a matrix with block scales in {scales}")
        return fp8.dequantize(values, self._stored(scales, fp8.scales_shape(part.shape), _DTYPES)[expert], part.rows)

    def _stored(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> torch.Tensor:
        if name not in self._places:
            raise CheckpointError(f"config.json calls for a tensor {name} of {list(shape)}, but the weights have none")
        shard, stored = self._places[name]
        if shard not in self._open_shards:
            self._open_shards[shard] = _open(shard)
        header = self._open_shards[shard].get_slice(stored)
        if header.get_shape() != list(shape):
            raise CheckpointError(
                f"config.json gives {stored} the shape {list(shape)}, but in {shard.name} it has {header.get_shape()}"
            )
        if header.get_dtype() not in dtypes:
            raise CheckpointError(f"{stored} is {header.get_dtype()}, but only {', '.join(dtypes)} are supported")
        self._unread.discard(name)
        tensor: torch.Tensor = self._open_shards[shard].get_tensor(stored)
        return tensor

    def _close_shards(self) -> None:
        self._open_shards, self._values_mapped = {}, 0

    def pass_over(self, prefixes: Iterable[str]) -> None:
        """These tensors have their place in the model, but need not be read here."""
        starts = tuple(prefixes)
        self._unread = {name for name in self._unread if not name.startswith(starts)}

    def check_all_read(self) -> None:
        self._close_shards()
        if self._unread:
            stored = self._places[min(self._unread)][1]
            raise CheckpointError(
                f"the weights hold {len(self._unread)} tensors for which config.json has no place, such as {stored}"
            )
