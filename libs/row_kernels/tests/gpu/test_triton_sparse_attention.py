"""Sparse attention and its indexer."""

import attrs
import pytest
import torch

from triton_rig import DEVICE, INTERPRETED, ints, shapes  # isort: skip

import samebits_row_kernels.triton as kernels
from samebits_row_kernels._triton import indexer as triton_indexer
from samebits_row_kernels._triton import sparse_attention
from sparse_kernels import (
    Attention,
    Indexer,
    Shape,
    check_cuts_and_snapshots_of_the_indexer,
    check_indexer_against_float64,
    check_ties,
)
from tensors import error, same_bits

PUBLISHED = [Shape(heads=heads, size=256, pairs=32, budget=2048) for heads in (4, 16)]
INDEXERS = shapes([Shape(size=48), Shape(heads=16, pool=2, skip_first=True)], PUBLISHED)


@pytest.mark.parametrize("shape", INDEXERS)
def test_pooled_keys_and_choices_agree_with_float64(shape):
    check_indexer_against_float64(Indexer(kernels, DEVICE, shape.budget + 11, shape))


@pytest.mark.parametrize("shape", INDEXERS)
def test_cuts_batches_waves_and_dropped_drafts_change_no_choice(shape, monkeypatch):
    monkeypatch.setattr(triton_indexer, "_WAVE_BYTES", 7 * 4 * max(64, shape.budget // shape.pool))
    whole, cut = (Indexer(kernels, DEVICE, shape.budget + 11, shape) for _ in range(2))
    check_cuts_and_snapshots_of_the_indexer(whole, cut, [0, 1, 2, 14, shape.budget + 7])


@pytest.mark.parametrize("shape", shapes([Shape(heads=1, budget=600, skip_first=True)], PUBLISHED))
def test_the_earlier_pool_wins_a_tie(shape, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(triton_indexer, "_SCORES", 128)
    check_ties(Indexer(kernels, DEVICE, 1100 if INTERPRETED else 20_000, shape), rows=4)


@pytest.mark.parametrize("shape", shapes([(6, 2, 48, 259)], [(16, 2, 256, 515), (24, 2, 256, 515), (48, 1, 128, 300)]))
def test_attention_reads_no_other_token_and_has_the_same_bits_in_any_batch(shape, monkeypatch):
    attention = Attention(kernels, DEVICE, 700, *shape)
    spread = torch.cat([attention.attend((0, 319, 322)), attention.attend((1, 0, 2), (1, 0, 0), (0, 699, 700))[2:]])
    assert error(spread, attention.exact([319, 320, 321, 699])) < 3e-3
    monkeypatch.setattr(sparse_attention, "_MOST_SPREAD_ROWS", 0)
    assert same_bits(attention.attend((0, 319, 322), (0, 699, 700)), spread)


def test_padding_rows_and_empty_sequences_touch_nothing():
    indexer, attention = Indexer(kernels, DEVICE, 32, Shape()), Attention(kernels, DEVICE, 32, 2, 1, 16, 19)
    indexer.add((0, 0, 30))
    expected, before = indexer.choose((0, 28, 30)), indexer.states.clone()
    batch, q, k, angles = indexer.pack([(0, 28, 30), (0, 2, 5)], indexer.q, indexer.k, indexer.angles)
    padded, empty = (attrs.evolve(batch, starts=ints([0, live, live])) for live in (2, 0))
    states = indexer.states, ints([0, 0]), ints([1] * 5)
    kernels.pool_keys(k, angles, indexer.scale, 1e-6, indexer.pooled, empty, *states, pool=4)
    assert indexer.states.nan_to_num(7).equal(before.nan_to_num(7))

    chosen = torch.full((5, 19), 1 << 30, dtype=torch.int32, device=DEVICE)
    kernels.choose_tokens(q, indexer.pooled, padded, pool=4, budget=16, out=chosen)
    assert chosen[:2].equal(expected)
    assert (chosen[2:] == 1 << 30).all()
    out = torch.ones_like(attention.q[0, :5])
    kernels.attend_chosen(attention.q[0, :5], attention.cache, padded, chosen, out=out)
    assert (out[2:] == 1).all()
