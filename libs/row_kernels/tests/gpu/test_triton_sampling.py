import functools
import math

import pytest
import torch

from triton_rig import DEVICE, INTERPRETED, ints, nans, normal, shapes  # isort: skip

from rewritten_logits import REWRITES, check_extreme_rewrites, check_rewritten_rows
from samebits_row_kernels import reference
from samebits_row_kernels.triton import Sampler, log_softmax, pack_sampler, sample, sample_and_score, top_tokens
from tensors import error, same_bits

WIDTHS = shapes([301, 4500], [248320])
WIDE = WIDTHS[-1]
GREEDY = Sampler(temperature=0)


def task(sampler=GREEDY, *, counter=0, target=-1, results=1, processed=0):
    return [*pack_sampler(sampler), counter, target, results, processed]


def run(logits, tasks, **options):
    """Tokens and log-probabilities, each [rows, results]. NaN is where nothing was written."""
    out = nans(max(each[8] for each in tasks), 2, len(tasks), dtype=torch.float64)
    sample_and_score(logits, ints(tasks), out, **options)
    return out[:, 0].T, out[:, 1].T.float()


@pytest.mark.parametrize("width", WIDTHS)
def test_log_softmax(width):
    logits = normal(3, width) * 20
    logits[2, : width // 2] = -torch.inf
    whole, expected = log_softmax(logits), logits.double().log_softmax(1)
    assert whole.isinf().equal(expected.isinf())
    assert error(whole.nan_to_num(neginf=0), expected.nan_to_num(neginf=0)) < 1e-6
    assert same_bits(log_softmax(logits[1:2]), whole[1:2])
    unaligned = nans(3, width + 3)[:, 1:-2].copy_(logits)
    assert same_bits(log_softmax(unaligned, out=unaligned), whole)
    logits[0, -1], logits[1, 5], logits[2] = torch.nan, torch.inf, -torch.inf
    assert log_softmax(logits).isnan().all()


def test_many_small_probabilities_add_up():
    logits = torch.full((1, WIDE), -17.0, device=DEVICE)
    logits[0, 0] = 0
    assert log_softmax(logits)[0, 0].item() == pytest.approx(-math.log1p((WIDE - 1) * math.exp(-17)), abs=3e-7)


@pytest.mark.parametrize("width", WIDTHS)
def test_the_lower_token_comes_first_in_a_tie(width):
    scores = normal(3, width).mul(2).round().clamp(max=4)
    scores[1] -= 9
    scores[2] = scores[2].sign() * 0  # 0 and -0.
    expected = scores.cpu().add(0).sort(descending=True, stable=True).indices
    assert top_tokens(scores, 12).tolist() == expected[:, :12].tolist()
    assert sample(scores, [GREEDY] * 3).tolist() == expected[:, 0].tolist()


def test_every_token_can_be_ranked():
    scores = normal(1, 131).round()
    scores[0, 100:130] = -torch.inf
    assert top_tokens(scores, 131).tolist() == scores.cpu().add(0).sort(descending=True, stable=True).indices.tolist()


@pytest.mark.parametrize("sampler", [Sampler(), GREEDY, Sampler(top_k=2, top_p=0.5), Sampler(temperature=math.inf)])
def test_rows_that_are_not_finite(sampler):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[-inf] * 3, [nan] * 3, [0, inf, 0], [-inf, -1e30, -inf], [nan, -inf, 2]], device=DEVICE)
    assert sample(logits, [sampler] * 5).tolist() == [-1, -1, -1, 1, 2]
    assert top_tokens(logits, 3).tolist() == [[0, 1, 2], [0, 1, 2], [1, 0, 2], [1, 0, 2], [2, 0, 1]]


