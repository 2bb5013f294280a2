"""Finds weights that cannot be served, as from a trainer that has diverged, before any of them is loaded."""

import functools
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from samebits_row_kernels import QuantizedMatrix, available_cores

from .arrays import bits_of, floats_of
from .files import CheckpointError
from .weight_source import TensorSlice, WeightSource

_ORDINARY = 2.0**15
"""Every format holds the values below this, whether they are rounded or quantised."""
_LARGEST_SCALE = 2.0**104  # The limit of a GPU's kernels.
_FP8_NAN = 0x7F
_MOST_THREADS = 8


def are_ordinary(values: torch.Tensor) -> bool:
    """Floats of one sign are ordered as their bits are, with NaN last. So two maxima of integers tell."""
    bits, limit = bits_of(values), _bits_of_limit(values.dtype)
    sign = 1 << (8 * bits.itemsize - 1)
    return bool(bits.max() < limit and bits.view(f"u{bits.itemsize}").max() < sign + limit)


@functools.cache
def _bits_of_limit(dtype: torch.dtype) -> int:
    return int(bits_of(torch.tensor([_ORDINARY], dtype=dtype, device="cpu"))[0])


def check_values(parts: Iterable[TensorSlice], stored: WeightSource, loaded: WeightSource) -> None:
    """`loaded` is `stored` as the layers read it, and so may quantise it. Raises `CheckpointError`."""

    def check(piece: TensorSlice) -> None:
        if stored.format_of(piece.name):
            finite = _is_finite(stored.read_quantized(piece))
        else:
            finite = are_ordinary(stored.read(piece)) or bool(loaded.read(piece).bfloat16().isfinite().all())
        if not finite:
            raise CheckpointError(f"{piece.name} holds NaN, infinity or a value too large; has the training diverged?")

    beside_hashing = min(max(available_cores() - 1, 1), _MOST_THREADS)
    with ThreadPoolExecutor(beside_hashing, "samebits-check") as threads:
        list(threads.map(check, (piece for part in parts for piece in part.pieces())))


def _is_finite(matrix: QuantizedMatrix) -> bool:
    largest = [float(np.abs(floats_of(factor)).max()) for factor in matrix.factors]
    if matrix.format.fp8 and (matrix.codes.numpy() & _FP8_NAN).max() == _FP8_NAN:
        return False
    return all(map(math.isfinite, largest)) and math.prod(largest[: len(matrix.format.scales)]) < _LARGEST_SCALE
