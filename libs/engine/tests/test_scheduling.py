"""Batches, preemption, ends and faults, one step at a time."""

import numpy as np
import pytest

from fake_backend import FakeBackend
from samebits_engine import ErrorKind, Finished, FinishReason, Generated, RequestError, Started
from samebits_engine._api.events import ErrorInfo
from samebits_engine._backend import StepOutput
from simulation import totals
from stepping import Stepper, bits, request, text


def stepper(info=None, **options):
    return Stepper(FakeBackend(**info or {}), **options)


def record_batches(engine):
    batches = []
    engine.backend.before_forward = lambda chunks: batches.append([len(chunk.tokens) for chunk in chunks])
    return batches


class Only:
    """A constraint that allows the given tokens in turn."""

    def __init__(self, *tokens):
        self.tokens = list(tokens)

    def allowed(self):
        return np.array([1 << self.tokens[0]], dtype=np.int32)

    def accept(self, token):
        self.tokens.remove(token)


def test_simulated_traffic_balances_every_ledger_and_matches_cold_runs():
    rich_in_handoffs = 109, 135, 162, 173  # How many complete depends on the timing of the store's threads.
    total = totals([*range(60), *rich_in_handoffs])
    happened = ["preemptions", "preempted_tokens", "pages_evicted", "snapshots_evicted", "snapshots_refused"]
    happened += ["shared_heads", "failed_steps", "cancelled", "stop", "device", "evicted", "no_snapshot", "scoring"]
    happened += ["host", "storage", "handoffs.complete", "tiers.host_evictions"]
    happened += ["draft_tokens_accepted", "Agents", "MultipleChoice", "Crowd", "tiers.writes.write_failed"]
    happened += ["short requests with room", "weights_updated", "adapter_swaps", "other_weights"]
    happened += ["encoded_images", "encoder_cache_hits"]
    assert [name for name in happened if total[name] < 10] == []
    assert [name for name in ("tiers.prefetches.corrupt", "restarts", "abort") if not total[name]] == []


@pytest.mark.parametrize("seed", [13233, 16071])
def test_simulations_in_which_preemption_and_prefetches_could_starve_a_request(seed):
    assert totals([seed])["preemptions"] > 0


def test_events_come_in_order():
    engine = stepper()
    ticket = engine.submit(request(text(1, 20), 2))
    engine.drain()
    assert [type(event) for event in ticket.events] == [Started, Generated, Generated, Finished]


def test_decode_rows_and_prefill_chunks_share_a_step():
    engine = stepper(chunk_tokens=40)
    batches = record_batches(engine)
    engine.submit(request(text(1, 10), 4))
    engine.step()
    engine.run(request(text(2, 100), 1))
    assert batches == [[10], [1, 32], [1, 32], [1, 36]]
    assert engine.stats.prefill_cuts == 2


def test_more_decoders_than_the_budget_starve_neither_each_other_nor_a_prefill():
    engine = stepper(chunk_tokens=16, max_running=41)
    decoders = engine.submit(*(request([10 + index], 1000) for index in range(40)))
    engine.step(20)
    before = [len(choice.output) for choice in decoders.choices]
    late = engine.submit(request(text(1, 100), 1))
    engine.step(15)
    assert len(late.completions) == 1
    assert min(len(choice.output) - had for choice, had in zip(decoders.choices, before, strict=True)) >= 3


def test_a_short_prompt_is_answered_during_a_long_prefill():
    engine = stepper(chunk_tokens=64)
    long, short = engine.submit(request(text(1, 2000))), engine.submit(request(text(2, 30), 1))
    engine.step(3)
    assert (len(long.events), len(short.completions)) == (0, 1)


def test_max_tokens_is_not_reserved():
    engine = stepper(kv_tokens=320)
    engine.submit(*(request(text(seed, 20), 100_000) for seed in range(4)))
    engine.step()
    assert (engine.stats.running, engine.stats.pages_used) == (4, 8)


@pytest.mark.parametrize("info", [{}, {"snapshot_bytes": 0}, {"decode_equals_prefill": False}])
def test_a_preempted_request_resumes_from_the_cache_and_the_loss_is_counted(info):
    requests = [request(text(seed, 70), 40, sampling={"presence_penalty": 1}) for seed in (1, 2)]
    engine = stepper(info, kv_tokens=192)
    completions = engine.run(*requests)
    stats = engine.stats
    assert stats.preemptions == 1
    assert 0 < stats.preempted_tokens <= 32
    assert stats.computed_tokens == 2 * 109 + stats.preempted_tokens
    assert bits(completions) == bits(stepper(info).run(*requests))


def test_a_request_that_is_preempted_while_scoring_keeps_its_scores():
    engine, scored = stepper(kv_tokens=480, chunk_tokens=17), request(text(2, 440), 0, score_prompt=True, anchors=[64])
    engine.submit(request(text(1, 14), 30))
    ticket = engine.submit(scored)
    engine.drain()
    assert engine.stats.preemptions == 1
    assert bits(ticket.completions) == bits(stepper().run(scored))


@pytest.mark.parametrize("max_tokens", [None, 10**30])
def test_an_output_ends_with_the_context(max_tokens):
    completion = stepper(kv_tokens=64).one(request(text(1, 50), max_tokens))
    assert (len(completion.tokens), completion.finish_reason) == (14, FinishReason.LENGTH)