@pytest.mark.parametrize("noise", ["position", "counter"])
def test_samples_follow_the_distribution(noise):
    logits, count = normal(6), 150 if INTERPRETED else 20_000
    if noise == "position":
        drawn = sample(logits.expand(count, -1), [Sampler(temperature=1.5, position=n) for n in range(count)])
    else:
        tasks = [task(Sampler(temperature=1.5), counter=n) for n in range(count)]
        drawn = run(logits.expand(count, -1), tasks, truncate=False)[0][:, 0].int()
    expected = reference.probabilities(logits, 1.5) * count
    chi_squared = ((drawn.bincount(minlength=6) - expected) ** 2 / expected).sum()
    assert chi_squared < 20.5  # Exceeded by one fair sample in 1,000.


def test_a_seed_samples_the_same_tokens_as_on_the_cpu():
    pytest.importorskip("numba")
    from samebits_row_kernels import sample as sample_on_cpu

    filters = [{}, {"top_k": 500}, {"top_p": 0.6}, {"min_p": 0.2}, {"temperature": 0.7, "top_k": 20, "top_p": 0.8}]
    samplers = [Sampler(seed=n, stream=2, position=77, **each) for n, each in enumerate(filters * 2)]
    logits = normal(len(samplers), WIDE)
    assert sample(logits, samplers).tolist() == sample_on_cpu(logits.cpu(), samplers).tolist()


@functools.cache
def luckiest(seed):
    """The token with the least noise. If it is kept, it beats tokens that weigh a little more."""
    return sample(torch.zeros(1, WIDE, device=DEVICE), [Sampler(seed=seed)]).item()


def with_token_at(rank, token, descending):
    """These logits in a random order, but with the one of a given rank at a given token."""
    order = torch.randperm(WIDE, generator=torch.Generator().manual_seed(rank))
    other = (order == rank).nonzero().item()
    order[other], order[token] = order[token].item(), rank
    return descending[order].to(DEVICE)


@pytest.mark.parametrize("rank", [1, 19, 700, WIDE - 2])
@pytest.mark.parametrize("filter_", ["top_k", "top_p", "min_p", "both"])
def test_a_filter_cuts_between_two_nearly_equal_tokens(filter_, rank):
    """The distribution is so flat that neighbours differ only in the last digit of the radix select."""
    descending, token = torch.arange(WIDE) * -(2.0**-21), luckiest(1)
    logits, weights = with_token_at(rank, token, descending), descending.double().exp()
    if filter_ == "top_k":
        settings = [{"top_k": rank + 1}, {"top_k": rank}]
    elif filter_ == "min_p":
        settings = [{"min_p": weights[n : n + 2].mean().item()} for n in (rank, rank - 1)]
    else:
        top_k = rank + 2 if filter_ == "both" else 0
        mass = weights.cumsum(0) / weights[: top_k or None].sum()
        settings = [{"top_k": top_k, "top_p": (mass[n] - mass[0] / 2).item()} for n in (rank, rank - 1)]
    kept, dropped = sample(logits.expand(2, -1), [Sampler(seed=1, **each) for each in settings]).tolist()
    assert kept == token
    assert logits[dropped] > logits[token]


@pytest.mark.parametrize("filters", [{"top_k": 2}, {"top_p": 1e-3}, {"top_p": 0.0}, {"min_p": 1.0}], ids=str)
def test_tokens_that_tie_at_the_threshold_are_all_kept(filters):
    token, logits = luckiest(1), torch.zeros(2, WIDE, device=DEVICE)
    logits[1, token] = -(2.0**-20)
    tied, below = sample(logits, [Sampler(seed=1, **filters)] * 2).tolist()
    assert tied == token != below


def test_top_p_counts_a_tail_of_negligible_tokens():
    """Without the tail's 4% of the mass, the first token would reach top_p alone."""
    token = luckiest(1)
    logits = torch.full((WIDE,), math.log(0.08 / WIDE), device=DEVICE)
    logits[token - 1], logits[token] = 0, -0.01
    drawn = sample(logits.expand(2, -1), [Sampler(seed=1, top_p=top_p) for top_p in (0.49, 0.48)])
    assert drawn.tolist() == [token, token - 1]


