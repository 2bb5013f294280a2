"""Paged attention beside the fastest back end of torch's SDPA, which gets contiguous keys and values."""

import warnings
from functools import partial

import torch
from beside import beside
from device import DEVICE, copies_beyond_l2, ints, milliseconds, model_named, normal, size
from torch.nn.attention import SDPBackend, sdpa_kernel

import samebits_row_kernels.triton as row

_BACKENDS = {
    "FlashAttention": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}
_BATCHES = size([(1, 1, 32768), (128, 1, 1024), (1, 8192, 8192)], [(2, 1, 16), (1, 16, 16)])
"""Sequences, and the queries and keys of each."""


def attention():
    model = model_named("9B")
    heads, kv_heads, width = model["num_attention_heads"], model["num_key_value_heads"], model["head_dim"]
    for count, queries, keys in _BATCHES:
        q, kv = normal(count, queries, heads, width), normal(2, count, keys, kv_heads, width)
        turns, result = range(copies_beyond_l2(kv.nbytes)), normal(count * queries, heads, width)
        cache, batch = paged(kv, queries, table_tokens=size(model["max_position_embeddings"], keys))
        ours = milliseconds(*(partial(row.attend, q.flatten(0, 1), cache.clone(), batch, out=result) for _ in turns))
        by_head = [kv.transpose(2, 3).clone(memory_format=torch.contiguous_format) for _ in turns]
        theirs, backend, expected = min(_peers(q, by_head), key=lambda peer: peer[0])
        name = f"Attention: {count} x {queries} on {keys} keys"
        yield beside(name, ours, f"SDPA ({backend})", theirs, result=result, expected=expected)


def paged(kv, queries, table_tokens):
    """Scattered pages, in a table as wide as the engine's."""
    _, count, keys, kv_heads, width = kv.shape
    pages = keys // row.PAGE_TOKENS
    table = torch.zeros(count, table_tokens // row.PAGE_TOKENS, dtype=torch.int32, device=DEVICE)
    table[:, :pages] = torch.randperm(count * pages, device=DEVICE).view(count, pages)
    cache = normal(2, kv_heads, count * pages, row.PAGE_TOKENS * width)
    row.store_kv(*kv.flatten(1, 2), cache, row.PagedBatch(ints(range(count + 1)) * keys, ints([0] * count), table))
    return cache, row.PagedBatch(ints(range(count + 1)) * queries, ints([keys - queries] * count), table)


def _peers(q, kv_copies):
    """(milliseconds, name, result) for each way in which SDPA can do the work."""
    count, queries, heads, width = q.shape
    forms = [(q.transpose(1, 2).contiguous(), {"is_causal": queries > 1, "enable_gqa": True})]
    if queries == 1:  # The heads that share a KV head can pass for the queries of one head.
        forms.append((q.view(count, kv_copies[0].shape[2], -1, width), {}))
    for name, backend in _BACKENDS.items():
        for query, options in forms:
            attend = partial(torch.nn.functional.scaled_dot_product_attention, query, **options)
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                try:
                    result = attend(*kv_copies[0]).reshape(count, heads, queries, width).transpose(1, 2).flatten(0, 1)
                    time = milliseconds(*(partial(attend, *kv) for kv in kv_copies))
                except RuntimeError as error:
                    print(f"{name} cannot attend with {options}: {error}")
                    continue
            yield time, name, result
