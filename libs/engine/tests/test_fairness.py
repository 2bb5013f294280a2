"""Requests share the running slots and the KV pool: a short one starts at once, and a large one never starves."""

import pytest

from fake_backend import FakeBackend
from samebits_engine import Finished, RequestError, Started
from samebits_engine._scheduler.queue import FairQueue
from samebits_engine._scheduler.room import Patience
from stepping import Stepper, bits, request, text

INFOS = [{}, {"snapshot_bytes": 0}, {"asynchronous": True}, {"stages": 2}, {"decode_equals_prefill": False}]


def many(n, max_tokens=60, seed=1, **fields):
    return request(text(seed, 20), max_tokens, sampling={"n": n, "temperature": 1}, **fields)


def steps_until_started(engine, ticket, most=200):
    for steps in range(most):
        if any(isinstance(event, Started) for event in ticket.events):
            return steps
        engine.step()
    pytest.fail("it starved")


def running(engine, ticket):
    return sum(choice in engine.scheduler._running for choice in ticket.choices)


def assert_as_alone(ticket, info=None):
    cold = Stepper(FakeBackend(**info or {}), prefix_cache=False)
    assert bits(ticket.completions) == bits(cold.run(ticket.choices[0].request))


@pytest.mark.parametrize("info", INFOS)
def test_a_short_request_does_not_wait_for_anothers_choices(info):
    engine = Stepper(FakeBackend(**info), max_running=4)
    crowd = engine.submit(many(12))
    engine.step(30)
    assert steps_until_started(engine, engine.submit(request(text(2, 20)))) <= 3
    engine.drain()
    assert engine.stats.preemptions == 1
    assert engine.stats.preempted_tokens < 16 or "decode_equals_prefill" in info
    assert_as_alone(crowd, info)


def test_it_does_not_wait_when_they_fill_the_kv_pool_either():
    engine = Stepper(FakeBackend(), kv_tokens=320)
    crowd = engine.submit(many(12))
    engine.step(30)
    assert steps_until_started(engine, engine.submit(request(text(2, 90)))) == 1
    engine.drain()
    assert_as_alone(crowd)


def test_requests_with_many_choices_get_equal_shares():
    engine = Stepper(FakeBackend(), max_running=9)
    tickets = [engine.submit(many(30, 500))]
    for seed, shares in ((2, [5, 4]), (3, [3, 3, 3])):
        engine.step(5)
        tickets.append(engine.submit(many(30, 500, seed)))
        engine.step(8)
        assert [running(engine, ticket) for ticket in tickets] == shares
    before = engine.stats.preemptions
    engine.step(20)
    assert engine.stats.preemptions == before


