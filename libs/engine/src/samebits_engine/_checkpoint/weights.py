"""The language model's tensors in a folder of safetensors files. The files are hashed while they are loaded."""

import contextlib
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from samebits_row_kernels import QuantFormat, QuantizedMatrix

from . import fp8
from .files import CheckpointError, read_json
from .safetensors_file import DTYPES, SafetensorsFile, StoredTensor
from .weight_source import TensorSlice

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OTHER_FORMATS = ("*.gguf", "pytorch_model*.bin")
_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.")
_VISION_TOWER = "visual."
_HASHING_THREADS = 4


class SafetensorsWeights:
    """A `WeightSource`, to be closed after use. FP8 reads as bfloat16."""

    def __init__(self, folder: Path) -> None:
        with contextlib.ExitStack() as stack:
            self._files = [stack.enter_context(contextlib.closing(SafetensorsFile(each))) for each in _find(folder)]
            self._tensors = _by_name(tensor for file in self._files for tensor in file.tensors())
            threads = stack.enter_context(ThreadPoolExecutor(_HASHING_THREADS, "samebits-hash"))
            self._digests = [threads.submit(file.digest) for file in self._files]
            for file in self._files:
                stack.callback(file.stop_hashing)
            self.close = stack.pop_all().close
        self.sizes = {name: math.prod(tensor.shape) for name, tensor in self._tensors.items()}
        self._unread = set(self._tensors)

    def check(self, part: TensorSlice) -> None:
        self._stored(part.name, part.shape)

    def read(self, part: TensorSlice) -> torch.Tensor:
        values = self._rows(part)
        if values.dtype != torch.float8_e4m3fn:
            return values
        name, shape = part.name + fp8.SCALES_SUFFIX, fp8.scales_shape(part.shape)
        if values.ndim != 2 or name not in self._tensors:
            raise CheckpointError(f"{part.name} is F8_E4M3, so it must be a matrix with block scales in {name}")
        return fp8.dequantize(values, self._rows(TensorSlice(name, shape, range(shape[-2]), part.expert)), part.rows)

    def format_of(self, name: str) -> QuantFormat | None:
        return None

    def read_quantized(self, part: TensorSlice) -> QuantizedMatrix:
        raise CheckpointError(f"{part.name} is not quantised")

    def finish(self, skipped: Iterable[str]) -> list[str]:
        prefixes = tuple(skipped)
        if unread := [name for name in self._unread if not name.startswith(prefixes)]:
            example = self._tensors[min(unread)].name
            raise CheckpointError(
                f"the weights hold {len(unread)} tensors for which config.json has no place, such as {example}"
            )
        digests = [digest.result() for digest in self._digests]
        for file, digest in zip(self._files, digests, strict=True):
            file.confirm(digest)
        return digests

    def _rows(self, part: TensorSlice) -> torch.Tensor:
        stored, rows = self._stored(part.name, part.shape), part.rows
        self._unread.discard(part.name)
        first, last = (rows[0], rows[-1]) if isinstance(rows, range) else (min(rows), max(rows))
        before = 0 if part.expert is None else part.expert * part.shape[1]
        values = stored.read_rows(before + first, last + 1 - first, part.row_shape)
        return values if rows == range(first, last + 1) else values[[row - first for row in rows]]

    def _stored(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (stored := self._tensors.get(name)) is None:
            raise CheckpointError(f"config.json calls for a tensor {name} of {list(shape)}, but the weights have none")
        if stored.shape != shape:
            raise CheckpointError(
                f"config.json gives {stored.name} the shape {list(shape)}, "
                f"but in {stored.file.path.name} it has {list(stored.shape)}"
            )
        if stored.dtype not in DTYPES:
            raise CheckpointError(f"{stored.name} is {stored.dtype}, but only {', '.join(DTYPES)} are supported")
        return stored


def _find(folder: Path) -> list[Path]:
    """As in `transformers`: the file that the config names, or else the single file, or else those of the index."""
    named = read_json(folder / "config.json").get("transformers_weights")
    path = folder / (str(named) if named else _SINGLE if (folder / _SINGLE).exists() else _INDEX)
    if not named and not path.exists():
        others = [file.name for pattern in _OTHER_FORMATS for file in sorted(folder.glob(pattern))]
        hint = f"; {others[0]} is in a format that is not supported" if others else ""
        raise CheckpointError(f"{folder} holds neither {_SINGLE} nor {_INDEX}{hint}")
    if path.suffix != ".json":
        return [path]
    names = read_json(path).get("weight_map")
    if not isinstance(names, dict):
        raise CheckpointError(f"{path} has no weight_map")
    return [folder / name for name in sorted(set(map(str, names.values())))]


def _by_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for tensor in tensors:
        name = tensor.name.removeprefix(next((each for each in _PREFIXES if tensor.name.startswith(each)), ""))
        if name in found:
            raise CheckpointError(f"{tensor.name} is in both {found[name].file.path} and {tensor.file.path}")
        if not name.startswith(_VISION_TOWER) and not name.endswith("rotary_emb.inv_freq"):
            found[name] = tensor
    return found
