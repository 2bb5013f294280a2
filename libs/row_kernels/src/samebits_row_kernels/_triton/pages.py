"""The paged KV cache: writing to it, and the page table of a packed batch.

A page holds one KV head's tokens one after another, a layout that FlashInfer can read as well.
"""

import attrs
import torch
import triton.language as tl

from .._shared import PAGE_TOKENS
from .checks import BF16, INT32, aligned, check, check_shape
from .language import AlignedPointer, AnyPointer, Block, Kernel, block_size, inline, locate_tile, max_tiles, row, store

MAX_HEAD_SIZE = 256
_PAGE = tl.constexpr(PAGE_TOKENS)
_TILE = 2048


@attrs.frozen(eq=False)
class PagedBatch:
    """The page table of a packed batch of variable-length sequences. All three tensors are int32.

    Sequence s owns the rows starts[s]:starts[s + 1], the first of which is at positions[s]. Its token t is in the page
    pages[s, t // PAGE_TOKENS]. starts[0] is 0, a sequence may be empty, and rows past the last one are ignored.
    """

    starts: torch.Tensor
    positions: torch.Tensor
    pages: torch.Tensor

    def __attrs_post_init__(self) -> None:
        check("positions", self.positions, None, dtypes=INT32)
        check("starts", self.starts, len(self) + 1, dtypes=INT32)
        check("pages", self.pages, len(self), None, dtypes=INT32)

    def __len__(self) -> int:
        return self.positions.shape[0]


def cache_arguments(cache: torch.Tensor, heads: int | None, size: int) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The keys, the values, and their stride between heads. Only the pages of one head need be contiguous."""
    if not 0 < size <= MAX_HEAD_SIZE or size % 16:
        raise ValueError(f"a head's size must be a multiple of 16 up to {MAX_HEAD_SIZE}, not {size}")
    check_shape("cache", cache, 2, heads, None, PAGE_TOKENS * size)
    keys, values = cache.unbind()
    _, stride = aligned("cache", keys, *keys.shape, dtypes=BF16)
    aligned("cache", values, *keys.shape)
    return keys, values, stride


def paged_arguments(cache: torch.Tensor, heads: int | None, size: int, batch: PagedBatch) -> tuple[object, ...]:
    tables = batch.starts, batch.positions, len(batch), batch.pages, batch.pages.stride(0)
    return *cache_arguments(cache, heads, size), *tables


def store_kv(k: torch.Tensor, v: torch.Tensor, cache: torch.Tensor, batch: PagedBatch) -> None:
    """Round k and v of [rows, heads, size] to bfloat16 and write them to their pages.

    `cache` is bfloat16 of [2, heads, pages, PAGE_TOKENS * size]. It needs no initialising: even NaN does no harm.
    """
    sources = *aligned("k", k, None, None, None), *aligned("v", v, *k.shape)
    rows, heads, size = k.shape
    paged, block = paged_arguments(cache, heads, size, batch), block_size(size)
    tile_heads = _TILE // block
    programs = max_tiles(rows * heads, len(batch), tile_heads) if len(batch) else 0
    _store_kv[programs](*sources, *paged, heads, size, tile_heads, block)


@inline
def block_offsets(pages: Block, first: Block, present: Block, SIZE: tl.constexpr) -> Block:
    """Within one KV head of the cache, the 64-bit offsets of a sequence's tokens from `first`, which starts a page."""
    i = tl.arange(0, present.shape[0])
    return tl.load(pages + first // _PAGE + i // _PAGE, present, 0).to(tl.int64) * (_PAGE * SIZE) + i % _PAGE * SIZE


@Kernel
def _store_kv(
    k: AlignedPointer,
    k_stride: tl.int64,
    v: AlignedPointer,
    v_stride: tl.int64,
    keys: AlignedPointer,
    values: AlignedPointer,
    head_stride: tl.int64,
    starts: AnyPointer,
    positions: AnyPointer,
    sequences: tl.int32,
    pages: AnyPointer,
    pages_stride: tl.int64,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, tile = locate_tile(starts, sequences, HEADS, TILE_HEADS)
    item, i = tile * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    r, head = tl.load(starts + sequence) + item // HEADS, item % HEADS
    present = r < tl.load(starts + sequence + 1)
    token, inside = tl.load(positions + sequence) + item // HEADS, present & (i < SIZE)
    page = tl.load(pages + sequence * pages_stride + token // _PAGE, present, 0).to(tl.int64)
    offsets = (page * _PAGE + token % _PAGE) * SIZE + i
    store(row(keys, head_stride, head) + offsets, tl.load(row(k, k_stride, r) + head * SIZE + i, inside), inside)
    store(row(values, head_stride, head) + offsets, tl.load(row(v, v_stride, r) + head * SIZE + i, inside), inside)
