import itertools

import pytest
import torch

from samebits_row_kernels import (
    PAGE_TOKENS,
    PARTIAL_HEADER,
    PagedBatch,
    attend,
    attend_splits,
    merge_partials,
    split_starts,
    store_kv,
)
from tensors import ints, normal, same_bits

TOKENS = 790
PAGES = list(range(99, 0, -2))


def stored(heads, kv_heads, size):
    cache = torch.full((2, kv_heads, 100, PAGE_TOKENS * size), torch.nan, dtype=torch.bfloat16)
    batch = PagedBatch(ints([0, TOKENS]), ints([0]), ints([PAGES]))
    store_kv(*(normal(TOKENS, kv_heads, size, seed=seed) for seed in (1, 2)), cache, batch)
    return 2 * normal(TOKENS, heads, size), cache, batch


def nan_slots(count, q):
    return torch.full((count, q.shape[1], PARTIAL_HEADER + q.shape[2]), torch.nan)


def merged(partials, lists, q, gate=None):
    starts, out = itertools.accumulate(map(len, lists), initial=0), torch.full(q.shape, 7.0)
    merge_partials(partials, ints(list(starts)), ints([*itertools.chain(*lists)]), gate=gate, out=out)
    return out


def test_splits_begin_every_256_tokens():
    assert [split_starts(tokens) for tokens in (0, 1, 256, 257)] == [[0], [0, 256], [0, 256], [0, 256, 512]]


@pytest.mark.parametrize("skip_first", [False, True])
@pytest.mark.parametrize("shape", [(8, 2, 256), (9, 3, 64), (48, 1, 32), (1, 1, 512)])
def test_a_slot_for_each_split_gives_the_bits_of_attend(shape, skip_first):
    q, cache, batch = stored(*shape)
    gate = normal(*q.shape, seed=3)
    expected = attend(q, cache, batch, gate=gate, skip_first=skip_first)
    for first, end in [(0, 2), (250, 262), (511, 512), (512, 513), (600, 790)]:
        rows, splits = end - first, list(itertools.pairwise(split_starts(end)))[::-1]
        work = [[0, rows, first, *split, split[0] // 16, rows * index, 0] for index, split in enumerate(splits)]
        partials = nan_slots(rows * len(work), q)
        attend_splits(q[first:end], cache, ints(work), ints(PAGES), partials, most_rows=rows, skip_first=skip_first)
        lists = [[item[6] + r for item in work[::-1] if item[3] <= first + r] for r in range(rows)]
        assert same_bits(merged(partials, lists, q[first:end], gate[first:end]), expected[first:end]), first


@pytest.mark.parametrize("cuts", [[0, 790], [0, 256, 768, 1024], [0, 512, 790]])
def test_a_slot_that_is_continued_gives_the_bits_of_attend_for_any_heads(cuts):
    q, cache, batch = stored(8, 2, 64)
    expected, q = attend(q, cache, batch)[:, 6:], q[:, 6:]
    partials = nan_slots(TOKENS, q)
    for start, stop in itertools.pairwise(cuts):
        work = ints([[0, TOKENS, 0, start, stop, 0, 0, start]])
        attend_splits(q, cache[:, 1:], work, ints(PAGES[start // 16 :]), partials, most_rows=TOKENS)
    out = merged(partials, [[], *([r] for r in range(1, TOKENS))], q)
    assert same_bits(out[1:], expected[1:])
    assert out[0].eq(7).all()


@pytest.mark.parametrize(
    ("column", "value"), [(0, 789), (0, -1), (1, 150), (3, 16), (4, 260), (5, 40), (6, 199), (6, -1)]
)
def test_an_item_that_is_out_of_range_is_refused(column, value):
    q, cache, _ = stored(2, 1, 16)
    work = ints([[0, 2, 300, 0, 512, 0, 0, 0]])
    attend_splits(q, cache, work, ints(PAGES), nan_slots(200, q), most_rows=2)
    work[0, column] = value
    with pytest.raises(IndexError, match="attend_splits"):
        attend_splits(q, cache, work, ints(PAGES), nan_slots(200, q), most_rows=2)


def test_a_slot_that_is_out_of_range_is_refused():
    q = normal(1, 2, 16)
    with pytest.raises(IndexError, match="merge_partials"):
        merged(nan_slots(2, q), [[0, 2]], q)
