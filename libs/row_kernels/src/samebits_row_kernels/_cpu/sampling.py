"""Log-probabilities and sampling, a row at a time.

A token is drawn by a race: each runs for an exponential time divided by its weight, and the quickest wins. Its time is
a pure function of (seed, stream, position, token), so a draw depends on no other row and on no earlier draw.
"""

import math
from collections.abc import Sequence

import torch

from .._shared import Sampler
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, borrow, submit
from .simd.elementary import exp, log, log1p
from .simd.memory import FloatRows, Floats, IntRows, Ints, as_ints, load_some, row, store_some
from .simd.vector import (
    LANES,
    Vector,
    any_lane,
    bits_of,
    from_bits,
    inline,
    lane_max,
    lane_numbers,
    lane_sum,
    maximum,
    splat,
    to_floats,
    where,
    zeros,
)

_ONE_BITS = 0x3F800000
_RUN = 1024  # Values are summed in FP32 over runs of this length, and the runs in FP64.


def log_softmax(logits: torch.Tensor, *, out: torch.Tensor | None = None, on: Runner = None) -> torch.Tensor:
    """Of each row. `out` may be `logits`."""
    check("logits", logits, None, None)
    out = output(out, *logits.shape)
    submit(on, _log_softmax.launch(len(logits), logits, logits.shape[1], out))
    return out


def top_tokens(scores: torch.Tensor, count: int, *, on: Runner = None) -> torch.Tensor:
    """[rows, count] int32: the columns of each row's largest scores, best first, the lower column first in a tie."""
    check("scores", scores, None, None)
    rows, width = scores.shape
    if not 0 < count <= width:
        raise ValueError(f"count must be from 1 to {width}, not {count}")
    out = torch.empty((rows, count), dtype=torch.int32, device="cpu")
    submit(on, _top_tokens.launch(rows, scores, width, count, out))
    return out


def sample(logits: torch.Tensor, samplers: Sequence[Sampler], *, on: Runner = None) -> torch.Tensor:
    """An int32 token for each row, or -1 where the largest logit is not finite. A logit of -inf is never drawn."""
    check("logits", logits, len(samplers), None)
    rows, width = logits.shape
    out = torch.empty(rows, dtype=torch.int32, device="cpu")
    if rows:
        packed = bytearray().join(sampler._pack() for sampler in samplers)
        settings = torch.frombuffer(packed, dtype=torch.float32).view(rows, -1)
        submit(on, _sample.launch(rows, logits, width, settings, borrow(on, rows * width), out))
    return out


@inline
def _peak(values: Floats, count: int) -> float:
    peaks = splat(-math.inf)
    for i in range(0, count, LANES):
        peaks = maximum(load_some(values + i, count - i, -math.inf), peaks)
    return float(lane_max(peaks))


@Kernel
def _log_softmax(r: int, scratch: Floats, logits: FloatRows, width: int, out: FloatRows) -> int:
    source = row(logits, r)
    peak, total = _peak(source, width), 0.0
    for start in range(0, width, _RUN):
        sums = zeros()
        for i in range(start, min(width, start + _RUN), LANES):
            sums += exp(load_some(source + i, width - i, -math.inf) - peak)
        total += lane_sum(sums)
    shift = log(splat(total)) + (total - total)  # NaN stays NaN.
    for i in range(0, width, LANES):
        store_some(row(out, r) + i, load_some(source + i, width - i, 0.0) - peak - shift, width - i)
    return 0


@Kernel
def _top_tokens(r: int, scratch: Floats, scores: FloatRows, width: int, count: int, out: IntRows) -> int:
    values, best = row(scores, r), row(out, r)
    for i in range(0, width, LANES):
        if i >= count and not any_lane(load_some(values + i, width - i, -math.inf) > values[best[count - 1]]):
            continue
        for token in range(i, min(width, i + LANES)):
            place = min(token, count)
            while place and values[token] > values[best[place - 1]]:
                if place < count:
                    best[place] = best[place - 1]
                place -= 1
            if place < count:
                best[place] = token
    return 0


@Kernel
def _sample(
    r: int, scratch: Floats, logits: FloatRows, width: int, settings: FloatRows, work: Floats, out: Ints
) -> int:
    source, weights, numbers, words = row(logits, r), work + r * width, row(settings, r), as_ints(row(settings, r))
    sharpness, top_p, min_p, top_k = numbers[0], numbers[1], numbers[2], words[3]
    peak = _peak(source, width)
    if not math.isfinite(peak):
        out[r] = -1
        return 0
    if math.isinf(sharpness):
        out[r] = _first(source, width, peak)
        return 0
    for i in range(0, width, LANES):
        store_some(weights + i, exp((load_some(source + i, width - i, -math.inf) - peak) * sharpness), width - i)
    floor = 1  # The least weight that is kept, as the bits of an FP32 number.
    if 0 < top_k < width:
        floor = _highest_floor(weights, width, floor, top_k, True)
    if top_p < 1:
        floor = _highest_floor(weights, width, floor, top_p * _mass(weights, width, floor, False), False)
    least = maximum(_from_scalar_bits(floor), min_p)
    for i in range(0, width, LANES):
        weight = load_some(weights + i, width - i, 0.0)
        speed = zeros()
        if any_lane(weight >= least):
            speed = where(weight >= least, weight / _exponential(lane_numbers() + i, words[4], words[5]), 0.0)
        store_some(weights + i, speed, width - i)
    out[r] = _first(weights, width, _peak(weights, width))
    return 0


@inline
def _first(values: Floats, count: int, wanted: float) -> int:
    for i in range(0, count, LANES):
        if any_lane(load_some(values + i, count - i, math.nan) == wanted):
            for token in range(i, i + LANES):
                if values[token] == wanted:
                    return token
    return -1


@inline
def _from_scalar_bits(bits: int) -> Vector:
    return from_bits(bits_of(zeros()) + bits)


@inline
def _mass(weights: Floats, count: int, floor: int, counting: bool) -> float:
    """The sum, or the number, of the weights at or above a floor. It never grows as the floor rises."""
    least, total = _from_scalar_bits(floor), 0.0
    for start in range(0, count, _RUN):
        sums = zeros()
        for i in range(start, min(count, start + _RUN), LANES):
            weight = load_some(weights + i, count - i, 0.0)
            sums += where(weight >= least, splat(1.0) if counting else weight, 0.0)
        total += lane_sum(sums)
    return total


@inline
def _highest_floor(weights: Floats, count: int, low: int, wanted: float, counting: bool) -> int:
    """Bisects, which needs no sort: positive floats are ordered as their bits are."""
    high = _ONE_BITS
    while low < high:
        middle = (low + high + 1) // 2
        if _mass(weights, count, middle, counting) >= wanted:
            low = middle
        else:
            high = middle - 1
    return low


@inline
def _scramble(x: Vector) -> Vector:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@inline
def _exponential(tokens: Vector, key: int, second_key: int) -> Vector:
    """-log(1 - u), which is finest near 0, where an unlikely token needs to be if it is to win."""
    bits = _scramble(_scramble(tokens ^ key) + second_key)
    uniform = (to_floats(bits >> 1) + 0.5) * (2.0**-31 * (1 - 2.0**-24))
    return 0.0 - log1p(0.0 - uniform)
