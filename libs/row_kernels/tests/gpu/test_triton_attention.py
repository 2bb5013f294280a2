"""Paged attention. Caches start as NaN, so reading an unwritten token shows."""

import itertools

import pytest
import torch

from triton_rig import DEVICE, ints, nans, normal, on_gpu, rounded, shapes  # isort: skip

from samebits_row_kernels import reference
from samebits_row_kernels._triton import attention
from samebits_row_kernels.triton import PAGE_TOKENS, PagedBatch, attend, store_kv
from tensors import error, same_bits


class Sequences:
    """Random sequences in shuffled pages. A piece is (sequence, start, stop)."""

    def __init__(self, lengths, heads, kv_heads, size, spare_pages=0):
        self.q, self.k, self.v, self.gate = (
            [normal(length, count, size, seed=(part, n)) for n, length in enumerate(lengths)]
            for part, count in enumerate([heads, kv_heads, kv_heads, heads])
        )
        width = -(-max(lengths) // PAGE_TOKENS)
        order = torch.randperm(len(lengths) * width, generator=torch.Generator().manual_seed(0)) + spare_pages
        self.pages = order.view(-1, width).int().to(DEVICE)
        self.cache = nans(2, kv_heads, len(order) + spare_pages, PAGE_TOKENS * size, dtype=torch.bfloat16)

    def pack(self, pieces, *parts):
        starts = [0, *itertools.accumulate(stop - start for _, start, stop in pieces)]
        batch = PagedBatch(ints(starts), ints([each[1] for each in pieces]), self.pages[[each[0] for each in pieces]])
        return batch, *(torch.cat([part[n][start:stop] for n, start, stop in pieces]) for part in parts)

    def store(self, *pieces):
        batch, k, v = self.pack(pieces, self.k, self.v)
        store_kv(k, v, self.cache, batch)

    def attend(self, *pieces, **options):
        batch, q, gate = self.pack(pieces, self.q, self.gate)
        return attend(q, self.cache, batch, gate=gate, **options)

    def exact(self, n, start, stop, first=0):
        k, v = (rounded(part[n][first:stop]) for part in (self.k, self.v))
        return reference.attend(rounded(self.q[n][start:stop]), k, v, self.gate[n][start:stop])


@pytest.mark.parametrize("shape", shapes([(6, 2, 48), (2, 2, 256)], [(8, 2, 256), (24, 4, 256), (9, 3, 64)]))
def test_decode_and_chunked_prefill_have_the_bits_of_a_whole_prefill(shape):
    whole, cut = (Sequences([70, 9], *shape) for _ in range(2))
    whole.store((0, 0, 70))
    expected = whole.attend((0, 0, 70))
    assert error(expected, whole.exact(0, 0, 70)) < 3e-3
    for n, (start, stop) in enumerate(itertools.pairwise([0, 1, 31, 64, 65, 70])):
        pieces = (1, n, n + 1), (1, 0, 0), (0, start, stop)
        cut.store(*pieces)
        assert same_bits(cut.attend(*pieces)[1:], expected[start:stop])


@pytest.mark.parametrize("shape", shapes([(2, 1, 16)], [(16, 4, 256)]))
def test_split_kv_has_the_bits_of_a_single_pass(monkeypatch, shape):
    sequences = Sequences([2052, 3], *shape)
    sequences.store((0, 0, 2052), (1, 0, 3))
    pieces = (1, 0, 3), (0, 2044, 2052)
    split_kv = sequences.attend(*pieces)
    assert error(split_kv[3:], sequences.exact(0, 2044, 2052)) < 3e-3
    assert same_bits(sequences.attend((0, 2047, 2048)), split_kv[6:7])
    monkeypatch.setattr(attention, "_MAX_PARTIALS", 0)
    assert same_bits(sequences.attend(*pieces), split_kv)


def test_more_sequences_than_locate_tile_searches_in_one_block():
    sequences = Sequences([3], 1, 1, 16)
    pieces = [(0, 0, 0)] * 129 + [(0, 0, 3)]
    sequences.store(*pieces)
    assert error(sequences.attend(*pieces), sequences.exact(0, 0, 3)) < 3e-3


def test_rows_past_the_last_sequence_are_left_alone():
    sequences = Sequences([8], 2, 1, 16)
    batch, out = PagedBatch(ints([0, 5]), ints([0]), sequences.pages), nans(8, 2, 16)
    store_kv(sequences.k[0], sequences.v[0], sequences.cache, batch)
    attend(sequences.q[0], sequences.cache, batch, out=out)
    assert sequences.cache.isfinite().sum() == 2 * 5 * 16
    assert out.isfinite().all(2).all(1).tolist() == [True] * 5 + [False] * 3


def test_the_first_token_can_be_skipped():
    sequences = Sequences([6], 2, 1, 16)
    sequences.store((0, 0, 6))
    exact = torch.cat([sequences.exact(0, 0, 1), sequences.exact(0, 1, 6, first=1)])
    assert error(sequences.attend((0, 0, 6), skip_first=True), exact) < 3e-3


@on_gpu
def test_pages_past_32_bit_offsets():
    near, far = Sequences([40], 4, 1, 256), Sequences([40], 4, 1, 256, spare_pages=2**31 // (PAGE_TOKENS * 256))
    near.store((0, 0, 40))
    far.store((0, 0, 40))
    assert same_bits(far.attend((0, 0, 40)), near.attend((0, 0, 40)))


@pytest.mark.parametrize(("shape", "message"), [((3, 2, 16), "equal groups"), ((1, 1, 272), "up to 256, not 272")])
def test_refuses_unsupported_head_counts_and_sizes(shape, message):
    with pytest.raises(ValueError, match=message):
        Sequences([1], *shape).attend((0, 0, 1))
