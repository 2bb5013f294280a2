"""The option `quantize`: a source whose float matrices read as quantised ones.

Every CPU must find the same codes. So all arithmetic is elementwise IEEE, but for maxima and for sums of small
integers, which are exact in any order. Each row is quantised on its own, so neither shards nor pieces change a bit.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch

from samebits_row_kernels import QuantFormat, QuantizedMatrix

from .arrays import Array, floats_of
from .files import CheckpointError
from .mapped_table import MappedTable
from .weight_source import Constants, TensorSlice, WeightSource

ARITHMETIC_VERSION = 1
"""Raise it whenever a code, a scale or the format of some matrix changes."""

_GROUP, _GROUPS_PER_BLOCK = 32, 8
_TWO_FACTORS = (torch.float16, _GROUP * _GROUPS_PER_BLOCK), (torch.int8, _GROUP)
_FORMATS = {
    "int4": QuantFormat(bits=4, scales=_TWO_FACTORS, mins=_TWO_FACTORS),  # As GGUF's Q4_K.
    "int8": QuantFormat(bits=8, scales=((torch.float16, _GROUP),), zero_point=128),  # As GGUF's Q8_0.
    "fp8": QuantFormat(bits=8, scales=((torch.float32, 0),), fp8=True),
}

# Routers are not among these: they are small, and an error in one picks another expert.
_PROJECTION = re.compile(r"(_proj|\.in_proj_\w+|^mtp\.fc(_\w+)?)\.weight$|\.experts\.\w+_proj$")
# In fewer bits, the vocabulary's matrices and the small gates of GDN and of streams lose more than they save.
_ALWAYS_INT8 = re.compile(
    r"(^embed_tokens|^lm_head|\.in_proj_(a|b|ba)|\.linear_attn\.[ab]_proj"
    r"|\.input_mix_weight_(down|up)|\.block_inject_weight)\.weight$"
)

_VALUES_AT_ONCE = 1 << 17  # Their copies stay in the cache.
_TOP_CODE, _TOP_INT8, _TOP_FP8 = 15, 127, 448
_TOP_LEVEL = 4095  # Times 15 times 32, it is exact in FP32.
_OVERHANGS = (0.0, 0.4)
"""How many steps a group's extremes may lie beyond its first and last code. Below a half, they round to those codes."""


