"""Pauses, updates and adapters through the engine's thread, on the fake back end."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
import torch

from fake_backend import FakeEngine
from samebits_engine import CheckpointError, EngineOptions, ErrorKind, Finished, FinishReason, UnknownAdapterError
from samebits_engine._named_tensors import path_or_mapping
from samebits_engine._scheduler import recovery
from stepping import bits, request, text
from waiting import wait_until

TIMEOUT = 20
CALLS = {
    "pause": lambda engine: engine.pause(),
    "resume": lambda engine: engine.resume(),
    "update_weights": lambda engine: engine.update_weights("second"),
    "load_adapter": lambda engine: engine.load_adapter("a", "a"),
    "unload_adapter": lambda engine: engine.unload_adapter("a"),
}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def engine(pool):
    with FakeEngine() as engine:
        yield engine


def halfway(engine, pool, asked):
    """Pause a call of `generate` after its first token."""

    def pause_behind_this_step(chunks):
        engine.backend.before_forward = lambda chunks: None
        pool.submit(engine.pause)
        wait_until(lambda: engine._core._commands)

    engine.backend.before_forward = pause_behind_this_step
    generating = pool.submit(engine.generate, [asked])
    wait_until(lambda: engine.stats().paused)
    assert engine.stats().generated_tokens > 0
    return generating


def endless(engine):
    engine.backend.before_forward = lambda chunks: time.sleep(0.01)
    inbox = SimpleQueue()
    engine.submit([request([1], None)], inbox.put)
    inbox.get(timeout=TIMEOUT)
    return inbox


def test_generate_starts_again_with_the_seed_that_it_drew_and_an_adapter_that_is_gone(engine, pool):
    engine.load_adapter("a", "x")
    sampling = {"temperature": 1, "seed": None, "n": 2}
    generating = halfway(engine, pool, request([1, 2], 9, adapter="a", sampling=sampling))
    drawn = next(iter(engine._core._jobs)).seed
    engine.unload_adapter("a")
    assert engine.update_weights("second") == engine.fingerprint == engine.numerics["weights"] == "second"
    engine.resume()
    got = generating.result(TIMEOUT)
    with FakeEngine(fingerprint="second") as fresh:
        fingerprint = fresh.load_adapter("b", "x")
        assert bits(got) == bits(fresh.generate([request([1, 2], 9, adapter="b", sampling=sampling | {"seed": drawn})]))
    assert {(each.seed, each.fingerprint) for each in got} == {(drawn, fingerprint)}
    assert engine.stats().finished["weights_updated"] == 2


def test_generate_returns_what_it_has_if_updates_keep_overtaking_it(engine, pool):
    engine.backend.before_forward = lambda chunks: time.sleep(0.01)
    generating = pool.submit(engine.generate, [request([1], None)])
    for update in range(9):
        wait_until(lambda update=update: engine.stats().prompt_tokens > update)
        engine.update_weights(f"weights {update}")
    [got] = generating.result(TIMEOUT)
    assert (got.finish_reason, got.fingerprint, bool(got.tokens)) == (FinishReason.WEIGHTS_UPDATED, "weights 7", True)


def test_generate_ends_with_an_error_if_the_engine_closes_before_it_can_start_again(engine, pool):
    generating = halfway(engine, pool, request([1, 2], 9))
    engine.backend.before_update = lambda weights: engine.close()
    engine.update_weights("second")
    assert generating.result(TIMEOUT)[0].error_kind is ErrorKind.ENGINE_STOPPED


def test_a_paused_engine_is_healthy_and_flushes_and_closes(engine, pool):
    generating = halfway(engine, pool, request([1, 2], 9))
    assert (engine.paused, engine.healthy, engine.flush_cache()) == (True, True, "stored")
    assert engine._core._longest_wait() is None
    engine.close()
    assert generating.result(TIMEOUT)[0].error_kind is ErrorKind.ENGINE_STOPPED


@pytest.mark.parametrize(("mode", "reason"), [("wait", FinishReason.LENGTH), ("abort", FinishReason.ABORTED)])
def test_pause_returns_after_the_last_event(engine, mode, reason):
    engine.backend.before_forward, events = lambda chunks: time.sleep(0.001), []
    engine.submit([request([1], 30 if mode == "wait" else None)], events.extend)
    engine.pause(mode)
    assert (events[-1].reason, engine.stats().running) == (reason, 0)


@pytest.mark.parametrize("call", ["resume", "abort", "close"])
def test_a_pause_that_waits_can_be_ended(engine, pool, call):
    endless(engine)
    pausing = pool.submit(engine.pause, "wait")
    wait_until(lambda: engine.paused)
    assert not pausing.done()
    engine.pause(call) if call == "abort" else getattr(engine, call)()
    assert repr(pausing.exception(TIMEOUT)) == repr(RuntimeError("the engine was closed") if call == "close" else None)


def test_lost_weights_stop_the_engine(engine):
    inbox, causes = endless(engine), SimpleQueue()
    engine.on_failure(causes.put)
    engine.backend.before_update = lambda weights: 1 / 0
    with pytest.raises(RuntimeError, match="the engine stopped: ZeroDivisionError"):
        engine.update_weights("second")
    *_, last = (event for _ in range(inbox.qsize()) for event in inbox.get())
    assert (last.error_kind, last.error, engine.healthy) == (ErrorKind.ENGINE_STOPPED, causes.get(), False)


def test_a_refused_update_leaves_the_engine_serving(engine):
    with pytest.raises(CheckpointError, match="damaged"):
        engine.update_weights("damaged")
    assert (engine.generate([request([1])])[0].fingerprint, engine.stats().weight_updates_refused) == ("fake", 1)


def test_an_update_has_a_time_limit_of_its_own(monkeypatch):
    monkeypatch.setattr(recovery, "_WATCH_SECONDS", 0.002)
    health, wake = [], threading.Event()

    def slow(weights):
        with monkeypatch.context() as limits:
            limits.setattr(recovery, "_SECONDS_UNTIL_UNHEALTHY", 0)
            limits.setattr(recovery, "_SECONDS_UNTIL_STOPPED", 0.004)
            time.sleep(0.1)
            health.append(engine.healthy)

    with FakeEngine() as engine:
        engine.backend.before_update = slow
        assert (engine.update_weights("second"), health) == ("second", [True])
        monkeypatch.setattr(recovery, "_SECONDS_FOR_AN_UPDATE", 0.01)
        engine.backend.before_update = lambda weights: wake.wait()
        with pytest.raises(RuntimeError, match="an update of the weights has not ended"):
            engine.update_weights("third")
    wake.set()
    wait_until(lambda: engine.backend.closed)


@pytest.mark.parametrize("name", CALLS)
def test_a_listener_and_the_user_of_a_closed_engine_are_refused(engine, name):
    errors = SimpleQueue()

    def listen(events):
        try:
            CALLS[name](engine)
        except RuntimeError as error:
            errors.put(str(error))

    engine.submit([request([1], 1)], listen)
    assert errors.get(timeout=TIMEOUT).startswith(f"{name} waits for the engine's thread")
    engine.close()
    with pytest.raises(RuntimeError, match="the engine is closed"):
        CALLS[name](engine)


@pytest.mark.parametrize("seed", range(3))
def test_calls_from_many_threads_all_end_and_no_job_mixes_weights(engine, pool, seed):
    asked, answers = [request(text(1, 40), 6), request(text(2, 9), 3)], []

    def act(chance):
        actions = [
            lambda: engine.pause(chance.choice(["keep", "wait", "abort"])),
            lambda: engine.update_weights(chance.choice(["fake", "second", "damaged"])),
            lambda: engine.load_adapter("a", chance.choice("xy"), replace=True),
            lambda: engine.unload_adapter("a"),
            engine.flush_cache,
            *[engine.resume] * 5,
        ]
        with contextlib.suppress(RuntimeError):
            while True:
                with contextlib.suppress(CheckpointError, UnknownAdapterError):
                    chance.choice(actions)()

    def generate():
        with contextlib.suppress(RuntimeError):
            while True:
                got = engine.generate(asked)
                if all(each.finish_reason is FinishReason.LENGTH for each in got):
                    answers.append(got)

    threads = [pool.submit(act, random.Random(10 * seed + each)) for each in range(3)]
    threads += [pool.submit(generate) for _ in range(2)]
    wait_until(lambda: len(answers) >= 10 and engine.stats().weight_updates >= 10)
    assert engine.healthy
    for thread in [*threads, *(pool.submit(engine.close) for _ in range(2))]:
        thread.result(TIMEOUT)
    for weights in ("fake", "second"):
        with FakeEngine(fingerprint=weights) as fresh:
            expected = bits(fresh.generate(asked))
        assert all(bits(got) == expected for got in answers if got[0].fingerprint == weights)


def test_the_registry_refuses_with_the_cause(monkeypatch):
    monkeypatch.setattr("samebits_engine._scheduler.served.MOST_ADAPTERS", 2)
    with FakeEngine(EngineOptions(max_loras=1, max_lora_rank=16)) as engine:
        loaded = {name: engine.load_adapter(name, name, config={"r": 16}) for name in "ab"}
        refusals = {
            "loaded already": lambda: engine.load_adapter("a", "x"),
            "2 adapters are loaded": lambda: engine.load_adapter("c", "x"),
            "name must be": lambda: engine.load_adapter("", "x"),
            "rank 17, but max_lora_rank is 16": lambda: engine.load_adapter("a", "x", config={"r": 17}, replace=True),
            "is damaged": lambda: engine.load_adapter("a", "damaged", replace=True),
            "no adapter named 'c'": lambda: engine.unload_adapter("c"),
            "no adapter named 'd'": lambda: engine.generate([request([1]), request([1], adapter="d")]),
            "mode must be": lambda: engine.pause("later"),
        }
        for cause, call in refusals.items():
            with pytest.raises(ValueError, match=cause):
                call()
        stats = engine.stats()
        assert (engine.adapters, stats.adapters_loaded, stats.waiting, engine.paused) == (loaded, 2, 0, False)
        engine.update_weights("second")
        assert engine.adapters.keys() == loaded.keys()
        assert set(engine.adapters.values()).isdisjoint(loaded.values())


def test_a_job_can_be_submitted_again(engine):
    first, second = SimpleQueue(), SimpleQueue()
    job = engine.submit([request(text(1, 9), 1, score_prompt=True, sampling={"seed": None})], first.put)
    before = first.get(timeout=TIMEOUT)
    engine.update_weights("second")
    job.resubmit(second.put)
    after = second.get(timeout=TIMEOUT)
    assert (after[0].seed, after[0].fingerprint, type(after[-1])) == (before[0].seed, "second", Finished)
    assert after[0].prompt_scores != before[0].prompt_scores


def test_an_iterator_may_use_its_buffer_again_and_parameters_are_not_copied():
    buffer, model = torch.zeros(2), torch.nn.Linear(2, 2)
    tensors = path_or_mapping((str(value), buffer.fill_(value)) for value in (1, 2))
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == {"1": [1, 1], "2": [2, 2]}
    for weights in (model.named_parameters(), model.state_dict(), model.state_dict().items()):
        assert path_or_mapping(weights)["weight"].data_ptr() == model.weight.data_ptr()


@pytest.mark.parametrize("weights", ["", None, b"folder", [torch.zeros(2)], [("a", 1)], [("a", torch.zeros(1))] * 2])
def test_what_is_neither_a_path_nor_named_tensors_is_refused(engine, weights):
    with pytest.raises(CheckpointError):
        engine.update_weights(weights)
    assert engine.healthy
