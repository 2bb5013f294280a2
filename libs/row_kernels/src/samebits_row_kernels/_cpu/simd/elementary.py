"""exp, log and the activations, built from IEEE operations alone, so that results do not depend on libm."""

import math

from .memory import Floats, load_masked
from .vector import LANES, Vector, bits_of, fma, from_bits, inline, lane_sum, maximum, splat, to_floats, where, zeros

_LN2_HIGH = 355 / 512  # Few enough bits that its product with an exponent is exact.
_LN2_LOW = 0.6931471805599453 - _LN2_HIGH
_LOG2_E = 1.4426950408889634
_ROUNDER = 1.5 * 2**23  # Adding this leaves a small number's nearest integer in the low bits.
_EXP_TERMS = tuple(1 / math.factorial(n) for n in range(6, -1, -1))
_SQRT_HALF_BITS = 0x3F3504F3
_ONE_BITS = 0x3F800000


@inline
def exp(x: Vector) -> Vector:
    """Accurate to 2 ulp. It is exactly 0 below -86 and constant above 88, so never subnormal or infinite."""
    x = where(x > 88.0, 88.0, x)
    rounded = fma(x, _LOG2_E, _ROUNDER)
    exponent = rounded - _ROUNDER
    remainder = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, x))
    series = splat(1 / 5040)
    for term in _EXP_TERMS:
        series = fma(series, remainder, term)
    scale = from_bits((bits_of(rounded) << 23) + _ONE_BITS)
    return where(x < -86.0, 0.0, series * scale)


@inline
def log(x: Vector) -> Vector:
    """For positive, normal, finite x."""
    shifted = bits_of(x) + (_ONE_BITS - _SQRT_HALF_BITS)
    exponent = to_floats(shifted >> 23) - 127.0
    mantissa = from_bits((shifted & 0x7FFFFF) + _SQRT_HALF_BITS)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3)
    return fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, fma(ratio * square, series, ratio + ratio)))


@inline
def log1p(x: Vector) -> Vector:
    total = x + 1.0
    return where(total == 1.0, x, log(total) * (x / (total - 1.0)))


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@inline
def silu(x: Vector) -> Vector:
    return where(x < -86.0, 0.0, x / (1.0 + exp(0.0 - x)))


@inline
def softplus(x: Vector) -> Vector:
    return maximum(0.0, x) + log1p(exp(0.0 - absolute(x)))


@inline
def absolute(x: Vector) -> Vector:
    return from_bits(bits_of(x) & 0x7FFFFFFF)


@inline
def round_to_bf16(x: Vector) -> Vector:
    """Round to the nearest bfloat16, ties to even, and flush values below 2**-56 to zero.

    Products of such values, and so their sums, are multiples of 2**-126 and never subnormal. That is why `vdpbf16ps`,
    which flushes subnormals, agrees with fused multiply-adds, which keep them.
    """
    bits = bits_of(x)
    rounded = from_bits((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000)
    return where(absolute(x) >= 2.0**-56, rounded, where(x == x, 0.0, math.nan))


@inline
def rsqrt(x: float) -> float:
    """1 / sqrt(x) for a scalar. IEEE fixes the rounding of both the root and the division."""
    return 1.0 / math.sqrt(x)


@inline
def sum_of_squares(values: Floats, count: int) -> float:
    """Summed within each lane in ascending order, and then across the lanes."""
    totals = zeros()
    for i in range(0, count, LANES):
        x = load_masked(values + i, count - i, 0.0)
        totals = fma(x, x, totals)
    return float(lane_sum(totals))
