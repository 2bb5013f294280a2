"""Sampling and scoring a batch, in a number of launches that does not depend on it.

Sampling is the CPU kernels' Gumbel-max trick, with the same noise. A token's weight is exp((logit - peak) /
temperature), and each filter keeps the weights at or above a threshold. Weights are at most 1, so they have 30 bits,
which order them. Top-k and then top-p find their threshold by radix select, 10 bits at a time: all programs of a row
add counts or weights to one histogram, and one program then picks the bin.

Only the first pass reads all logits. The others skip each group whose maximum is below the threshold so far, which for
top-k starts near the k-th largest of those maxima.
"""

from collections.abc import Sequence

import torch
import triton.language as tl

from .._shared import Sampler, rewrite_flags
from .checks import FP32, INT32, check, strided
from .language import AlignedPointer, AnyPointer, Block, Kernel, inline
from .logits import (
    BLOCK_GROUPS,
    GROUP,
    Summary,
    block_groups,
    block_tokens,
    key_token,
    load_block,
    load_maxima,
    next_ranked,
    normalizer,
    rank_key,
    start_ranking,
    store_maxima,
    summarize,
    to_fixed,
)

# The columns of a row of `tasks`. The first six are the bytes of a `Sampler`.
_INVERSE_TEMPERATURE, _TOP_P, _MIN_P, _TOP_K, _KEY, _SECOND_KEY = map(tl.constexpr, range(6))
_COUNTER, _TARGET, _RESULTS, _PROCESSED = map(tl.constexpr, range(6, 10))
_COLUMNS = 10
_REWRITTEN = tl.constexpr(2)  # A value of the column _PROCESSED.
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)

# A row's state between launches, in int64.
_PEAK = tl.constexpr(0)  # The bits of the largest logit.
_THRESHOLD = tl.constexpr(1)  # The bits of the smallest weight that is kept, or 0 if the row needs no draw.
_WANTED = tl.constexpr(2)  # The count or mass that is still to be found in the threshold's bin.
_WINNER = tl.constexpr(3)  # The `rank_key` of the best token so far.
_STATE = tl.constexpr(4)

_WEIGHT_BITS, _DIGIT_BITS, _BINS = tl.constexpr(30), tl.constexpr(10), tl.constexpr(1024)
_BOUND_BITS = tl.constexpr(14)  # Of top-k's first threshold, which is then within 1% of a group's maximum.
# Most programs of the later passes end at once, so their time depends on how many fit an SM. To need few registers,
# they take this many groups at a time.
_PART = tl.constexpr(4)


def sample(logits: torch.Tensor, samplers: Sequence[Sampler], *, rewrite: Sequence[bool] = ()) -> torch.Tensor:
    """An int32 token for each row, or -1 where the largest logit is not finite. A logit of -inf is never sampled.

    `rewrite` has a flag for each row, which then is overwritten as in the CPU's `sample`.
    """
    flags = rewrite_flags(rewrite, len(samplers))
    check("logits", logits, len(samplers), None, dtypes=FP32)
    out = logits.new_empty((1, 2, len(logits)), dtype=torch.float64)
    if samplers:
        rows = [
            (*pack_sampler(each), 0, -1, 1, flag * _REWRITTEN.value) for each, flag in zip(samplers, flags, strict=True)
        ]
        tasks = torch.tensor(rows, dtype=torch.int32, device="cpu")
        truncate = any(each.top_k or each.top_p < 1 for each in samplers)
        sample_and_score(logits, tasks.to(logits.device, non_blocking=True), out, truncate=truncate, rewrite=any(flags))
    return out[0, 0].int()


def pack_sampler(sampler: Sampler) -> tuple[int, ...]:
    """The first six columns of a task for `sample_and_score`."""
    return tuple(memoryview(sampler._pack()).cast("i"))


