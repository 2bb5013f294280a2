"""Scored prompts reuse cached scores, with the bits and alternatives of a cold run."""

import pytest

from fake_backend import FakeBackend
from samebits_engine import TierOptions
from samebits_engine._cache import scores
from stepping import Stepper, account, bits, request, text

HEAD = text(1, 1099)


def scored(prompt, alternatives=1, n=1, **fields):
    return request(prompt, 1, score_prompt=True, sampling={"top_logprobs": alternatives, "n": n}, **fields)


def run(engine, requests, *, together=False):
    """Compares every answer with that of an engine that caches nothing."""
    completions = engine.run(*requests) if together else [each for asked in requests for each in engine.run(asked)]
    assert bits(completions) == bits(Stepper(FakeBackend(), prefix_cache=False).run(*requests))
    return completions


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("info", [{}, {"asynchronous": True}, {"stages": 2}])
def test_choices_that_differ_in_the_last_token_score_their_head_once(info, together):
    engine, choices = Stepper(FakeBackend(**info)), [scored([*HEAD, last]) for last in range(1, 5)]
    run(engine, choices, together=together)
    assert engine.stats.computed_tokens == 1100 + 3 * 12
    assert {tuple(account(each).items()) for each in run(engine, choices)} == {(("device", 1088), ("alignment", 12))}


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("shared", [95, 96, 97])
def test_a_snapshot_is_used_only_if_the_token_after_it_is_shared(shared, together):
    completions = run(Stepper(FakeBackend()), [scored([*HEAD[:shared], last]) for last in (1, 2)], together=together)
    assert completions[1].cache_report.cached_tokens == (96 if shared == 97 else 80)


def test_longer_endings_that_come_one_by_one_still_share_most_of_their_head():
    completions = run(Stepper(FakeBackend()), [scored(HEAD + text(ending, 25)) for ending in range(2, 5)])
    assert [account(each) for each in completions[1:]] == [{"device": 1088, "alignment": 10, "scoring": 26}] * 2


def test_rollouts_that_are_scored_later_share_their_prompt_in_a_small_pool():
    engine, rollouts = Stepper(FakeBackend(), snapshots=6), []
    for seed in range(12):
        sampled = engine.run(request(prompt := text(seed, 200), 40, sampling={"n": 3, "temperature": 1}))
        rollouts += [scored(prompt + each.token_ids) for each in sampled]
    assert sum(each.cache_report.cached_tokens for each in run(engine, rollouts)) > 0.8 * 24 * 192


def test_a_scored_prompt_lists_the_reason_scoring_even_if_it_has_no_such_token():
    completions = run(Stepper(FakeBackend()), [scored(HEAD[:100])] * 2)
    assert [each.cache_report.recomputed["scoring"] for each in completions] == [100, 0]


def test_one_huge_prompt_does_not_take_all_the_memory_for_scores(monkeypatch):
    monkeypatch.setattr(scores, "SCORE_BYTES", 200_000)
    completions = run(Stepper(FakeBackend()), [scored(text(2, 100)), scored(HEAD), scored(text(2, 100))])
    assert "scoring" not in account(completions[2])


def test_fewer_alternatives_come_from_the_cache_and_more_are_computed_once():
    completions = run(Stepper(FakeBackend()), [scored(HEAD[:100], top) for top in (2, 0, 1, 5, 5, 2)])
    assert [account(each).get("scoring", 0) for each in completions] == [100, 0, 0, 100, 0, 0]
    assert [len(each.prompt_scores[50].top) for each in completions] == [2, 0, 1, 5, 5, 2]


def test_a_request_waits_only_for_one_that_scores_with_enough_alternatives():
    engine = Stepper(FakeBackend(), chunk_tokens=64)
    run(
        engine,
        [request(HEAD[:200]), scored(HEAD[:200], 1), scored(HEAD[:200], 3), scored(HEAD[:200], 2)],
        together=True,
    )
    assert engine.stats.shared_heads == 1


def test_scored_and_plain_prompts_share_pages_but_plain_ones_leave_no_scores():
    completions = run(Stepper(FakeBackend()), [request(HEAD[:100]), scored(HEAD[:100]), request(HEAD[:100])])
    assert [account(each) for each in completions] == [{"new": 100}, {"scoring": 100}, {"device": 96, "alignment": 4}]


def test_the_choices_of_a_request_score_its_prompt_once():
    engine = Stepper(FakeBackend(), chunk_tokens=32)
    first, second = run(engine, [scored(HEAD[:100], n=2)])
    assert [token.id for token in second.prompt_scores] == HEAD[1:100]
    assert first.prompt_scores == second.prompt_scores
    assert engine.stats.computed_tokens == 104


def test_scores_are_kept_apart_by_salt_and_emptied_by_a_flush():
    engine = Stepper(FakeBackend())
    completions = run(engine, [scored(HEAD[:100], cache_salt=salt) for salt in "ab"])
    engine.flush()
    completions += run(engine, [scored(HEAD[:100], cache_salt="a")])
    assert [account(each) for each in completions] == [{"scoring": 100}] * 3


def test_a_prompt_whose_pages_were_evicted_says_so_and_is_not_scored_again():
    engine, targets = Stepper(FakeBackend(), kv_tokens=160), []
    run(engine, [scored(HEAD[:100]), request(text(2, 150))])
    engine.backend.before_forward = lambda chunks: targets.extend(token for chunk in chunks for token in chunk.targets)
    assert account(*run(engine, [scored(HEAD[:100])])) == {"evicted": 96, "alignment": 4}
    assert targets == []


def test_a_scored_prompt_comes_back_from_the_host_cache():
    engine = Stepper(FakeBackend(), kv_tokens=160, tiers=TierOptions(host_cache=10**6))
    completions = run(engine, [scored(HEAD[:100]), request(text(2, 150)), scored([*HEAD[:99], 1])])
    assert account(completions[2]) == {"host": 96, "alignment": 2, "scoring": 2}


def test_a_cancelled_prefill_keeps_its_scores():
    engine = Stepper(FakeBackend(), chunk_tokens=256)
    ticket = engine.submit(scored(HEAD))
    engine.step(3)
    engine.cancel(ticket)
    assert account(*run(engine, [scored(HEAD)])) == {"device": 768, "scoring": 331}


def test_old_scores_go_when_their_memory_is_full(monkeypatch):
    monkeypatch.setattr(scores, "SCORE_BYTES", 200_000)
    prompts = [scored(text(seed, 300)) for seed in (1, 2, 3, 4, 4, 1)]
    completions = run(Stepper(FakeBackend()), prompts)
    assert ["scoring" in account(each) for each in completions[4:]] == [False, True]
