"""The lower tiers on real kernels and tiny checkpoints with random weights.

Every answer is compared bit for bit with a run that has no cache, and every ledger is audited after each step.
"""

import contextlib
import functools
import threading
from concurrent.futures import Future

import attrs
import pytest
import torch

from checkpoints import hybrid_model, llama_model, write_checkpoint
from samebits_engine import Engine, EngineOptions, Published, RequestError, TierOptions
from samebits_engine._runner.cpu.runner import CpuRunner
from samebits_hicache import Chain, Component, Schema
from stepping import Stepper, bits, request, text
from tier_rig import MemoryStore

pytestmark = pytest.mark.slow

PROMPT = text(1, 330)
TOP = {"top_logprobs": 3}
ASK = request(PROMPT, 6, sampling=TOP, anchors=[100])
"""Leaves snapshots at 96 and 320."""
ROOMY = 2**24


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), hybrid_model())


@pytest.fixture(scope="module")
def cold(hybrid):
    with Engine(hybrid, EngineOptions(prefix_cache=False, threads=1, max_running=1, kv_tokens=1024)) as engine:
        yield lambda *requests: bits(engine.generate(requests))


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level("INFO")


@pytest.fixture
def store():
    store = MemoryStore()
    yield store
    store.open.set()


@pytest.fixture
def start(hybrid):
    """Engines whose unused slots hold NaN. In the end none may have leaked a slot or a buffer."""

    def make(model=hybrid, **options):
        tiers = {name: options.pop(name) for name in attrs.fields_dict(TierOptions) if name in options}
        backend = stack.enter_context(contextlib.closing(CpuRunner(model, 1)))
        pools = {"kv_tokens": 2048, "snapshots": 16, "max_running": 4}
        engine = Stepper(backend, tiers=TierOptions(**tiers), **pools | options)
        for pool in (*backend.memory.kv, backend.memory.states.pool):
            pool.fill_(torch.nan)
        stack.callback(finish, engine)
        return engine

    def finish(engine):
        engine.flush()
        stats = engine.stats
        assert (stats.pages_used, stats.snapshots_used, stats.tiers.host_used, stats.tiers.staging_used) == (0, 0, 0, 0)
        engine.scheduler.close()

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def answer(cold):
    """The report of an answer that has the bits of a cold run."""

    def run(engine, asked=ASK):
        completion = engine.one(asked)
        assert bits([completion]) == cold(asked)
        return completion.cache_report

    return run


def reused(report):
    return tuple(report.reused[tier] for tier in ("device", "host", "storage"))


def crowd_out(engine, length=400):
    engine.one(request(text(50, length - 1), 1))


def chain_of(engine, salt=""):
    info = engine.config.info
    kv = Component("kv", info.page_bytes, cumulative=True)
    snapshot = Component("snapshot", info.snapshot_bytes, cumulative=False)
    return Chain(Schema(info.fingerprint, 16, [kv, snapshot]), PROMPT, salt)


@pytest.mark.parametrize("policy", ["through", "back"])
@pytest.mark.parametrize(("evicted", "tiers"), [(400, (0, 320, 0)), (240, (160, 160, 0))], ids=["whole", "tail"])
def test_a_host_hit(start, answer, policy, evicted, tiers):
    engine = start(host_cache=ROOMY, kv_tokens=400, write_policy=policy)
    assert reused(answer(engine)) == (0, 0, 0)
    crowd_out(engine, evicted)
    assert reused(answer(engine)) == tiers
    assert reused(answer(engine)) == (320, 0, 0)


def test_two_prefixes_swap_places_through_a_host_tier_that_holds_one(start, answer):
    engine = start(host_cache=260_000, kv_tokens=400, write_policy="back")
    other = request(text(2, 330), 6)
    assert [reused(answer(engine, each)) for each in (ASK, other, ASK)] == [(0, 0, 0), (0, 0, 0), (64, 256, 0)]
    assert engine.stats.tiers.host_evictions > 0


def test_a_snapshot_alone_comes_back_to_kv_that_stayed(start, answer):
    engine = start(host_cache=ROOMY, snapshots=1)
    answer(engine)
    crowd_out(engine)
    assert reused(answer(engine)) == (304, 16, 0)


@pytest.mark.parametrize("policy", ["through", "back"])
def test_a_storage_hit_in_an_engine_with_other_pools(start, answer, tmp_path, policy):
    writer = start(store=tmp_path, write_policy=policy)
    answer(writer)
    writer.flush()
    report = answer(start(store=tmp_path, kv_tokens=512, max_running=1, chunk_tokens=16))
    assert (reused(report), report.prefetch) == ((0, 0, 320), "hit")