@pytest.mark.parametrize(
    ("sampling", "tokens", "reason"),
    [
        ({"ignore_eos": False}, [5, 0], FinishReason.STOP),
        ({"ignore_eos": True}, [5, 0, 6, 7], FinishReason.LENGTH),
        ({"ignore_eos": True, "stop_token_ids": [6]}, [5, 0, 6], FinishReason.STOP),
        ({"stop_token_ids": [7]}, [5, 0, 6, 7], FinishReason.STOP),
    ],
)
def test_end_tokens_and_stop_tokens(sampling, tokens, reason):
    completion = stepper().one(request([1], 4, sampling=sampling, constraint=lambda: Only(5, 0, 6, 7)))
    assert (completion.token_ids, completion.finish_reason) == (tokens, reason)


def test_an_unseeded_request_reports_a_seed_that_repeats_it():
    engine = stepper()
    first = engine.run(request([1], 8, sampling={"temperature": 1, "seed": None, "n": 2}))
    assert first[0].seed == first[1].seed
    assert first[0].tokens != first[1].tokens
    for seed in (first[0].seed, first[0].seed - 2**64):
        assert bits(engine.run(request([1], 8, sampling={"temperature": 1, "seed": seed, "n": 2}))) == bits(first)


class Panic(BaseException):
    pass


class Broken(Only):
    def __init__(self, mask):
        self.allowed = lambda: mask

    def accept(self, token):
        raise Panic("in accept")


def dead_end():
    raise RequestError("the schema has a dead end")


@pytest.mark.parametrize(
    ("constraint", "kind", "message"),
    [
        (lambda: 1 / 0, "constraint_failed", "ZeroDivisionError"),
        (lambda: Only(5), "constraint_failed", "IndexError"),
        (lambda: Broken(None), "constraint_failed", "Panic: in accept"),
        (lambda: Broken([1, 2]), "constraint_failed", "array of int32"),
        (lambda: Broken(np.zeros(4, np.int32)), "no_token_allowed", "allows no token"),
        (dead_end, "bad_request", "the schema has a dead end"),
    ],
)
def test_a_failing_constraint_fails_only_its_own_request(constraint, kind, message):
    good = request(text(1, 40))
    bad, other = stepper().run(request(text(1, 40), constraint=constraint), good)
    assert bad.finish_reason is FinishReason.ERROR
    assert message in bad.error
    assert (bad.error_kind, other.error_kind) == (ErrorKind(kind), None)
    assert bits([other]) == bits(stepper().run(good))


def test_a_failed_step_fails_its_own_requests_and_caches_nothing_from_it():
    engine, asked = stepper(max_running=1), request(text(1, 100))
    victim, queued = engine.submit(asked), engine.submit(asked)
    engine.backend.before_forward = lambda chunks: 1 / 0
    engine.step()
    assert victim.completions[0].error == "the step failed: ZeroDivisionError: division by zero"
    assert victim.completions[0].error_kind is ErrorKind.STEP_FAILED
    assert (engine.stats.failed_steps, engine.stats.pages_used, engine.stats.snapshots_used) == (1, 0, 0)
    engine.backend.before_forward = lambda chunks: None
    engine.drain()
    assert bits(queued.completions) == bits(stepper().run(asked))


def test_a_flush_leaves_running_requests_whole():
    engine, asked = stepper(), request(text(1, 100), 40)
    engine.run(request(text(2, 100)))
    ticket = engine.submit(asked)
    engine.step(5)
    engine.scheduler.flush()
    assert engine.stats.pages_used == 7
    engine.run(request(text(3, 100)))
    assert bits(ticket.completions) == bits(stepper().run(asked))


def test_a_row_that_cannot_be_scored_fails_every_choice_rather_than_shifting_the_scores():
    engine = stepper(chunk_tokens=32)
    forward, not_finite = engine.backend.forward, ErrorInfo(ErrorKind.NOT_FINITE, "not finite")

    def lose_row_32(chunks):
        pairs = zip(chunks, forward(chunks), strict=True)
        return [StepOutput(got.scores[1:], error=not_finite) if chunk.start == 32 else got for chunk, got in pairs]

    engine.backend.forward = lose_row_32
    completions = engine.run(request(text(1, 100), 0, score_prompt=True, anchors=[48], sampling={"n": 2}))
    assert [(each.error, each.prompt_scores) for each in completions] == [("not finite", ())] * 2


def test_where_decode_differs_a_preempted_output_is_replayed_and_never_taken_from_a_prompt():
    info, asked = {"decode_equals_prefill": False, "snapshot_bytes": 0}, request(text(1, 70), 60)
    expected = stepper(info).one(asked)
    engine = stepper(info, kv_tokens=208)
    _, preempted = engine.run(request([*asked.prompt, *expected.token_ids[:40]], 60), asked)
    assert engine.stats.preemptions > 0
    assert bits([preempted]) == bits([expected])


def test_a_request_does_not_start_in_the_last_pages_only_to_be_preempted():
    engine = stepper(kv_tokens=160)
    engine.run(request(text(1, 30), 10), request(text(2, 120), 8))
    assert engine.stats.preemptions == 0


def test_a_preempted_request_resumes_before_later_arrivals_start():
    engine = stepper(kv_tokens=192, max_running=2)
    ticket = engine.submit(request(text(1, 70), 40), request(text(2, 70), 40), request(text(3, 70), 40))
    engine.drain()
    assert engine.stats.preemptions > 0
    assert [event.request for event in ticket.events if isinstance(event, Finished)] == [0, 1, 2]


def test_a_request_whose_state_was_never_set_fails_with_the_step():
    engine = stepper(chunk_tokens=16)
    engine.backend.begin = lambda slot, snapshot: 1 / 0
    ticket = engine.submit(request(text(1, 70)), request(text(2, 70)))
    engine.step()
    assert [each.finish_reason for each in ticket.completions] == [FinishReason.ERROR] * 2