def sample_and_score(
    logits: torch.Tensor,
    tasks: torch.Tensor,
    out: torch.Tensor,
    *,
    processed: torch.Tensor | None = None,
    truncate: bool = True,
    rewrite: bool = False,
) -> None:
    """Sample or score a token in each row, and list the likeliest. It can be captured in a CUDA graph.

    `tasks` is int32, [rows, 10]. Its columns are:

    - 0 to 5: `pack_sampler`'s.
    - 6: a counter, such as the position. Each value gives other noise, and 0 gives that of `sample`.
    - 7: the token to score, or -1 to sample one.
    - 8: the number of results: 1 for that token, and one more for each of the likeliest. 0 skips the row.
    - 9: 1 to sample from the row of `processed`, such as the logits after penalties, and otherwise 0.
      With `rewrite=True`, 2 also overwrites that row as `sample` does, and takes the results from it.

    `out` is float64, [results, 2, rows], and gets each result's token and its `log_softmax` of `logits`. Where no
    token can be sampled, that is -1 with the log-probability of token 0. With `truncate=False`, top_k and top_p are
    ignored, which saves 12 launches.
    """
    summary = Summary.empty("logits", logits)
    rows, constants = len(logits), summary.constants
    table = strided("tasks", tasks, rows, _COLUMNS, dtypes=INT32)
    check("out", out, None, 2, rows, dtypes=(torch.float64,))
    if processed is None:
        processed = logits
    check("processed", processed, *logits.shape, dtypes=FP32)
    if rows > 1 and processed.stride(0) != logits.stride(0):
        raise ValueError(f"processed must have the row stride of logits, {logits.stride(0)}, not {processed.stride(0)}")

    processed_maxima = torch.empty_like(summary.maxima)
    states = logits.new_empty((rows, _STATE.value), dtype=torch.int64)
    histograms = logits.new_empty((rows, _BINS.value), dtype=torch.int64)
    inputs = *table, *summary.logits, processed, summary.maxima, processed_maxima
    _summarize_tasks[summary.grid](*inputs, summary.sums, **constants)
    _start_search[rows](*inputs, states, histograms, int(truncate), **constants)
    for by_mass in (0, 1) if truncate else ():
        for shift in reversed(range(0, _WEIGHT_BITS.value, _DIGIT_BITS.value)):
            _fill_histogram[summary.grid](*inputs, states, histograms, shift, by_mass, **constants)
            _pick_bin[rows](*table, states, histograms, shift, by_mass, constants["WIDTH"])
    _sample[summary.grid](*inputs, states, **constants)
    processed_sums = summary.sums
    if rewrite:
        processed_sums = torch.empty_like(summary.sums)
        own = summary.logits[1], processed, processed_maxima, processed_sums
        _rewrite[summary.grid](*table, *own, states, int(truncate), **constants)
    results = out, len(out), out.stride(0)
    _score[rows](*inputs, summary.sums, processed_sums, states, *results, int(rewrite), **constants)


@inline
def _load_float(pointer: Block) -> Block:
    return tl.load(pointer).to(tl.int32).to(tl.float32, bitcast=True)


@inline
def _source(task: Block, raw: Block, processed: Block) -> Block:
    """Whichever of two pointers the row samples from."""
    if tl.load(task + _PROCESSED) != 0:
        raw = processed
    return raw


@inline
def _weight_bits(logit: Block, peak: Block, task: Block) -> Block:
    weight = tl.exp((logit - peak) * _load_float(task + _INVERSE_TEMPERATURE))
    return tl.where(weight > 0, weight, 0.0).to(tl.int32, bitcast=True)


@inline
def _truncates(task: Block, by_mass: Block, WIDTH: tl.constexpr) -> Block:
    """Whether top-p, or else top-k, may drop a token."""
    top_k = tl.load(task + _TOP_K)
    return tl.where(by_mass != 0, _load_float(task + _TOP_P) < 1, (top_k > 0) & (top_k < WIDTH))


@inline
def _reaches(task: Block, maxima: Block, peak: Block, threshold: Block) -> Block:
    """Whether this program's block has a weight at or above a threshold."""
    return tl.max(_weight_bits(tl.load(maxima + block_groups()), peak, task)) >= threshold


@inline
def _load_part(
    task: Block, values: Block, maxima: Block, first: Block, peak: Block, threshold: Block, WIDTH: tl.constexpr
) -> tuple[Block, Block]:
    """The tokens and the weights' bits of some of the block's groups. Those below the threshold are not read."""
    group = tl.program_id(1) * BLOCK_GROUPS + first + tl.arange(0, _PART)[:, None]
    token = group * GROUP + tl.arange(0, GROUP)[None, :]
    wanted = (_weight_bits(tl.load(maxima + group), peak, task) >= threshold) & (token < WIDTH)
    return token, _weight_bits(tl.load(values + token, wanted, float("-inf")), peak, task)