@pytest.mark.parametrize(
    ("host_cache", "evicted", "tiers"),
    [(0, 400, (0, 0, 320)), (0, 336, (64, 0, 256)), (ROOMY, 400, (0, 96, 224)), (ROOMY, 336, (64, 32, 224))],
)
def test_mixes_with_storage(start, answer, store, host_cache, evicted, tiers):
    answer(start(store=store))
    engine = start(store=store, host_cache=host_cache, kv_tokens=400, prefetch_threshold=200)
    answer(engine, request(PROMPT[:100], 1))
    crowd_out(engine, evicted)
    assert reused(answer(engine)) == tiers


def test_generated_tokens_come_back_too(start, answer, store):
    output = start(store=store).one(request(PROMPT, 60)).token_ids
    assert reused(answer(start(store=store), request(PROMPT + output + text(2, 9)))) == (0, 0, 384)


def test_a_model_without_recurrent_layers_resumes_at_any_page(start, store, tmp_path):
    llama = write_checkpoint(tmp_path, llama_model())
    start(llama, store=store).one(ASK)
    asked = request(PROMPT[:290] + text(2, 20), sampling=TOP)
    completion = start(llama, store=store).one(asked)
    assert reused(completion.cache_report) == (0, 0, 288)
    assert bits([completion]) == bits(start(llama, prefix_cache=False).run(asked))


def test_a_wrong_block_would_change_the_answer(start, answer, cold, store):
    answer(start(store=store))
    for component in ("kv", "snapshot"):
        engine = start(store=store)

        def spoil(moves, copy_in=engine.backend.copy_in, component=component):
            zeroed = [attrs.evolve(move, data=bytes(len(move.data))) for move in moves if move.component == component]
            return copy_in([*moves, *zeroed])

        engine.backend.copy_in = spoil
        assert bits(engine.run(ASK)) != cold(ASK)


def test_a_fetch_does_not_take_the_snapshot_of_a_choice_that_starts_in_the_same_step(start, cold):
    engine = start(host_cache=ROOMY, snapshots=1)
    other = request(text(2, 200), 1, sampling=TOP)
    engine.run(request(PROMPT, 1))
    engine.run(other)
    next_turn = request([*other.prompt, *text(3, 40)], sampling=TOP)
    completions = engine.run(next_turn, ASK)
    assert [reused(each.cache_report) for each in completions] == [(192, 0, 0), (304, 16, 0)]
    assert bits(completions) == cold(next_turn, ASK)


def test_siblings_read_their_prefix_once(start, answer, cold, store):
    answer(start(store=store))
    engine = start(store=store)
    siblings = [request(PROMPT + text(seed, 20), sampling=TOP) for seed in (2, 3, 4)]
    completions = engine.run(*siblings)
    assert [reused(each.cache_report) for each in completions] == [(0, 0, 320), (320, 0, 0), (320, 0, 0)]
    assert bits(completions) == cold(*siblings)


def test_a_preempted_request_comes_back_from_the_host(start, cold):
    asked = [request(text(seed, 150), 200, sampling=TOP) for seed in (2, 3)]
    twice = []
    for host_cache in (0, ROOMY):
        engine = start(host_cache=host_cache, kv_tokens=400)
        assert bits(engine.run(*asked)) == cold(*asked)
        assert engine.stats.preemptions == 1
        twice.append(engine.stats.prefilled_twice["preemption"])
    assert twice[1] < 16 < 150 < twice[0]


@pytest.mark.parametrize("component", ["kv", "snapshot"])
@pytest.mark.parametrize("damage", ["flip", "truncate", "other_salt"])
def test_a_damaged_block_is_named_and_written_again(start, answer, store, caplog, component, damage):
    writer = start(store=store)
    writer.run(ASK, attrs.evolve(ASK, cache_salt="other"))
    chains = chain_of(writer), chain_of(writer, "other")
    victim, twin = ((each.path(192, 208) if component == "kv" else each.state(320))[0].key for each in chains)
    value = store.values[victim]
    flipped = value[:-1] + bytes([value[-1] ^ 1])
    store.values[victim] = {"flip": flipped, "truncate": value[:-1], "other_salt": store.values[twin]}[damage]

    engine = start(store=store)
    report = answer(engine)
    assert (reused(report), report.recomputed["corrupt"], report.prefetch) == ((0, 0, 96), 224, "corrupt")
    assert engine.stats.prefilled_twice["restore"] == 224
    assert f"the {component} block {victim.hex()}" in caplog.text
    assert store.values[victim] == value


