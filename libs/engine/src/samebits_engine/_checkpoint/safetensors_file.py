"""One safetensors file, and the tensors in it."""

import json
import math
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import safetensors
import torch

from .arrays import Array, bits_of
from .files import CheckpointError, refuse_special_file
from .hashed_file import HashedFile

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
DTYPES = FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_LENGTH_BYTES = 8


@attrs.frozen
class StoredTensor:
    file: "SafetensorsFile"
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read_rows(self, first: int, count: int, row_shape: tuple[int, ...]) -> torch.Tensor:
        """Consecutive rows, taking the tensor as a list of rows of that shape."""
        values, itemsize = math.prod(row_shape), DTYPES[self.dtype].itemsize
        # Unlike torch, numpy asks for huge pages, which fault less.
        data = np.empty(count * values, f"<i{itemsize}")
        self.file.read_into(data.view(np.uint8).data, self.offset + first * values * itemsize)
        return torch.from_numpy(data).view(DTYPES[self.dtype]).view(count, *row_shape)

    def read_bits(self, first: int, count: int, width: int) -> Array:
        """Consecutive rows of that width, as integers."""
        return bits_of(self.read_rows(first, count, (width,)))

    def read_all(self) -> Array:
        """As a vector of integers."""
        return self.read_bits(0, 1, math.prod(self.shape)).reshape(-1)

    def read_columns(self, columns: slice) -> Array:
        """Of a matrix, as integers. Unless they are all, each row takes a read of its own."""
        (height, width), itemsize = self.shape, DTYPES[self.dtype].itemsize
        if columns == slice(0, width):
            return self.read_bits(0, height, width)
        data = np.empty((height, columns.stop - columns.start), f"<i{itemsize}")
        for number, row in enumerate(data.view(np.uint8)):
            self.file.read_into(row.data, self.offset + (number * width + columns.start) * itemsize)
        return data


class SafetensorsFile(HashedFile):
    def __init__(self, path: Path) -> None:
        refuse_special_file(path)
        try:
            safetensors.safe_open(path, "np")  # Checks the header against the file's length.
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"{path} cannot be read; is it missing or cut short? {error}") from error
        super().__init__(path)

    def tensors(self) -> list[StoredTensor]:
        self.read_into(memoryview(length := bytearray(_LENGTH_BYTES)), 0)
        size = min(int.from_bytes(length, "little"), self.size)
        self.read_into(memoryview(header := bytearray(size)), _LENGTH_BYTES)
        entries: dict[str, Any] = json.loads(header)
        return [
            StoredTensor(
                self, name, each["dtype"], tuple(each["shape"]), _LENGTH_BYTES + size + each["data_offsets"][0]
            )
            for name, each in entries.items()
            if name != "__metadata__"
        ]
