"""Log-probabilities and sampling, one row for each task.

Sampling uses the Gumbel-max trick in its exponential form: the token with the largest weight / Exp(1) noise wins. The
noise is a hash of (seed, stream, position, token), so a sample depends on no other row and on no earlier sample. Top-k
and top-p find their threshold by bisection, without sorting.
"""

import math
from collections.abc import Sequence

import torch

from .._shared import Sampler, rewrite_flags
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit, workspace
from .simd.elementary import exp, log, log1p
from .simd.memory import FloatRows, Floats, IntRows, Ints, as_ints, load_masked, row, store_masked
from .simd.vector import (
    LANES,
    Vector,
    any_lane,
    bits_of,
    from_bits,
    inline,
    lane_ids,
    lane_max,
    lane_sum,
    maximum,
    splat,
    to_floats,
    where,
    zeros,
)

_ONE_BITS = 0x3F800000
_LARGEST = torch.finfo(torch.float32).max
_SUM_BLOCK = 1024  # Values are summed in FP32 within blocks of this length, and the blocks in FP64.


def log_softmax(logits: torch.Tensor, *, out: torch.Tensor | None = None, on: Runner = None) -> torch.Tensor:
    """The log-softmax of each row. `out` may be `logits`."""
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


def sample(
    logits: torch.Tensor, samplers: Sequence[Sampler], *, rewrite: Sequence[bool] = (), on: Runner = None
) -> torch.Tensor:
    """An int32 token for each row, or -1 where the largest logit is not finite. A logit of -inf is never sampled.

    `rewrite` has a flag for each row. A flagged row is overwritten with the logits that its token was drawn from: times
    1 / temperature, in FP32, and -inf where a filter drops them. A greedy row stays as it is.
    """
    check("logits", logits, len(samplers), None)
    flags = rewrite_flags(rewrite, len(samplers))
    rows, width = logits.shape
    out = torch.empty(rows, dtype=torch.int32, device="cpu")
    if rows:
        packed = bytearray().join(each._pack() + flag.to_bytes(4) for each, flag in zip(samplers, flags, strict=True))
        settings = torch.frombuffer(packed, dtype=torch.float32).view(rows, -1)
        submit(on, _sample.launch(rows, logits, width, settings, workspace(on, rows * width), out))
    return out


@inline
def _max(values: Floats, count: int) -> float:
    maxima = splat(-math.inf)
    for i in range(0, count, LANES):
        maxima = maximum(load_masked(values + i, count - i, -math.inf), maxima)
    return float(lane_max(maxima))


@Kernel
def _log_softmax(r: int, scratch: Floats, logits: FloatRows, width: int, out: FloatRows) -> int:
    source = row(logits, r)
    max_logit, total = _max(source, width), 0.0
    for start in range(0, width, _SUM_BLOCK):
        sums = zeros()
        for i in range(start, min(width, start + _SUM_BLOCK), LANES):
            sums += exp(load_masked(source + i, width - i, -math.inf) - max_logit)
        total += lane_sum(sums)
    log_sum = log(splat(total)) + (total - total)  # NaN stays NaN.
    for i in range(0, width, LANES):
        store_masked(row(out, r) + i, load_masked(source + i, width - i, 0.0) - max_logit - log_sum, width - i)
    return 0


@Kernel
def _top_tokens(r: int, scratch: Floats, scores: FloatRows, width: int, count: int, out: IntRows) -> int:
    values, best = row(scores, r), row(out, r)
    for i in range(0, width, LANES):
        if i >= count and not any_lane(load_masked(values + i, width - i, -math.inf) > values[best[count - 1]]):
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
    inverse_temperature, top_p, min_p, top_k = numbers[0], numbers[1], numbers[2], words[3]
    max_logit = _max(source, width)
    if not math.isfinite(max_logit):
        out[r] = -1
        return 0
    if math.isinf(inverse_temperature):
        out[r] = _index_of(source, width, max_logit)
        return 0
    for i in range(0, width, LANES):
        store_masked(
            weights + i,
            exp((load_masked(source + i, width - i, -math.inf) - max_logit) * inverse_temperature),
            width - i,
        )
    threshold = 1  # The smallest weight that is kept, as the bits of an FP32 number.
    if 0 < top_k < width:
        threshold = _find_threshold(weights, width, threshold, top_k, True)
    if top_p < 1:
        threshold = _find_threshold(weights, width, threshold, top_p * _mass(weights, width, threshold, False), False)
    min_weight = maximum(_from_scalar_bits(threshold), min_p)
    if words[6]:
        # Without a filter, even a token whose weight has underflowed keeps its logit.
        lowest = min_weight if 0 < top_k < width or top_p < 1 or min_p > 0 else zeros()
        shift = 0.0 if abs(max_logit * inverse_temperature) < _LARGEST else max_logit  # Lest it overflow.
        for i in range(0, width, LANES):
            scaled = (load_masked(source + i, width - i, 0.0) - shift) * inverse_temperature
            kept = load_masked(weights + i, width - i, 0.0) >= lowest
            store_masked(source + i, where(kept, scaled, -math.inf), width - i)
    for i in range(0, width, LANES):
        weight = load_masked(weights + i, width - i, 0.0)
        score = zeros()
        if any_lane(weight >= min_weight):
            score = where(weight >= min_weight, weight / _exponential_noise(lane_ids() + i, words[4], words[5]), 0.0)
        store_masked(weights + i, score, width - i)
    out[r] = _index_of(weights, width, _max(weights, width))
    return 0


@inline
def _index_of(values: Floats, count: int, wanted: float) -> int:
    for i in range(0, count, LANES):
        if any_lane(load_masked(values + i, count - i, math.nan) == wanted):
            for token in range(i, i + LANES):
                if values[token] == wanted:
                    return token
    return -1


@inline
def _from_scalar_bits(bits: int) -> Vector:
    return from_bits(bits_of(zeros()) + bits)


@inline
def _mass(weights: Floats, count: int, threshold: int, counting: bool) -> float:
    """The sum, or the number, of the weights at or above a threshold. It never grows as the threshold rises."""
    min_weight, total = _from_scalar_bits(threshold), 0.0
    for start in range(0, count, _SUM_BLOCK):
        sums = zeros()
        for i in range(start, min(count, start + _SUM_BLOCK), LANES):
            weight = load_masked(weights + i, count - i, 0.0)
            sums += where(weight >= min_weight, splat(1.0) if counting else weight, 0.0)
        total += lane_sum(sums)
    return total


@inline
def _find_threshold(weights: Floats, count: int, low: int, wanted: float, counting: bool) -> int:
    """The highest threshold whose `_mass` reaches `wanted`. Bisects on the bits, which order positive floats."""
    high = _ONE_BITS
    while low < high:
        middle = (low + high + 1) // 2
        if _mass(weights, count, middle, counting) >= wanted:
            low = middle
        else:
            high = middle - 1
    return low


@inline
def _fmix32(x: Vector) -> Vector:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@inline
def _exponential_noise(tokens: Vector, key: int, second_key: int) -> Vector:
    """Exp(1) noise, as -log(1 - u). That form is most precise near 0, where a rare token's noise must be to win."""
    bits = _fmix32(_fmix32(tokens ^ key) + second_key)
    uniform = (to_floats(bits >> 1) + 0.5) * (2.0**-31 * (1 - 2.0**-24))
    return 0.0 - log1p(0.0 - uniform)