def test_kv_without_its_snapshot(start, answer, store):
    answer(writer := start(store=store))
    for position in (96, 320):
        del store.values[chain_of(writer).state(position)[0].key]
    report = answer(start(store=store))
    assert (reused(report), report.recomputed["no_snapshot"], report.prefetch) == ((0, 0, 0), 320, "no_snapshot")


def test_a_branch_in_stored_kv_gets_a_snapshot(start, answer, store):
    answer(start(store=store))
    reports = [answer(start(store=store), request(PROMPT[:280] + text(seed, 50))) for seed in (2, 3)]
    assert [reused(each) for each in reports] == [(0, 0, 96), (0, 0, 272)]


def test_another_salt_finds_nothing(start, answer, store):
    answer(start(store=store))
    report = answer(start(store=store), attrs.evolve(ASK, cache_salt="other"))
    assert (reused(report), report.prefetch) == ((0, 0, 0), "cold")


def test_other_weights_of_the_same_shape_neither_use_nor_harm_what_is_stored(start, answer, store, tmp_path):
    start(write_checkpoint(tmp_path, hybrid_model(seed=1)), store=store).run(ASK)
    theirs = dict(store.values)
    report = answer(start(store=store))
    assert (reused(report), report.prefetch) == ((0, 0, 0), "cold")
    assert len(store.values) == 2 * len(theirs)
    assert theirs.items() <= store.values.items()


def test_the_threshold_and_the_rate(start, answer, store):
    answer(start(store=store))
    engine = start(store=store, prefetch_rate=0.001)
    prompts = [PROMPT[:255], text(2, 256), text(3, 256)]
    assert [answer(engine, request(each)).prefetch for each in prompts] == ["below_threshold", "cold", "rate_limited"]


def test_a_restored_snapshot_takes_the_slot_of_a_running_request(start, answer, cold, store):
    answer(start(store=store))
    engine = start(store=store, snapshots=1)
    holder = engine.submit(request(text(2, 40), 1900))
    engine.step()
    ticket = engine.submit(ASK)
    while not ticket.completions:
        engine.step()
    engine.cancel(holder)
    assert ticket.completions[0].cache_report.reused["storage"] == 320
    assert bits(ticket.completions) == cold(ASK)


def test_a_snapshot_that_finds_no_slot_is_declined(start, answer, cold, store):
    answer(start(store=store))
    completions = start(store=store, snapshots=0).run(ASK)
    report = completions[0].cache_report
    assert (report.prefetch, report.recomputed["declined"]) == ("declined", 320)
    assert bits(completions) == cold(ASK)


def test_a_frozen_store_holds_up_nobody_else(start, answer, cold, store):
    engine = start(store=store, max_running=1, prefetch_timeout=600)
    store.open.clear()
    short = request(text(2, 30))
    waiting, overtaking = engine.submit(ASK), engine.submit(short)
    engine.step(4)
    assert (waiting.completions, bits(overtaking.completions)) == ([], cold(short))
    engine.cancel(waiting)
    assert engine.stats.pages_used == engine.stats.pages_evictable
    store.open.set()


def test_a_fetch_gives_its_pages_to_a_running_request_and_begins_again(start, answer, cold, store):
    answer(start(store=store))
    engine = start(store=store, kv_tokens=400, prefetch_timeout=600)
    growing = engine.submit(request(text(2, 30), 80))
    engine.step()
    store.open.clear()
    ticket = engine.submit(ASK)
    engine.step(80)
    assert (len(growing.completions), engine.stats.preemptions) == (1, 0)
    assert engine.stats.tiers.prefetches["declined"] == 1
    store.open.set()
    engine.drain()
    assert (reused(ticket.completions[0].cache_report), bits(ticket.completions)) == ((0, 0, 320), cold(ASK))


def test_a_refused_write_is_named_at_the_later_miss(start, answer, store):
    engine = start(store=store, staging=2**16, kv_tokens=400)
    writable = threading.Event()
    store.before = lambda call: call == "write" and writable.wait()
    ticket = engine.submit(ASK, request(text(50, 399), 1))
    while len(ticket.completions) < 2:
        engine.step()
    writable.set()
    engine.drain()
    assert answer(engine).prefetch == "staging_full"


def prefill_on(prefiller, asked):
    ticket = prefiller.submit(asked)
    prefiller.drain()
    (answer := Future()).set_result(ticket.events[-1].published)
    return answer


