import itertools

import pytest
import torch

import samebits_row_kernels as kernels
from samebits_row_kernels import PagedBatch, Team, attend, store_kv
from samebits_row_kernels._cpu import indexer as cpu_indexer
from sparse_kernels import (
    Attention,
    Indexer,
    Shape,
    check_cuts_and_snapshots_of_the_indexer,
    check_indexer_against_float64,
    check_ties,
)
from tensors import error, ints, same_bits

INDEXERS = [
    Shape(heads=16, size=256, pairs=32, budget=64),
    Shape(skip_first=True),
    Shape(heads=1, size=16, pairs=8, pool=1, budget=5, skip_first=True),
    Shape(heads=64, size=48, pool=16, budget=32),
    Shape(heads=5, pool=2, budget=1024),
]
ATTENTIONS = [(16, 2, 256, 515), (6, 2, 48, 19), (26, 2, 16, 257), (48, 1, 32, 256)]


@pytest.fixture(scope="module")
def team():
    with Team(3) as team:
        yield team


@pytest.mark.parametrize("shape", INDEXERS)
def test_pooled_keys_and_choices_agree_with_float64(shape):
    check_indexer_against_float64(Indexer(kernels, "cpu", 602, shape))


@pytest.mark.parametrize("shape", INDEXERS)
def test_cuts_batches_threads_waves_and_dropped_drafts_change_no_choice(shape, team, monkeypatch):
    monkeypatch.setattr(cpu_indexer, "_WAVE_SCORES", 5000)
    whole, cut = Indexer(kernels, "cpu", 602, shape), Indexer(kernels, "cpu", 602, shape, on=team)
    check_cuts_and_snapshots_of_the_indexer(whole, cut, [0, 1, 2, 7, 16, 17, 19, 20, 21, 255, 256, 257, 599, 600, 601])


@pytest.mark.parametrize("shape", [*INDEXERS[:4], Shape(heads=1, budget=2048)])
def test_the_earlier_pool_wins_a_tie(shape):
    check_ties(Indexer(kernels, "cpu", 3001, shape), rows=40)


def test_scores_that_are_not_finite_still_give_a_valid_choice():
    indexer = Indexer(kernels, "cpu", 64, Shape(budget=12))
    keys = torch.zeros(16, 32)
    keys[:, 0] = torch.tensor([torch.nan, 1, -torch.inf, torch.inf, *[torch.nan] * 11, torch.inf])
    indexer.plant(keys)
    indexer.q.fill_(1)
    assert indexer.choose((0, 63, 64))[0, :12:4].tolist() == [4, 12, 60]


@pytest.mark.parametrize("shape", ATTENTIONS)
def test_attention_agrees_with_float64_and_reads_no_other_token(shape):
    attention, rows = Attention(kernels, "cpu", 700, *shape), slice(0, 700, 13)
    got = attention.attend((0, 0, 700))
    assert got.isfinite().all()
    assert error(got[rows], attention.exact(rows)) < 2e-3


@pytest.mark.parametrize("shape", ATTENTIONS)
def test_cuts_batches_and_threads_change_no_bit_of_attention(shape, team):
    attention = Attention(kernels, "cpu", 700, *shape)
    whole, attention.on = attention.attend((0, 0, 700)), {"on": team}  # With three threads, a short step is split.
    for turn, (start, stop) in enumerate(itertools.pairwise([0, 1, 2, 17, 319, 320, 321, 323, 640, 641, 699, 700])):
        assert same_bits(attention.attend((1, turn, turn + 1), (0, start, stop))[1:], whole[start:stop]), (start, stop)


def test_attention_has_the_bits_of_dense_attention_over_the_chosen_tokens():
    attention = Attention(kernels, "cpu", 700, *ATTENTIONS[0])
    own, cache = attention.chosen[0, -1].long(), torch.zeros_like(attention.cache)
    batch, (count,) = attention.pack([(0, 0, len(own))])[0], own.shape
    store_kv(attention.k[0, own], attention.v[0, own], cache, batch)
    dense = attend(attention.q[0, -1:], cache, *attention.pack([(0, count - 1, count)]), gate=attention.gate[0, -1:])
    assert same_bits(attention.attend((0, 699, 700)), dense)


@pytest.mark.parametrize("listed", [[-1, -1, -1], [0, 4, -1], [0, -1, 2], [-2, 0, 2]])
def test_refuses_a_list_that_is_empty_has_a_gap_or_runs_ahead(listed):
    attention = Attention(kernels, "cpu", 8, 2, 1, 16, 3)
    attention.chosen = ints(listed).expand(2, 8, -1)
    with pytest.raises(IndexError, match="attend_chosen"):
        attention.attend((0, 3, 4))


@pytest.mark.parametrize("page", [-1, 6])
def test_refuses_a_page_that_is_out_of_range(page):
    attention, indexer = Attention(kernels, "cpu", 48, 2, 1, 16, 48), Indexer(kernels, "cpu", 48, Shape())
    attention.pages[0, 1] = indexer.pages[0, 1] = page
    for name, call in ("attend_chosen", attention.attend), ("pool_keys", indexer.add), ("score_pools", indexer.choose):
        with pytest.raises(IndexError, match=name):
            call((0, 30, 40))


def test_refuses_a_snapshot_slot_that_is_out_of_range():
    with pytest.raises(IndexError, match="pool_keys"):
        Indexer(kernels, "cpu", 8, Shape()).add((0, 0, 8), snapshots=[(2, 8)])


@pytest.mark.parametrize(
    ("heads", "size", "pool", "budget", "cause"),
    [(1, 16, 3, 6, "pool must divide"), (1, 16, 4, 6, "budget"), (65, 16, 4, 8, "65"), (1, 272, 4, 8, "272")],
)
def test_refuses_settings_past_the_limits(heads, size, pool, budget, cause):
    batch, pooled = PagedBatch(ints([0, 1]), ints([0]), ints([[0]])), torch.zeros(1, 4 * size, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=cause):
        kernels.choose_tokens(torch.zeros(1, heads, size), pooled, batch, pool=pool, budget=budget)