class QuantizeOnLoad:
    """A `WeightSource`. `scheme` is `int4`, `int8` or `fp8`. What `source` has quantised already stays as it is."""

    def __init__(self, source: WeightSource, scheme: str) -> None:
        self._source, self._scheme = source, scheme

    @property
    def sizes(self) -> Mapping[str, int]:
        return self._source.sizes

    def check(self, part: TensorSlice) -> None:
        self._source.check(part)

    def read(self, part: TensorSlice) -> torch.Tensor:
        return self.read_quantized(part).dequantize() if self._scheme_of(part.name) else self._source.read(part)

    def format_of(self, name: str) -> QuantFormat | None:
        return _FORMATS[scheme] if (scheme := self._scheme_of(name)) else self._source.format_of(name)

    def read_quantized(self, part: TensorSlice) -> QuantizedMatrix:
        if (scheme := self._scheme_of(part.name)) is None:
            return self._source.read_quantized(part)
        rows = self._source.read(part)
        with np.errstate(all="ignore"):  # What overflows ends in a factor.
            blocks = rows.split(max(1, _VALUES_AT_ONCE // rows.shape[1]))
            quantized = [_QUANTIZERS[scheme](floats_of(block)) for block in blocks]
        codes, *factors = (np.concatenate(each) for each in zip(*quantized, strict=True))
        if not all(np.isfinite(factor).all() for factor in factors):
            raise CheckpointError(f"{part.name} cannot be quantised to {scheme}: it holds NaN or a value too large")
        return QuantizedMatrix(_FORMATS[scheme], torch.from_numpy(codes), tuple(map(torch.from_numpy, factors)))

    def map_table(self, part: TensorSlice, constants: Constants) -> MappedTable:
        return self._source.map_table(part, constants)

    def finish(self, skipped: Iterable[str]) -> list[str]:
        return self._source.finish(skipped)

    def _scheme_of(self, name: str) -> str | None:
        if name not in self.sizes or self._source.format_of(name):
            return None
        if _ALWAYS_INT8.search(name):
            return "int8"
        return self._scheme if _PROJECTION.search(name) else None


def _int4(rows: Array) -> Sequence[Array]:
    groups = _groups(rows)
    scales, mins = (_two_factors(each) for each in _fit(groups))
    groups += _product(*mins)
    groups *= _inverse(_product(*scales))
    return _codes(groups.clip(0, _TOP_CODE, out=groups), rows), *scales, *mins


def _fit(groups: Array) -> tuple[Array, Array]:
    """Each group's scale and min: of the least-squares lines through a few choices of codes, the closest."""
    lowest = groups.min(0)
    span = groups.max(0) - lowest
    levels = groups - lowest
    levels *= _TOP_LEVEL * _inverse(span)
    np.rint(levels, out=levels)
    level_sum, codes = levels.sum(0).astype(np.float64), np.empty_like(levels)
    best_gain, best_slope, best_sum = np.zeros((3, *span.shape))
    for below in _OVERHANGS:
        for above in _OVERHANGS:
            np.multiply(levels, (_TOP_CODE + below + above) / _TOP_LEVEL, out=codes)
            codes -= below
            np.rint(codes, out=codes)
            code_sum = codes.sum(0).astype(np.float64)
            covariance = _GROUP * np.einsum("irg,irg->rg", codes, levels) - code_sum * level_sum
            variance = _GROUP * np.einsum("irg,irg->rg", codes, codes) - code_sum * code_sum
            slope = covariance / np.maximum(variance, 1)
            gain = slope * covariance  # By how much the line lowers the squared error.
            better = gain > best_gain
            best_slope, best_sum = np.where(better, slope, best_slope), np.where(better, code_sum, best_sum)
            best_gain = np.maximum(gain, best_gain)
    level = span / _TOP_LEVEL
    mins = (best_slope * best_sum - level_sum) / _GROUP * level - lowest
    return (best_slope * level).astype(np.float32), mins.astype(np.float32)


def _two_factors(values: Array) -> tuple[Array, Array]:
    """A float16 for each block of groups, and an int8 for each group."""
    starts = np.arange(0, values.shape[1], _GROUPS_PER_BLOCK)
    coarse = _half_at_least(np.maximum.reduceat(np.abs(values), starts, axis=1) / _TOP_INT8)
    return coarse, np.rint(values * _inverse(_product(coarse, np.ones_like(values)))).astype(np.int8)


def _product(coarse: Array, fine: Array) -> Array:
    product: Array = coarse.astype(np.float32).repeat(_GROUPS_PER_BLOCK, 1)[:, : fine.shape[1]] * fine
    return product


def _int8(rows: Array) -> Sequence[Array]:
    groups = _groups(rows)
    scales = _half_at_least(np.abs(groups).max(0) / _TOP_INT8)
    groups *= _inverse(scales.astype(np.float32))
    groups += _FORMATS["int8"].zero_point
    return _codes(groups, rows), scales


def _fp8(rows: Array) -> Sequence[Array]:
    sizes = np.abs(rows)
    scales = sizes.max(1, keepdims=True) / _TOP_FP8
    sizes *= _inverse(scales)
    # Adding 2**20 times a value's power of two rounds it to 3 bits after the point, which then are the sum's last bits.
    # E4M3's subnormals have the spacing of its least power, 2**-6.
    powers = np.maximum(sizes, 2.0**-6).view(np.int32) & 0x7F800000
    sizes += (powers + (20 << 23)).view(np.float32)
    codes = sizes.view(np.int32) + (powers >> 20) - ((127 - 6) << 3)
    return codes.astype(np.uint8) | np.signbit(rows).view(np.uint8) * np.uint8(0x80), scales


_QUANTIZERS: dict[str, Callable[[Array], Sequence[Array]]] = {"int4": _int4, "int8": _int8, "fp8": _fp8}
"""From rows in FP32 to their codes and factors."""


def _groups(rows: Array) -> Array:
    """A copy as [32, rows, groups], which numpy reduces fastest. A last group of 16 counts each value twice."""
    if short := -rows.shape[1] % _GROUP:
        rows = np.concatenate([rows, rows[:, -short:]], axis=1)
    return rows.reshape(len(rows), -1, _GROUP).transpose(2, 0, 1).copy()


def _codes(groups: Array, rows: Array) -> Array:
    codes: Array = np.rint(groups, out=groups).astype(np.uint8)
    return codes.transpose(1, 2, 0).reshape(len(rows), -1)[:, : rows.shape[1]]


def _inverse(values: Array) -> Array:
    """0 where the inverse would be too large to compute with."""
    return np.where(values > 1e-30, 1 / values, 0)


def _half_at_least(values: Array) -> Array:
    """Rounded up, so that what is divided by it stays in range."""
    nearest = values.astype(np.float16)
    raised: Array = nearest.view(np.uint16) + (nearest < values)
    return raised.view(np.float16)
