"""Attention over the tokens that each row has chosen. No other key or value is read.

A row's list is cut into splits of 256 tokens, whose partial results are merged in order, as in `attention`. A program
takes one row and the query heads of one KV head. In a small batch each split has a program of its own, and
`_merge_chosen` merges their partials with the same element-wise operations, and so to the same bits.
"""

import math

import torch
import triton.language as tl

from .._shared import PAGE_TOKENS
from .attention_plan import find_sequence
from .checks import INT32, aligned, aligned_bf16, output, strided
from .gemm import new_accumulator
from .language import AlignedPointer, AnyPointer, Block, Kernel, block_size, cdiv, dot, inline, row, to_bf16
from .online_softmax import block_keys, finish, load_statistics, merge_statistics, merge_values, no_statistics, row_sums
from .pages import PagedBatch, paged_arguments, store_kv

_PAGE = tl.constexpr(PAGE_TOKENS)
_SPLIT = tl.constexpr(256)
_MOST_SPREAD_ROWS = 128
_PARTIAL_BYTES = 128 << 20


def store_token_kv(k: torch.Tensor, v: torch.Tensor, cache: torch.Tensor, batch: PagedBatch) -> None:
    """`store_kv` for a cache that `attend_chosen` reads. Unlike on a CPU, the two layouts are the same."""
    store_kv(k, v, cache, batch)


