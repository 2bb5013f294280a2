"""Pauses and updates of the weights, step by step on the fake back end. Every ledger is audited after each step."""

from concurrent.futures import Future

import pytest

from fake_backend import FakeBackend
from samebits_engine import CheckpointError, FinishReason, Started, TierOptions
from samebits_hicache import Chain
from stepping import Stepper, account, bits, request, text
from tier_rig import MemoryStore

PROMPT = text(1, 100)
ASK = request(PROMPT, 20)
OTHERS = [request(text(2, 300), score_prompt=True), request(text(3, 20))]
BACK_ENDS = [{}, {"snapshot_bytes": 0}, {"stages": 3}, {"asynchronous": True}, {"mtp": True}]
EAGER = TierOptions(prefetch_threshold=0)


def start(info=None, **options):
    backend = FakeBackend(**info or {})
    return Stepper(backend, speculate="mtp" if backend.info.mtp else None, **options)


def cold(like, weights, *requests):
    info = {"fingerprint": weights, "snapshot_bytes": like.backend.info.snapshot_bytes}
    return bits(start(info, prefix_cache=False).run(*requests))


def step_until(engine, happened):
    for _ in range(1000):
        if happened():
            return
        engine.step()
    raise AssertionError("it never happened")


def reasons(*tickets):
    return [each.finish_reason for ticket in tickets for each in ticket.completions]


@pytest.fixture(params=BACK_ENDS, ids=str)
def busy(request):
    """An engine with a job that decodes, one that is in its prefill, and one that waits."""
    engine = start(request.param, chunk_tokens=32, max_running=2)
    decoding = engine.submit(ASK)
    step_until(engine, lambda: len(decoding.events) > 3)
    others = [engine.submit(each) for each in OTHERS]
    engine.step(2)
    assert (engine.stats.running, engine.stats.waiting, others[0].events) == (2, 1, [])
    return engine, decoding, *others


def test_a_prefill_starts_again_eight_times_at_most_and_waiting_does_not_count():
    engine = start(chunk_tokens=32, max_running=1)
    long, queued = engine.submit(request(text(2, 300))), engine.submit(request(PROMPT, priority=1))
    for update in range(9):
        engine.step(2)
        assert not long.finished
        engine.update(f"weights {update}")
    engine.drain()
    assert reasons(long, queued) == [FinishReason.WEIGHTS_UPDATED, FinishReason.LENGTH]


def test_a_kept_request_stands_still_and_then_goes_on_with_its_bits(busy):
    engine, *tickets = busy
    engine.pause()
    engine.pause()
    late, before = engine.submit(ASK), engine.stats
    engine.step(5)
    assert engine.stats == before
    assert (before.paused, before.running, before.waiting, engine.control.busy) == (True, 2, 2, False)
    engine.control.resume()
    engine.drain()
    assert [bits(each.completions)[0] for each in (*tickets, late)] == cold(engine, "fake", ASK, *OTHERS, ASK)
    assert (engine.stats.paused, engine.stats.preemptions) == (False, 0)


def test_wait_finishes_what_came_before_even_if_keep_follows(busy):
    engine, *tickets = busy
    engine.pause("wait")
    late = engine.submit(ASK)
    engine.pause("keep")
    assert not engine.control.halted
    engine.drain()
    assert (engine.control.halted, reasons(*tickets), late.events) == (True, [FinishReason.LENGTH] * 3, [])


def test_abort_ends_all_that_is_open_and_keeps_what_was_computed(busy):
    engine, *tickets = busy
    engine.pause()
    held = engine.submit(ASK)
    engine.pause("abort")
    assert reasons(*tickets, held) == [FinishReason.ABORTED] * 4
    engine.control.resume()
    assert account(engine.one(ASK))["device"] == 96


def test_a_paused_engine_cancels_and_flushes(busy):
    engine, decoding, *others = busy
    engine.pause()
    held = engine.submit(ASK)
    for ticket in (decoding, *others, held):
        engine.cancel(ticket)
    engine.flush()
    assert reasons(decoding, *others, held) == [FinishReason.CANCELLED] * 4
    assert (engine.stats.pages_used, engine.stats.waiting) == (0, 0)


@pytest.mark.parametrize("paused", [False, True])
def test_an_update_ends_the_jobs_that_have_reported_and_restarts_the_others(busy, paused):
    engine, decoding, *others = busy
    if paused:
        engine.pause()
    assert engine.update("second") == "second"
    [ended] = decoding.completions
    assert (ended.finish_reason, ended.fingerprint) == (FinishReason.WEIGHTS_UPDATED, "fake")
    assert ended.tokens == cold(engine, "fake", ASK)[0][0][: len(ended.tokens)] != ()
    assert engine.control.halted == paused
    engine.control.resume()
    engine.drain()
    restarted = [ticket.completions[0] for ticket in others]
    assert bits(restarted) == cold(engine, "second", *OTHERS) != cold(engine, "fake", *OTHERS)
    assert [each.fingerprint for each in restarted] == ["second"] * 2
    assert (engine.stats.weight_updates, engine.stats.restarts) == (1, 1)


