"""Log-probabilities and sampling. One program takes a whole row, in blocks whose size depends on its width alone.

Sampling is the CPU kernels' Gumbel-max trick, with the same noise.
"""

from collections.abc import Sequence

import torch
import triton.language as tl

from .._shared import Sampler
from .checks import FP32, output, strided
from .language import AnyPointer, Block, Kernel, block_size, inline

_ONE_BITS = tl.constexpr(0x3F800000)
_MAX_BLOCK = 8192
_VALUES_PER_WARP = 512


def _blocking(width: int) -> dict[str, int]:
    block = min(block_size(width), _MAX_BLOCK)
    return {"WIDTH": width, "BLOCK": block, "num_warps": max(1, block // _VALUES_PER_WARP)}


def log_softmax(logits: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The log-softmax of each row. `out` may be `logits`."""
    source = strided("logits", logits, None, None, dtypes=FP32)
    out = output(out, logits, *logits.shape)
    _log_softmax[len(logits)](*source, *strided("out", out, *logits.shape, dtypes=FP32), **_blocking(logits.shape[1]))
    return out


def top_tokens(scores: torch.Tensor, count: int) -> torch.Tensor:
    """[rows, count] int32: the columns of each row's largest scores, best first, the lower column first in a tie."""
    source, width = strided("scores", scores, None, None, dtypes=FP32), scores.shape[1]
    if not 0 < count <= width:
        raise ValueError(f"count must be from 1 to {width}, not {count}")
    out = scores.new_empty((len(scores), count), dtype=torch.int32)
    _top_tokens[len(scores)](*source, out, count, **_blocking(width))
    return out


def sample(logits: torch.Tensor, samplers: Sequence[Sampler]) -> torch.Tensor:
    """An int32 token for each row, or -1 where the largest logit is not finite. A logit of -inf is never sampled."""
    source = strided("logits", logits, len(samplers), None, dtypes=FP32)
    out = logits.new_empty(len(logits), dtype=torch.int32)
    if samplers:
        packed = torch.frombuffer(bytearray().join(sampler._pack() for sampler in samplers), dtype=torch.int32)
        settings = packed.view(len(samplers), -1).to(logits.device)
        work = logits.new_empty(logits.shape)
        _sample[len(logits)](*source, settings, settings.shape[1], work, out, **_blocking(logits.shape[1]))
    return out


@inline
def _next_largest(values: Block, score: Block, token: Block, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> Block:
    """The value and the column that rank next after (score, token). NaN counts as -inf."""
    best, best_column = tl.full((BLOCK,), float("-inf"), tl.float32), tl.full((BLOCK,), WIDTH, tl.int32)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)
        value = tl.load(values + column, column < WIDTH, 0.0)
        value = tl.where(value == value, value, float("-inf"))
        later = (column < WIDTH) & ((value < score) | ((value == score) & (column > token)))
        better = later & ((value > best) | (best_column == WIDTH))
        best, best_column = tl.where(better, value, best), tl.where(better, column, best_column)
    max_value = tl.max(best)
    return max_value, tl.min(tl.where(best == max_value, best_column, WIDTH))


@Kernel
def _log_softmax(
    logits: AnyPointer,
    logits_stride: tl.int64,
    out: AnyPointer,
    out_stride: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    logits += tl.program_id(0) * logits_stride
    out += tl.program_id(0) * out_stride
    max_logit, _ = _next_largest(logits, float("inf"), -1, WIDTH, BLOCK)
    sums = tl.full((BLOCK,), 0, tl.float32)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)
        sums += tl.exp(tl.load(logits + column, column < WIDTH, float("-inf")) - max_logit)
    log_sum = tl.log(tl.sum(sums))
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)
        tl.store(out + column, tl.load(logits + column, column < WIDTH, 0.0) - max_logit - log_sum, column < WIDTH)


@Kernel
def _top_tokens(
    scores: AnyPointer,
    scores_stride: tl.int64,
    out: AnyPointer,
    count: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    score, token = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
    for place in range(count):
        score, token = _next_largest(scores + r * scores_stride, score, token, WIDTH, BLOCK)
        tl.store(out + r * count + place, token)


@inline
def _mass(weights: Block, threshold: Block, COUNTING: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> Block:
    """The sum, or the number, of the weights at or above a threshold, which is given as the bits of an FP32 number."""
    sums = tl.full((BLOCK,), 0, tl.float32)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)
        weight = tl.load(weights + column, column < WIDTH, 0.0)
        sums += tl.where(weight.to(tl.int32, bitcast=True) >= threshold, 1.0 if COUNTING else weight, 0.0)
    return tl.sum(sums)


@inline
def _find_threshold(
    weights: Block, low: Block, wanted: Block, COUNTING: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> Block:
    """The highest threshold whose `_mass` reaches `wanted`. Bisects on the bits, which order positive floats."""
    high = tl.full((), _ONE_BITS, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        mass = _mass(weights, middle, COUNTING, WIDTH, BLOCK)
        low, high = tl.where(mass >= wanted, middle, low), tl.where(mass >= wanted, high, middle - 1)
        if COUNTING:
            high = tl.where(mass == wanted, low, high)
    return low


@inline
def _fmix32(x: Block) -> Block:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@inline
def _exponential_noise(tokens: Block, key: Block, second_key: Block) -> Block:
    """Exp(1) noise, as -log(1 - u). Rare tokens win only with u near 0, where 1 - u rounds, so a series is used."""
    bits = _fmix32(_fmix32(tokens.to(tl.uint32) ^ key) + second_key)
    u = ((bits >> 1).to(tl.float32) + 0.5) * (2.0**-31 * (1 - 2.0**-24))
    return tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5)))), -tl.log(1 - u))


