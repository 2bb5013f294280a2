"""Qwen4's n-gram tables, as safetensors files hold them and as a trainer hands them over.

A file has a table whole or in shards, as floats or as FP8 with one scale. The constants of its hash lie beside it.
"""

import functools
import os
import re
import tempfile
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from pathlib import Path

import numpy as np
import platformdirs
import torch

from .arrays import Array, bits_of, floats_of
from .files import CheckpointError
from .mapped_table import Extent, MappedFile, MappedTable
from .safetensors_file import DTYPES, FLOATS, StoredTensor
from .weight_source import NGRAM_TABLE, Constants, TensorSlice

HASH_TENSOR = re.compile(r"\.ple_embedding\.(layer_multipliers|ngram_heads_(vocab_sizes|offsets))$")
_FIRST_PART = re.compile(r"(.*\.)ngram_embedding\.(shard_0\.)?weight")


class StoredTable:
    def __init__(self, module: str, tensors: MutableMapping[str, StoredTensor]) -> None:
        """Takes its tensors out of `tensors`."""
        self._shards = [tensors.pop(module + NGRAM_TABLE)] if module + NGRAM_TABLE in tensors else []
        while shard := tensors.pop(f"{module}ngram_embedding.shard_{len(self._shards)}.weight", None):
            self._shards.append(shard)
        first, self._scale = self._shards[0], tensors.pop(f"{module}{NGRAM_TABLE}_scale", None)
        beside = [name for name in tensors if name.startswith(module) and HASH_TENSOR.search(name)]
        self._constants = {name.removeprefix(module): tensors.pop(name) for name in beside}
        if first.dtype not in (*FLOATS, "F8_E4M3") or len(first.shape) != 2:
            raise CheckpointError(f"{first.name} must be a matrix of {', '.join(FLOATS)} or F8_E4M3")
        if odd := [each for each in self._shards if (each.dtype, each.shape[1:]) != (first.dtype, first.shape[1:])]:
            raise CheckpointError(f"{odd[0].name} differs from {first.name} in its type or its width")
        if self._scale and (self._scale.dtype not in FLOATS or np.prod(self._scale.shape) != 1):
            raise CheckpointError(f"{self._scale.name} must be a single float")
        self.shape = sum(shard.shape[0] for shard in self._shards), first.shape[1]

    def check(self, part: TensorSlice) -> None:
        if part.shape != self.shape:
            raise CheckpointError(
                f"config.json gives {part.name} the shape {list(part.shape)}, "
                f"but its {len(self._shards)} shards make {list(self.shape)}"
            )

    def read(self, rows: Sequence[int]) -> torch.Tensor:
        """The rows must be consecutive."""
        pieces, first = [], 0
        for shard in self._shards:
            start, stop = max(rows[0] - first, 0), min(rows[-1] + 1 - first, shard.shape[0])
            if start < stop:
                pieces.append(shard.read_bits(start, stop - start, self.shape[1]).view(np.uint8))
            first += shard.shape[0]
        data, dtype = np.concatenate(pieces), self._shards[0].dtype
        as_stored = dtype in FLOATS and not self._scale
        return torch.from_numpy(data).view(FLOATS[dtype]) if as_stored else torch.from_numpy(self._decoder()(data))

    def map(self, constants: Constants) -> MappedTable:
        for name, stored in self._constants.items():
            if stored.dtype != "I64" or tuple(stored.read_all().tolist()) != constants[name]:
                raise CheckpointError(
                    f"{stored.name} is not the {list(constants[name])} that config.json implies; "
                    "check its seed, vocab_size and ngram_vocab_size_base"
                )
        extents = [Extent(shard.file.mapped, shard.offset, shard.shape[0]) for shard in self._shards]
        return MappedTable(extents, self.shape[1] * DTYPES[self._shards[0].dtype].itemsize, self._decoder())

    def _decoder(self) -> Callable[[Array], Array]:
        scale = self._scale.read_rows(0, 1, ()).item() if self._scale else 1.0
        return functools.partial(_decode, DTYPES[self._shards[0].dtype], scale)


def take_tables(tensors: MutableMapping[str, StoredTensor]) -> Mapping[str, StoredTable]:
    """Takes the tables out of `tensors`. Each is named as it would be in one piece."""
    modules = {found[1] for name in tensors if (found := _FIRST_PART.fullmatch(name))}
    return {module + NGRAM_TABLE: StoredTable(module, tensors) for module in modules}


def map_a_copy(part: TensorSlice, read: Callable[[TensorSlice], torch.Tensor]) -> MappedTable:
    """For a table that is in no file. The copy has no name, and so is gone once it is no longer mapped."""
    folder = platformdirs.user_cache_path("samebits")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            for piece in part.pieces():
                file.write(bits_of(values := read(piece)).data)
            file.flush()
            mapped = MappedFile(Path(part.name), file.fileno(), os.fstat(file.fileno()))
    except OSError as error:
        raise CheckpointError(f"{part.name} cannot be copied to a file in {folder}: {error.strerror}") from error
    decode = functools.partial(_decode, values.dtype, 1.0)
    return MappedTable([Extent(mapped, 0, len(part.rows))], part.shape[1] * values.itemsize, decode)


def _decode(dtype: torch.dtype, scale: float, data: Array) -> Array:
    values = floats_of(torch.from_numpy(data).view(dtype))
    return values if scale == 1 else values * np.float32(scale)
