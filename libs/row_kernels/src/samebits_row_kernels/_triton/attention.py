"""Causal attention over pages, with one kernel and one tile for prefill and decode.

Keys are taken in blocks, and blocks in *spans*, both fixed by absolute position. Each span gives a *partial*: its
largest score, the sum of its weights, and its weighted values. Partials are merged in rising order. Queries and weights
are rounded to bfloat16, and a key that a query may not see has the weight 0 exactly.

In a large batch a program walks all spans and merges as it goes. In a small one each span has a program, and the second
kernel merges. Merging is the same operations on single values either way, and merging nothing changes nothing.
"""

import math

import torch
import triton.language as tl

from .._shared import PAGE_TOKENS
from .checks import aligned, output
from .language import (
    LOWEST,
    Block,
    Kernel,
    Pointer,
    Table,
    block_for,
    blocks,
    dot,
    inline,
    locate,
    packed_tiles,
    put,
    row,
    sigmoid,
    to_bf16,
)
from .pages import PagedBatch, paged_arguments, token_offsets

_SPAN = tl.constexpr(1024)
_QUERIES = tl.constexpr(64)  # Rows times the heads that share one head of keys.
_FINISHED = 2048
_MOST_PARTIALS = 1 << 16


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
    """Attend from q [rows, heads, size] to the tokens up to each row's own, which `store_kv` has written.

    `scale` defaults to 1 / sqrt(size). The result is multiplied by sigmoid(gate) if that is given. With
    `skip_first`, token 0 is seen by its own row alone.
    """
    queries = aligned("q", q, None, None, None)
    rows, heads, size = q.shape
    paged, kv_heads = paged_arguments(cache, None, size, batch), cache.shape[1]
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"{heads} query heads do not form equal groups on {kv_heads} heads of keys")
    out = output(out, q, rows, heads, size)
    ends = *(queries if gate is None else aligned("gate", gate, *q.shape)), *aligned("out", out, *q.shape)

    spans = blocks(batch.pages.shape[1] * PAGE_TOKENS, _SPAN.value)
    shares = spans if rows * heads * spans <= _MOST_PARTIALS else 1
    mixed = q.new_empty((rows, heads, shares, size), dtype=torch.float32)
    peaks, totals = (q.new_empty((rows, heads, shares), dtype=torch.float32) for _ in range(2))
    partials, block, group = (peaks, totals, mixed, shares), block_for(size), heads // kv_heads
    sharpness = (size**-0.5 if scale is None else scale) * math.log2(math.e)
    keys_together, finished = 32 if block > 128 else 64, _FINISHED // block

    _attend[packed_tiles(rows * group, len(batch), _QUERIES.value), kv_heads, shares](
        *queries, *paged, *partials, sharpness, heads, group, size, block, keys_together, skip_first, num_stages=2
    )
    _finish[packed_tiles(rows * heads, len(batch), finished)](
        *ends, batch.starts, batch.positions, len(batch), *partials, heads, size, block, gate is not None, finished
    )
    return out


@inline
def _merge(first: Block, second: Block) -> tuple[Block, Block, Block]:
    peak = tl.maximum(first[0], second[0])
    old, new = tl.exp2(first[0] - peak), tl.exp2(second[0] - peak)
    return peak, tl.fma(first[1], old, second[1] * new), tl.fma(first[2], old[:, None], second[2] * new[:, None])


