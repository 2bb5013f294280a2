import itertools

import pytest
import torch

from samebits_row_kernels import PAGE_TOKENS, PagedBatch, Team, attend, reference, store_kv
from tensors import error, ints, normal, same_bits

PAGES = 100


class Sequence:
    def __init__(self, tokens, heads, kv_heads, size, pages):
        self.q = 2 * normal(tokens, heads, size).bfloat16().float()
        self.k, self.v = (normal(tokens, kv_heads, size, seed=seed).bfloat16().float() for seed in (1, 2))
        self.pages = pages


def nan_cache(kv_heads, size):
    return torch.full((2, kv_heads, PAGES, PAGE_TOKENS * size), torch.nan, dtype=torch.bfloat16)


def step(cache, parts, team=None, gate=None):
    """Each part is (sequence, start, end)."""
    starts = itertools.accumulate((end - start for _, start, end in parts), initial=0)
    batch = PagedBatch(ints(list(starts)), ints([part[1] for part in parts]), ints([part[0].pages for part in parts]))
    q, k, v = (torch.cat([getattr(sequence, name)[start:end] for sequence, start, end in parts]) for name in "qkv")
    store_kv(k, v, cache, batch, on=team)
    return attend(q, cache, batch, gate=gate, on=team)


SHAPES = [(8, 2, 256), (9, 3, 64), (2, 2, 16), (24, 4, 80), (48, 1, 32), (1, 1, 512)]


@pytest.mark.parametrize("shape", SHAPES)
def test_agrees_with_float64(shape):
    sequence = Sequence(555, *shape, pages=list(range(99, 0, -2)))
    gate = normal(*sequence.q.shape, seed=3)
    got = step(nan_cache(*shape[1:]), [(sequence, 0, 555)], gate=gate)
    assert error(got, reference.attend(sequence.q, sequence.k, sequence.v, gate)) < 2e-3


@pytest.mark.parametrize("threads", [1, 5])  # With five threads, a short step uses split-KV.
@pytest.mark.parametrize("shape", SHAPES)
def test_chunking_batching_page_order_and_threads_change_no_bit(shape, threads):
    sequence, other = Sequence(790, *shape, pages=list(range(50))), Sequence(40, *shape, pages=list(range(50)))
    whole = step(nan_cache(*shape[1:]), [(sequence, 0, 790)])
    cache, sequence.pages = nan_cache(*shape[1:]), list(range(99, 49, -1))
    cuts = [0, 1, 2, 15, 16, 17, 100, 254, 255, 256, 257, 260, 510, 515, 516, 767, 768, 769, 789, 790]
    with Team(threads) as team:
        for turn, (start, end) in enumerate(itertools.pairwise(cuts)):
            before = [(other, turn // 2, turn // 2 + 1)] if turn % 2 else []
            got = step(cache, [*before, (sequence, start, end)], team)
            assert same_bits(got[len(before) :], whole[start:end]), (start, end)


def test_skip_first_hides_token_0_from_all_later_rows():
    sequence, cache = Sequence(300, 4, 2, 32, pages=list(range(20))), nan_cache(2, 32)
    batch = PagedBatch(ints([0, 300]), ints([0]), ints([sequence.pages]))
    plain = step(cache, [(sequence, 0, 300)])
    got = attend(sequence.q, cache, batch, skip_first=True)
    assert same_bits(got[0], plain[0])
    assert error(got[1:], reference.attend(sequence.q[1:], sequence.k[1:], sequence.v[1:])) < 2e-3


def test_scores_far_apart_do_not_overflow():
    sequence = Sequence(600, 2, 1, 32, pages=list(range(40)))
    sequence.q *= 64
    got = step(nan_cache(1, 32), [(sequence, 0, 600)])
    assert error(got, reference.attend(sequence.q, sequence.k, sequence.v)) < 2e-3


@pytest.mark.parametrize(
    ("starts", "position", "pages"),
    [([0, 2], 15, [0, PAGES]), ([0, 2], 15, [-1, 0]), ([0, 2], 31, [0, 1]), ([0, 2], -1, [0, 1]), ([0, 1], 0, [0, 1])],
)
def test_refuses_a_page_table_that_is_out_of_range(starts, position, pages):
    x, cache, batch = normal(2, 1, 16), nan_cache(1, 16), PagedBatch(ints(starts), ints([position]), ints([pages]))
    with pytest.raises(IndexError, match="store_kv"):
        store_kv(x, x, cache, batch)
    with pytest.raises(IndexError, match="attend"):
        attend(x, cache, batch)


def test_refuses_unsupported_head_counts_and_sizes():
    batch = PagedBatch(ints([0, 1]), ints([0]), ints([[0]]))
    with pytest.raises(ValueError, match="3 query heads"):
        attend(normal(1, 3, 16), nan_cache(2, 16), batch)
    with pytest.raises(ValueError, match="not 24"):
        attend(normal(1, 2, 24), nan_cache(2, 24), batch)
