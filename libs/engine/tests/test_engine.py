"""The engine with its thread."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import attrs
import pytest

from fake_backend import FakeEngine
from interrupts import interruptible
from samebits_engine import (
    EngineOptions,
    ErrorKind,
    Finished,
    FinishReason,
    PromptTooLongError,
    RequestError,
    TierOptions,
)
from samebits_engine._scheduler import recovery
from stepping import bits, request, text
from waiting import wait_until

TIMEOUT = 20


@pytest.fixture
def engine():
    with FakeEngine() as engine:
        yield engine


class Inbox:
    def __init__(self):
        self.batches = SimpleQueue()
        self.put = self.batches.put

    def next_finished(self):
        while True:
            if ends := [event for event in self.batches.get(timeout=TIMEOUT) if isinstance(event, Finished)]:
                return ends


def slow_down(engine):
    """A request with no `max_tokens` then outlasts any test."""
    engine.backend.before_forward = lambda chunks: time.sleep(0.01)


def test_generate_orders_completions_by_request_and_choice(engine):
    completions = engine.generate([request(text(1, 40), 9, sampling={"n": 2}), request(text(2, 5), 1)])
    assert [(each.request, each.choice, len(each.tokens)) for each in completions] == [(0, 0, 9), (0, 1, 9), (1, 0, 1)]
    stats = engine.stats()
    assert (stats.prompt_tokens, stats.generated_tokens, stats.finished["length"], stats.running) == (85, 19, 3, 0)
    assert engine.generate([]) == []


def test_many_threads_get_the_answers_of_one(engine):
    requests = [request(text(seed % 3, 60) + text(seed, 20), 10) for seed in range(24)]

    def ask(each):
        engine.flush_cache()
        return engine.generate([each])[0]

    with ThreadPoolExecutor(8) as pool, FakeEngine(EngineOptions(prefix_cache=False, max_running=1)) as cold:
        assert bits(pool.map(ask, requests)) == bits(cold.generate(requests))


def test_the_listener_is_called_once_a_step_with_all_the_jobs_events(engine):
    inbox = Inbox()
    engine.submit([request([1], 2), request([2], 2)], inbox.put)
    kinds = [[type(event).__name__ for event in inbox.batches.get(timeout=TIMEOUT)] for _ in range(2)]
    assert kinds == [["Started", "Generated"] * 2, ["Generated", "Finished"] * 2]


def test_one_bad_request_queues_none(engine):
    with pytest.raises(RequestError, match="the prompt holds token 100, but the vocabulary has 100 tokens"):
        engine.submit([request([1]), request([100])], print)
    engine.flush_cache()
    assert (engine.stats().steps, engine.stats().waiting) == (0, 0)


@pytest.mark.parametrize("sampling", [{"logit_bias": {100: 1}}, {"stop_token_ids": [100]}, {"top_logprobs": 101}])
def test_ids_are_checked_against_the_vocabulary(engine, sampling):
    with pytest.raises(RequestError, match=f"{next(iter(sampling))} .* the vocabulary has 100"):
        engine.generate([request([1], sampling=sampling)])


def test_requests_come_in_a_list(engine):
    with pytest.raises(RequestError, match="a list of Request"):
        engine.generate(request([1]))


def test_a_prompt_may_fill_the_context_only_if_it_asks_for_no_output():
    with FakeEngine(EngineOptions(kv_tokens=70)) as engine:
        assert engine.context_limit == 64
        with pytest.raises(PromptTooLongError, match="64 tokens, but the context holds 64"):
            engine.generate([request(text(1, 64), 1)])
        assert len(engine.generate([request(text(1, 64), 0, score_prompt=True)])[0].prompt_scores) == 63


def test_max_model_len_limits_prompts_and_outputs_and_changes_no_token(engine):
    with FakeEngine(EngineOptions(max_model_len=50)) as short:
        assert (short.context_limit, short.fingerprint) == (50, engine.fingerprint)
        with pytest.raises(PromptTooLongError, match="50 tokens, but the context holds 50"):
            short.generate([request(text(1, 50), 1)])
        assert bits(short.generate([request(text(1, 40), None)])) == bits(engine.generate([request(text(1, 40), 10)]))


def test_cancel_picks_out_requests_and_choices(engine):
    slow_down(engine)
    inbox = Inbox()
    job = engine.submit([request([1], None, sampling={"n": 2})] * 2, inbox.put)
    for which, expected in [((1, 0), [(1, 0)]), ((0,), [(0, 0), (0, 1)]), ((), [(1, 1)])]:
        job.cancel(*which)
        assert inbox.next_finished() == [Finished(*indices, FinishReason.CANCELLED) for indices in expected]
    assert engine.stats().running == 0


def test_a_failing_listener_cancels_only_its_own_job(engine, caplog):
    engine.submit([request([1], None)], lambda events: engine.flush_cache())
    assert engine.generate([request([2], 5)])[0].finish_reason is FinishReason.LENGTH
    assert engine.stats().finished["cancelled"] == 1
    assert "a listener or a constraint cannot call it" in caplog.text


def test_ctrl_c_cancels_generate(engine):
    class Interrupting:
        def allowed(self):
            return None

        def accept(self, token):
            if engine.stats().steps == 3:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    slow_down(engine)
    with interruptible(), pytest.raises(KeyboardInterrupt):
        engine.generate([request([1], None, constraint=Interrupting)])
    engine.flush_cache()
    assert (engine.stats().finished["cancelled"], engine.stats().running) == (1, 0)


def test_health_follows_the_last_three_steps(engine):
    engine.backend.before_forward = lambda chunks: 1 / 0
    health = []
    for _ in range(3):
        assert engine.generate([request([1])])[0].finish_reason is FinishReason.ERROR
        health.append(engine.healthy)
    engine.backend.before_forward = lambda chunks: None
    engine.generate([request([1])])
    assert [*health, engine.healthy] == [True, True, False, True]


def fail_three_steps(engine):
    engine.backend.before_forward = lambda chunks: 1 / 0
    for _ in range(3):
        engine.generate([request([1])])
    assert not engine.healthy


@pytest.mark.parametrize("traits", [{}, {"asynchronous": True}, {"stages": 2}])
def test_an_unhealthy_engine_recovers_without_a_request_and_its_probes_leave_no_trace(monkeypatch, tmp_path, traits):
    monkeypatch.setattr(recovery, "_PAUSES_BEFORE_PROBES", (0.1, 0, 0, 0, 60))
    with FakeEngine(EngineOptions(store=tmp_path), **traits) as engine:
        engine.use_prefiller(lambda asked: pytest.fail("a probe was handed off"), 1)
        fail_three_steps(engine)
        before = engine.stats()
        wait_until(lambda: engine.stats().failed_steps > 3)
        engine.backend.before_forward = lambda chunks: None
        wait_until(lambda: engine.healthy)
        engine.close()
    after = engine.stats()
    assert attrs.evolve(after, steps=before.steps, failed_steps=before.failed_steps) == before
    assert not list(tmp_path.glob("*.block"))


def test_an_engine_whose_probes_all_fail_stops_with_the_cause(engine, monkeypatch):
    monkeypatch.setattr(recovery, "_PAUSES_BEFORE_PROBES", (0, 0))
    causes = SimpleQueue()
    engine.on_failure(causes.put)
    fail_three_steps(engine)
    assert "no step has succeeded for 0 s: the step failed: ZeroDivisionError" in causes.get(timeout=TIMEOUT)
    engine.close()
    assert (engine.stats().failed_steps, engine.stats().finished["error"]) == (5, 3)


def test_an_engine_that_is_never_idle_and_fails_every_step_stops_too(monkeypatch):
    monkeypatch.setattr(recovery, "_PAUSES_BEFORE_PROBES", (0, 0))
    with FakeEngine(EngineOptions(max_running=1)) as engine:
        engine.backend.before_forward = lambda chunks: 1 / 0
        kinds = [each.error_kind for each in engine.generate([request([1])] * 9)]
    assert (kinds.count(ErrorKind.STEP_FAILED), kinds.count(ErrorKind.ENGINE_STOPPED)) == (5, 4)


def test_a_step_that_never_ends_stops_the_engine_and_frees_all_who_wait(monkeypatch, tmp_path):
    monkeypatch.setattr(recovery, "_WATCH_SECONDS", 0.01)
    causes, hung, wake = SimpleQueue(), threading.Event(), threading.Event()
    options = EngineOptions(store=tmp_path, tiers=TierOptions(write_policy="back"))
    with FakeEngine(options) as engine, ThreadPoolExecutor() as pool:
        engine.on_failure(causes.put)
        engine.generate([request(text(1, 40))])
        engine.backend.before_forward = lambda chunks: (hung.set(), wake.wait())
        generating = pool.submit(engine.generate, [request([1])])
        hung.wait()
        flushing = pool.submit(engine.flush_cache)
        wait_until(lambda: engine._core._flushes)
        monkeypatch.setattr(recovery, "_SECONDS_UNTIL_STOPPED", 0.05)
        assert causes.get(timeout=TIMEOUT) == "the engine stopped: a step has not ended in 0.05 s"
        assert (generating.result()[0].error_kind, flushing.result()) == (ErrorKind.ENGINE_STOPPED, "timeout")
    assert (engine.backend.closed, engine.stats().tiers.lost_blocks) == (False, 3)
    wake.set()
    wait_until(lambda: engine.backend.closed)


def test_a_step_that_hangs_is_unhealthy_while_it_lasts(engine, monkeypatch):
    health = []

    def hang(chunks):
        health.append(engine.healthy)
        monkeypatch.setattr(recovery, "_SECONDS_UNTIL_UNHEALTHY", -1)
        health.append(engine.healthy)

    engine.backend.before_forward = hang
    engine.generate([request([1], 1)])
    assert [*health, engine.healthy] == [True, False, True]


def test_if_the_thread_dies_nobody_waits_for_ever(engine):
    engine.backend.forward = lambda chunks: []
    assert "the engine stopped: ValueError" in engine.generate([request([1])])[0].error
    assert not engine.healthy


def test_close_ends_open_requests_and_refuses_new_ones(engine):
    slow_down(engine)
    inbox = Inbox()
    engine.submit([request([1], None)], inbox.put)
    engine.close()
    (finished,) = inbox.next_finished()
    assert finished == Finished(0, 0, FinishReason.ERROR, "the engine was closed")
    assert finished.error_kind is ErrorKind.ENGINE_STOPPED
    assert engine.backend.closed
    assert not engine.healthy
    with pytest.raises(RuntimeError, match="closed"):
        engine.generate([request([1])])


def test_a_prefiller_that_raises_fails_only_its_handoff(tmp_path):
    with FakeEngine(EngineOptions(store=tmp_path)) as engine:
        with pytest.raises(ValueError, match="threshold"):
            engine.use_prefiller(print, None)
        engine.use_prefiller(lambda asked: 1 / 0, 1)
        [completion] = engine.generate([request(text(1, 100))])
    assert (completion.error, completion.cache_report.handoff) == (None, "prefill_failed")


def test_a_store_is_refused_for_a_model_without_attention(tmp_path):
    with pytest.raises(ValueError, match="attention layer"):
        FakeEngine(EngineOptions(store=tmp_path), page_bytes=0)
