"""Qwen4's sparse attention, with its indexer's choice, beside our own dense attention over the same cache."""

from functools import partial

from beside import beside
from beside_sdpa import paged
from device import copies_beyond_l2, milliseconds, normal, size

import samebits_row_kernels.triton as row
from samebits_row_kernels import reference

_HEADS, _KV_HEADS, _WIDTH, _BUDGET, _TABLE_TOKENS = size((16, 2, 256, 2048, 262144), (2, 1, 16, 8, 32))
"""The indexer's heads are as many and as wide as attention's."""
_POOL = 4
_BATCHES = size([(1, 1, 4096), (1, 1, 32768), (32, 1, 32768), (1, 2048, 32768)], [(2, 2, 16)])
"""Sequences, and the queries and keys of each."""


def sparse_attention():
    """The last row's result is compared with the float64 reference, on the tokens that it chose."""
    for count, queries, keys in _BATCHES:
        q, result, dense_result = normal(3, count * queries, _HEADS, _WIDTH)
        kv = normal(2, count, keys, _KV_HEADS, _WIDTH)
        cache, batch = paged(kv, queries, _TABLE_TOKENS)
        pooled = normal(cache.shape[2], row.PAGE_TOKENS // _POOL * _WIDTH)
        caches = [(cache.clone(), pooled.clone()) for _ in range(copies_beyond_l2(kv.nbytes))]
        ours = milliseconds(*(partial(_choose_and_attend, q, *each, batch, result) for each in caches))
        dense = milliseconds(*(partial(row.attend, q, each, batch, out=dense_result) for each, _ in caches))
        chosen = _choose_and_attend(q, cache, pooled, batch, result)
        expected = reference.attend_chosen(q[-1:], *kv[:, -1], chosen[-1:])
        name = f"Sparse attention: {count} x {queries} on {keys} keys"
        yield beside(name, ours, "dense attention", dense, result=result[-1:], expected=expected)


def _choose_and_attend(q, cache, pooled, batch, out):
    chosen = row.choose_tokens(q, pooled, batch, pool=_POOL, budget=_BUDGET)
    row.attend_chosen(q, cache, batch, chosen, out=out)
    return chosen