@pytest.mark.parametrize("weights", ["fake", "damaged"])
def test_an_update_that_changes_nothing_disturbs_nothing(busy, weights):
    engine, *tickets = busy
    if weights == "damaged":
        with pytest.raises(CheckpointError):
            engine.update(weights)
    else:
        engine.update(weights)
    engine.drain()
    assert [bits(each.completions)[0] for each in tickets] == cold(engine, "fake", ASK, *OTHERS)
    stats = engine.stats
    assert (stats.weight_updates, stats.restarts, stats.weight_updates_refused) == (0, 0, weights == "damaged")
    assert stats.computed_tokens - stats.draft_tokens + stats.draft_tokens_accepted == 119 + 303 + 23


def test_a_job_ends_as_a_whole_once_any_of_its_choices_has_started():
    engine = start(max_running=1)
    ticket = engine.submit(request(PROMPT, 1), request(text(2, 20), 1, sampling={"n": 2}))
    engine.step()
    engine.update("second")
    assert reasons(ticket) == [FinishReason.LENGTH, *[FinishReason.WEIGHTS_UPDATED] * 2]


def test_a_preempted_request_ends_too():
    engine = start(kv_tokens=96)
    tickets = [engine.submit(request(text(seed, 20), 60)) for seed in (1, 2)]
    step_until(engine, lambda: engine.stats.preemptions)
    engine.update("second")
    assert reasons(*tickets) == [FinishReason.WEIGHTS_UPDATED] * 2


def test_restarted_jobs_keep_their_order_and_their_seeds():
    engine = start(chunk_tokens=32, max_running=1)
    tickets = [engine.submit(request(text(seed, 90), sampling={"seed": None, "temperature": 1})) for seed in range(3)]
    seeds = [ticket.choices[0].seed for ticket in tickets]
    engine.step()
    engine.update("second")
    for number, ticket in enumerate(tickets):
        step_until(engine, lambda ticket=ticket: ticket.finished)
        assert not any(later.events for later in tickets[number + 1 :])
    assert [ticket.completions[0].seed for ticket in tickets] == seeds


def test_no_score_of_the_old_weights_survives_a_restart():
    engine, asked = start(chunk_tokens=32), request(PROMPT, score_prompt=True, sampling={"n": 3})
    engine.run(request(PROMPT[:50], score_prompt=True))
    ticket = engine.submit(asked)
    assert len(ticket.choices[0].scores) == 49
    engine.step()
    engine.update("second")
    engine.drain()
    assert bits(ticket.completions) == cold(engine, "second", asked)


@pytest.mark.parametrize("info", BACK_ENDS[:2], ids=str)
def test_other_weights_are_a_reason_and_earlier_weights_find_their_state(info):
    engine = start(info)
    first = engine.one(ASK)
    engine.update("second")
    assert account(engine.one(request([*PROMPT, 1, 2, 3]))) == {"other_weights": 100, "new": 3}
    assert account(engine.one(request(PROMPT, cache_salt="another user"))) == {"new": 100}
    engine.update("fake")
    assert (bits([again := engine.one(ASK)]), account(again)) == (bits([first]), {"device": 96, "alignment": 4})
    assert not any(engine.stats.prefilled_twice.values())


def test_no_salt_stands_for_other_weights():
    engine = start({"fingerprint": "a b"}, store=MemoryStore(), tiers=EAGER)
    engine.run(request(PROMPT, cache_salt="c"))
    engine.update("a")
    for salt in ("b c", " bc", "a b", "c"):
        assert engine.one(request(PROMPT, cache_salt=salt)).cache_report.cached_tokens == 0
    engine.scheduler.close()


@pytest.mark.parametrize("policy", ["through", "back"])
def test_the_store_gets_the_keys_of_engines_that_were_started_on_each_weights(policy):
    def stored(*all_weights):
        store = MemoryStore()
        engine = start({"fingerprint": all_weights[0]}, store=store, tiers=TierOptions(write_policy=policy))
        store.open.clear()
        for weights in all_weights:
            engine.update(weights)
            ticket = engine.submit(ASK)
            step_until(engine, lambda ticket=ticket: ticket.finished)
        assert not store.values
        store.open.set()
        engine.scheduler.close()
        return store.values

    assert stored("fake", "second") == stored("fake") | stored("second") != stored("fake")


