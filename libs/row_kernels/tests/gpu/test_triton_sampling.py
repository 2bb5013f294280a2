import pytest
import torch

from triton_rig import DEVICE, INTERPRETED, normal, shapes  # isort: skip

from samebits_row_kernels import reference
from samebits_row_kernels.triton import Sampler, log_softmax, sample, top_tokens
from tensors import error, same_bits

WIDTHS = shapes([301, 9001], [248320])


@pytest.mark.parametrize("width", WIDTHS)
def test_log_softmax(width):
    logits = normal(3, width) * 20
    whole = log_softmax(logits)
    assert error(whole, logits.double().log_softmax(1)) < 1e-6
    assert same_bits(log_softmax(logits[1:2]), whole[1:2])
    logits[0, 5] = torch.nan
    assert log_softmax(logits[:1]).isnan().all()


@pytest.mark.parametrize("width", WIDTHS)
def test_the_lower_token_comes_first_in_a_tie(width):
    scores = normal(2, width).mul(2).round() + 0.5
    expected = scores.sort(descending=True, stable=True).indices
    assert scores[0, expected[0, :12]].unique().numel() < 12
    assert top_tokens(scores, 12).tolist() == expected[:, :12].tolist()
    assert sample(scores, [Sampler(temperature=0)] * 2).tolist() == expected[:, 0].tolist()


def test_rows_that_are_not_finite():
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[-inf, -inf, -inf], [nan, nan, nan], [0, inf, 0], [-inf, -1e30, -inf]], device=DEVICE)
    assert sample(logits, [Sampler()] * 4).tolist() == [-1, -1, -1, 1]
    assert top_tokens(logits, 3).tolist() == [[0, 1, 2], [0, 1, 2], [1, 0, 2], [1, 0, 2]]


def test_samples_follow_the_distribution():
    logits, count = normal(6), 300 if INTERPRETED else 20_000
    drawn = sample(logits.expand(count, -1), [Sampler(temperature=1.5, position=n) for n in range(count)])
    expected = reference.probabilities(logits, 1.5) * count
    chi_squared = ((drawn.bincount(minlength=6) - expected) ** 2 / expected).sum()
    assert chi_squared < 20.5  # Exceeded by one fair sample in 1,000.


@pytest.mark.parametrize(
    "filters", [{"top_k": 3}, {"top_p": 0.3}, {"top_p": 0.0}, {"min_p": 0.6}, {"top_k": 9, "top_p": 0.5}], ids=str
)
def test_a_filter_equals_masking_the_tokens_that_it_drops(filters):
    logits = normal(50)
    kept = logits.where(reference.probabilities(logits, **filters) > 0, -torch.inf)
    free = [Sampler(seed=seed) for seed in range(8)]
    drawn = sample(logits.expand(8, -1), [Sampler(seed=seed, **filters) for seed in range(8)])
    assert not drawn.equal(sample(logits.expand(8, -1), free))
    assert drawn.equal(sample(kept.expand(8, -1), free))


def test_a_seed_samples_the_same_tokens_as_on_the_cpu():
    pytest.importorskip("numba")
    from samebits_row_kernels import sample as sample_on_cpu

    logits, samplers = normal(8, 9001), [Sampler(seed=n, stream=2, position=77, top_k=500) for n in range(8)]
    assert sample(logits, samplers).tolist() == sample_on_cpu(logits.cpu(), samplers).tolist()
