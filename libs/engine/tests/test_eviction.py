"""Reuse with pools that are too small: it falls in proportion, and never off a cliff."""

import random
from types import SimpleNamespace

import pytest

from agent_traces import SYSTEM_TOKENS, Workload, replay
from fake_backend import FakeBackend
from samebits_engine import TierOptions
from samebits_engine._cache import forecast, hit_rates
from stepping import Stepper, account, bits, request, text

ASK = [1, 2, 3]


class Chat:
    """Each turn adds a message. With `rewritten`, the next prompt does not repeat the reply's tokens."""

    def __init__(self, seed, tokens=300, reply=20, *, rewritten=False, **fields):
        self.history, self.reply, self.rewritten, self.fields = text(seed, tokens), reply, rewritten, fields
        self.last_fork, self.resumed = None, []
        """For each later turn, the share of its last one that it reused."""

    def ask(self):
        return request(self.history + ASK, self.reply, fork=len(self.history), **self.fields)

    def hear(self, completion):
        if self.last_fork is not None:
            self.resumed.append(min(completion.cache_report.cached_tokens / (self.last_fork // 16 * 16), 1))
        self.last_fork = len(self.history)
        self.history += ([9] * 8 if self.rewritten else ASK + completion.token_ids) + text(len(self.history), 12)


def take_turns(engine, chats, rounds):
    for _ in range(rounds):
        for chat in chats:
            chat.hear(engine.one(chat.ask()))
    return share_resumed(chats)


def share_resumed(chats):
    resumed = [hit for chat in chats for hit in chat.resumed]
    return sum(resumed) / len(resumed)


@pytest.mark.parametrize("rewritten", [False, True])
@pytest.mark.parametrize("snapshots", [12, 13, 20, 28])
def test_one_slot_for_each_chat_is_enough(snapshots, rewritten):
    chats = [Chat(seed, rewritten=rewritten) for seed in range(12)]
    assert take_turns(Stepper(FakeBackend(), snapshots=snapshots), chats, 4) == 1


@pytest.mark.parametrize("rewritten", [False, True])
def test_long_chats_and_their_hints_leave_short_chats_their_slots(rewritten):
    chats = [Chat(seed, 60 * 2 ** (seed % 6), rewritten=rewritten, anchors=[20]) for seed in range(12)]
    take_turns(Stepper(FakeBackend(), snapshots=14), chats, 4)
    assert min(share for chat in chats for share in chat.resumed) > 0.95


@pytest.mark.parametrize("snapshots", [1, 3, 6, 9])
def test_with_fewer_slots_hits_fall_in_proportion(snapshots):
    chats = [Chat(seed) for seed in range(12)]
    assert take_turns(Stepper(FakeBackend(), snapshots=snapshots), chats, 6) >= 0.8 * snapshots / 12


@pytest.mark.parametrize("write_policy", ["through", "back"])
def test_a_host_cache_that_is_short_too_brings_no_cliff(write_policy):
    tiers = TierOptions(host_cache=30_000, write_policy=write_policy)
    assert take_turns(Stepper(FakeBackend(), snapshots=8, tiers=tiers), [Chat(seed) for seed in range(12)], 6) >= 0.45


@pytest.mark.parametrize("snapshot_bytes", [0, 64])
def test_agents_that_take_turns_on_a_short_kv_pool_keep_its_share(snapshot_bytes):
    chats = [Chat(seed, reply=2) for seed in range(32)]
    engine = Stepper(FakeBackend(snapshot_bytes=snapshot_bytes), kv_tokens=int(0.65 * 32 * 370))
    assert take_turns(engine, chats, 5) > 0.55


@pytest.mark.parametrize(("max_running", "pause", "share"), [(32, 0, 0.55), (32, 3, 0.55), (8, 1, 0.55), (32, 30, 0.4)])
def test_so_do_agents_that_all_run_at_once(max_running, pause, share):
    """Their running turns alone would fill the pool, so this is up to admission.

    With the long pause, none has come back before the first round has been evicted, so only later rounds hit.
    """
    chats, chance = [Chat(seed) for seed in range(32)], random.Random(0)
    engine = Stepper(FakeBackend(), kv_tokens=int(0.65 * 32 * 410), max_running=max_running)
    due, tickets, step = {chat: chance.randrange(20) for chat in chats}, {}, 0
    while due or tickets:
        for chat in [chat for chat, at in due.items() if at <= step]:
            del due[chat]
            tickets[chat] = engine.submit(chat.ask())
        engine.step()
        step += 1
        for chat in [chat for chat, ticket in tickets.items() if ticket.finished]:
            chat.hear(*tickets.pop(chat).completions)
            if len(chat.resumed) < 4:
                chat.reply, due[chat] = chance.randint(10, 30), step + pause
    assert share_resumed(chats) > share


def test_new_chats_take_over_from_abandoned_ones_that_were_much_longer():
    engine = Stepper(FakeBackend(), snapshots=6)
    take_turns(engine, [Chat(seed, 3000, reply=1) for seed in range(6)], 4)
    take_turns(engine, chats := [Chat(seed, 100) for seed in range(10, 15)], 10)
    assert all(chat.resumed[-5:] == [1] * 5 for chat in chats)


@pytest.mark.parametrize("short", [{"snapshots": 8}, {"kv_tokens": 2400}])
def test_after_a_crowd_has_left_a_new_chat_misses_at_most_its_first_return(short):
    engine = Stepper(FakeBackend(), **short)
    take_turns(engine, [Chat(seed, reply=1) for seed in range(30)], 3)
    take_turns(engine, chats := [Chat(seed, reply=1) for seed in (40, 41)], 6)
    assert [chat.resumed[1:] for chat in chats] == [[1] * 4] * 2


def test_after_an_idle_night_it_misses_nothing(monkeypatch):
    engine = Stepper(FakeBackend(), snapshots=8)
    take_turns(engine, [Chat(seed, reply=1) for seed in range(30)], 3)
    morning = hit_rates.time.monotonic() + 8 * 3600
    monkeypatch.setattr(hit_rates, "time", SimpleNamespace(monotonic=lambda: morning))
    assert take_turns(engine, [Chat(seed, reply=1) for seed in (40, 41)], 4) == 1


def test_requests_with_many_choices_do_not_lock_out_a_new_prefix():
    engine = Stepper(FakeBackend(), snapshots=4)
    for seed in range(4):
        engine.run(request(text(seed, 100), 1, sampling={"n": 128}))
    asked = [request(text(9, 100) + text(ending, 40), 1, anchors=[100]) for ending in range(6)]
    assert [engine.one(each).cache_report.cached_tokens for each in asked][2:] == [96] * 4


def test_requests_that_never_return_do_not_push_out_chats():
    engine, chats = Stepper(FakeBackend(), snapshots=6), [Chat(seed) for seed in range(4)]
    for turn in range(8):
        for index, chat in enumerate(chats):
            chat.hear(engine.one(chat.ask()))
            for other in range(3):
                engine.run(request(text(1000 + 12 * turn + 3 * index + other, 300), 1))
    assert all(chat.resumed[-4:] == [1] * 4 for chat in chats)


def test_a_batch_on_one_head_computes_it_once_with_as_few_snapshots_as_running_slots():
    engine, head = Stepper(FakeBackend(), snapshots=8, max_running=8), text(1, 1024)
    engine.run(*(request(head + text(ending, 40), 1) for ending in range(32)))
    assert engine.stats.computed_tokens == 1024 + 32 * 40


def test_a_leader_that_ends_at_once_does_not_evict_the_snapshot_that_its_followers_wait_for():
    engine, head = Stepper(FakeBackend(), snapshots=1), text(1, 64)
    completions = engine.run(*(request(head + text(ending, 960), 0) for ending in range(3)))
    assert [each.cache_report.cached_tokens for each in completions] == [0, 64, 64]


@pytest.mark.parametrize("short", [{"snapshots": 2}, {"kv_tokens": 720}])
def test_a_queued_request_protects_what_it_will_reuse(short):
    engine, asked = Stepper(FakeBackend(), max_running=1, **short), request(text(1, 100))
    engine.run(asked)
    for seed in range(2, 12):
        engine.submit(request(text(seed, 600), 1))
    ticket = engine.submit(asked)
    engine.drain()
    assert account(*ticket.completions) == {"device": 96, "alignment": 4}


def test_a_claim_never_keeps_a_request_that_needs_the_whole_pool_from_running():
    engine, small, whole = Stepper(FakeBackend(), kv_tokens=320), request(text(1, 100)), request(text(2, 315))
    engine.run(small)
    tickets = [engine.submit(whole), engine.submit(small)]
    engine.drain()
    assert [bits(each.completions) for each in tickets] == [bits(Stepper(FakeBackend()).run(r)) for r in (whole, small)]


def test_kv_that_no_snapshot_can_use_goes_before_older_kv_that_one_can():
    engine, kept = Stepper(FakeBackend(), snapshots=2, kv_tokens=1840), request(text(1, 1600))
    engine.run(kept)
    for seed in range(2, 5):
        engine.run(request(text(seed, 100), 0))
    assert engine.stats.pages_evicted > 0
    assert account(engine.one(kept))["device"] == 1584


def test_a_reply_that_calls_a_tool_is_kept_before_one_that_waits_for_a_person():
    turns = Workload(pause=lambda chance, _: chance.randint(20, 200), person=30, agents=16, turns=300).trace(0)
    unmarked = [type(turn)(turn.chat, turn.arrival, turn.prompt, turn.output_tokens) for turn in turns]
    reused = [sum(max(n - SYSTEM_TOKENS, 0) for n in replay(each, snapshots=6)) for each in (turns, unmarked)]
    assert reused[0] > 1.03 * reused[1]


def test_the_forecast_forgets_old_entries(monkeypatch):
    for module in (hit_rates, forecast):
        monkeypatch.setattr(module, "ENTRIES", 64)
    engine = Stepper(FakeBackend(), snapshots=8)
    assert take_turns(engine, [Chat(seed, 40, reply=1) for seed in range(6)], 30) == 1
    assert len(engine.scheduler._cache.retention._forecast._marks) <= 2 * 65
