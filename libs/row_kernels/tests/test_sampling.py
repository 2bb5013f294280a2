import attrs
import pytest
import torch

from rewritten_logits import REWRITES, check_extreme_rewrites, check_rewritten_rows
from samebits_row_kernels import Sampler, log_softmax, reference, sample, top_tokens
from tensors import normal, same_bits


@pytest.mark.parametrize("width", [1, 15, 300, 248_320])
def test_log_softmax_agrees_with_float64_and_is_batch_invariant(width):
    logits = 4 * normal(3, width)
    got = log_softmax(logits)
    assert (got - logits.double().log_softmax(1)).abs().max() < 5e-6
    assert same_bits(log_softmax(logits[2:]), got[2:])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_logit_makes_the_whole_log_softmax_nan(poison):
    logits = normal(1, 40)
    logits[0, 33] = poison
    assert log_softmax(logits).isnan().all()


@pytest.mark.parametrize(("width", "count"), [(5, 5), (40, 20), (5000, 1), (5000, 33)])
def test_top_tokens_are_a_stable_sort(width, count):
    scores = normal(4, width).mul(4).round()
    assert top_tokens(scores, count).tolist() == scores.argsort(stable=True, descending=True)[:, :count].tolist()


def test_greedy_takes_the_first_of_a_tie():
    logits = torch.zeros(1, 70)
    logits[0, [37, 69]] = 1
    assert sample(logits, [Sampler(temperature=0)]).tolist() == [37]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"temperature": 2, "top_k": 9, "top_p": 0.8},
    ],
)
@pytest.mark.parametrize("varied", ["seed", "stream", "position"])
def test_samples_follow_the_distribution(settings, varied):
    logits, draws = 1.5 * normal(37), 8000
    logits[3] = -torch.inf
    tokens = sample(logits.expand(draws, -1), [Sampler(**settings, **{varied: i}) for i in range(draws)])
    counts, expected = tokens.bincount(minlength=37), draws * reference.probabilities(logits, **settings)
    assert counts[expected == 0].sum() == 0
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 1).all()


def test_a_long_tail_of_rare_tokens_is_sampled_at_its_probability():
    logits, draws = torch.zeros(50_000), 1500
    logits[0] = torch.tensor(4 * 49_999.0).log()
    tokens = sample(logits.expand(draws, -1), [Sampler(seed=i) for i in range(draws)])
    assert (tokens > 0).sum() == pytest.approx(300, abs=60)


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-60}])
def test_the_tightest_filters_are_greedy(settings):
    logits = normal(50, 333)
    assert sample(logits, [Sampler(seed=i, **settings) for i in range(50)]).tolist() == logits.argmax(1).tolist()


def test_a_sample_depends_on_its_own_row_and_sampler_alone():
    logits, samplers = normal(20, 1000), [Sampler(seed=-5, position=i, top_p=0.9) for i in range(20)]
    together = sample(logits, samplers).tolist()
    assert [sample(logits[i : i + 1], [samplers[i]]).item() for i in range(20)] == together
    assert sample(logits, [attrs.evolve(sampler, seed=2**64 - 5) for sampler in samplers]).tolist() == together
    assert sample(logits, [attrs.evolve(sampler, seed=5) for sampler in samplers]).tolist() != together


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_without_a_finite_logit_gives_minus_one(temperature):
    logits = torch.tensor([[-torch.inf] * 3, [-torch.inf, 0, -torch.inf], [torch.nan] * 3])
    assert sample(logits, [Sampler(temperature=temperature)] * 3).tolist() == [-1, 1, -1]


@pytest.mark.parametrize("settings", [{"temperature": -1}, {"temperature": torch.nan}, {"top_p": 2}, {"top_k": -1}])
def test_refuses_settings_out_of_range(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Sampler(**settings)


@pytest.mark.parametrize("width", [37, 2500])
def test_a_rewritten_row_is_the_distribution_that_was_drawn_from(width):
    check_rewritten_rows(sample, log_softmax, 3 * normal(len(REWRITES), width))


def test_rewriting_neither_drops_unlikely_tokens_nor_overflows():
    check_extreme_rewrites(sample, log_softmax, "cpu")
