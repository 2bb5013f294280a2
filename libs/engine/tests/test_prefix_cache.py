"""What is reused, and the reason given for what is not."""

import logging

import pytest

from fake_backend import FakeBackend
from stepping import Stepper, account, bits, request, text

BODY = text(1, 100)


def stepper(info=None, **options):
    return Stepper(FakeBackend(**info or {}), **options)


def test_a_cold_report_lists_the_fixed_names():
    report = stepper().one(request(BODY)).cache_report
    assert report.reused == {"device": 0, "host": 0, "storage": 0}
    assert report.recomputed == {"new": 100, "alignment": 0, "no_snapshot": 0}
    assert report.prefetch == "no_store"


@pytest.mark.parametrize(("length", "reused"), [(100, 96), (96, 80), (97, 96)])
def test_a_repeat_computes_at_most_one_grid_step(length, reused):
    engine = stepper()
    engine.one(request(BODY[:length]))
    assert account(engine.one(request(BODY[:length]))) == {"device": reused, "alignment": length - reused}


def test_generated_tokens_are_reused():
    engine = stepper()
    reply = engine.one(request(BODY, 40)).token_ids
    assert account(engine.one(request(BODY + reply + text(2, 10)))) == {"device": 128, "alignment": 11, "new": 11}


def test_a_prompt_that_parts_between_snapshots_leaves_one_at_the_branch():
    engine = stepper()
    accounts = [account(engine.one(request(BODY + text(ending, 50)))) for ending in (2, 3, 4)]
    assert accounts[1:] == [{"no_snapshot": 96, "alignment": 4, "new": 50}, {"device": 96, "alignment": 4, "new": 50}]


def test_a_model_without_recurrent_layers_resumes_at_any_page():
    engine = stepper({"snapshot_bytes": 0})
    engine.one(request(BODY))
    assert account(engine.one(request(BODY[:50] + text(2, 10)))) == {"device": 48, "alignment": 2, "new": 10}
    assert engine.backend.pools.snapshots == 0


@pytest.mark.parametrize(("fields", "options"), [({"anchors": [50]}, {}), ({"fork": 50}, {}), ({}, {"fork_token": 7})])
def test_anchors_are_placed_where_asked(fields, options):
    engine = stepper(**options)
    engine.one(request([*BODY[:60], 7, *text(2, 9)], **fields))
    assert account(engine.one(request(BODY[:60] + text(3, 9))))["device"] == 48


@pytest.mark.parametrize("info", [{}, {"asynchronous": True}, {"stages": 2}, {"decode_equals_prefill": False}])
def test_a_cancelled_prefill_resumes_after_its_last_chunk(info):
    engine, asked = stepper(info, chunk_tokens=512, snapshots=1), request(text(1, 4000))
    ticket = engine.submit(asked)
    while engine.stats.steps < 7:
        engine.step()
    engine.cancel(ticket)
    assert account(again := engine.one(asked)) == {"device": 3584, "new": 416}
    assert bits([again]) == bits(stepper(info).run(asked))


def test_an_edit_in_the_middle_resumes_from_a_periodic_snapshot():
    engine, prompt = stepper({"context": 8192}, chunk_tokens=1500), text(1, 6000)
    engine.run(request(prompt))
    assert account(engine.one(request(prompt[:4464] + text(2, 36)))) == {"device": 4096, "no_snapshot": 368, "new": 36}


def test_a_cancelled_output_is_cached():
    engine = stepper()
    ticket = engine.submit(request(BODY, 500))
    engine.step(30)
    engine.cancel(ticket)
    assert account(engine.one(request(BODY + ticket.completions[0].token_ids)))["device"] == 128


def test_an_evicted_prefix_is_told_from_a_new_one(caplog):
    caplog.set_level(logging.INFO)
    engine = stepper(kv_tokens=160)
    engine.run(request(BODY))
    engine.run(request(text(2, 120)))
    assert account(engine.one(request(BODY))) == {"no_snapshot": 32, "evicted": 64, "alignment": 4}
    assert engine.stats.pages_evicted > 0
    assert "prefilled twice, for the cause eviction" in caplog.text


def test_after_a_flush_everything_is_new():
    engine = stepper()
    engine.run(request(BODY))
    engine.scheduler.flush()
    assert account(engine.one(request(BODY))) == {"new": 100}


def test_salts_share_nothing_and_reveal_nothing():
    engine = stepper()
    together = engine.run(request(BODY, cache_salt="a"), request(BODY, cache_salt="b"))
    assert [account(each) for each in (*together, engine.one(request(BODY)))] == [{"new": 100}] * 3
    assert account(engine.one(request(BODY, cache_salt="b")))["device"] == 96


def test_a_disabled_cache_has_its_own_reason_and_holds_nothing():
    engine = stepper(prefix_cache=False)
    assert [account(engine.one(request(BODY, 20))) for _ in range(2)] == [{"cache_disabled": 100}] * 2
    assert (engine.stats.pages_used, engine.backend.pools.snapshots) == (0, 0)


def test_without_room_for_snapshots_the_miss_is_named():
    engine = stepper(snapshots=0)
    engine.run(request(BODY))
    assert account(engine.one(request(BODY))) == {"no_snapshot": 96, "alignment": 4}


