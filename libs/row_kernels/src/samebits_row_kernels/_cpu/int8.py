"""Quantising rows to int8, for weights and activations alike.

A row is first mixed, 64 values at a time, by a Walsh-Hadamard transform. Doing so on both sides of a product only
multiplies it by 64, but spreads each outlier over its neighbours, so that one scale can serve many values: a weight's
whole row, and a *group* of 256 activations.
"""

from .simd.elementary import magnitude
from .simd.memory import Floats, load, load_some, store
from .simd.vector import (
    LANES,
    Vector,
    bits_of,
    fma,
    inline,
    lane_max,
    lane_numbers,
    lane_sum,
    maximum,
    splat,
    swapper,
    to_floats,
    zeros,
)

MIX = 64
GROUP = 256
WEIGHT_ZERO = 128
"""Weights are stored unsigned, as the dot-product instruction wants one side."""

_LARGEST = 127
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_swap_1, _swap_2, _swap_4, _swap_8 = map(swapper, (1, 2, 4, 8))


@inline
def _signs(bit: int) -> Vector:
    return 1.0 - 2.0 * to_floats((lane_numbers() >> bit) & 1)


@inline
def _mix_lanes(x: Vector) -> Vector:
    x = fma(x, _signs(0), _swap_1(x))
    x = fma(x, _signs(1), _swap_2(x))
    x = fma(x, _signs(2), _swap_4(x))
    return fma(x, _signs(3), _swap_8(x))


@inline
def mix(target: Floats, source: Floats, count: int) -> float:
    """Transform `count` values, padded with zeros to a multiple of MIX, and give the scale that suits them.

    `target` may be `source`. The scale is NaN if any value is not finite.
    """
    peaks, poison = splat(1e-30), zeros()
    for i in range(0, count, MIX):
        a = _mix_lanes(load_some(source + i, count - i, 0.0))
        b = _mix_lanes(load_some(source + i + LANES, count - i - LANES, 0.0))
        c = _mix_lanes(load_some(source + i + 2 * LANES, count - i - 2 * LANES, 0.0))
        d = _mix_lanes(load_some(source + i + 3 * LANES, count - i - 3 * LANES, 0.0))
        a, b, c, d = a + b, a - b, c + d, c - d
        a, b, c, d = a + c, b + d, a - c, b - d
        store(target + i, a)
        store(target + i + LANES, b)
        store(target + i + 2 * LANES, c)
        store(target + i + 3 * LANES, d)
        peaks = maximum(maximum(maximum(magnitude(a), magnitude(b)), maximum(magnitude(c), magnitude(d))), peaks)
        poison += a
    return float(lane_max(peaks) / _LARGEST + lane_sum(poison - poison))


@inline
def quantize(place: Floats, inverse_scale: float) -> Vector:
    """The nearest integers, as words."""
    return bits_of(fma(load(place), inverse_scale, _ROUNDER)) - _ROUNDER_BITS