@inline
def _load_partial(partials: Block, index: Block, present: Block, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> Block:
    """The empty partial where `present` is false."""
    peaks, totals, mixed = partials
    i = tl.arange(0, BLOCK)[None, :]
    values = tl.load(mixed + index[:, None] * SIZE + i, present[:, None] & (i < SIZE), 0.0)
    return tl.load(peaks + index, present, LOWEST), tl.load(totals + index, present, 0.0), values


@Kernel
def _attend(
    q: Pointer,
    q_stride: tl.int64,
    keys: Pointer,
    values: Pointer,
    head_stride: tl.int64,
    starts: Table,
    positions: Table,
    sequences: tl.int32,
    pages: Table,
    pages_stride: tl.int64,
    peaks: Table,
    totals: Table,
    mixed: Pointer,
    shares: tl.int32,
    sharpness: tl.float32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SKIP_FIRST: tl.constexpr,
) -> None:
    sequence, tile = locate(starts, sequences, GROUP, _QUERIES)
    kv_head, share = tl.program_id(1), tl.program_id(2)
    start, position = tl.load(starts + sequence), tl.load(positions + sequence)
    items = (tl.load(starts + sequence + 1) - start) * GROUP
    end = position + (tl.minimum(items, (tile + 1) * _QUERIES) + GROUP - 1) // GROUP
    if (tile * _QUERIES >= items) | (share * _SPAN >= end):
        return
    item, i = tile * _QUERIES + tl.arange(0, _QUERIES), tl.arange(0, BLOCK)[None, :]
    r, head, own = start + item // GROUP, kv_head * GROUP + item % GROUP, position + item // GROUP
    present, inside = item < items, (item < items)[:, None] & (i < SIZE)
    query = to_bf16(tl.load((row(q, q_stride, r) + head * SIZE)[:, None] + i, inside, 0.0))
    keys, values = row(keys, head_stride, kv_head), row(values, head_stride, kv_head)
    pages += sequence * pages_stride
    index = (r.to(tl.int64) * HEADS + head) * shares + share

    for span in range(share * _SPAN, end, shares * _SPAN):
        peak, total = tl.full((_QUERIES,), LOWEST, tl.float32), tl.full((_QUERIES,), 0, tl.float32)
        weighted = tl.full((_QUERIES, BLOCK), 0, tl.float32)
        for first in range(span, tl.minimum(span + _SPAN, end), KEYS):
            token = first + tl.arange(0, KEYS)
            offsets = token_offsets(pages, token, token < end, SIZE)[:, None] + i
            stored = (token < end)[:, None] & (i < SIZE)
            key = tl.trans(tl.load(keys + offsets, stored, 0.0))
            scores = dot(query, key, tl.full((_QUERIES, KEYS), 0, tl.float32)) * sharpness
            seen = token[None, :] <= own[:, None]
            if SKIP_FIRST:
                seen &= (token[None, :] > 0) | (own[:, None] == 0)
            scores = tl.where(seen, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, tl.fma(total, fading, tl.sum(weights, 1))
            weighted = dot(to_bf16(weights), tl.load(values + offsets, stored, 0.0), weighted * fading[:, None])

        earlier = _load_partial((peaks, totals, mixed), index, present & (span > share * _SPAN), SIZE, BLOCK)
        peak, total, weighted = _merge(earlier, (peak, total, weighted))
        tl.debug_barrier()  # A value may be read by one thread and written by another.
        tl.store(peaks + index, peak, present)
        tl.store(totals + index, total, present)
        tl.store(mixed + index[:, None] * SIZE + i, weighted, inside)
        tl.debug_barrier()


@Kernel
def _finish(
    gate: Pointer,
    gate_stride: tl.int64,
    out: Pointer,
    out_stride: tl.int64,
    starts: Table,
    positions: Table,
    sequences: tl.int32,
    peaks: Table,
    totals: Table,
    mixed: Pointer,
    shares: tl.int32,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    sequence, tile = locate(starts, sequences, HEADS, QUERIES)
    item, i = tile * QUERIES + tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
    r, head = tl.load(starts + sequence) + item // HEADS, item % HEADS
    present = r < tl.load(starts + sequence + 1)
    written = tl.where(present, tl.minimum((tl.load(positions + sequence) + item // HEADS) // _SPAN + 1, shares), 0)
    index = (r.to(tl.int64) * HEADS + head) * shares
    peak, total, weighted = _load_partial((peaks, totals, mixed), index, present, SIZE, BLOCK)
    for share in range(1, tl.max(written)):
        later = _load_partial((peaks, totals, mixed), index + share, share < written, SIZE, BLOCK)
        peak, total, weighted = _merge((peak, total, weighted), later)

    column, inside = head[:, None] * SIZE + i, present[:, None] & (i < SIZE)
    result = weighted / tl.where(present, total, 1.0)[:, None]
    if GATED:
        result *= sigmoid(tl.load(row(gate, gate_stride, r)[:, None] + column, inside, 0.0).to(tl.float32))
    put(row(out, out_stride, r)[:, None] + column, result, inside)
