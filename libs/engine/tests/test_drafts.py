"""What is drafted, and how much of it."""

from array import array

import pytest

from fake_backend import FakeBackend
from samebits_engine import EngineOptions
from samebits_engine._scheduler.speculation.acceptance import AcceptanceRate
from samebits_engine._scheduler.speculation.ngram import propose_ngram
from stepping import Stepper, request


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("a", ""),
        ("abca", ""),  # One token is no match.
        ("aa", ""),
        ("abcdeab", "cde"),
        ("abxyz.abuvw.ab", "uvw"),  # The latest.
        ("cabxyz.abuvw.cab", "xyz"),  # The longest.
        ("abab", "aba"),  # Round again.
        ("aaa", "aaa"),
        ("bxyzab", ""),  # The start does not wrap round to the end.
        ("bxybb", ""),
    ],
)
def test_lookup(history, expected):
    assert bytes(propose_ngram(array("I", list(history.encode())), 3)).decode() == expected


def test_the_pace_shrinks_to_nothing_and_grows_again():
    pace, lengths = AcceptanceRate(), []
    for accepted in [0] * 8 + [1] * 8:
        lengths.append(pace.length(7, 0.1))
        pace.record(1, accepted)
    assert lengths == [7, 2, 1, 1, 1, 1, 0, 0, 0, 1, 2, 3, 5, 6, 7, 7]


def test_a_large_batch_drafts_less():
    def drafts_each(batch):
        engine = Stepper(FakeBackend(vocabulary=2), speculate="ngram", max_running=batch)
        engine.run(request([1, 0], 200, sampling={"n": batch, "temperature": 1}))
        return engine.stats.draft_tokens / batch

    assert drafts_each(1) > 5 * drafts_each(32) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": "eagle"}, "speculate must be 'mtp', 'ngram' or None"),
        ({"speculate": "mtp", "draft_tokens": 0}, "draft_tokens must be an integer from 1 to 15"),
        ({"speculate": "mtp", "draft_tokens": 16}, "draft_tokens must be an integer from 1 to 15"),
        ({"draft_tokens": 3}, "need speculate"),
        ({"adaptive_drafts": False}, "need speculate"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        EngineOptions(**options)


@pytest.mark.parametrize("info", [{"decode_equals_prefill": False}, {"cut_grid": 64}])
def test_kernels_that_cannot_verify_exactly_are_refused(info):
    with pytest.raises(ValueError, match="speculate needs kernels"):
        Stepper(FakeBackend(**info), speculate="ngram")