@inline
def _own_groups(WIDTH: tl.constexpr) -> Block:
    """How many of the block's groups hold tokens."""
    return tl.minimum(BLOCK_GROUPS, -tl.program_id(1) * BLOCK_GROUPS + (WIDTH + GROUP - 1) // GROUP)


@inline
def _fmix32(x: Block) -> Block:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@inline
def _noise_keys(task: Block) -> tuple[Block, Block]:
    """The sampler's keys, changed by SplitMix64's output for the counter. That is 0 for 0."""
    x = tl.load(task + _COUNTER).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    x ^= x >> 31
    key = tl.load(task + _KEY).to(tl.uint32, bitcast=True)
    second_key = tl.load(task + _SECOND_KEY).to(tl.uint32, bitcast=True)
    return key ^ x.to(tl.uint32), second_key ^ (x >> 32).to(tl.uint32)


@inline
def _exponential_noise(tokens: Block, key: Block, second_key: Block) -> Block:
    """Exp(1) noise, as -log(1 - u). Rare tokens win only with u near 0, where 1 - u rounds, so a series is used."""
    bits = _fmix32(_fmix32(tokens.to(tl.uint32) ^ key) + second_key)
    u = ((bits >> 1).to(tl.float32) + 0.5) * (2.0**-31 * (1 - 2.0**-24))
    return tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5)))), -tl.log(1 - u))


