"""Which adapters are on the device, and who waits for whom, on the fake back end."""

import functools
import itertools
from concurrent.futures import Future

import pytest

from fake_backend import FakeBackend
from samebits_engine import ErrorKind, TierOptions
from samebits_engine._api.handoff import ask_safely
from samebits_engine._scheduler.room import Patience
from stepping import Stepper, account, bits, request, text
from tier_rig import MemoryStore

PROMPT = text(1, 100)
TURN = 8


def start(adapters="abc", **options):
    engine = Stepper(FakeBackend(), Patience(grace=TURN), **options)
    for name in adapters:
        engine.load(name, name)
    return engine


def alone(adapter, asked=PROMPT):
    return bits(start(adapter or "", prefix_cache=False).run(request(asked, adapter=adapter)))[0]


def steps_until(engine, happened, each_step=lambda: None):
    for steps in range(500):
        if happened():
            return steps
        each_step()
        engine.step()
    raise AssertionError("it never happened")


@pytest.mark.parametrize("slots", [1, 2, 8])
def test_each_request_gets_its_own_adapter_and_shares_no_prefix_with_another(slots):
    names = [None, "a", "b", "c"] * 2
    completions = start(max_loras=slots).run(*(request(PROMPT, adapter=name) for name in names))
    assert bits(completions) == [alone(name) for name in names]
    assert len({each.fingerprint for each in completions}) == len(set(bits(completions))) == 4
    assert [each.cache_report.cached_tokens for each in completions] == [0] * 4 + [96] * 4


def test_an_adapter_finds_its_state_under_any_name_and_after_the_weights_come_back():
    engine = start("a")
    first = engine.one(request(PROMPT, adapter="a"))
    engine.control.unload_adapter("a")
    assert engine.load("again", "a") == first.fingerprint
    engine.update("second")
    changed = engine.one(request(PROMPT, adapter="again"))
    assert (changed.fingerprint, account(changed)) == (
        engine.control.served.fingerprints["again"],
        {"other_weights": 100},
    )
    assert (changed.fingerprint, changed.tokens) != (first.fingerprint, first.tokens)
    engine.update("fake")
    assert account(engine.one(request(PROMPT, adapter="again")))["device"] == 96


def test_two_names_for_one_adapter_share_a_slot():
    engine = start("a", max_loras=1)
    engine.load("b", "a")
    engine.submit(request(text(1, 9), adapter="a"), request(text(2, 9), adapter="b"))
    engine.step()
    assert (engine.stats.running_adapters, engine.stats.adapter_swaps) == (("a", "b"), 1)


def test_accepted_requests_keep_their_adapter_through_a_replacement_and_an_unload():
    engine = start("a", max_loras=1, max_running=1)
    tickets = [engine.submit(request(PROMPT, adapter="a")) for _ in range(2)]
    engine.step()
    engine.load("a", "b")
    tickets.append(engine.submit(request(PROMPT, adapter="a")))
    engine.control.unload_adapter("a")
    engine.drain()
    assert [bits(ticket.completions)[0] for ticket in tickets] == [alone("a"), alone("a"), alone("b")]


@pytest.mark.parametrize("slots", [1, 2])
def test_a_stream_of_requests_does_not_keep_an_adapter_off_the_device(slots):
    engine, names = start(max_loras=slots), itertools.cycle("ab"[:slots])

    def arrive():
        engine.submit(request([1, 2], 10, adapter=next(names)))

    steps_until(engine, lambda: engine.stats.running > 3, arrive)
    waiting, base = engine.submit(request([1], adapter="c")), engine.submit(request([1]))
    engine.step()
    assert base.events
    assert engine.stats.waiting_adapters == ("c",)
    assert 5 < steps_until(engine, lambda: waiting.events, arrive) <= TURN + 10


def test_adapters_that_alternate_in_the_queue_still_run_in_batches():
    engine = start(max_loras=1)
    for name in "abc" * 8:
        engine.submit(request([1, 2], 10, adapter=name))
    engine.drain()
    assert engine.stats.steps == 30


def test_a_long_queue_for_a_slot_does_not_hold_up_the_base_model():
    engine = start(max_loras=1)
    engine.submit(request([1], 50, adapter="a"))
    engine.submit(request([1], adapter="b", sampling={"n": 1000}))
    base = engine.submit(request([2]))
    engine.step()
    assert base.events


def test_a_better_priority_takes_the_slot():
    engine = start(max_loras=1)
    worse = engine.submit(request(PROMPT, adapter="a"))
    engine.step()
    better = engine.submit(request(PROMPT, adapter="b", priority=-1))
    assert steps_until(engine, lambda: better.events) == 1
    engine.drain()
    assert (bits(worse.completions + better.completions), engine.stats.preemptions) == ([alone("a"), alone("b")], 1)


def test_an_adapter_that_cannot_be_copied_fails_only_its_own_requests():
    engine = start("ab", max_loras=1)
    engine.backend.before_load = lambda adapter: 1 / 0
    failed, base = engine.run(request(PROMPT, adapter="a"), request(PROMPT))
    assert (failed.error_kind, bits([base])) == (ErrorKind.STEP_FAILED, [alone(None)])
    with pytest.raises(ZeroDivisionError):
        engine.load("b", "c")
    engine.backend.before_load = lambda adapter: None
    assert bits(engine.run(*(request(PROMPT, adapter=name) for name in "ab"))) == [alone("a"), alone("b")]


def test_the_state_of_an_unloaded_adapter_is_the_first_to_go():
    engine = start("ab", snapshots=2)
    for name in "abbb":
        engine.run(request(PROMPT, 1, adapter=name))
    engine.control.unload_adapter("b")
    engine.run(request(PROMPT, 1))
    assert [engine.one(request(PROMPT, 1, adapter=name)).cache_report.cached_tokens for name in ("a", None)] == [96, 96]


@pytest.mark.parametrize(
    ("weights", "adapters", "outcome"),
    [
        ("fake", {"a": "a"}, "complete"),
        ("second", {"a": "a"}, "mismatch"),
        ("fake", {"a": "b"}, "mismatch"),
        ("fake", {}, "mismatch"),
    ],
)
def test_a_handoff_is_used_only_if_both_sides_have_the_same_weights_and_adapter(weights, adapters, outcome):
    store = MemoryStore()
    decoder, prefiller = (start(names, store=store, tiers=TierOptions(prefetch_threshold=0)) for names in ("a", ""))
    prefiller.update(weights)
    for name, source in adapters.items():
        prefiller.load(name, source)

    def prefill(asked):
        ticket, answer = prefiller.submit(asked), Future()
        prefiller.drain()
        answer.set_result(ticket.events[-1].published)
        return answer

    decoder.scheduler.prefetcher.use_prefiller(functools.partial(ask_safely, prefill), 16)
    got = decoder.one(request(PROMPT, adapter="a"))
    assert (bits([got]), got.cache_report.handoff) == ([alone("a")], outcome)
    assert got.cache_report.cached_tokens == (96 if outcome == "complete" else 0)
    for engine in (decoder, prefiller):
        engine.scheduler.close()
