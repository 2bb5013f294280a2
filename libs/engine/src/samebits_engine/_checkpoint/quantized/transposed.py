"""GPTQ's and AWQ's matrices, which are stored with a column for each output.

| Tensor | GPTQ | AWQ |
| --- | --- | --- |
| `qweight` | [words, outputs], packed down the columns | [inputs, words], each word with 8 outputs, interleaved |
| `qzeros` | [groups, words]; version 1 stores each less 1 | [groups, words], interleaved |
| `scales` | [groups, outputs] | The same |

A few outputs are spread over the whole tensor, so a wide band of them is read once and kept for the next pieces.
"""

import functools
import threading
from collections.abc import Callable, Sequence

import numpy as np

from ..arrays import Array
from ..files import CheckpointError
from ..safetensors_file import DTYPES, FLOATS
from .config import Quantization
from .matrix import Parts, StoredMatrix, blocks_in, misshapen, one_scheme, shared_format
from .packing import WORD_BITS, unpack, word_count

SUFFIXES = "qweight", "qzeros", "scales", "g_idx"
"""Each stands in place of `weight`."""

BAND_BYTES = 48 << 20
_KEPT_BANDS = 2  # Pieces of a gate and an up matrix are read in turn.
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)

Band = tuple[Array, Array, Array]
"""Some columns of `qweight`, `qzeros` and `scales`."""


class Bands:
    """The bands that were read last, for all threads."""

    def __init__(self) -> None:
        self._kept: dict[object, Band] = {}
        self._lock = threading.Lock()

    def get(self, key: object, read: Callable[[], Band]) -> Band:
        with self._lock:
            band = self._kept.pop(key, None)
            if len(self._kept) == _KEPT_BANDS:
                del self._kept[next(iter(self._kept))]
            self._kept[key] = band = band or read()
            return band

    def clear(self) -> None:
        self._kept.clear()


