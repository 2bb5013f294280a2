"""The tensors in a folder of safetensors files. The files are hashed while they are loaded."""

import contextlib
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from samebits_row_kernels import QuantFormat, QuantizedMatrix

from .files import CheckpointError, read_json
from .hashed_file import Hashing
from .hf_config import HfConfig
from .mapped_table import MappedTable
from .ngram_tables import take_tables
from .quantized import fp8
from .quantized.config import Quantization, read_quantization
from .quantized.matrices import QuantizedMatrices
from .safetensors_file import FLOATS, SafetensorsFile, StoredTensor
from .weight_source import TOWER, Constants, TensorSlice, WeightSource

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MTP = "model_mtp.safetensors"
_OTHER_FORMATS = ("pytorch_model*.bin",)
_WRAPPERS = re.compile(r"^((language_)?model\.)+")


class _Tensors:
    """A `WeightSource`. FP8 reads as bfloat16, and other quantised matrices as FP32."""

    def __init__(self, tensors: Mapping[str, StoredTensor], quantization: Quantization, hashing: Hashing) -> None:
        self._quantization, self._hashing = quantization, hashing
        self._tables = take_tables(others := dict(tensors))
        self._quantized = QuantizedMatrices(others, quantization)
        self._tensors = self._quantized.others | self._quantized.codes
        self.sizes = {name: math.prod(tensor.shape) for name, tensor in self._quantized.others.items()}
        self.sizes |= {name: self._quantized.size(name) for name in self._quantized.codes}
        self.sizes |= {name: math.prod(table.shape) for name, table in self._tables.items()}
        self._unread = set(self._tensors)

    def check(self, part: TensorSlice) -> None:
        name, shape = part.name, part.shape
        if name in self._tables:
            self._tables[name].check(part)
            return
        if (stored := self._tensors.get(name)) is None:
            raise CheckpointError(f"config.json calls for a tensor {name} of {list(shape)}, but the weights have none")
        quantized = name in self._quantized.codes
        if (found := (self._quantized.matrix(name) if quantized else stored).shape) != shape:
            raise CheckpointError(
                f"config.json gives {stored.name} the shape {list(shape)}, "
                f"but in {stored.file.path.name} it has {list(found)}"
            )
        if not quantized and stored.dtype not in FLOATS:
            raise CheckpointError(
                f"{stored.name} is {stored.dtype}, but only {', '.join(FLOATS)} and quantised matrices are supported"
            )

    def read(self, part: TensorSlice) -> torch.Tensor:
        if part.name in self._quantized.codes:
            matrix = self.read_quantized(part)
            return fp8.dequantize(matrix) if matrix.format.fp8 else matrix.dequantize()
        self.check(part)
        if part.name in self._tables:
            return self._tables[part.name].read(part.rows)
        self._unread.discard(part.name)
        rows = part.rows
        first, last = (rows[0], rows[-1]) if isinstance(rows, range) else (min(rows), max(rows))
        before = 0 if part.expert is None else part.expert * part.shape[1]
        values = self._tensors[part.name].read_rows(before + first, last + 1 - first, part.row_shape)
        return values if rows == range(first, last + 1) else values[[row - first for row in rows]]

    def format_of(self, name: str) -> QuantFormat | None:
        return self._quantized.format_of(name)

    def read_quantized(self, part: TensorSlice) -> QuantizedMatrix:
        self.check(part)
        if part.name not in self._quantized.codes:
            raise CheckpointError(f"{part.name} is not quantised")
        self._unread.discard(part.name)
        return self._quantized.read(part)

    def map_table(self, part: TensorSlice, constants: Constants) -> MappedTable:
        self.check(part)
        return self._tables[part.name].map(constants)

    def finish(self, skipped: Iterable[str]) -> list[str]:
        self._quantized.release()
        prefixes = tuple(skipped)
        if unread := [name for name in self._unread if not name.startswith(prefixes) and not self._is_filler(name)]:
            example = self._tensors[min(unread)].name
            raise CheckpointError(
                f"the weights hold {len(unread)} tensors for which config.json has no place, such as {example}"
            )
        return self._hashing.confirmed_digests() + self._quantization.digests()

    def _is_filler(self, name: str) -> bool:
        """AutoGPTQ writes a bias of zeros for a layer that has none."""
        tensor = self._tensors[name]
        beside_codes = name.endswith(".bias") and name.removesuffix("bias") + "weight" in self._quantized.codes
        return beside_codes and tensor.dtype in FLOATS and not tensor.read_all().any()


class SafetensorsWeights(_Tensors):
    """The language model's tensors, to be closed after use."""

    def __init__(self, folder: Path, config: HfConfig | None = None, *, memo: bool = True) -> None:
        config = config or HfConfig.read(folder)
        paths = dict.fromkeys(weight_files(folder, config) + _mtp_file(folder, config))
        with contextlib.ExitStack() as stack:
            self._files = [stack.enter_context(contextlib.closing(SafetensorsFile(each))) for each in paths]
            self._stored = [tensor for file in self._files for tensor in file.tensors()]
            tensors = _by_name(self._stored, tower=False)
            quantization = read_quantization(config, tensors)
            hashing = stack.enter_context(contextlib.closing(Hashing(self._files, memo=memo)))
            super().__init__(tensors, quantization, hashing)
            stack.callback(self._quantized.release)
            self.close = stack.pop_all().close

    def tower(self) -> WeightSource | None:
        """The vision tower's tensors in the same files, if there are any."""
        tensors = _by_name(self._stored, tower=True)
        return _Tensors(tensors, self._quantization, self._hashing) if tensors else None


def weight_files(folder: Path, config: HfConfig) -> list[Path]:
    """As in `transformers`: the file that the config names, or else the single file, or else those of the index."""
    named = config.values.get("transformers_weights")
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


def _mtp_file(folder: Path, config: HfConfig) -> list[Path]:
    """llm-compressor puts the MTP module in a file of its own, even beside a single file, which hides the index."""
    method = config.section("text_config").section("quantization_config").values.get("quant_method")
    if method != "compressed-tensors" or not (folder / _MTP).exists() or not (folder / _INDEX).exists():
        return []
    names = read_json(folder / _INDEX).get("weight_map")
    return [folder / _MTP] if isinstance(names, dict) and _MTP in names.values() else []


def plain_name(name: str) -> str:
    """Without the prefixes of the models that wrap the language model."""
    return _WRAPPERS.sub("", name)


def belongs_to(name: str, *, tower: bool) -> bool:
    """Whether a plain name is that of a weight of the vision tower, or else of the language model."""
    if name.startswith(TOWER):
        return tower and not name.endswith("inv_freq")
    return not tower and not name.endswith("rotary_emb.inv_freq")


def _by_name(tensors: Iterable[StoredTensor], *, tower: bool) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for tensor in tensors:
        name = plain_name(tensor.name)
        if name in found:
            raise CheckpointError(f"{tensor.name} is in both {found[name].file.path} and {tensor.file.path}")
        if belongs_to(name, tower=tower):
            found[name] = tensor
    return found
