"""A checkpoint's quantised matrices, under the names that they would have as floats."""

import collections
import math
import re
from collections.abc import Mapping

from samebits_row_kernels import QuantFormat, QuantizedMatrix

from ..files import CheckpointError
from ..safetensors_file import StoredTensor
from ..weight_source import TensorSlice
from . import row_major, transposed
from .config import Quantization
from .matrix import Parts, StoredMatrix

_NOT_FOR_WEIGHTS = re.compile(r"[._](input|output|activation|[qkv]|kv|prob)_(global_scale|scale|zero_point)$")
_VARIES_WITHIN_A_KERNEL = re.compile(r"(?<=\.experts\.)\d+|(?<=\.)(gate|up)(?=_proj\.)")


class QuantizedMatrices:
    """A fault in a matrix is raised when it is asked for, so that one in an unused MTP module does no harm."""

    def __init__(self, tensors: Mapping[str, StoredTensor], quantization: Quantization) -> None:
        self.others = {name: tensor for name, tensor in tensors.items() if not _NOT_FOR_WEIGHTS.search(name)}
        """The tensors that are neither part of a matrix nor scales for activations or the KV cache."""
        self.codes: dict[str, StoredTensor] = {}
        self._found: dict[str, StoredMatrix] = {}
        self._faults: dict[str, str] = {}
        self._bands = transposed.Bands()
        self._together: dict[str, list[StoredMatrix]] = collections.defaultdict(list)
        self._reordered: dict[str, bool] = {}
        for name, tensor in tensors.items():
            if name.endswith(".qweight"):
                self._add(name.removesuffix("qweight") + "weight", tensor, quantization)
            elif tensor.dtype in row_major.CODE_TYPES and name.endswith((".weight", "_proj", "_packed")):
                self._add(name.removesuffix("_packed"), tensor, quantization)

    def size(self, name: str) -> int:
        return math.prod(self._found.get(name, self.codes[name]).shape)

    def matrix(self, name: str) -> StoredMatrix:
        if name in self._faults:
            raise CheckpointError(self._faults[name])
        return self._found[name]

    def format_of(self, name: str) -> QuantFormat | None:
        return self._found[name].format(reordered=self._is_reordered(name)) if name in self._found else None

    def read(self, part: TensorSlice) -> QuantizedMatrix:
        return self.matrix(part.name).read(part, reordered=self._is_reordered(part.name))

    def release(self) -> None:
        self._bands.clear()

    def _add(self, name: str, codes: StoredTensor, quantization: Quantization) -> None:
        by_columns = codes.name.endswith(".qweight")
        stem, suffixes = (
            (name.removesuffix("weight"), transposed.SUFFIXES) if by_columns else (name, row_major.SUFFIXES)
        )
        found = {suffix: self.others.pop(stem + suffix) for suffix in suffixes if stem + suffix in self.others}
        parts = Parts(codes, codes.name.removesuffix("qweight" if by_columns else "_packed"), found)
        plain, twice = self.others.pop(name, codes), self.codes.setdefault(name, codes)
        try:
            if (other := twice if plain is codes else plain) is not codes:
                raise CheckpointError(f"the weights hold both {other.name} and {codes.name}")
            self._found[name] = matrix = (
                transposed.TransposedMatrix(parts, quantization, self._bands)
                if by_columns
                else row_major.RowMajorMatrix(parts, quantization.schemes)
            )
        except CheckpointError as fault:
            self._faults[name] = str(fault)
        else:
            self._together[_VARIES_WITHIN_A_KERNEL.sub("", name)].append(matrix)

    def _is_reordered(self, name: str) -> bool:
        """Matrices that one kernel computes need one format, so one that is reordered decides for them all."""
        key = _VARIES_WITHIN_A_KERNEL.sub("", name)
        if key not in self._reordered:
            self._reordered[key] = any(matrix.is_reordered() for matrix in self._together[key])
        return self._reordered[key]
