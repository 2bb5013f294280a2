"""The paged KV cache: writing to it, and the page table of a packed batch.

A page holds 16 tokens of one KV head in the packed layout of `simd.gemm`, so attention multiplies pages without
repacking them. For keys a block's depth runs over dimensions and its columns are tokens; for values it is the reverse.
"""

import attrs
import torch

from .._shared import PAGE_TOKENS
from .runtime.checks import check
from .runtime.kernel import Argument, Kernel
from .runtime.thread_pool import Runner, submit
from .simd.elementary import round_to_bf16
from .simd.gemm import BLOCK_WORDS
from .simd.memory import Bf16Rows, FloatRows, Floats, IntRows, Ints, as_bf16, as_ints, load, row, store_bf16
from .simd.varlen import sequence_of
from .simd.vector import LANES, inline

MAX_HEAD_SIZE = 512


@attrs.frozen(eq=False)
class PagedBatch:
    """The page table of a packed batch of variable-length sequences. All three tensors are int32.

    Sequence s owns the rows starts[s]:starts[s + 1], the first of which is at positions[s]. Its token t is in the page
    pages[s, t // PAGE_TOKENS].
    """

    starts: torch.Tensor
    positions: torch.Tensor
    pages: torch.Tensor

    def __attrs_post_init__(self) -> None:
        check("positions", self.positions, None, dtype=torch.int32)
        check("starts", self.starts, len(self.positions) + 1, dtype=torch.int32)
        check("pages", self.pages, len(self.positions), None, dtype=torch.int32)


def batch_arguments(batch: PagedBatch) -> tuple[Argument, ...]:
    return batch.starts, batch.positions, batch.pages, *batch.pages.shape


def check_head_size(size: int) -> None:
    if not 0 < size <= MAX_HEAD_SIZE or size % LANES:
        raise ValueError(f"a head's size must be a multiple of {LANES} up to {MAX_HEAD_SIZE}, not {size}")


def check_cache(cache: torch.Tensor, size: int) -> None:
    check_head_size(size)
    check("cache", cache, 2, None, None, PAGE_TOKENS * size, dtype=torch.bfloat16)


def store_kv(k: torch.Tensor, v: torch.Tensor, cache: torch.Tensor, batch: PagedBatch, *, on: Runner = None) -> None:
    """Round k and v of [rows, heads, size] to bfloat16 and write them to their pages.

    `cache` is bfloat16 of [2, heads, pages, PAGE_TOKENS * size]. It needs no initialising: even NaN does no harm.
    """
    store_with(_store_kv, k, v, cache, batch, on)


def store_with(
    kernel: Kernel, k: torch.Tensor, v: torch.Tensor, cache: torch.Tensor, batch: PagedBatch, on: Runner
) -> None:
    """Launch a kernel with the parameters of `_store_kv`, whose tasks take PAGE_TOKENS rows each."""
    check("k", k, None, None, None)
    check("v", v, *k.shape)
    rows, heads, size = k.shape
    check_cache(cache, size)
    check("cache", cache, 2, heads, None, None, dtype=torch.bfloat16)
    paged = cache[0], cache[1], cache.shape[2], *batch_arguments(batch)
    submit(on, kernel.launch(-(-rows // PAGE_TOKENS), k, v, rows, heads, size, *paged))


@inline
def cache_place(
    r: int, num_pages: int, starts: Ints, positions: Ints, pages: IntRows, sequences: int, max_pages: int
) -> int:
    """Row r's page times PAGE_TOKENS, plus its token in that page. -1 if an index is out of range."""
    sequence = sequence_of(r, starts, sequences)
    if sequence < 0:
        return -1
    index, token = divmod(positions[sequence] + r - starts[sequence], PAGE_TOKENS)
    if not (0 <= index < max_pages and 0 <= row(pages, sequence)[index] < num_pages):
        return -1
    return int(row(pages, sequence)[index] * PAGE_TOKENS + token)


@Kernel
def _store_kv(
    task: int,
    scratch: Floats,
    k: FloatRows,
    v: FloatRows,
    rows: int,
    heads: int,
    size: int,
    keys: Bf16Rows,
    values: Bf16Rows,
    num_pages: int,
    starts: Ints,
    positions: Ints,
    pages: IntRows,
    sequences: int,
    max_pages: int,
) -> int:
    rounded, pairs = as_bf16(scratch), as_ints(scratch)
    for r in range(task * PAGE_TOKENS, min(rows, (task + 1) * PAGE_TOKENS)):
        place = cache_place(r, num_pages, starts, positions, pages, sequences, max_pages)
        if place < 0:
            return 1
        token = place % PAGE_TOKENS
        page = (place - token) * size
        for head in range(heads):
            for block in range(size // LANES):
                column = head * size + block * LANES
                store_bf16(rounded, round_to_bf16(load(row(k, r) + column)))
                key = as_ints(row(keys, head) + page) + block * BLOCK_WORDS + token
                for pair in range(LANES // 2):
                    key[pair * LANES] = pairs[pair]
                store_bf16(rounded, round_to_bf16(load(row(v, r) + column)))
                value = row(values, head) + page + 2 * (block * BLOCK_WORDS + token // 2 * LANES) + token % 2
                for i in range(LANES):
                    value[2 * i] = rounded[i]
    return 0
