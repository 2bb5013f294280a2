"""Causal paged attention, with one kernel and one tile shape for prefill and decode.

The KV sequence is cut into *splits* of 1,024 tokens, and those into blocks, at fixed absolute positions. Online softmax
over a split's blocks gives a *partial* result: its maximum score, the sum of its weights, and its weighted sum of
values. Partials are merged in ascending order. Queries and weights are rounded to bfloat16, and a masked key has
exactly the weight 0.

In a large batch one program goes through all splits and merges as it goes. In a small one each split has its own
program (split-KV), and `_merge_splits` merges them. Either way the merge is the same element-wise operations, and
merging an empty partial changes nothing, so the bits are the same.
"""

import math

import torch
import triton.language as tl

from .._shared import PAGE_TOKENS
from .checks import aligned, output
from .language import (
    LOWEST,
    AlignedPointer,
    AnyPointer,
    Block,
    Kernel,
    block_size,
    cdiv,
    dot,
    inline,
    locate_tile,
    max_tiles,
    row,
    sigmoid,
    store,
    to_bf16,
)
from .pages import PagedBatch, paged_arguments, token_offsets

_SPLIT_TOKENS = tl.constexpr(1024)
_BLOCK_QUERIES = tl.constexpr(64)  # Rows times the query heads that share one KV head.
_MERGE_TILE = 2048
_MAX_PARTIALS = 1 << 16


