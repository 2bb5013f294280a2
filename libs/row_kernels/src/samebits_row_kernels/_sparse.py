"""What the CPU's and Triton's kernels for sparse attention share: its rules, and the checks of its settings.

Tokens form *pools* of `pool` consecutive ones, from position 0 or, with `skip_first`, from position 1. A full pool has
one key, which is kept in the page of its last token, and so depends on no later page. Its *slot* is that token's
position // pool. A skipped position 0 zeroes slot 0, so that a full page holds nothing of its last user. The pool that
is not full yet is *open*.

A row sees the pools that are full at its own position. It chooses those with the highest scores, the earlier first
among equals, and then the tokens of the open pool.
"""

from ._shared import PAGE_TOKENS

MAX_SPARSE_HEAD = 256
MAX_INDEXER_HEADS = 64


def check_sparse_head(size: int) -> None:
    if not 0 < size <= MAX_SPARSE_HEAD or size % 16:
        raise ValueError(f"a head's size must be a multiple of 16 up to {MAX_SPARSE_HEAD}, not {size}")


def pooled_page(size: int, pool: int) -> int:
    """The values in a page of pooled keys."""
    check_sparse_head(size)
    if pool < 1 or PAGE_TOKENS % pool:
        raise ValueError(f"pool must divide the {PAGE_TOKENS} tokens of a page, but is {pool}")
    return PAGE_TOKENS // pool * size


def most_chosen(heads: int, pool: int, budget: int) -> int:
    """The width of the result of `choose_tokens`."""
    if not 0 < heads <= MAX_INDEXER_HEADS:
        raise ValueError(f"an indexer has 1 to {MAX_INDEXER_HEADS} heads, not {heads}")
    if budget < pool or budget % pool:
        raise ValueError(f"budget must be a positive multiple of the pool's {pool} tokens, not {budget}")
    return budget + pool - 1


def check_open_pools(copies: int, pairs: int, size: int) -> None:
    if not copies:
        raise ValueError("states must hold at least one copy of each open pool")
    if 2 * pairs > size:
        raise ValueError(f"{pairs} rotary pairs do not fit a head of {size}")
