"""The engine with its thread."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from fake_backend import FakeEngine
from samebits_engine import EngineOptions, ErrorKind, Finished, FinishReason, PromptTooLongError, RequestError
from stepping import bits, request, text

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
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            engine.generate([request([1], None, constraint=Interrupting)])
    finally:
        signal.signal(signal.SIGINT, previous)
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


def test_a_step_that_hangs_is_unhealthy_while_it_lasts(engine, monkeypatch):
    health = []

    def hang(chunks):
        health.append(engine.healthy)
        monkeypatch.setattr("samebits_engine._scheduler.engine_core._SECONDS_UNTIL_HUNG", -1)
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