@pytest.mark.parametrize("policy", ["through", "back"])
def test_a_handoff_computes_up_to_the_fork_there_and_the_rest_here(start, answer, store, policy):
    prefiller, decoder = (
        start(store=store, write_policy=policy, fork_token=PROMPT[300]),
        start(store=store, prefetch_threshold=10**6),
    )
    decoder.scheduler.prefetcher.use_prefiller(functools.partial(prefill_on, prefiller), 330)
    report = answer(decoder, attrs.evolve(ASK, fork=310))
    assert (reused(report), report.handoff) == ((0, 0, 304), "complete")
    assert (prefiller.stats.computed_tokens, decoder.stats.computed_tokens) == (305, 26 + 5)
    assert answer(decoder, request(text(2, 329))).handoff == "below_threshold"
    assert sum(decoder.stats.prefilled_twice.values()) == 0


def test_a_prefiller_writes_again_what_the_store_has_lost(start, answer, store):
    answer(prefiller := start(store=store))
    store.values.clear()
    decoder = start(store=store)
    decoder.scheduler.prefetcher.use_prefiller(functools.partial(prefill_on, prefiller), 256)
    assert reused(answer(decoder)) == (0, 0, 320)
    assert prefiller.stats.reused["device"] == 320


@pytest.mark.parametrize("change", [{"position": 304}, {"digest": "00"}])
def test_a_handoff_of_another_prefix_is_a_mismatch(start, answer, store, caplog, change):
    decoder = start(store=store)
    (wrong := Future()).set_result(attrs.evolve(Published(320, chain_of(decoder).digest(320).hex()), **change))
    decoder.scheduler.prefetcher.use_prefiller(lambda asked: wrong, 256)
    assert answer(decoder).handoff == "mismatch"
    assert "asked for Published(position=320" in caplog.text


def test_a_handoff_through_another_store_is_counted_as_prefilled_twice(start, answer, store, caplog):
    decoder = start(store=store)
    decoder.scheduler.prefetcher.use_prefiller(functools.partial(prefill_on, start(store=MemoryStore())), 256)
    report = answer(decoder)
    assert (report.handoff, report.recomputed["handoff"]) == ("not_restored", 320)
    assert decoder.stats.prefilled_twice["handoff"] == 320
    assert "prefilled twice, for the cause handoff" in caplog.text


def test_choices_share_one_handoff_which_ends_with_them(start, store):
    decoder, sent = start(store=store), []
    decoder.scheduler.prefetcher.use_prefiller(lambda asked: sent.append(Future()) or sent[-1], 256)
    ticket = decoder.submit(request(PROMPT, sampling={"n": 3}))
    while not sent:
        decoder.step()
    decoder.step(20)
    assert decoder.stats.pages_used == 0
    decoder.cancel(ticket)
    assert [future.cancelled() for future in sent] == [True]


def test_each_wave_of_double_work_is_logged(start, monkeypatch, caplog):
    engine = start(kv_tokens=400)
    for now in (0.0, 1.0, 2.0, 60.0, 61.0):
        monkeypatch.setattr("samebits_engine._api.stats.monotonic", lambda now=now: now)
        engine.run(request(text(2, 399), 1))
        engine.run(request(text(3, 399), 1))
    assert engine.stats.prefilled_twice["eviction"] == 8 * 384
    assert caplog.text.count("prefilled twice, for the cause eviction") == 2


def test_flushing_waits_for_the_store_while_requests_go_on(hybrid, store):
    with Engine(hybrid, EngineOptions(store=store, kv_tokens=1024, tiers=TierOptions(write_policy="back"))) as engine:
        engine.generate([ASK])
        store.open.clear()
        flushing = threading.Thread(target=engine.flush_cache)
        flushing.start()
        engine.generate([request(text(2, 10))])
        assert (flushing.is_alive(), store.values) == (True, {})
        store.open.set()
        flushing.join()
        assert reused(engine.generate([ASK])[0].cache_report) == (0, 0, 320)


def test_options_that_cannot_work_are_refused(hybrid):
    with pytest.raises(ValueError, match="needs the prefix cache"):
        EngineOptions(store="folder", prefix_cache=False)
    with pytest.raises(ValueError, match="store_size needs a store"):
        EngineOptions(store_size=1)
    assert "secret" not in repr(EngineOptions(store="redis://:secret@127.0.0.1"))
    with Engine(hybrid, EngineOptions(kv_tokens=1024)) as engine:
        with pytest.raises(ValueError, match="needs a store"):
            engine.use_prefiller(lambda asked: Future())
        with pytest.raises(RequestError, match="publish needs"):
            engine.generate([request(PROMPT, publish=True)])