def test_an_update_cancels_a_prefetch_of_the_old_weights():
    engine = start(store=(store := MemoryStore()), tiers=EAGER)
    engine.run(ASK)
    engine.flush()
    store.open.clear()
    ticket = engine.submit(ASK)
    step_until(engine, lambda: engine.scheduler.prefetcher.busy)
    engine.update("second")
    store.open.set()
    engine.drain()
    assert (bits(ticket.completions), account(ticket.completions[0])) == (cold(engine, "second", ASK), {"new": 100})
    engine.update("fake")
    assert account(engine.one(ASK))["storage"] == 96
    engine.scheduler.close()


def test_a_prefix_that_is_being_published_keeps_the_weights_that_computed_it():
    engine = start(store=(store := MemoryStore()))
    store.open.clear()
    ticket = engine.submit(request(PROMPT, 0, publish=True))
    step_until(engine, lambda: ticket.events)
    engine.update("second")
    engine.pause("wait")
    assert not engine.control.halted
    store.open.set()
    engine.drain()
    started, finished = ticket.events
    assert (type(started), started.fingerprint, finished.reason) == (Started, "fake", FinishReason.LENGTH)
    assert finished.published.digest == Chain(engine.scheduler._tiers.schema, PROMPT).digest(96).hex()
    engine.scheduler.close()


def test_an_update_asks_the_prefiller_again():
    engine, asked = start(store=MemoryStore()), []
    engine.scheduler.prefetcher.use_prefiller(lambda request: asked.append(Future()) or asked[-1], 16)
    engine.submit(ASK)
    step_until(engine, lambda: asked)
    engine.update("second")
    step_until(engine, lambda: len(asked) == 2)
    assert [future.cancelled() for future in asked] == [True, False]
    engine.scheduler.close()


def three_chats_under(engine, weights, first):
    engine.update(weights)
    return [engine.one(request(text(seed, 65), 1)) for seed in range(first, first + 3)]


@pytest.mark.parametrize(
    ("info", "options", "tier"),
    [
        ({}, {"snapshots": 6}, "device"),
        ({}, {"kv_tokens": 25 * 16}, "device"),
        ({"snapshot_bytes": 0}, {"kv_tokens": 25 * 16}, "device"),
        ({}, {"kv_tokens": 80, "tiers": TierOptions(host_cache=6 * (4 * 1088 + 4160))}, "host"),
    ],
)
def test_the_state_of_weights_that_are_not_served_goes_first_though_it_is_newer(info, options, tier):
    engine = start(info, **options)
    three_chats_under(engine, "fake", 0)
    for _ in range(3):
        three_chats_under(engine, "second", 10)
    three_chats_under(engine, "fake", 20)
    assert [account(each).get(tier) for each in three_chats_under(engine, "fake", 0)] == [64] * 3


def test_old_state_that_leaves_the_device_displaces_no_present_state_from_the_host():
    engine = start(kv_tokens=80, tiers=TierOptions(host_cache=4 * 1088 + 4160, write_policy="back"))
    engine.run(asked := request(text(1, 65), 1))
    engine.update("second")
    engine.run(request(text(2, 65), 1))
    engine.update("fake")
    engine.run(request(text(3, 65), 1))
    assert account(engine.one(asked))["host"] == 64


def test_no_room_is_kept_for_chats_to_return_to_weights_that_are_gone():
    engine = start(kv_tokens=30 * 16, max_running=4)
    engine.run(request(text(1, 200), 1))
    chat = engine.submit(request(text(1, 220), 50))
    step_until(engine, lambda: chat.events)
    engine.update("second")
    tickets = [engine.submit(request(text(length, length))) for length in (200, 400, 150)]
    engine.step()
    assert [bool(ticket.events) for ticket in tickets] == [True, False, True]


def test_a_long_run_of_updates_leaves_nothing_behind(monkeypatch):
    monkeypatch.setattr("samebits_engine._cache.misses.HISTORY_TOKENS", 1000)
    engine = start(kv_tokens=512, snapshots=4, tiers=TierOptions(host_cache=30_000))
    for version in range(300):
        engine.update(f"v{version}")
        engine.load("policy", f"adapter {version}")
        assert engine.one(request(PROMPT, 1, adapter="policy")).cache_report.cached_tokens == 0
    cache = engine.scheduler._cache
    assert len(cache._tree.root.children) <= 6
    assert len(cache.history._by_namespace.root.children) <= 10
    assert len(cache.retention.eviction._weights) <= 4
    assert len(engine.backend._adapters) == 1
    assert account(engine.one(request(PROMPT, 1, adapter="policy")))["device"] == 96
