"""Attention in parts, as context-parallel ranks compute it, beside `attend`, whose bits it must give.

One GPU takes all splits here, so the ratio shows what the kernels cost, and nothing of the exchange between ranks.
"""

import itertools
from functools import partial

import torch
from beside_sdpa import paged
from device import copies_beyond_l2, ints, milliseconds, model_named, normal, size
from rows import check, compare

import samebits_row_kernels.triton as row
from samebits_row_kernels import PARTIAL_HEADER

_BATCHES = size([(1, 1, 131072), (32, 4, 16384), (1, 8192, 32768)], [(2, 1, 16), (1, 32, 32)])
"""Sequences, and the queries and keys of each."""
_DECODE_ROWS = 16


def attention_in_parts():
    model = model_named("9B")
    heads, kv_heads, width = model["num_attention_heads"], model["num_key_value_heads"], model["head_dim"]
    for count, queries, keys in _BATCHES:
        q, kv = normal(count * queries, heads, width), normal(2, count, keys, kv_heads, width)
        cache, batch = paged(kv, queries, table_tokens=keys)
        caches = [cache.clone() for _ in range(copies_beyond_l2(kv.nbytes))]
        result, expected = torch.empty_like(q), torch.empty_like(q)
        work, starts, slots = _tables(count, queries, keys)
        partials = q.new_empty((len(slots), heads, PARTIAL_HEADER + width), dtype=torch.float32)
        tables = work, batch.pages.flatten(), partials, starts, slots
        ours = milliseconds(*(partial(_in_parts, q, each, *tables, queries, result) for each in caches))
        theirs = milliseconds(*(partial(row.attend, q, each, batch, out=expected) for each in caches))
        name = f"Attention in parts: {count} x {queries} on {keys} keys"
        if result.equal(expected):
            yield compare(name, ours, "attend", theirs)
        else:
            yield check(name, False, f"{int((result != expected).sum())} of {q.numel()} results differ from attend's")


def _tables(count, queries, keys):
    """A decode has an item for each split, and a prefill one for all. No decode's rows lie in two splits."""
    spans = [*itertools.pairwise(row.split_starts(keys))] if queries <= _DECODE_ROWS else [(0, keys)]
    work = [
        [n * queries, queries, keys - queries, start, stop, (n * keys + start) // row.PAGE_TOKENS, item * queries, 0]
        for item, (n, (start, stop)) in enumerate(itertools.product(range(count), spans))
    ]
    slots = ints(range(len(work) * queries)).view(count, len(spans), queries).mT.flatten()
    return ints(work), ints(range(0, len(slots) + 1, len(spans))), slots


def _in_parts(q, cache, work, pages, partials, starts, slots, most_rows, out):
    row.attend_splits(q, cache, work, pages, partials, most_rows=most_rows)
    row.merge_partials(partials, starts, slots, out=out)
