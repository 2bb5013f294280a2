"""GGUF's tensor types. Each says how a block is laid out, and unpacks blocks into the codes and factors of its format.

No number is changed: dequantising the result gives exactly what `gguf.quants.dequantize` gives. All of it is integer
work in numpy, which releases the GIL and starts no threads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import gguf
import numpy as np
import torch
from gguf import quants

from samebits_row_kernels import QuantFormat, QuantizedMatrix

Unpacker = Callable[[np.ndarray], Sequence[np.ndarray]]
"""From blocks, as records, to their codes and then each factor. Only the bytes of these arrays matter."""


@attrs.frozen(eq=False)
class BlockType:
    name: str
    values: int
    """In a block."""
    layout: np.dtype[Any]
    format: QuantFormat | torch.dtype
    _unpack: Unpacker | None = None

    def floats(self, rows: np.ndarray) -> torch.Tensor:
        """`rows` is uint8 [rows, bytes of a row]."""
        if isinstance(self.format, torch.dtype):
            return torch.from_numpy(rows).view(self.format)
        return self.quantized(rows).dequantize()

    def quantized(self, rows: np.ndarray) -> QuantizedMatrix:
        assert self._unpack
        assert isinstance(self.format, QuantFormat)
        arrays = self._unpack(rows.reshape(-1).view(self.layout))
        codes, *factors = (torch.from_numpy(_bytes(each).reshape(len(rows), -1)) for each in arrays)
        typed = (factor.view(dtype) for factor, (dtype, _) in zip(factors, self.format.factors, strict=True))
        return QuantizedMatrix(self.format, codes, tuple(typed))


TYPES: dict[int, BlockType] = {
    gguf.GGMLQuantizationType[name]: BlockType(name, 1, np.dtype(f"V{dtype.itemsize}"), dtype)
    for name, dtype in (("F32", torch.float32), ("F16", torch.float16), ("BF16", torch.bfloat16))
}
"""By their numbers in a file."""
_NEWER = {"Q2_0": (42, 64)}
"""The number and the values in a block, for a type that llama.cpp writes and `gguf` 0.19 does not list."""


def _block(name: str, fields: dict[str, int], **form: Any) -> Callable[[Unpacker], Unpacker]:
    """Lists a type. `fields` are the sizes in bytes of a block's parts, and `form` is its `QuantFormat`."""

    def register(unpack: Unpacker) -> Unpacker:
        number, values = _NEWER.get(name) or (known := gguf.GGMLQuantizationType[name], gguf.GGML_QUANT_SIZES[known][0])
        layout = np.dtype([(field, f"V{size}") for field, size in fields.items()])
        TYPES[number] = BlockType(name, values, layout, QuantFormat(**form), unpack)
        return unpack

    return register