@Kernel
def _summarize_tasks(
    tasks: AnyPointer,
    tasks_stride: tl.int64,
    logits: AlignedPointer,
    stride: tl.int64,
    processed: AlignedPointer,
    maxima: AlignedPointer,
    processed_maxima: AlignedPointer,
    sums: AlignedPointer,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    task = tasks + r * tasks_stride
    if tl.load(task + _RESULTS) > 0:
        summarize(load_block(logits + r * stride * UNIT, WIDTH), maxima, sums, r, BLOCKS)
        if tl.load(task + _PROCESSED) != 0:
            store_maxima(load_block(processed + r * stride * UNIT, WIDTH), processed_maxima, r, BLOCKS)


@Kernel
def _start_search(
    tasks: AnyPointer,
    tasks_stride: tl.int64,
    logits: AlignedPointer,
    stride: tl.int64,
    processed: AlignedPointer,
    maxima: AlignedPointer,
    processed_maxima: AlignedPointer,
    states: AlignedPointer,
    histograms: AlignedPointer,
    truncate: tl.int32,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Write a row's first state. That settles the token of every row that needs no draw."""
    r = tl.program_id(0).to(tl.int64)
    task, state = tasks + r * tasks_stride, states + r * _STATE
    threshold = tl.full((), 0, tl.int32)
    if tl.load(task + _RESULTS) > 0:
        token = tl.load(task + _TARGET)
        if token < 0:
            group, largest = load_maxima(_source(task, maxima, processed_maxima), r, WIDTH, BLOCKS)
            peak = tl.max(largest)
            if tl.abs(peak) == float("inf"):
                token = tl.full((), -1, tl.int32)
            elif _load_float(task + _INVERSE_TEMPERATURE) == float("inf"):
                tokens = tl.min(tl.where(largest == peak, group * GROUP, WIDTH)) + tl.arange(0, GROUP)
                values = tl.load(_source(task, logits, processed) + r * stride * UNIT + tokens, tokens < WIDTH, 0.0)
                token = tl.min(tl.where(values == peak, tokens, WIDTH))
            else:
                top_k = tl.load(task + _TOP_K)
                if (truncate != 0) & (top_k > 0) & (top_k <= WIDTH // GROUP):
                    # If k groups reach a threshold, so do k tokens.
                    weights = _weight_bits(largest, peak, task)
                    for place in range(_BOUND_BITS):
                        higher = threshold | (tl.full((), 1, tl.int32) << (_WEIGHT_BITS - 1) >> place)
                        threshold = tl.where(tl.sum((weights >= higher).to(tl.int32)) >= top_k, higher, threshold)
                threshold = tl.maximum(threshold, 1)
                tl.store(state + _PEAK, peak.to(tl.int32, bitcast=True))
                tl.store(histograms + r * _BINS + tl.arange(0, _BINS), 0)
        tl.store(state + _WINNER, rank_key(tl.full((), 0, tl.float32), token))
    tl.store(state + _THRESHOLD, threshold)


@Kernel
def _fill_histogram(
    tasks: AnyPointer,
    tasks_stride: tl.int64,
    logits: AlignedPointer,
    stride: tl.int64,
    processed: AlignedPointer,
    maxima: AlignedPointer,
    processed_maxima: AlignedPointer,
    states: AlignedPointer,
    histograms: AlignedPointer,
    shift: tl.int32,
    by_mass: tl.int32,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Count or sum the kept weights whose higher digits are the threshold's, by their digit at `shift`."""
    r = tl.program_id(0).to(tl.int64)
    task, state = tasks + r * tasks_stride, states + r * _STATE
    threshold = tl.load(state + _THRESHOLD).to(tl.int32)
    if threshold == 0:
        return
    if _truncates(task, by_mass, WIDTH):
        peak, histogram = _load_float(state + _PEAK), histograms + r * _BINS
        row_maxima = _source(task, maxima, processed_maxima) + r * (BLOCKS * BLOCK_GROUPS)
        if _reaches(task, row_maxima, peak, threshold):
            values = _source(task, logits, processed) + r * stride * UNIT
            # Weights this small cannot add up to what top-p drops. Only their total matters, which goes to bin 0.
            negligible = ((1 - _load_float(task + _TOP_P)) * (0.5 / WIDTH)).to(tl.int32, bitcast=True)
            has_tail = (by_mass != 0) & (shift == _WEIGHT_BITS - _DIGIT_BITS)
            first_digit, tail = tl.where(has_tail, negligible >> shift, 0), tl.full((_PART, GROUP), 0, tl.int64)
            for first in range(0, _own_groups(WIDTH), _PART):
                _, bits = _load_part(task, values, row_maxima, first, peak, threshold, WIDTH)
                inside = (bits >= threshold) & (bits >> shift >> _DIGIT_BITS == threshold >> shift >> _DIGIT_BITS)
                digit = (bits >> shift) & (_BINS - 1)
                amounts = tl.where(by_mass != 0, to_fixed(bits.to(tl.float32, bitcast=True), BLOCKS), 1)
                tl.atomic_add(histogram + digit, amounts, inside & (digit >= first_digit), sem="relaxed")
                tail += tl.where(inside & (digit < first_digit), amounts, 0)
            if has_tail:
                tl.atomic_add(histogram, tl.sum(tail), sem="relaxed")


@Kernel
def _pick_bin(
    tasks: AnyPointer,
    tasks_stride: tl.int64,
    states: AlignedPointer,
    histograms: AlignedPointer,
    shift: tl.int32,
    by_mass: tl.int32,
    WIDTH: tl.constexpr,
) -> None:
    """Raise the threshold to the highest bin that reaches what is wanted with those above, and empty the histogram."""
    r = tl.program_id(0).to(tl.int64)
    task, state = tasks + r * tasks_stride, states + r * _STATE
    threshold = tl.load(state + _THRESHOLD).to(tl.int32)
    if threshold == 0:
        return
    if _truncates(task, by_mass, WIDTH):
        digit = tl.arange(0, _BINS)
        amounts = tl.load(histograms + r * _BINS + digit)
        total = tl.sum(amounts)
        if shift < _WEIGHT_BITS - _DIGIT_BITS:
            wanted = tl.load(state + _WANTED)
        elif by_mass != 0:
            wanted = tl.ceil(_load_float(task + _TOP_P).to(tl.float64) * total.to(tl.float64)).to(tl.int64)
            wanted = tl.maximum(wanted, 1)
        else:
            wanted = tl.load(task + _TOP_K).to(tl.int64)
        picked = tl.max(tl.where(total - tl.cumsum(amounts, 0) + amounts >= wanted, digit, 0))
        wanted -= tl.sum(tl.where(digit > picked, amounts, 0))
        tl.debug_barrier()  # Every thread has read what is now overwritten.
        higher_digits = threshold >> shift >> _DIGIT_BITS << _DIGIT_BITS
        tl.store(state + _THRESHOLD, tl.maximum(threshold, (higher_digits | picked) << shift))
        tl.store(state + _WANTED, wanted)
        tl.store(histograms + r * _BINS + digit, 0)


@Kernel
def _sample(
    tasks: AnyPointer,
    tasks_stride: tl.int64,
    logits: AlignedPointer,
    stride: tl.int64,
    processed: AlignedPointer,
    maxima: AlignedPointer,
    processed_maxima: AlignedPointer,
    states: AlignedPointer,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """The kept token with the largest weight / noise wins."""
    r = tl.program_id(0).to(tl.int64)
    task, state = tasks + r * tasks_stride, states + r * _STATE
    threshold = tl.load(state + _THRESHOLD).to(tl.int32)
    if threshold == 0:
        return
    threshold, peak = tl.maximum(threshold, tl.load(task + _MIN_P)), _load_float(state + _PEAK)
    row_maxima = _source(task, maxima, processed_maxima) + r * (BLOCKS * BLOCK_GROUPS)
    if _reaches(task, row_maxima, peak, threshold):
        values, best = _source(task, logits, processed) + r * stride * UNIT, tl.full((_PART, GROUP), 0, tl.int64)
        key, second_key = _noise_keys(task)
        for first in range(0, _own_groups(WIDTH), _PART):
            token, bits = _load_part(task, values, row_maxima, first, peak, threshold, WIDTH)
            scores = bits.to(tl.float32, bitcast=True) / _exponential_noise(token, key, second_key)
            best = tl.maximum(best, rank_key(tl.where(bits >= threshold, scores, 0.0), token))
        tl.atomic_max(state + _WINNER, tl.max(best), sem="relaxed")


@Kernel
def _rewrite(
    tasks: AnyPointer,
    tasks_stride: tl.int64,
    stride: tl.int64,
    processed: AlignedPointer,
    processed_maxima: AlignedPointer,
    processed_sums: AlignedPointer,
    states: AlignedPointer,
    truncate: tl.int32,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Turn a row into the logits that its token was drawn from, and summarise them as `log_softmax` would."""
    r = tl.program_id(0).to(tl.int64)
    task, state = tasks + r * tasks_stride, states + r * _STATE
    if (tl.load(task + _RESULTS) == 0) | (tl.load(task + _PROCESSED) != _REWRITTEN):
        return
    values, threshold = processed + r * stride * UNIT, tl.load(state + _THRESHOLD).to(tl.int32)
    block = load_block(values, WIDTH)
    if threshold != 0:
        peak, scale = _load_float(state + _PEAK), _load_float(task + _INVERSE_TEMPERATURE)
        # Without a filter, even a token whose weight has underflowed keeps its logit.
        top_k, min_p = tl.load(task + _TOP_K), tl.load(task + _MIN_P)
        truncated = (truncate != 0) & (((top_k > 0) & (top_k < WIDTH)) | (_load_float(task + _TOP_P) < 1))
        lowest = tl.where(truncated | (min_p > 0), tl.maximum(threshold, min_p), 0)
        shift = tl.where(tl.abs(peak * scale) < _LARGEST, 0.0, peak)  # Lest it overflow.
        block = tl.where(_weight_bits(block, peak, task) >= lowest, (block - shift) * scale, float("-inf"))
        tl.store(values + block_tokens(), block, block_tokens() < WIDTH)
    summarize(block, processed_maxima, processed_sums, r, BLOCKS)


@Kernel
def _score(
    tasks: AnyPointer,
    tasks_stride: tl.int64,
    logits: AlignedPointer,
    stride: tl.int64,
    processed: AlignedPointer,
    maxima: AlignedPointer,
    processed_maxima: AlignedPointer,
    sums: AlignedPointer,
    processed_sums: AlignedPointer,
    states: AlignedPointer,
    out: AnyPointer,
    most_results: tl.int32,
    out_stride: tl.int64,
    rewrite: tl.int32,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Write a row's results. One without a token, or with a raw logit that is NaN, keeps those that show the fault."""
    r, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    results = tl.minimum(tl.load(tasks + r * tasks_stride + _RESULTS), tl.minimum(most_results, WIDTH + 1))
    if results > 0:
        values, token = logits + r * stride * UNIT, key_token(tl.load(states + r * _STATE + _WINNER))
        peak, log_sum = normalizer(sums, r, WIDTH, BLOCKS)
        rewritten = (rewrite != 0) & (tl.load(tasks + r * tasks_stride + _PROCESSED) == _REWRITTEN)
        if rewritten & (token >= 0) & (log_sum == log_sum):
            values, maxima = processed + r * stride * UNIT, processed_maxima
            peak, log_sum = normalizer(processed_sums, r, WIDTH, BLOCKS)
        tl.store(out + r, token)
        tl.store(out + r + rows, tl.load(values + tl.maximum(token, 0)) - peak - log_sum)
        if results > 1:
            group, largest = load_maxima(maxima, r, WIDTH, BLOCKS)
            group_keys, key = start_ranking(group, largest - peak - log_sum, WIDTH)
            for place in range(1, results):
                group_keys, key = next_ranked(group_keys, key, values, peak, log_sum, WIDTH)
                tl.store(out + place * out_stride + r, key_token(key))
                tl.store(out + place * out_stride + r + rows, tl.load(values + key_token(key)) - peak - log_sum)