def attend_chosen(
    q: torch.Tensor,
    cache: torch.Tensor,
    batch: PagedBatch,
    chosen: torch.Tensor,
    *,
    scale: float | None = None,
    gate: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention of q [rows, heads, size] over each row's `chosen` tokens. Call `store_token_kv` for these rows first.

    `chosen` is int32 of [rows, any width]: at least one position in the row's sequence, none after its own, and then -1
    to the end. Sums run in that order. The other arguments are those of `attend`.
    """
    queries, (rows, heads, size) = aligned_bf16("q", q, None, None, None), q.shape
    paged, kv_heads = paged_arguments(cache, None, size, batch), cache.shape[1]
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"{heads} query heads do not form equal groups on {kv_heads} KV heads")
    lists, out = strided("chosen", chosen, rows, None, dtypes=INT32), output(out, q, rows, heads, size)
    gate_and_out = *(queries if gate is None else aligned("gate", gate, *q.shape)), *aligned("out", out, *q.shape)
    if not (rows and heads and len(batch)):
        return out

    group, block, splits = heads // kv_heads, block_size(size), cdiv(chosen.shape[1], _SPLIT.value)
    spread = splits > 1 and rows <= _MOST_SPREAD_ROWS and 4 * rows * splits * heads * size <= _PARTIAL_BYTES
    count = rows * splits * heads if spread else 1
    partials = q.new_empty((count, 2), dtype=torch.float32), q.new_empty((count, size), dtype=torch.float32)
    model = heads, size, gate is not None, group, block_size(group), block
    _attend_chosen[rows, kv_heads, splits if spread else 1](
        *queries,
        *gate_and_out,
        *paged,
        *lists,
        chosen.shape[1],
        *partials,
        (size**-0.5 if scale is None else scale) * math.log2(math.e),
        *model,
        block_keys(block),
        num_warps=4 if block_size(group) * block <= 16 * 128 else 8,
        num_stages=2,
    )
    _merge_chosen[rows if spread else 0, kv_heads](*gate_and_out, batch.starts[-1:], *partials, splits, *model)
    return out


@inline
def _attend_listed(
    query: Block, cache: Block, listed: Block, most: Block, softmax_scale: Block, SIZE: tl.constexpr, KEYS: tl.constexpr
) -> tuple[Block, Block]:
    """The partial of a split: the tokens at `listed`, of which there are at most `most`."""
    QUERIES: tl.constexpr = query.shape[0]
    BLOCK: tl.constexpr = query.shape[1]
    keys, values, pages = cache
    i, whole = tl.arange(0, BLOCK)[None, :], tl.arange(0, _SPLIT)
    count = tl.sum((tl.load(listed + whole, whole < most, -1) >= 0).to(tl.int32))
    running_max, running_sum = no_statistics(QUERIES)
    weighted = tl.full((QUERIES, BLOCK), 0, tl.float32)
    for first in range(0, count, KEYS):
        present = first + tl.arange(0, KEYS) < count
        token = tl.load(listed + first + tl.arange(0, KEYS), present, 0)
        place = tl.load(pages + token // _PAGE, present, 0).to(tl.int64) * _PAGE + token % _PAGE
        offsets, inside = place[:, None] * SIZE + i, present[:, None] & (i < SIZE)
        scores = dot(query, tl.trans(tl.load(keys + offsets, inside, 0.0)), new_accumulator(QUERIES, KEYS))
        scores = tl.where(present[None, :], scores.to(tl.float32) * softmax_scale, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        running_max, running_sum = new_max, tl.fma(running_sum, rescale, row_sums(weights))
        weighted = dot(to_bf16(weights), tl.load(values + offsets, inside, 0.0), weighted * rescale[:, None])
    return (running_max, running_sum), weighted


@Kernel
def _attend_chosen(
    q: AlignedPointer,
    q_stride: tl.int64,
    gate: AlignedPointer,
    gate_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    keys: AlignedPointer,
    values: AlignedPointer,
    head_stride: tl.int64,
    starts: AnyPointer,
    positions: AnyPointer,
    sequences: tl.int32,
    pages: AnyPointer,
    pages_stride: tl.int64,
    chosen: AnyPointer,
    chosen_stride: tl.int64,
    width: tl.int32,
    statistics: AnyPointer,
    accumulators: AlignedPointer,
    softmax_scale: tl.float32,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    r, kv_head, part, parts = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if r >= tl.load(starts + sequences):
        return
    each, i = tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
    head, inside = kv_head * GROUP + each, (each < GROUP)[:, None] & (i < SIZE)
    column, table = head[:, None] * SIZE + i, pages + find_sequence(starts + 1, sequences, r)[0] * pages_stride
    query = tl.load(row(q, q_stride, r) + column, inside, 0.0)
    cache = row(keys, head_stride, kv_head), row(values, head_stride, kv_head), table
    merged, mixed = no_statistics(QUERIES), tl.full((QUERIES, BLOCK), 0, tl.float32)
    for first in range(part * _SPLIT, width, parts * _SPLIT):
        listed = chosen + r * chosen_stride + first
        latest, weighted = _attend_listed(query, cache, listed, width - first, softmax_scale, SIZE, KEYS)
        if parts > 1:
            merged, mixed = latest, weighted
        else:
            merged, rescales = merge_statistics(merged, latest)
            mixed = merge_values(mixed, weighted, rescales)
    if parts > 1:
        index = (r * parts + part) * HEADS + head
        tl.store(statistics + 2 * index, merged[0], each < GROUP)
        tl.store(statistics + 2 * index + 1, merged[1], each < GROUP)
        tl.store(accumulators + index[:, None] * SIZE + i, mixed, inside)
    else:
        finish(mixed, merged[1], row(gate, gate_stride, r) + column, row(out, out_stride, r) + column, inside, GATED)


@Kernel
def _merge_chosen(
    gate: AlignedPointer,
    gate_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    live: AnyPointer,
    statistics: AnyPointer,
    accumulators: AlignedPointer,
    splits: tl.int32,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    r, each, i = tl.program_id(0), tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
    if r >= tl.load(live):
        return
    head, inside = tl.program_id(1) * GROUP + each, (each < GROUP)[:, None] & (i < SIZE)
    merged, mixed = no_statistics(QUERIES), tl.full((QUERIES, BLOCK), 0, tl.float32)
    for split in range(splits):
        index = (r * splits + split) * HEADS + head
        merged, rescales = merge_statistics(merged, load_statistics(statistics + 2 * index, each < GROUP))
        mixed = merge_values(mixed, tl.load(accumulators + index[:, None] * SIZE + i, inside, 0.0), rescales)
    column = head[:, None] * SIZE + i
    finish(mixed, merged[1], row(gate, gate_stride, r) + column, row(out, out_stride, r) + column, inside, GATED)