def _bytes(array: np.ndarray) -> np.ndarray:
    """Flat and contiguous. A field of the blocks is copied in one piece for each block."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _words(array: np.ndarray) -> np.ndarray:
    """The widest words that fill it, so that one operation handles up to eight bytes."""
    return _bytes(array).view(f"u{math.gcd(array.nbytes, 8)}")


def _fields(packed: np.ndarray, bits: int, run: int, *, at: int = 0) -> np.ndarray:
    """A byte for each field of `bits`, which is put `at` that bit.

    Each `run` of bytes holds that many consecutive values in its lowest bits, the next as many above them, and so on.
    """
    words = _words(packed)
    mask = int.from_bytes(bytes([(1 << bits) - 1 << at]) * words.itemsize)
    result, field = np.empty((packed.nbytes // run, 8 // bits), f"V{run}"), np.empty_like(words)
    for index in range(8 // bits):
        shift = index * bits - at
        moved = (np.right_shift if shift > 0 else np.left_shift)(words, abs(shift), out=field) if shift else words
        result[:, index] = np.bitwise_and(moved, mask, out=field).view(result.dtype)
    return _bytes(result)


def _bits(packed: np.ndarray, *, at: int = 0) -> np.ndarray:
    """A byte for each bit, lowest first."""
    words = _words(np.unpackbits(_bytes(packed), bitorder="little"))
    return _bytes(np.left_shift(words, at, out=words))


def _join(bits: np.ndarray, more: np.ndarray) -> np.ndarray:
    """In place."""
    bits |= more
    return bits


def _shifted(words: np.ndarray, step: int, count: int) -> np.ndarray:
    """[words, count]: the lowest `count` fields of `step` bits in each word."""
    return np.asarray(words[:, None] >> np.arange(0, step * count, step, dtype=words.dtype) & (1 << step) - 1)


_HALF_32, _HALF_256 = ((torch.float16, 32),), ((torch.float16, 256),)
_TWO_LEVEL_16, _TWO_LEVEL_32 = ((*_HALF_256, (torch.int8, group)) for group in (16, 32))


# The legacy types have 32 values in a block. They add their offset, where a min is subtracted.


@_block("Q4_0", {"scale": 2, "codes": 16}, bits=4, scales=_HALF_32, zero_point=8)
@_block("IQ4_NL", {"scale": 2, "codes": 16}, bits=4, scales=_HALF_32, table=quants.IQ4_NL.kvalues)
def _q4_0(blocks: np.ndarray) -> Sequence[np.ndarray]:
    return _fields(blocks["codes"], 4, 16), blocks["scale"]


@_block("Q4_1", {"scale": 2, "offset": 2, "codes": 16}, bits=4, scales=_HALF_32, mins=_HALF_32)
def _q4_1(blocks: np.ndarray) -> Sequence[np.ndarray]:
    return *_q4_0(blocks), blocks["offset"].view(np.uint16) ^ 0x8000


@_block("Q5_0", {"scale": 2, "high": 4, "codes": 16}, bits=5, scales=_HALF_32, zero_point=16)
def _q5_0(blocks: np.ndarray) -> Sequence[np.ndarray]:
    return _join(_fields(blocks["codes"], 4, 16), _bits(blocks["high"], at=4)), blocks["scale"]


@_block("Q5_1", {"scale": 2, "offset": 2, "high": 4, "codes": 16}, bits=5, scales=_HALF_32, mins=_HALF_32)
def _q5_1(blocks: np.ndarray) -> Sequence[np.ndarray]:
    return *_q5_0(blocks), blocks["offset"].view(np.uint16) ^ 0x8000


@_block("Q8_0", {"scale": 2, "codes": 32}, bits=8, scales=_HALF_32, zero_point=128)
def _q8_0(blocks: np.ndarray) -> Sequence[np.ndarray]:
    codes = _bytes(blocks["codes"].copy())
    codes ^= 0x80
    return codes, blocks["scale"]


# The K quants have 256 values in a block, with a float scale and a small integer for each group.


@_block("Q2_K", {"groups": 16, "codes": 64, "scale": 2, "min": 2}, bits=2, scales=_TWO_LEVEL_16, mins=_TWO_LEVEL_16)
def _q2_k(blocks: np.ndarray) -> Sequence[np.ndarray]:
    groups = _bytes(blocks["groups"])
    return _fields(blocks["codes"], 2, 32), blocks["scale"], groups & 15, blocks["min"], groups >> 4


@_block(
    "Q3_K",
    {"high": 32, "codes": 64, "groups": 8, "groups_high": 4, "scale": 2},
    bits=3,
    scales=_TWO_LEVEL_16,
    zero_point=4,
)
def _q3_k(blocks: np.ndarray) -> Sequence[np.ndarray]:
    groups = _join(_fields(blocks["groups"], 4, 8), _fields(blocks["groups_high"], 2, 4, at=4))
    return _join(_fields(blocks["codes"], 2, 32), _fields(blocks["high"], 1, 32, at=2)), blocks["scale"], groups - 32


_K_SCALES = {"scale": 2, "min": 2, "first_scales": 4, "first_mins": 4, "last_groups": 4}


@_block("Q4_K", _K_SCALES | {"codes": 128}, bits=4, scales=_TWO_LEVEL_32, mins=_TWO_LEVEL_32)
def _q4_k(blocks: np.ndarray) -> Sequence[np.ndarray]:
    """Groups have 6 bits. The last four keep their top two in the spare bits of the first four."""
    last = _bytes(blocks["last_groups"]).view(np.uint32)

    def groups(field: str, low: np.ndarray) -> np.ndarray:
        first = _bytes(blocks[field]).view(np.uint32)
        return np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1)

    codes = _fields(blocks["codes"], 4, 32)
    return codes, blocks["scale"], groups("first_scales", last), blocks["min"], groups("first_mins", last >> 4)


@_block("Q5_K", _K_SCALES | {"high": 32, "codes": 128}, bits=5, scales=_TWO_LEVEL_32, mins=_TWO_LEVEL_32)
def _q5_k(blocks: np.ndarray) -> Sequence[np.ndarray]:
    low, *factors = _q4_k(blocks)
    return _join(low, _fields(blocks["high"], 1, 32, at=4)), *factors


@_block("Q6_K", {"codes": 128, "high": 64, "groups": 16, "scale": 2}, bits=6, scales=_TWO_LEVEL_16, zero_point=32)
def _q6_k(blocks: np.ndarray) -> Sequence[np.ndarray]:
    codes = _join(_fields(blocks["codes"], 4, 64), _fields(blocks["high"], 2, 32, at=4))
    return codes, blocks["scale"], blocks["groups"]


# Four bits that index a table. Those of FP4 hold twice each value.


@_block(
    "IQ4_XS",
    {"scale": 2, "groups_high": 2, "groups": 4, "codes": 128},
    bits=4,
    scales=_TWO_LEVEL_32,
    table=quants.IQ4_NL.kvalues,
)
def _iq4_xs(blocks: np.ndarray) -> Sequence[np.ndarray]:
    groups = _join(_fields(blocks["groups"], 4, 1), _fields(blocks["groups_high"], 2, 1, at=4))
    return *_q4_0(blocks), groups - 32


_FP4: dict[str, Any] = {"bits": 4, "table": quants.MXFP4.kvalues, "unit": 1 / 2}
_block("MXFP4", {"scale": 1, "codes": 16}, scales=((torch.float8_e8m0fnu, 32),), **_FP4)(_q4_0)


@_block("NVFP4", {"scales": 4, "codes": 32}, scales=((torch.float8_e4m3fn, 16),), **_FP4)
def _nvfp4(blocks: np.ndarray) -> Sequence[np.ndarray]:
    """Its scales have no sign, and the bits of NaN stand for 0."""
    scales = _bytes(blocks["scales"]) & 0x7F
    return _fields(blocks["codes"], 4, 8), scales * (scales != 0x7F)


# Binary and ternary values.


@_block("Q1_0", {"scale": 2, "signs": 16}, bits=2, scales=((torch.float16, 128),), zero_point=1)
def _q1_0(blocks: np.ndarray) -> Sequence[np.ndarray]:
    return _bits(blocks["signs"], at=1), blocks["scale"]


@_block("Q2_0", {"scale": 2, "codes": 16}, bits=2, scales=((torch.float16, 64),), zero_point=1)
def _q2_0(blocks: np.ndarray) -> Sequence[np.ndarray]:
    return _fields(blocks["codes"], 2, 1), blocks["scale"]


@_block("TQ1_0", {"first": 32, "second": 16, "last": 4, "scale": 2}, bits=2, scales=_HALF_256, zero_point=1)
def _tq1_0(blocks: np.ndarray) -> Sequence[np.ndarray]:
    """A byte is a fraction of 256, whose first digits in base 3 are the codes."""
    powers = 3 ** np.arange(5, dtype=np.uint8)[:, None]
    fractions = [
        (_bytes(blocks[field]).reshape(len(blocks), 1, -1) * powers[:digits]).reshape(len(blocks), -1)
        for field, digits in (("first", 5), ("second", 5), ("last", 4))
    ]
    return (np.hstack(fractions) * np.uint16(3) >> 8).astype(np.uint8), blocks["scale"]


@_block("TQ2_0", {"codes": 64, "scale": 2}, bits=2, scales=_HALF_256, zero_point=1)
def _tq2_0(blocks: np.ndarray) -> Sequence[np.ndarray]:
    return _fields(blocks["codes"], 2, 32), blocks["scale"]


# IQ1 to IQ3 store an index into a grid for each 4 or 8 values. A code here is a value's rank among the grid's few
# magnitudes, below a sign bit. A group's stored number n stands for the odd factor 2n + 1.


@functools.cache
def _grid(kind: Any) -> np.ndarray:
    """A word of codes for each point of the grid."""
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
    return _bytes(ranks).view(f"u{kind.grid_shape[1]}")


def _signed_table(kind: Any) -> dict[str, Any]:
    bits = (len(kind.grid_map) - 1).bit_length()
    magnitudes = (*kind.grid_map, 0)[: 1 << bits]
    return {"bits": bits + 1, "table": (*magnitudes, *(-each for each in magnitudes))}


def _signed(kind: Any, points: np.ndarray, signs: np.ndarray) -> np.ndarray:
    return _join(_bytes(_grid(kind).take(points)), _bits(signs, at=_signed_table(kind)["bits"] - 1))


def _eight_signs(seven: np.ndarray) -> np.ndarray:
    """The eighth makes the number of minus signs even."""
    return np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8).take(seven)


def _odd(numbers: np.ndarray) -> np.ndarray:
    return np.asarray(2 * numbers + 1, np.uint8)


def _with_high_bits(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return _join(high.reshape(-1).astype(np.uint16) << 8, _bytes(low))


_IQ2 = _signed_table(quants.IQ2_XXS) | {"unit": 1 / 8}


@_block("IQ2_XXS", {"scale": 2, "groups": 64}, scales=_TWO_LEVEL_32, **_IQ2)
def _iq2_xxs(blocks: np.ndarray) -> Sequence[np.ndarray]:
    points, rest = _bytes(blocks["groups"]).view(np.uint32).reshape(-1, 2).T
    codes = _signed(quants.IQ2_XXS, _bytes(points), _eight_signs(_shifted(rest, 7, 4)))
    return codes, blocks["scale"], _odd(rest >> 28)


@_block("IQ2_XS", {"scale": 2, "points": 64, "groups": 8}, scales=_TWO_LEVEL_16, **_IQ2)
def _iq2_xs(blocks: np.ndarray) -> Sequence[np.ndarray]:
    points = _bytes(blocks["points"]).view(np.uint16)
    codes = _signed(quants.IQ2_XS, points & 511, _eight_signs(points >> 9))
    return codes, blocks["scale"], _odd(_fields(blocks["groups"], 4, 1))


@_block("IQ2_S", {"scale": 2, "points": 32, "signs": 32, "high": 8, "groups": 8}, scales=_TWO_LEVEL_16, **_IQ2)
def _iq2_s(blocks: np.ndarray) -> Sequence[np.ndarray]:
    points = _with_high_bits(blocks["points"], _fields(blocks["high"], 2, 1))
    return _signed(quants.IQ2_S, points, blocks["signs"]), blocks["scale"], _odd(_fields(blocks["groups"], 4, 1))


@_block(
    "IQ3_XXS",
    {"scale": 2, "points": 64, "groups": 32},
    scales=_TWO_LEVEL_32,
    unit=1 / 4,
    **_signed_table(quants.IQ3_XXS),
)
def _iq3_xxs(blocks: np.ndarray) -> Sequence[np.ndarray]:
    groups = _bytes(blocks["groups"]).view(np.uint32)
    codes = _signed(quants.IQ3_XXS, _bytes(blocks["points"]), _eight_signs(_shifted(groups, 7, 4)))
    return codes, blocks["scale"], _odd(groups >> 28)


@_block(
    "IQ3_S",
    {"scale": 2, "points": 64, "high": 8, "signs": 32, "groups": 4},
    scales=_TWO_LEVEL_32,
    **_signed_table(quants.IQ3_S),
)
def _iq3_s(blocks: np.ndarray) -> Sequence[np.ndarray]:
    points = _with_high_bits(blocks["points"], _bits(blocks["high"]))
    return _signed(quants.IQ3_S, points, blocks["signs"]), blocks["scale"], _odd(_fields(blocks["groups"], 4, 1))


# IQ1's values are -1, 0 or 1, plus or minus an eighth. Since v - 1/8 is -(-v + 1/8), the minus is a mirrored point
# with a minus sign.

_IQ1_EIGHTHS = -7, 1, 9, 0


def _iq1_codes(points: np.ndarray, minus: np.ndarray, *, sign_bit: int = 0) -> np.ndarray:
    """`points` have 11 bits, and `minus` is 0 or 1 for each."""
    plain = _grid(quants.IQ1_S)
    both = np.concatenate([plain, (2 - _bytes(plain) | sign_bit).view(plain.dtype)])
    return np.asarray(both.take(points | minus.reshape(-1).astype(np.uint16) << 11))


@_block("IQ1_S", {"scale": 2, "points": 32, "groups": 16}, bits=2, scales=_TWO_LEVEL_32, table=_IQ1_EIGHTHS, unit=1 / 8)
def _iq1_s(blocks: np.ndarray) -> Sequence[np.ndarray]:
    """A whole group has one sign, which goes into its scale."""
    groups = _bytes(blocks["groups"]).view(np.uint16)
    minus, factors = groups >> 15, _odd(groups >> 12 & 7)
    codes = _iq1_codes(_with_high_bits(blocks["points"], _shifted(groups, 3, 4)), minus.repeat(4))
    return codes, blocks["scale"], np.where(minus, -factors, factors)


@_block(
    "IQ1_M",
    {"points": 32, "high": 16, "groups": 8},
    bits=3,
    scales=_TWO_LEVEL_16,
    table=(*_IQ1_EIGHTHS, *(-each for each in _IQ1_EIGHTHS)),
    unit=1 / 8,
)
def _iq1_m(blocks: np.ndarray) -> Sequence[np.ndarray]:
    """The float scale is spread over the top four bits of the groups' four words."""
    high, groups = _fields(blocks["high"], 4, 1), _bytes(blocks["groups"]).view(np.uint16)
    codes = _iq1_codes(_with_high_bits(blocks["points"], high & 7), high >> 3, sign_bit=4)
    scale = np.bitwise_or.reduce(groups.reshape(-1, 4) >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1)
    return codes, scale, _odd(_shifted(groups, 3, 4))