@pytest.mark.parametrize(
    "filters",
    [{"top_k": 3}, {"top_p": 0.3}, {"top_p": 0.0}, {"min_p": 0.6}, {"top_k": 9, "top_p": 0.5}],
    ids=str,
)
def test_a_filter_equals_masking_the_tokens_that_it_drops(filters):
    logits = normal(2100).mul(4).round() / 3
    kept = logits.where(reference.probabilities(logits, **filters) > 0, -torch.inf)
    free = [Sampler(seed=seed) for seed in range(5)]
    drawn = sample(logits.expand(5, -1), [Sampler(seed=seed, **filters) for seed in range(5)])
    assert not drawn.equal(sample(logits.expand(5, -1), free))
    assert drawn.equal(sample(kept.expand(5, -1), free))


def test_top_k_may_exceed_the_tokens_that_are_allowed():
    logits = torch.full((2, WIDE), -torch.inf, device=DEVICE)
    logits[:, 7], logits[:, luckiest(1)] = 1, 0
    assert sample(logits, [Sampler(seed=1, top_k=k) for k in (5, 3000)]).tolist() == [luckiest(1)] * 2


def test_a_mixed_batch_has_the_bits_of_its_rows_and_of_log_softmax():
    logits, processed = normal(6, WIDE) * 3, nans(6, WIDE)
    processed[3], processed[4] = normal(WIDE, seed=1), -torch.inf
    sampler = Sampler(seed=3, temperature=0.7, top_k=20, top_p=0.8)
    tasks = [
        task(sampler, results=4),
        task(target=WIDE - 1, results=2),
        task(results=1),
        task(sampler, results=4, processed=1),
        task(sampler, processed=1),
        task(results=0),
    ]
    tokens, logprobs = run(logits, tasks, processed=processed)
    sampled = sample(torch.stack([logits[0], processed[3]]), [sampler] * 2).tolist()
    assert tokens[:5, 0].tolist() == [sampled[0], WIDE - 1, logits[2].argmax(), sampled[1], -1]
    whole = log_softmax(logits)
    for row, count in enumerate(each[8] for each in tasks):
        listed = tokens[row, :count].long()
        assert listed[1:].tolist() == whole[row].topk(max(count - 1, 0)).indices.tolist()
        assert same_bits(logprobs[row, :count], whole[row, listed.clamp(min=0)])
        assert tokens[row, count:].isnan().all()


def test_logits_that_round_to_one_log_probability_tie():
    logits = torch.zeros(1, WIDE, device=DEVICE)
    logits[0, -1] = 1e-9
    tokens, _ = run(logits, [task(results=3)])
    assert tokens.tolist() == [[WIDE - 1, 0, 1]]


def test_bad_arguments_are_refused():
    logits, tasks, out = normal(2, 8), ints([task()] * 2), nans(1, 2, 2, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"tasks must have the shape \[2, 10\]"):
        sample_and_score(logits, tasks[:, :9], out)
    with pytest.raises(ValueError, match=r"out must be torch\.float64"):
        sample_and_score(logits, tasks, out.float())
    with pytest.raises(ValueError, match="processed must have the row stride of logits, 8, not 9"):
        sample_and_score(logits, tasks, out, processed=normal(2, 9)[:, :8])
    with pytest.raises(ValueError, match="count must be from 1 to 8, not 9"):
        top_tokens(logits, 9)
    assert sample(logits[:0], []).tolist() == []


def test_a_rewritten_row_is_the_distribution_that_was_drawn_from():
    check_rewritten_rows(sample, log_softmax, 3 * normal(len(REWRITES), 2100 if INTERPRETED else 5000))


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_rewriting_neither_drops_unlikely_tokens_nor_overflows():
    check_extreme_rewrites(sample, log_softmax, DEVICE)