class TransposedMatrix(StoredMatrix):
    def __init__(self, parts: Parts, quantization: Quantization, bands: Bands) -> None:
        codes, self._layout, self._bands = parts.need("qweight", ["I32"]), quantization.layout, bands
        if self._layout == "rows" or not quantization.schemes:
            raise CheckpointError(f"{codes.name} is GPTQ's or AWQ's, but config.json has no such quantization_config")
        if len(codes.shape) != 2 or not all(codes.shape):
            raise CheckpointError(f"{codes.name} must be a matrix, not {list(codes.shape)}")
        awq, (height, width) = self._layout == "awq", codes.shape
        outputs = width * len(_AWQ_SHIFTS) if awq else width
        inputs = {each: height if awq else height * WORD_BITS // each.bits for each in quantization.schemes}
        if groups := parts.by_suffix.get("g_idx"):
            parts.need("g_idx", ["I32"], *((count,) for count in inputs.values()))
            inputs = {each: count for each, count in inputs.items() if groups.shape[:1] == (count,)}
        grids = {each: (blocks_in(count, each.group), outputs) for each, count in inputs.items()}
        self._scales, self._zero_points = parts.need("scales", FLOATS), parts.need("qzeros", ["I32"])
        if not (fitting := [each for each in grids if grids[each] == self._scales.shape]):
            raise misshapen(self._scales, grids.values())
        packed = {each: (grids[each][0], word_count(outputs, each.bits)) for each in fitting}
        if not (fitting := [each for each in fitting if packed[each] == self._zero_points.shape]):
            raise misshapen(self._zero_points, packed.values())
        if len({each.bits for each in fitting}) > 1:
            raise CheckpointError(f"the shape of {codes.name} fits several values of bits in quantization_config")
        scheme = one_scheme(fitting, outputs, inputs[fitting[0]], self._scales)
        self._bits, self._zero_point = scheme.bits, 1 << scheme.bits - 1 if scheme.symmetric else None
        scales = ((DTYPES[self._scales.dtype], scheme.group),)
        form = shared_format(bits=scheme.bits, scales=scales, zero_point=self._zero_point)
        super().__init__(parts, (outputs, inputs[fitting[0]]), form, groups)

    def _read(self, rows: Array, expert: int) -> Sequence[Array]:
        outputs, inputs = self.shape
        first, end = int(rows.min()) // WORD_BITS * WORD_BITS, min(_whole_words(int(rows.max()) + 1), outputs)
        if (first, end) == (0, outputs) and self._band_outputs() >= outputs:
            words, zero_words, scales = self._read_band(0, outputs)
        else:
            words, zero_words, scales = self._from_bands(first, end)
        codes = _unpack_awq(words) if self._layout == "awq" else unpack(words.T, self._bits, inputs)
        chosen = slice(rows[0] - first, rows[-1] + 1 - first) if (np.diff(rows) == 1).all() else rows - first
        if self._zero_point is None:
            return codes[chosen], scales.T[chosen].copy(), self._unpack_zero_points(zero_words, end - first)[chosen]
        # Either version's spelling will do: Qwen3.5's own files have version 2's, and their config does not say so.
        stored = unpack(zero_words, self._bits, end - first)
        if not any((stored == each).all() for each in (self._zero_point, self._zero_point - 1)):
            raise CheckpointError(
                f"quantization_config says sym, but {self._zero_points.name} holds zero points other than "
                f"{self._zero_point}"
            )
        return codes[chosen], scales.T[chosen].copy()

    def _unpack_zero_points(self, words: Array, count: int) -> Array:
        if self._layout == "awq":
            return _unpack_awq(words)
        if self._layout == "gptq_v2":
            return unpack(words, self._bits, count).T
        if WORD_BITS % self._bits:
            points: Array = (unpack(words, self._bits, count).T + 1) % (1 << self._bits)
            return points
        # GPTQModel subtracts the 1s from a whole word, so a zero point of 0 has borrowed from its neighbour.
        ones = ((1 << WORD_BITS) - 1) // ((1 << self._bits) - 1)
        return unpack(words + ones, self._bits, count).T

    def _band_outputs(self) -> int:
        return _whole_words(max(1, BAND_BYTES * 8 // (self.shape[1] * self._bits)))

    def _from_bands(self, first: int, end: int) -> Band:
        size, pieces = self._band_outputs(), []
        for start in range(first // size * size, end, size):
            stop = min(start + size, self.shape[0])
            band = self._bands.get((self, start), functools.partial(self._read_band, start, stop))
            columns = self._columns(max(first, start) - start, min(end, stop) - start)
            pieces.append([array[:, some] for array, some in zip(band, columns, strict=True)])
        words, zero_words, scales = (np.concatenate(each, axis=1) for each in zip(*pieces, strict=True))
        return words, zero_words, scales

    def _read_band(self, first: int, end: int) -> Band:
        words, zero_words, scales = self._columns(first, end)
        return (
            self.codes.read_columns(words),
            self._zero_points.read_columns(zero_words),
            self._scales.read_columns(scales),
        )

    def _columns(self, first: int, end: int) -> tuple[slice, slice, slice]:
        """Where these outputs are in each array of a band. `first` begins a word."""
        plain, packed = slice(first, end), slice(word_count(first, self._bits), word_count(end, self._bits))
        return packed if self._layout == "awq" else plain, packed, plain


def _whole_words(outputs: int) -> int:
    return -(-outputs // WORD_BITS) * WORD_BITS


def _unpack_awq(words: Array) -> Array:
    """[outputs, rows], from [rows, words]."""
    columns = np.ascontiguousarray(words.T)
    codes = np.empty((len(columns), len(_AWQ_SHIFTS), len(words)), np.uint8)
    for place, shift in enumerate(_AWQ_SHIFTS):
        np.right_shift(columns, shift, out=codes[:, place], casting="unsafe")
    codes &= 0xF
    return codes.reshape(-1, len(words))
