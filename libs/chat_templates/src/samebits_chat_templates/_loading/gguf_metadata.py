"""Reads the metadata of a GGUF file, and none of its tensors. Every failure is a `LoadError` of one line."""

import re
import struct
from pathlib import Path
from typing import Any

import attrs
import gguf
import numpy as np
from numpy.typing import NDArray

from .._errors import LoadError

_PART_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf\Z)", re.IGNORECASE)


@attrs.frozen
class Metadata:
    """Values by key. A missing key gives None or an empty list, and a value of another type a `ValueError`."""

    path: Path
    _values: dict[str, Any]

    def value(self, key: str, kind: type, default: object = None) -> Any:
        if key in self._values and type(self._values[key]) is not kind:
            raise ValueError(f"{key} must be of type {kind.__name__}")
        return self._values.get(key, default)

    def array(self, key: str, kind: type) -> list[Any]:
        items: list[Any] = self.value(key, list, [])
        if items and type(items[0]) is not kind:
            raise ValueError(f"{key} must be an array of {kind.__name__}")
        return items


def read_metadata(path: Path) -> Metadata:
    """The metadata of a split set is in its first part, whichever part is given."""
    path = path.with_name(_PART_NUMBER.sub("-00001", path.name))
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise LoadError(f"{path} is not a GGUF file; give one, a model's folder or a hub name")
        return Metadata(path, {key: field.contents() for key, field in _Reader(path).fields.items()})
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except (EOFError, struct.error, OverflowError) as error:
        raise LoadError(f"{path} is truncated or damaged: its metadata runs past the end of the file") from error
    except (ValueError, KeyError, RecursionError) as error:
        raise LoadError(f"{path} has unreadable metadata: {ascii(str(error))[1:-1]:.200}") from error


class _Reader(gguf.GGUFReader):
    """Reads each array as one part. `GGUFReader` makes NumPy arrays for each item, which takes seconds a vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[gguf.GGUFValueType]]:
        if raw_type == gguf.GGUFValueType.ARRAY:
            item_type = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
            count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
            if item_type is gguf.GGUFValueType.STRING:
                strings, end = self._strings(start, count)
                return end - orig_offs, [np.array(strings, object)], [0], [gguf.GGUFValueType.ARRAY]
            if item_type in self.gguf_scalar_to_np:
                numbers = self._get(start, self.gguf_scalar_to_np[item_type], count)
                return start + numbers.nbytes - orig_offs, [numbers], [0], [gguf.GGUFValueType.ARRAY]
        return super()._get_field_parts(orig_offs, raw_type)

    def _strings(self, end: int, count: int) -> tuple[list[str], int]:
        data, size = self.data.data, len(self.data)
        length_at = struct.Struct("<Q" if self.endianess is gguf.GGUFEndian.LITTLE else ">Q").unpack_from
        strings = []
        for _ in range(count):
            start = end + 8
            end = start + length_at(data, end)[0]
            if end > size:
                raise EOFError
            strings.append(data[start:end].tobytes().decode())
        return strings, end

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        return offs, []  # So a tensor type that `gguf` does not know is no obstacle.