@Kernel
def _sample(
    logits: AnyPointer,
    logits_stride: tl.int64,
    settings: AnyPointer,
    SETTINGS: tl.constexpr,
    work: AnyPointer,
    out: AnyPointer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    logits, settings, weights = logits + r * logits_stride, settings + r * SETTINGS, work + r * WIDTH
    inverse_temperature = tl.load(settings).to(tl.float32, bitcast=True)
    top_p = tl.load(settings + 1).to(tl.float32, bitcast=True)
    min_p_bits, top_k = tl.load(settings + 2), tl.load(settings + 3)
    key = tl.load(settings + 4).to(tl.uint32, bitcast=True)
    second_key = tl.load(settings + 5).to(tl.uint32, bitcast=True)
    max_logit, token = _next_largest(logits, float("inf"), -1, WIDTH, BLOCK)
    if tl.abs(max_logit) == float("inf"):
        token = -1
    elif inverse_temperature != float("inf"):
        for first in range(0, WIDTH, BLOCK):
            column = first + tl.arange(0, BLOCK)
            logit = tl.load(logits + column, column < WIDTH, 0.0)
            weight = tl.where(logit > float("-inf"), tl.exp((logit - max_logit) * inverse_temperature), 0.0)
            tl.store(weights + column, weight, column < WIDTH)
        tl.debug_barrier()
        threshold = tl.full((), 1, tl.int32)
        if (top_k > 0) & (top_k < WIDTH):
            threshold = _find_threshold(weights, threshold, top_k.to(tl.float32), True, WIDTH, BLOCK)
        if top_p < 1:
            wanted = top_p * _mass(weights, threshold, False, WIDTH, BLOCK)
            threshold = _find_threshold(weights, threshold, wanted, False, WIDTH, BLOCK)
        tl.debug_barrier()
        for first in range(0, WIDTH, BLOCK):
            column = first + tl.arange(0, BLOCK)
            weight = tl.load(weights + column, column < WIDTH, 0.0)
            kept = weight.to(tl.int32, bitcast=True) >= tl.maximum(threshold, min_p_bits)
            score = tl.where(kept, weight / _exponential_noise(column, key, second_key), 0.0)
            tl.store(weights + column, score, column < WIDTH)
        tl.debug_barrier()
        max_logit, token = _next_largest(weights, float("inf"), -1, WIDTH, BLOCK)
    tl.store(out + r, token)