def test_where_decode_differs_from_prefill_only_prompts_are_cached():
    info = {"decode_equals_prefill": False}
    engine = stepper(info)
    turn = request(BODY + engine.one(request(BODY, 40)).token_ids)
    warm = engine.one(turn)
    assert account(warm) == {"device": 96, "alignment": 4, "new": 40}
    assert bits([warm]) == bits(stepper(info).run(turn))


@pytest.mark.parametrize("max_running", [1, 8])
@pytest.mark.parametrize("snapshot_bytes", [0, 64])
def test_requests_that_arrive_together_compute_their_prefix_once(max_running, snapshot_bytes):
    engine = stepper({"snapshot_bytes": snapshot_bytes}, max_running=max_running)
    completions = engine.run(*(request(BODY + text(ending, 30), 1) for ending in range(4)))
    assert [each.cache_report.cached_tokens for each in completions] == [0, 96, 96, 96]
    assert engine.stats.computed_tokens == 96 + 4 * 34


def test_nested_prefixes_are_each_computed_once():
    engine, deeper = stepper(), BODY + text(2, 100)
    completions = engine.run(*(request(prefix + text(n, 30), 1) for n, prefix in enumerate([BODY, deeper, deeper], 3)))
    assert [each.cache_report.cached_tokens for each in completions] == [0, 96, 192]


def test_the_choices_of_a_request_share_even_a_short_prompt():
    completions = stepper().run(request(BODY[:20], sampling={"n": 3}))
    assert [each.cache_report.cached_tokens for each in completions] == [0, 16, 16]


def test_a_request_joins_a_prefill_that_is_under_way():
    engine = stepper(chunk_tokens=32)
    engine.submit(request(BODY + text(2, 60)))
    engine.step()
    assert account(engine.one(request(BODY + text(3, 60))))["device"] == 96


def test_followers_of_a_cancelled_request_go_on_from_one_of_their_own():
    engine = stepper(chunk_tokens=32)
    leader, followers = engine.submit(request(BODY)), engine.submit(request(BODY), request(BODY))
    engine.step()
    assert engine.stats.waiting == 2
    engine.cancel(leader)
    engine.drain()
    assert [each.cache_report.cached_tokens for each in followers.completions] == [32, 96]


@pytest.mark.parametrize("snapshots", [1, 2, 4])
def test_a_chat_keeps_hitting_its_fork_in_a_tiny_pool(snapshots):
    engine, chat = stepper(snapshots=snapshots), BODY
    for turn in range(6):
        completion = engine.one(request(chat + text(50, 20), 30, fork=len(chat), anchors=[40]))
        assert turn == 0 or completion.cache_report.cached_tokens == (len(chat) - 70) // 16 * 16
        chat = chat + text(turn, 70)


def test_a_long_tool_loop_does_not_push_out_another_chat():
    engine, other, loop = stepper(snapshots=8), text(2, 100), BODY
    engine.run(request(other))
    for turn in range(12):
        prompt = loop + text(50, 20)
        loop = prompt + engine.one(request(prompt, 30, fork=len(loop))).token_ids + text(turn, 40)
    assert engine.stats.snapshots_evicted > 20
    assert account(engine.one(request(other)))["device"] == 96


def test_in_a_full_pool_a_sibling_does_not_cost_the_next_turn_its_fork():
    engine = stepper(snapshots=12)
    for stale in range(12):
        engine.run(request(text(10 + stale, 1000)))
    assert engine.stats.snapshots_used == 12
    accounts = [account(engine.one(request(BODY + text(n, 70), 30, fork=150 if n else 100))) for n in range(3)]
    assert [each.get("device") for each in accounts] == [None, 96, 96]


def test_a_refused_snapshot_is_counted_and_logged_without_a_flood(caplog):
    caplog.set_level(logging.INFO)
    engine = stepper(snapshots=1)
    engine.submit(*(request(text(seed, 20)) for seed in range(13)))
    engine.step()
    assert (engine.stats.snapshots_attempted, engine.stats.snapshots_refused) == (13, 12)
    assert [record.args[1] for record in caplog.records if "not kept" in record.getMessage()] == [1, 10]


def test_the_start_of_a_tool_loop_outlives_the_loop():
    engine, loop = stepper(snapshots=8), BODY
    for turn in range(12):
        prompt = loop + text(50, 20)
        reply = engine.one(request(prompt, 30, fork=len(loop), anchors=[100] if turn else [])).token_ids
        loop = prompt + reply + text(turn, 40)
    assert engine.stats.snapshots_evicted > 20
    assert account(engine.one(request(BODY + text(2, 300))))["device"] == 96


def test_a_prefix_whose_snapshot_is_refused_is_waited_for_only_once():
    engine = stepper(snapshots=1, max_running=4)
    engine.run(request(text(2, 20)))
    engine.submit(request(BODY, sampling={"n": 4}))
    engine.submit(request(text(2, 20), priority=1), request(text(3, 9), 100, sampling={"n": 3}))
    engine.drain()
    assert engine.stats.snapshots_refused > 0
    assert engine.stats.shared_heads == 3


def test_a_repeat_keeps_the_fork_that_it_hit():
    engine, asked = stepper(snapshots=1), request(BODY + text(2, 5), 40, fork=100)
    assert [engine.one(asked).cache_report.cached_tokens for _ in range(3)] == [0, 96, 96]
