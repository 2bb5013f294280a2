"""Rows of logits, split over many programs: their summaries, the log-softmax and the likeliest tokens.

A program takes a block of 16 groups of 128 tokens. One pass summarises each block, and later kernels use the maxima of
the groups to read only those that matter. Sums are taken in 64-bit fixed point. Integer addition is associative, so
neither the layout of a block nor the order of atomic additions can change a bit.
"""

import math

import attrs
import torch
import triton.language as tl

from .checks import FP32, check, output, strided
from .language import AlignedPointer, AnyPointer, Block, Kernel, cdiv, inline

GROUP, BLOCK_GROUPS, BLOCK = tl.constexpr(128), tl.constexpr(16), tl.constexpr(128 * 16)
_LOW_WORD = tl.constexpr(2**32 - 1)
_LAST_KEY, _FIRST_KEY = tl.constexpr(-(2**63)), tl.constexpr(2**63 - 1)


@attrs.frozen(eq=False)
class Summary:
    """Room for what `summarize` finds in some logits, and the arguments of the kernels that read them."""

    logits: tuple[torch.Tensor, int]
    """The tensor, and its row stride in units of UNIT values."""
    constants: dict[str, int]
    """UNIT, WIDTH, and BLOCKS: the number of blocks in a row, rounded up to a power of two."""
    grid: tuple[int, int]
    """A program for each block of each row."""
    maxima: torch.Tensor
    """[rows, groups]: the largest logit of each group."""
    sums: torch.Tensor
    """[rows, 2, BLOCKS]: the largest logit of each block, and the block's sum of exp(logit - that)."""

    @classmethod
    def empty(cls, name: str, logits: torch.Tensor) -> "Summary":
        check(name, logits, None, None, dtypes=FP32)
        rows, width = logits.shape
        blocks, unit = cdiv(width, BLOCK.value), math.gcd(logits.stride(0), 4)  # Aligned rows get vector loads.
        padded = 1 << (blocks - 1).bit_length()
        return cls(
            (logits, logits.stride(0) // unit),
            {"UNIT": unit, "WIDTH": width, "BLOCKS": padded},
            (rows, blocks),
            logits.new_empty((rows, padded * BLOCK_GROUPS.value)),
            logits.new_empty((rows, 2, padded)),
        )

    @classmethod
    def of(cls, name: str, logits: torch.Tensor) -> "Summary":
        summary = cls.empty(name, logits)
        _summarize[summary.grid](*summary.logits, summary.maxima, summary.sums, **summary.constants)
        return summary


def log_softmax(logits: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The log-softmax of each row. `out` may be `logits`."""
    summary = Summary.of("logits", logits)
    out = output(out, logits, *logits.shape)
    target = strided("out", out, *logits.shape, dtypes=FP32)
    _log_softmax[summary.grid](*summary.logits, summary.sums, *target, **summary.constants)
    return out


def top_tokens(scores: torch.Tensor, count: int) -> torch.Tensor:
    """[rows, count] int32: the columns of each row's largest scores, best first, the lower column first in a tie."""
    summary = Summary.of("scores", scores)
    if not 0 < count <= scores.shape[1]:
        raise ValueError(f"count must be from 1 to {scores.shape[1]}, not {count}")
    out = scores.new_empty((len(scores), count), dtype=torch.int32)
    _top_tokens[len(scores)](*summary.logits, summary.maxima, out, count, **summary.constants)
    return out


@inline
def block_groups() -> Block:
    """The numbers of this program's groups."""
    return tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)


@inline
def block_tokens() -> Block:
    """This program's tokens, [groups, GROUP]."""
    return block_groups()[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@inline
def load_block(values: Block, WIDTH: tl.constexpr) -> Block:
    token = block_tokens()
    return tl.load(values + token, token < WIDTH, float("-inf"))


@inline
def without_nan(x: Block) -> Block:
    """NaN ranks as -inf."""
    return tl.where(x == x, x, float("-inf"))


@inline
def to_fixed(x: Block, BLOCKS: tl.constexpr) -> Block:
    """In units so small that a whole row of ones sums to 2**62 at most. NaN gives 0."""
    return (tl.where(x > 0, x, 0.0) * (2.0**62 / (BLOCKS * BLOCK))).to(tl.int64)


@inline
def _exact_sum(x: Block, BLOCKS: tl.constexpr) -> Block:
    return tl.sum(to_fixed(x, BLOCKS)).to(tl.float32) * (BLOCKS * BLOCK / 2.0**62)


@inline
def _nan_if_any(x: Block, result: Block) -> Block:
    return tl.where(tl.max((x != x).to(tl.int32)) > 0, float("nan"), result)


@inline
def store_maxima(block: Block, maxima: Block, r: Block, BLOCKS: tl.constexpr) -> Block:
    """Store the maxima of a block's groups, and return them."""
    largest = tl.max(without_nan(block), 1)
    tl.store(maxima + r * (BLOCKS * BLOCK_GROUPS) + block_groups(), largest)
    return largest


@inline
def load_maxima(maxima: Block, r: Block, WIDTH: tl.constexpr, BLOCKS: tl.constexpr) -> tuple[Block, Block]:
    """The numbers and the maxima of all of a row's groups."""
    group = tl.arange(0, BLOCKS * BLOCK_GROUPS)
    return group, tl.load(maxima + r * (BLOCKS * BLOCK_GROUPS) + group, group * GROUP < WIDTH, float("-inf"))


@inline
def summarize(block: Block, maxima: Block, sums: Block, r: Block, BLOCKS: tl.constexpr) -> None:
    """Write this program's part of a `Summary`, from its block of row r."""
    peak = tl.max(store_maxima(block, maxima, r, BLOCKS))
    sums += r * (2 * BLOCKS) + tl.program_id(1)
    tl.store(sums, peak)
    tl.store(sums + BLOCKS, _nan_if_any(block, _exact_sum(tl.exp(block - peak), BLOCKS)))


@inline
def normalizer(sums: Block, r: Block, WIDTH: tl.constexpr, BLOCKS: tl.constexpr) -> tuple[Block, Block]:
    """A log-probability is logit - peak - log_sum. `log_sum` is NaN if a logit is, or if the peak is not finite."""
    block = tl.arange(0, BLOCKS)
    sums += r * (2 * BLOCKS)
    peaks = tl.load(sums + block, block * BLOCK < WIDTH, float("-inf"))
    peak = tl.max(peaks)
    terms = tl.load(sums + BLOCKS + block, block * BLOCK < WIDTH, 0.0) * tl.exp(peaks - peak)
    return peak, _nan_if_any(terms, tl.log(_exact_sum(terms, BLOCKS)))


@inline
def rank_key(score: Block, token: Block) -> Block:
    """An int64 that is larger for a higher score, and in a tie for the lower token."""
    bits = without_nan(score).to(tl.int32, bitcast=True)
    order = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (order.to(tl.int64) << 32) + (0x7FFFFFFE - token).to(tl.int64)


@inline
def key_token(key: Block) -> Block:
    return 0x7FFFFFFE - (key & _LOW_WORD).to(tl.int32)


@inline
def start_ranking(group: Block, scores: Block, WIDTH: tl.constexpr) -> tuple[Block, Block]:
    """The first arguments of `next_ranked`, from the highest score of each group."""
    keys = tl.where(group * GROUP < WIDTH, rank_key(scores, group * GROUP), _LAST_KEY)
    return keys, tl.full((), _FIRST_KEY, tl.int64)


@inline
def next_ranked(
    group_keys: Block, previous: Block, values: Block, peak: Block, log_sum: Block, WIDTH: tl.constexpr
) -> tuple[Block, Block]:
    """One round of a tournament, which reads one group. The score is value - peak - log_sum.

    `group_keys` ranks the groups by their best token after the key `previous`. Returns both for the next round.
    """
    group = key_token(tl.max(group_keys)) // GROUP
    token = group * GROUP + tl.arange(0, GROUP)
    keys = rank_key(tl.load(values + token, token < WIDTH, 0.0) - peak - log_sum, token)
    keys = tl.where((token < WIDTH) & (keys < previous), keys, _LAST_KEY)
    best = tl.max(keys)
    runner_up = tl.max(tl.where(keys < best, keys, _LAST_KEY))
    return tl.where(tl.arange(0, group_keys.shape[0]) == group, runner_up, group_keys), best


@Kernel
def _summarize(
    logits: AlignedPointer,
    stride: tl.int64,
    maxima: AlignedPointer,
    sums: AlignedPointer,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    summarize(load_block(logits + r * stride * UNIT, WIDTH), maxima, sums, r, BLOCKS)


@Kernel
def _log_softmax(
    logits: AlignedPointer,
    stride: tl.int64,
    sums: AlignedPointer,
    out: AnyPointer,
    out_stride: tl.int64,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    r, token = tl.program_id(0).to(tl.int64), block_tokens()
    block = load_block(logits + r * stride * UNIT, WIDTH)
    peak, log_sum = normalizer(sums, r, WIDTH, BLOCKS)
    tl.store(out + r * out_stride + token, block - peak - log_sum, token < WIDTH)


@Kernel
def _top_tokens(
    scores: AlignedPointer,
    stride: tl.int64,
    maxima: AlignedPointer,
    out: AnyPointer,
    count: tl.int32,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    group, largest = load_maxima(maxima, r, WIDTH, BLOCKS)
    group_keys, key = start_ranking(group, largest, WIDTH)
    for place in range(count):
        group_keys, key = next_ranked(group_keys, key, scores + r * stride * UNIT, 0.0, 0.0, WIDTH)
        tl.store(out + r * count + place, key_token(key))
