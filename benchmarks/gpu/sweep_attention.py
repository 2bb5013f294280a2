"""The sweep's cases for `attend`. One tile serves every batch with its number of rows, so a case runs several."""

import itertools
from functools import partial

import torch
from tile_case import REHEARSAL, Case, Work

from samebits_row_kernels._triton.attention import TILES, Tile
from samebits_row_kernels._triton.hardware import has_warpgroups
from samebits_row_kernels.triton import PAGE_TOKENS, PagedBatch, attend
from samebits_row_kernels.triton_primitives import cdiv

MODELS = [(16, 4, 256), (16, 2, 256)]  # Heads, KV heads and head size of Qwen3.5-9B and 35B-A3B.
CONTEXT_PAGES = 8 if REHEARSAL else 16384
POOL_PAGES = 8 if REHEARSAL else 65536


def batches(rows):
    """Each is a list of (position, rows), one for each sequence."""
    if REHEARSAL:
        return [[(70, 1), (0, 5)]]
    if rows <= 16:
        return [[(511, 1)], [(32767, 1)], [(4095, 1)] * rows]
    if rows <= 256:
        return [[(199, 1)] * rows, [(2047, 1)] * rows]
    if rows <= 2048:
        return [[(0, rows)], [(4095, 1)] * 64 + [(8192, rows - 64)]]
    return [[(0, rows)]]


def prepare(row_counts, heads, kv_heads, size, device):
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    cache, calls = normal(2, kv_heads, POOL_PAGES, PAGE_TOKENS * size), []
    for rows in row_counts:
        for sequences in batches(rows):
            starts = ints([0, *itertools.accumulate(count for _, count in sequences)])
            first_pages = ints([0, *itertools.accumulate(cdiv(sum(each), PAGE_TOKENS) for each in sequences[:-1])])
            pages = first_pages[:, None] + torch.arange(CONTEXT_PAGES, dtype=torch.int32, device=device)
            copies = [(pages + POOL_PAGES * copy // 4) % POOL_PAGES for copy in range(4)]
            paged = [PagedBatch(starts, ints([position for position, _ in sequences]), each) for each in copies]
            calls.append((paged, *normal(3, rows, heads, size)))
    return Work(
        lambda copy: [attend(q, cache, paged[copy], gate=gate, out=out) for paged, q, gate, out in calls],
        copies=4,
        reset=lambda: [out.zero_() for *_, out in calls],
    )


def cases(architecture):
    low = [Tile(16, 64, 4, 5), Tile(16, 256, 4, 5), Tile(16, 256, 4, 3, 2), Tile(32, 64, 4, 3, 2)]
    tall = [Tile(64, 64, 4, 3), Tile(128, 64, 8, 3), Tile(128, 128, 8, 3), Tile(128, 256, 8, 3)]
    if has_warpgroups(architecture):
        both = [Tile(64, 64, 4, 5), Tile(64, 128, 4, 5), Tile(64, 256, 4, 5)]
        low, tall = low + both, tall + both
    if REHEARSAL:
        yield Case(TILES, low[:1], partial(prepare, [8], 2, 1, 16))
        return
    for row_counts in ([8], [128], [2048, 8192], [32], [64], [256], [512], [1024]):  # From 2,048 on, one class.
        for model in MODELS:
            yield Case(TILES, low if row_counts[0] <= 256 else tall, partial(prepare, row_counts, *model))