def test_with_one_slot_requests_take_turns():
    engine, order = Stepper(FakeBackend(), max_running=1), []
    tickets = [engine.submit(many(3, 2, seed)) for seed in (1, 2)]
    while engine.scheduler.busy:
        engine.step()
        order += [index for index, each in enumerate(tickets) if each.events and isinstance(each.events[-1], Finished)]
        for ticket in tickets:
            ticket.events.clear()
    assert order == [0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("queued", [1, 100])
def test_a_short_request_overtakes_prompts_that_do_not_fit(queued):
    engine = Stepper(FakeBackend(), kv_tokens=1600, chunk_tokens=64, patience=Patience(overdue=4))
    engine.submit(request(text(1, 600), 300))
    large = [engine.submit(request(text(seed, 1200), 1)) for seed in range(2, 2 + queued)]
    engine.step(50)
    assert steps_until_started(engine, engine.submit(request(text(0, 30)))) == 1
    assert not any(ticket.events for ticket in large)


def test_it_gets_its_share_of_the_slots_from_behind_many_of_those():
    engine = Stepper(FakeBackend(), kv_tokens=1600, chunk_tokens=64, max_running=4)
    engine.submit(request(text(1, 600), 300), many(8, 300))
    engine.step(20)
    for seed in range(50):
        engine.submit(request(text(2 + seed, 1200), 1))
    assert steps_until_started(engine, engine.submit(request(text(0, 30)))) == 1


def test_an_overdue_prompt_that_waits_for_an_earlier_one_holds_up_none_that_fit_beside_it():
    engine = Stepper(FakeBackend(), Patience(overdue=4, grace=4), kv_tokens=3200, chunk_tokens=128)
    engine.submit(request(text(1, 1400), 300))
    large = engine.submit(request(text(2, 2000), 1))
    engine.step(50)
    for seed in range(3, 12):
        assert steps_until_started(engine, engine.submit(request(text(seed, 300), 1))) <= 4
    assert not large.events


def test_a_long_queue_on_a_full_pool_is_looked_at_only_in_part(monkeypatch):
    engine, lookups = Stepper(FakeBackend(), kv_tokens=320), []
    monkeypatch.setattr(engine.scheduler, "audit", lambda: None)
    for seed in range(500):
        engine.submit(request(text(seed, 200), 1))
    match = engine.scheduler._cache.match
    monkeypatch.setattr(engine.scheduler._cache, "match", lambda *arguments: lookups.append(1) or match(*arguments))
    engine.step()
    assert 0 < len(lookups) < 100


@pytest.mark.parametrize("info", INFOS)
@pytest.mark.parametrize("tokens", [20, 200])
def test_a_stream_of_smaller_requests_does_not_starve_a_large_one(info, tokens):
    patience = Patience(overdue=20, grace=10, review=4)
    engine = Stepper(FakeBackend(**info), patience, kv_tokens=1024, chunk_tokens=128)
    stream = [engine.submit(request(text(1, tokens), 10))]
    engine.step()
    large = engine.submit(request(text(2, 1010), 1))
    for step in range(60):
        if step % 4 == 0:
            stream.append(engine.submit(request(text(3 + step, tokens), 100)))
        engine.step()
    assert large.finished
    engine.drain()
    for ticket in (large, *stream[:4]):
        assert_as_alone(ticket, info)


def test_a_requests_preempted_choices_wait_in_the_order_of_their_places():
    """Otherwise one could preempt a later request that still ranks before it, again and again."""
    queue, choices = FairQueue(), Stepper(FakeBackend()).submit(many(4)).choices
    queue.add(choices)
    for change, indices in ((queue.start, (0, 1, 2)), (queue.preempt, (0, 2, 1))):
        for index in indices:
            change(choices[index])
    assert list(queue.in_order()) == choices


def test_a_large_request_never_preempts_one_that_came_before_it():
    engine = Stepper(FakeBackend(), Patience(overdue=4, grace=4, review=1), kv_tokens=320)
    engine.submit(request(text(1, 100), 100))
    engine.submit(request(text(2, 300), 1))
    engine.drain()
    assert engine.stats.preemptions == 0


def test_a_lower_priority_value_starts_first():
    engine = Stepper(FakeBackend(), max_running=1)
    ticket = engine.submit(*(request(text(n, 20), priority=value) for n, value in enumerate([5, 0, -3, 0])))
    engine.drain()
    assert [event.request for event in ticket.events if isinstance(event, Started)] == [2, 1, 3, 0]


@pytest.mark.parametrize("short", [{"max_running": 2}, {"kv_tokens": 1600}])
def test_it_preempts_the_worst_priority_for_a_slot_or_for_pages(short):
    engine = Stepper(FakeBackend(), chunk_tokens=640, **short)
    worst, middle = (engine.submit(request(text(value, 600), 50, priority=value)) for value in (2, 1))
    engine.step(5)
    assert steps_until_started(engine, engine.submit(request(text(3, 700), 5))) <= 2
    assert (running(engine, worst), running(engine, middle)) == (0, 1)
    engine.drain()
    assert_as_alone(worst)


def test_a_full_kv_pool_preempts_the_worst_priority_though_it_came_first():
    engine = Stepper(FakeBackend(), kv_tokens=192)
    worse = engine.submit(request(text(1, 70), 40, priority=1))
    engine.step()
    better = engine.submit(request(text(2, 70), 40))
    while not engine.stats.preemptions:
        engine.step()
    assert (running(engine, worse), running(engine, better)) == (0, 1)


def test_an_urgent_prompt_does_not_wait_behind_a_slow_prefill_of_its_prefix():
    engine = Stepper(FakeBackend(), chunk_tokens=64)
    engine.submit(request(text(1, 2000), priority=1), request(text(2, 2000)))
    engine.step()
    assert steps_until_started(engine, engine.submit(request(text(1, 2000)[:300], priority=-1))) <= 6


@pytest.mark.parametrize("priority", [0.5, "1", 2**63])
def test_a_priority_is_a_64_bit_integer(priority):
    with pytest.raises(RequestError, match="priority"):
        request([1], priority=priority)
