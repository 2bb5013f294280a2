"""Symmetric int8 quantisation, for weights and activations alike (W8A8).

A row is first rotated, 64 values at a time, by a Walsh-Hadamard transform. Rotating both sides of a product only
multiplies it by 64, but spreads each outlier over its neighbours, so that one scale can serve many values: a weight's
whole row, or a group of 256 activations.
"""

from .simd.elementary import absolute
from .simd.memory import Floats, load, load_masked, store
from .simd.vector import (
    LANES,
    Vector,
    bits_of,
    fma,
    inline,
    lane_ids,
    lane_max,
    lane_sum,
    maximum,
    splat,
    to_floats,
    xor_shuffle,
    zeros,
)

HADAMARD_SIZE = 64
GROUP_SIZE = 256
ZERO_POINT = 128
"""Weights are stored with this offset, because the VNNI dot product needs one unsigned side."""

_INT8_MAX = 127
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_swap_1, _swap_2, _swap_4, _swap_8 = map(xor_shuffle, (1, 2, 4, 8))


@inline
def _signs(bit: int) -> Vector:
    return 1.0 - 2.0 * to_floats((lane_ids() >> bit) & 1)


@inline
def _hadamard_16(x: Vector) -> Vector:
    x = fma(x, _signs(0), _swap_1(x))
    x = fma(x, _signs(1), _swap_2(x))
    x = fma(x, _signs(2), _swap_4(x))
    return fma(x, _signs(3), _swap_8(x))


@inline
def hadamard(target: Floats, source: Floats, count: int) -> float:
    """Transform `count` values, zero-padded to a multiple of HADAMARD_SIZE, and return their quantisation scale.

    `target` may be `source`. The scale is NaN if any value is not finite.
    """
    abs_max, finite_probe = splat(1e-30), zeros()
    for i in range(0, count, HADAMARD_SIZE):
        a = _hadamard_16(load_masked(source + i, count - i, 0.0))
        b = _hadamard_16(load_masked(source + i + LANES, count - i - LANES, 0.0))
        c = _hadamard_16(load_masked(source + i + 2 * LANES, count - i - 2 * LANES, 0.0))
        d = _hadamard_16(load_masked(source + i + 3 * LANES, count - i - 3 * LANES, 0.0))
        a, b, c, d = a + b, a - b, c + d, c - d
        a, b, c, d = a + c, b + d, a - c, b - d
        store(target + i, a)
        store(target + i + LANES, b)
        store(target + i + 2 * LANES, c)
        store(target + i + 3 * LANES, d)
        abs_max = maximum(maximum(maximum(absolute(a), absolute(b)), maximum(absolute(c), absolute(d))), abs_max)
        finite_probe += a
    return float(lane_max(abs_max) / _INT8_MAX + lane_sum(finite_probe - finite_probe))


@inline
def quantize(place: Floats, inverse_scale: float) -> Vector:
    """Scale 16 values and round them to the nearest 32-bit integers."""
    return bits_of(fma(load(place), inverse_scale, _ROUNDER)) - _ROUNDER_BITS
