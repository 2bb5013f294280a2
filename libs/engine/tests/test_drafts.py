"""What is drafted, and how much of it."""

import random

import pytest

from fake_backend import FakeBackend
from samebits_engine import EngineOptions
from samebits_engine._scheduler.speculation import ngram
from samebits_engine._scheduler.speculation.acceptance import AcceptanceRate
from samebits_engine._scheduler.speculation.ngram import PromptLookup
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
    lookup = PromptLookup()
    lookup.extend(history.encode())
    assert bytes(lookup.propose(3)).decode() == expected


def search(text, count):
    for length in range(16, 1, -1):
        if len(text) > length and (start := text.rfind(text[-length:], 0, -1)) >= 0:
            return list((text[start + length :] * count)[:count])
    return []


@pytest.mark.parametrize("collide", [False, True], ids=["apart", "pairs share keys"])
@pytest.mark.parametrize("alphabet", [2, 5, 200])
def test_a_growing_index_finds_what_a_search_of_the_whole_text_does(monkeypatch, alphabet, collide):
    monkeypatch.setattr(ngram, "_MOST_UNINDEXED", 20)
    monkeypatch.setattr(ngram, "_LATEST", 4)
    if collide:
        monkeypatch.setattr(ngram, "_key", lambda first, second: (first + second) % 3 << 32)
    chance, lookup, text = random.Random(0), PromptLookup(), b""
    for _ in range(300):
        start, size = chance.randrange(len(text) + 1), chance.choice([1, 1, 2, 7, 30])
        new = chance.choice([text[start : start + size], bytes(chance.choices(range(alphabet), k=size))])
        lookup.extend(new)
        text += new
        assert lookup.propose(5) == search(text, 5)


@pytest.mark.parametrize("period", [1, 7, 20_000])
def test_a_lookup_in_a_long_text_compares_few_places(monkeypatch, period):
    compared, longest_match, lookup = [], ngram._longest_match, PromptLookup()
    monkeypatch.setattr(ngram, "_longest_match", lambda *given: compared.append(given[1]) or longest_match(*given))
    unit = random.Random(0).choices(range(50), k=period)
    lookup.extend(unit * (100_000 // period))
    assert lookup.propose(1) == unit[:1]
    assert sum(map(len, compared)) <= 256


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
