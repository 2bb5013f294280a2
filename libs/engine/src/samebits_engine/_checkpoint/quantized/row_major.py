"""Matrices that are stored row by row: those of compressed-tensors, ModelOpt and FP8 checkpoints.

| Codes | Hold |
| --- | --- |
| I32 | Packed integers, with half their range added. Zero points are packed likewise, but down the columns |
| I8 | One signed integer |
| F8_E4M3 | One float |
| U8 | Two E2M1 floats, the first in the low bits |
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch

from ..arrays import Array
from ..files import CheckpointError
from ..safetensors_file import DTYPES, FLOATS, StoredTensor
from .config import Scheme
from .matrix import Parts, Shape, StoredMatrix, blocks_in, has_shape, misshapen, one_scheme, shared_format
from .packing import WORD_BITS, unpack, word_count

SUFFIXES = "_packed", "_scale", "_scale_inv", "_global_scale", "_scale_2", "_zero_point", "_shape", "_g_idx"
"""Each follows the name that the matrix would have as floats."""
CODE_TYPES = "I32", "I8", "F8_E4M3", "U8"

_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_NVFP4_GROUP = 16
_SCALE_TYPES = {name: DTYPES[name] for name in (*FLOATS, "F8_E4M3", "F8_E8M0")} | {"U8": torch.float8_e8m0fnu}


class RowMajorMatrix(StoredMatrix):
    def __init__(self, parts: Parts, schemes: Collection[Scheme]) -> None:
        codes, has = parts.codes, parts.by_suffix
        if len(codes.shape) not in (2, 3) or not all(codes.shape):
            raise CheckpointError(f"{codes.name} is {codes.dtype}, so it must be a matrix, not {list(codes.shape)}")
        shape, possible = _shape_and_schemes(parts, schemes)
        stack, (outputs, inputs) = shape[:-2], shape[-2:]
        in_fp8_blocks = "_scale" not in has and any(each.type == "float" and each.rows > 1 for each in possible)
        self._scales = parts.need("_scale_inv" if "_scale_inv" in has or in_fp8_blocks else "_scale", _SCALE_TYPES)
        grids = {each: (*stack, blocks_in(outputs, each.rows), blocks_in(inputs, each.group)) for each in possible}
        if not (fitting := [each for each in possible if has_shape(self._scales, grids[each])]):
            raise misshapen(self._scales, grids.values())
        scheme = one_scheme(fitting, outputs, inputs, self._scales)
        self._bits, self._block_rows = scheme.bits, scheme.rows or outputs
        self._grid = grid = grids[fitting[0]]
        self._zero_points = self._global_scale = None
        self._global_scale_divides = "_scale_2" not in has

        scales: tuple[tuple[torch.dtype, int], ...] = ((_SCALE_TYPES[self._scales.dtype], scheme.group),)
        if codes.dtype == "F8_E4M3":
            form = shared_format(bits=8, scales=scales, fp8=True)
        elif codes.dtype == "U8":
            if any(each.group == _NVFP4_GROUP for each in fitting) or has.keys() & {"_global_scale", "_scale_2"}:
                suffix = "_scale_2" if "_scale_2" in has or "_packed" not in has else "_global_scale"
                self._global_scale, scales = parts.need(suffix, ["F32"], stack), ((torch.float32, 0), *scales)
            form = shared_format(bits=4, scales=scales, table=_DOUBLED_E2M1, unit=0.5)
        else:
            if not scheme.symmetric and ("_zero_point" in has or not any(each.symmetric for each in fitting)):
                packed = parts.need("_zero_point", ["I8", "I32"]).dtype == "I32"
                wanted = (*stack, word_count(grid[-2], scheme.bits), grid[-1]) if packed else grid
                self._zero_points = parts.need("_zero_point", ["I8", "I32"], wanted)
            middle = 1 << scheme.bits - 1
            form = shared_format(bits=scheme.bits, scales=scales, zero_point=None if self._zero_points else middle)
        if codes.dtype != "U8" and (extra := has.get("_global_scale") or has.get("_scale_2")):
            raise CheckpointError(f"{extra.name} is a second scale, which only FP4 weights may have")
        super().__init__(parts, shape, form, parts.need("_g_idx", ["I32"], (inputs,)) if "_g_idx" in has else None)

    def _read(self, rows: Array, expert: int) -> Sequence[Array]:
        (outputs, inputs), (height, width) = self.shape[-2:], self._grid[-2:]
        stored = _gather(self.codes, expert * outputs + rows, self.codes.shape[-1])
        codes = self._unsigned(self.codes, stored) if self.codes.dtype == "I8" else unpack(stored, self._bits, inputs)
        blocks = rows // self._block_rows
        factors = [_gather(self._scales, expert * height + blocks, width)]
        if self._global_scale:
            scale = self._global_scale.read_bits(expert, 1, 1).view(np.float32)
            if not 0 < scale.item() < math.inf:
                raise CheckpointError(f"{self._global_scale.name} is {scale.item()}, but must be a positive number")
            factors.insert(0, (1 / scale if self._global_scale_divides else scale).repeat(len(rows), 0))
        if self._zero_points:
            factors.append(self._read_zero_points(self._zero_points, blocks, expert))
        return codes, *factors

    def _read_zero_points(self, tensor: StoredTensor, blocks: Array, expert: int) -> Array:
        height, width = self._grid[-2:]
        if tensor.dtype == "I8":
            return self._unsigned(tensor, _gather(tensor, expert * height + blocks, width))
        first, end = int(blocks.min()) // WORD_BITS * WORD_BITS, int(blocks.max()) + 1
        first_word = expert * word_count(height, self._bits) + word_count(first, self._bits)
        words = tensor.read_bits(first_word, word_count(end - first, self._bits), width)
        points: Array = unpack(words.T, self._bits, end - first).T[blocks - first]
        return points

    def _unsigned(self, tensor: StoredTensor, signed: Array) -> Array:
        signed += 1 << self._bits - 1
        if self._bits < 8 and signed.max() >> self._bits:
            raise CheckpointError(f"{tensor.name} holds a value that does not fit the config's {self._bits} bits")
        return signed


def _shape_and_schemes(parts: Parts, schemes: Collection[Scheme]) -> tuple[Shape, list[Scheme]]:
    """The shape of the matrix, and the schemes whose codes would be stored as its are."""
    codes = parts.codes
    shape, integers = codes.shape, [each for each in schemes if each.type == "int"]
    if codes.dtype in ("U8", "F8_E4M3"):
        bits = 4 if codes.dtype == "U8" else 8
        shape = *shape[:-1], shape[-1] * 8 // bits
        possible = [each for each in schemes if (each.type, each.bits) == ("float", bits)]
    elif codes.dtype == "I32" and integers:
        shape = tuple(parts.need("_shape", ["I64", "I32"], (len(shape),)).read_all().tolist())
        packed = {each: (*shape[:-1], word_count(shape[-1], each.bits)) for each in integers}
        if not (possible := [each for each in integers if packed[each] == codes.shape]):
            raise misshapen(codes, packed.values())
    else:
        possible = integers if codes.dtype == "I8" else []
    if not possible:
        raise CheckpointError(f"{codes.name} is {codes.dtype}, but config.json has no quantization_config for that")
    return shape, possible


def _gather(tensor: StoredTensor, rows: Array, width: int) -> Array:
    first = int(rows.min())
    span = tensor.read_bits(first, int(rows.max()) + 1 - first, width)
    return span if (np.diff(rows) == 1).all() else span[rows - first]