def attend(
    q: torch.Tensor,
    cache: torch.Tensor,
    batch: PagedBatch,
    *,
    scale: float | None = None,
    gate: torch.Tensor | None = None,
    skip_first: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention of q [rows, heads, size] over the KV cache. Call `store_kv` for these rows first.

    `scale` is the softmax scale, by default 1 / sqrt(size). The result is multiplied by sigmoid(gate) if `gate` is
    given. With `skip_first`, token 0 is masked for every query but its own.
    """
    queries = aligned("q", q, None, None, None)
    rows, heads, size = q.shape
    paged, kv_heads = paged_arguments(cache, None, size, batch), cache.shape[1]
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"{heads} query heads do not form equal groups on {kv_heads} KV heads")
    out = output(out, q, rows, heads, size)
    gate_and_out = *(queries if gate is None else aligned("gate", gate, *q.shape)), *aligned("out", out, *q.shape)

    splits = cdiv(batch.pages.shape[1] * PAGE_TOKENS, _SPLIT_TOKENS.value)
    parts = splits if rows * heads * splits <= _MAX_PARTIALS else 1
    accumulators = q.new_empty((rows, heads, parts, size), dtype=torch.float32)
    maxima, sums = (q.new_empty((rows, heads, parts), dtype=torch.float32) for _ in range(2))
    partials, block, group = (maxima, sums, accumulators, parts), block_size(size), heads // kv_heads
    softmax_scale = (size**-0.5 if scale is None else scale) * math.log2(math.e)
    block_keys, merge_queries = 32 if block > 128 else 64, _MERGE_TILE // block

    _attend[max_tiles(rows * group, len(batch), _BLOCK_QUERIES.value), kv_heads, parts](
        *queries, *paged, *partials, softmax_scale, heads, group, size, block, block_keys, skip_first, num_stages=2
    )
    sequences = batch.starts, batch.positions, len(batch)
    _merge_splits[max_tiles(rows * heads, len(batch), merge_queries)](
        *gate_and_out, *sequences, *partials, heads, size, block, gate is not None, merge_queries
    )
    return out


@inline
def _merge(first: Block, second: Block) -> tuple[Block, Block, Block]:
    new_max = tl.maximum(first[0], second[0])
    first_rescale, second_rescale = tl.exp2(first[0] - new_max), tl.exp2(second[0] - new_max)
    return (
        new_max,
        tl.fma(first[1], first_rescale, second[1] * second_rescale),
        tl.fma(first[2], first_rescale[:, None], second[2] * second_rescale[:, None]),
    )


@inline
def _load_partial(partials: Block, index: Block, present: Block, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> Block:
    """(maximum, sum, accumulator), or the empty partial where `present` is false."""
    maxima, sums, accumulators = partials
    i = tl.arange(0, BLOCK)[None, :]
    values = tl.load(accumulators + index[:, None] * SIZE + i, present[:, None] & (i < SIZE), 0.0)
    return tl.load(maxima + index, present, LOWEST), tl.load(sums + index, present, 0.0), values


@Kernel
def _attend(
    q: AlignedPointer,
    q_stride: tl.int64,
    keys: AlignedPointer,
    values: AlignedPointer,
    head_stride: tl.int64,
    starts: AnyPointer,
    positions: AnyPointer,
    sequences: tl.int32,
    pages: AnyPointer,
    pages_stride: tl.int64,
    maxima: AnyPointer,
    sums: AnyPointer,
    accumulators: AlignedPointer,
    parts: tl.int32,
    softmax_scale: tl.float32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    SKIP_FIRST: tl.constexpr,
) -> None:
    sequence, tile = locate_tile(starts, sequences, GROUP, _BLOCK_QUERIES)
    kv_head, part = tl.program_id(1), tl.program_id(2)
    start, position = tl.load(starts + sequence), tl.load(positions + sequence)
    items = (tl.load(starts + sequence + 1) - start) * GROUP
    end = position + (tl.minimum(items, (tile + 1) * _BLOCK_QUERIES) + GROUP - 1) // GROUP
    if (tile * _BLOCK_QUERIES >= items) | (part * _SPLIT_TOKENS >= end):
        return
    item, i = tile * _BLOCK_QUERIES + tl.arange(0, _BLOCK_QUERIES), tl.arange(0, BLOCK)[None, :]
    r, head, query_position = start + item // GROUP, kv_head * GROUP + item % GROUP, position + item // GROUP
    present, inside = item < items, (item < items)[:, None] & (i < SIZE)
    query = to_bf16(tl.load((row(q, q_stride, r) + head * SIZE)[:, None] + i, inside, 0.0))
    keys, values = row(keys, head_stride, kv_head), row(values, head_stride, kv_head)
    pages += sequence * pages_stride
    index = (r.to(tl.int64) * HEADS + head) * parts + part

    for split_start in range(part * _SPLIT_TOKENS, end, parts * _SPLIT_TOKENS):
        running_max = tl.full((_BLOCK_QUERIES,), LOWEST, tl.float32)
        running_sum = tl.full((_BLOCK_QUERIES,), 0, tl.float32)
        accumulator = tl.full((_BLOCK_QUERIES, BLOCK), 0, tl.float32)
        for first in range(split_start, tl.minimum(split_start + _SPLIT_TOKENS, end), BLOCK_KEYS):
            token = first + tl.arange(0, BLOCK_KEYS)
            offsets = token_offsets(pages, token, token < end, SIZE)[:, None] + i
            stored = (token < end)[:, None] & (i < SIZE)
            key = tl.trans(tl.load(keys + offsets, stored, 0.0))
            scores = dot(query, key, tl.full((_BLOCK_QUERIES, BLOCK_KEYS), 0, tl.float32)) * softmax_scale
            visible = token[None, :] <= query_position[:, None]
            if SKIP_FIRST:
                visible &= (token[None, :] > 0) | (query_position[:, None] == 0)
            scores = tl.where(visible, scores, float("-inf"))
            new_max = tl.maximum(running_max, tl.max(scores, 1))
            weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
            running_max, running_sum = new_max, tl.fma(running_sum, rescale, tl.sum(weights, 1))
            accumulator = dot(to_bf16(weights), tl.load(values + offsets, stored, 0.0), accumulator * rescale[:, None])

        earlier = _load_partial(
            (maxima, sums, accumulators), index, present & (split_start > part * _SPLIT_TOKENS), SIZE, BLOCK
        )
        running_max, running_sum, accumulator = _merge(earlier, (running_max, running_sum, accumulator))
        tl.debug_barrier()  # A value may be read by one thread and written by another.
        tl.store(maxima + index, running_max, present)
        tl.store(sums + index, running_sum, present)
        tl.store(accumulators + index[:, None] * SIZE + i, accumulator, inside)
        tl.debug_barrier()


@Kernel
def _merge_splits(
    gate: AlignedPointer,
    gate_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    starts: AnyPointer,
    positions: AnyPointer,
    sequences: tl.int32,
    maxima: AnyPointer,
    sums: AnyPointer,
    accumulators: AlignedPointer,
    parts: tl.int32,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    sequence, tile = locate_tile(starts, sequences, HEADS, QUERIES)
    item, i = tile * QUERIES + tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
    r, head = tl.load(starts + sequence) + item // HEADS, item % HEADS
    present = r < tl.load(starts + sequence + 1)
    written = tl.where(
        present, tl.minimum((tl.load(positions + sequence) + item // HEADS) // _SPLIT_TOKENS + 1, parts), 0
    )
    index = (r.to(tl.int64) * HEADS + head) * parts
    running_max, running_sum, accumulator = _load_partial((maxima, sums, accumulators), index, present, SIZE, BLOCK)
    for part in range(1, tl.max(written)):
        later = _load_partial((maxima, sums, accumulators), index + part, part < written, SIZE, BLOCK)
        running_max, running_sum, accumulator = _merge((running_max, running_sum, accumulator), later)

    column, inside = head[:, None] * SIZE + i, present[:, None] & (i < SIZE)
    result = accumulator / tl.where(present, running_sum, 1.0)[:, None]
    if GATED:
        result *= sigmoid(tl.load(row(gate, gate_stride, r)[:, None] + column, inside, 0.0).to(tl.float32))
    store(row(out, out_stride, r)[:, None] + column, result, inside)
