"""Attention without a mask over one sequence, as in a vision tower: FlashAttention, in fixed blocks of keys.

A head is taken as two powers of two, so that one of 72 costs as much as 80 and not as 128.
"""

import math

import torch
import triton.language as tl

from .._vision import check_head_size, check_stored
from .checks import BF16, aligned
from .language import LOWEST, AlignedPointer, Block, Kernel, block_size, cdiv, dot, inline, row, store, to_bf16

_QUERIES, _KEYS = 128, 64
_STORED_ROWS = 32
_LOG2_E = 1.4426950408889634


def kv_shape(tokens: int, heads: int, size: int) -> tuple[int, ...]:
    """Of the bfloat16 tensor that holds a sequence's keys and values. Its rows are heads."""
    check_head_size(size)
    return heads, tokens, 2, size


def store_full_kv(k: torch.Tensor, v: torch.Tensor, kv: torch.Tensor, first: int, tokens: int) -> None:
    """Write k and v [rows, heads, size] as the tokens from `first` on, of a sequence of `tokens`."""
    keys, values = aligned("k", k, None, None, None), aligned("v", v, *k.shape)
    rows, heads, size = k.shape
    target = aligned("kv", kv, *kv_shape(tokens, heads, size), dtypes=BF16)
    check_stored(first, rows, tokens)
    grid = cdiv(rows, _STORED_ROWS), heads
    _store_full_kv[grid](*keys, *values, *target, rows, first, size, block_size(size), _STORED_ROWS)


def attend_fully(q: torch.Tensor, kv: torch.Tensor, tokens: int) -> None:
    """Overwrite q [rows, heads, size] with its attention over all `tokens`, at the scale 1 / sqrt(size)."""
    queries = aligned("q", q, None, None, None)
    rows, heads, size = q.shape
    stored = aligned("kv", kv, *kv_shape(tokens, heads, size), dtypes=BF16)
    check_stored(0, 1, tokens)
    main = max(16, 1 << (size.bit_length() - 1))
    rest, scale = block_size(size - main) if size > main else 0, _LOG2_E / math.sqrt(size)
    sizes = size, main, rest, _QUERIES, _KEYS
    _attend_fully[cdiv(rows, _QUERIES), heads](
        *queries, *stored, rows, tokens, scale, *sizes, num_warps=8, num_stages=2
    )


@Kernel
def _store_full_kv(
    k: AlignedPointer,
    k_stride: tl.int64,
    v: AlignedPointer,
    v_stride: tl.int64,
    kv: AlignedPointer,
    kv_stride: tl.int64,
    rows: tl.int32,
    first: tl.int32,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    r, i, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :], tl.program_id(1)
    inside, target = (r < rows) & (i < SIZE), row(kv, kv_stride, head) + (first + r) * (2 * SIZE) + i
    store(target, tl.load(row(k, k_stride, r) + head * SIZE + i, inside, 0.0), inside)
    store(target + SIZE, tl.load(row(v, v_stride, r) + head * SIZE + i, inside, 0.0), inside)


@inline
def _columns(rows: Block, live: Block, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr) -> Block:
    """Some columns of these rows in bfloat16, with zeros past a head's end."""
    i = FIRST + tl.arange(0, COUNT)[None, :]
    return to_bf16(tl.load(rows + i, live & (i < SIZE), 0.0))


@Kernel
def _attend_fully(
    q: AlignedPointer,
    q_stride: tl.int64,
    kv: AlignedPointer,
    kv_stride: tl.int64,
    rows: tl.int32,
    tokens: tl.int32,
    SCALE: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    r, head = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None], tl.program_id(1)
    own, live = row(q, q_stride, r) + head * SIZE, r < rows
    queries, outputs = _columns(own, live, 0, MAIN, SIZE), tl.zeros((QUERIES, MAIN), tl.float32)
    if REST:
        more_queries, more_outputs = _columns(own, live, MAIN, REST, SIZE), tl.zeros((QUERIES, REST), tl.float32)
    maxima, sums = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    for start in range(0, tokens, KEYS):
        token = start + tl.arange(0, KEYS)
        keys, stored = row(kv, kv_stride, head) + token[:, None] * (2 * SIZE), token[:, None] < tokens
        scores = dot(queries, tl.trans(_columns(keys, stored, 0, MAIN, SIZE)), tl.zeros((QUERIES, KEYS), tl.float32))
        if REST:
            scores = dot(more_queries, tl.trans(_columns(keys, stored, MAIN, REST, SIZE)), scores)
        scores = tl.where(token[None, :] < tokens, scores * SCALE, LOWEST)
        running = tl.maximum(maxima, tl.max(scores, 1))
        factors, weights = tl.exp2(maxima - running), tl.exp2(scores - running[:, None])
        maxima, sums, rounded = running, sums * factors + tl.sum(weights, 1), to_bf16(weights)
        outputs = dot(rounded, _columns(keys + SIZE, stored, 0, MAIN, SIZE), outputs * factors[:, None])
        if REST:
            values = _columns(keys + SIZE, stored, MAIN, REST, SIZE)
            more_outputs = dot(rounded, values, more_outputs * factors[:, None])
    i = tl.arange(0, MAIN)[None, :]
    store(own + i, outputs / sums[:, None], live & (i < SIZE))
    if REST:
        j = MAIN + tl.arange(0, REST)[None, :]
        store(own + j, more_outputs / sums[:, None], live & (j < SIZE))
