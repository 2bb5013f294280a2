"""Speculation on real kernels and tiny checkpoints with random weights. The reference has no cache and no drafts."""

import contextlib
import functools

import attrs
import numpy as np
import pytest
import torch

from checkpoints import VOCABULARY, hybrid_model, llama_model, moe_model, write_checkpoint
from mtp_oracle import SIX, PlainMtp, add_mtp, draft_logprobs, overfitted_checkpoint
from samebits_engine import CheckpointError, Engine, EngineOptions, FinishReason, TierOptions
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.cpu.runner import CpuRunner
from samebits_engine._runner.sampler import Sampler
from stepping import Stepper, bits, request, text
from tier_rig import MemoryStore

pytestmark = pytest.mark.slow

POOLS = {"kv_tokens": 8192, "snapshots": 32, "max_running": 6}
FIXED = {"speculate": "mtp", "adaptive_drafts": False}
FEW_TOKENS = {"logit_bias": {20: 30, 21: 30, 22: 30}}  # So that even a random model repeats itself.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return overfitted_checkpoint(tmp_path_factory.getbasetemp())


@pytest.fixture
def start(folder):
    def make(model=folder, **options):
        backend = CpuRunner(model, 1, None, Shard(mtp=options.get("speculate") == "mtp"))
        stepper = Stepper(stack.enter_context(contextlib.closing(backend)), **POOLS | options)
        stack.callback(stepper.scheduler.close)
        return stepper

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def sampled(monkeypatch):
    """Every token that is sampled or drafted, with its log-probability."""
    tokens, launch = [], Sampler.launch

    def watch(self, chunks, hidden):
        outputs = list(launch(self, chunks, hidden))
        tokens.extend(output.sampled for output in outputs if output.sampled)
        return outputs

    monkeypatch.setattr(Sampler, "launch", watch)
    return tokens


def cold(start, *requests, **options):
    return bits(start(prefix_cache=False, max_running=1, **options).run(*requests))


def drafts(engine):
    return engine.stats.draft_tokens, engine.stats.draft_tokens_accepted


def accepted_and_rejected(engine):
    return 0 < engine.stats.draft_tokens_accepted < engine.stats.draft_tokens


@pytest.mark.parametrize("make", [hybrid_model, functools.partial(moe_model, num_experts=3)], ids=["dense", "moe"])
def test_the_mtp_head_matches_a_plain_reference(start, tmp_path, sampled, make):
    """Every expert is chosen, since rounding could otherwise tip the choice."""
    model = make()
    write_checkpoint(tmp_path, model)
    mtp = PlainMtp(model.float())
    engine = start(add_mtp(tmp_path, mtp), chunk_tokens=32, **FIXED)
    errors = []
    for length in (1, 2, 3, 5, 17, 65, 300):  # Short prompts show a key too many or too few.
        sampled.clear()
        prompt = text(length, length)
        first = engine.one(request(prompt, 5)).token_ids[0]
        ours = sampled[1:4]
        expected = draft_logprobs(model, mtp, [*prompt, first], [token.id for token in ours])
        for token, logprobs in zip(ours, expected, strict=True):
            errors += [token.logprob - logprobs[token.id], token.logprob - logprobs.max()]
    assert len(errors) == 42
    assert torch.tensor(errors).abs().max() < 0.06


@pytest.mark.parametrize("options", [{}, {"draft_tokens": 1}, {"draft_tokens": 15, "chunk_tokens": 17}])
@pytest.mark.parametrize("adaptive", [False, True])
def test_mtp_changes_no_bit(start, adaptive, options):
    engine = start(speculate="mtp", adaptive_drafts=adaptive, **options)
    completions = engine.run(*SIX)
    assert accepted_and_rejected(engine)
    assert bits(completions) == cold(start, *SIX)


@pytest.mark.parametrize("make", [hybrid_model, llama_model])
@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 1.0, "top_p": 0.9, "n": 2, "top_logprobs": 2}, {"frequency_penalty": 0.2, "temperature": 0.2}],
)
def test_prompt_lookup_changes_no_bit(start, tmp_path, make, sampling):
    model = write_checkpoint(tmp_path, make())
    requests = [request(text(n, 10 + 9 * n), 70, sampling=FEW_TOKENS | sampling) for n in range(3)]
    engine = start(model, speculate="ngram")
    completions = engine.run(*requests)
    assert accepted_and_rejected(engine)
    assert bits(completions) == cold(start, *requests, model=model)


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_only_accepted_tokens_reach_the_cache(start, method):
    """Drafts pass grid points, and are then rejected, at the very end of some of these outputs."""
    engine, reference = start(speculate=method, adaptive_drafts=False, draft_tokens=7), start(prefix_cache=False)
    for length in range(12, 48):
        first = request(text(6, 21), length, sampling=FEW_TOKENS if method == "ngram" else {}, cache_salt=str(length))
        history = [*first.prompt, *engine.one(first).token_ids]
        next_turn = request([*history, 7, 8], 2, cache_salt=str(length))
        completion = engine.one(next_turn)
        assert completion.cache_report.cached_tokens == (len(history) - 1) // 16 * 16
        assert bits([completion]) == bits(reference.run(next_turn))
    assert accepted_and_rejected(engine)


def test_a_draft_that_passes_a_grid_point_and_is_rejected_leaves_the_last_snapshot(start):
    engine, reference = start(draft_tokens=15, **FIXED), start(prefix_cache=False)
    ticket = engine.submit(request(text(9, 30), 99))
    engine.step(8)
    (choice,) = ticket.choices
    assert 33 < choice.length < 48 < choice.length + 14
    engine.cancel(ticket)
    next_turn = request([*choice.prompt, *choice.output, 7])
    completion = engine.one(next_turn)
    assert completion.cache_report.cached_tokens == 32
    assert bits([completion]) == bits(reference.run(next_turn))


def test_preemption(start):
    requests = [attrs.evolve(SIX[5], cache_salt=str(n)) for n in range(2)] + [request(text(n, 9), 60) for n in range(3)]
    engine = start(kv_tokens=144, **FIXED)
    completions = engine.run(*requests)
    assert engine.stats.preemptions > 0
    assert accepted_and_rejected(engine)
    assert bits(completions) == cold(start, *requests)


def test_stop_tokens_and_limits_end_a_choice_where_they_would_have(start):
    engine, answer = start(kv_tokens=48, **FIXED), start().one(SIX[5]).token_ids
    requests = [request(SIX[5].prompt, length) for length in (1, 2, 3, 4, 5, None)]
    requests += [request(SIX[5].prompt, 24, sampling={"stop_token_ids": [token]}) for token in answer[1:12]]
    completions = [engine.one(each) for each in requests]
    assert accepted_and_rejected(engine)
    assert bits(completions) == cold(start, *requests, kv_tokens=48)


@pytest.mark.parametrize("tier", ["device", "host", "storage"])
def test_a_hit_in_any_tier_gives_the_same_drafts_to_the_bit(start, sampled, tier):
    def next_drafts(engine):
        sampled.clear()
        return engine.one(SIX[2]).cache_report.reused[tier], list(sampled)

    lower = {"host": {"tiers": TierOptions(host_cache=2**24), "kv_tokens": 1056}, "storage": {"store": MemoryStore()}}
    engine = start(**FIXED, **lower.get(tier, {}))
    engine.run(SIX[0])
    if tier == "host":
        engine.run(request(text(7, 1055), 1))
    if tier == "storage":
        engine.flush()
    expected = next_drafts(start(prefix_cache=False, **FIXED))[1]
    assert len(expected) > 24
    assert next_drafts(engine) == (960, expected)


@pytest.mark.parametrize(("writer", "reader"), [("mtp", None), (None, "mtp"), ("ngram", None)])
def test_stored_state_with_and_without_the_head_is_kept_apart(start, writer, reader):
    store = MemoryStore()
    first, second = start(store=store, speculate=writer), start(store=store, speculate=reader)
    written = first.one(SIX[2])
    first.flush()
    read = second.one(SIX[2])
    assert first.config.info.fingerprint == second.config.info.fingerprint
    assert (read.cache_report.cached_tokens, read.cache_report.recomputed.get("corrupt", 0)) == (
        0 if "mtp" in (writer, reader) else 960,
        0,
    )
    assert bits([read]) == bits([written])


class Cycle:
    """Token i of the output must be 20 + i % 3 or 40 + i % 3. It fills one array, as some grammar libraries do."""

    def __init__(self, fragile=None):
        self.mask, self.fragile = np.zeros(-(-VOCABULARY // 32), np.int32), fragile
        self.tokens = []

    def allowed(self):
        self.mask[:] = 0
        for token in (20 + len(self.tokens) % 3, 40 + len(self.tokens) % 3):
            self.mask[token // 32] |= 1 << token % 32
        return self.mask

    def accept(self, token):
        assert token % 20 == len(self.tokens) % 3
        self.tokens.append(token)

    def rollback(self, tokens):
        if self.fragile:
            raise NotImplementedError
        del self.tokens[-tokens:]


@pytest.mark.parametrize("fragile", [False, True], ids=["rolls back", "cannot"])
def test_constrained_output(start, caplog, fragile):
    asked = request(text(1, 30), 90, sampling={"temperature": 1}, constraint=functools.partial(Cycle, fragile))
    engine = start(speculate="ngram", adaptive_drafts=False)
    completion = engine.one(asked)
    assert completion.finish_reason == FinishReason.LENGTH
    assert ("could not follow a draft" in caplog.text) == fragile
    assert engine.stats.draft_tokens_accepted < engine.stats.draft_tokens
    assert fragile or engine.stats.draft_tokens_accepted > 10
    assert bits([completion]) == cold(start, asked)


def test_a_forbidden_draft_is_not_verified(start):
    asked, engine = request(text(1, 30), 30, constraint=Cycle), start(**FIXED)
    completion = engine.one(asked)
    assert engine.stats.draft_tokens < 10
    assert bits([completion]) == cold(start, asked)


def test_drafts_shrink_where_they_do_not_pay(start):
    unknown = request(text(9, 30), 200)
    fixed, adaptive = start(**FIXED), start(speculate="mtp")
    assert bits(fixed.run(unknown)) == bits(adaptive.run(unknown))
    assert fixed.stats.draft_tokens > 10 * fixed.stats.draft_tokens_accepted
    assert adaptive.stats.draft_tokens < fixed.stats.draft_tokens / 10


def test_a_failed_step_gives_its_spare_states_back(start, monkeypatch):
    engine = start(max_running=1, **FIXED)
    engine.submit(SIX[5])
    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "launch", None)
        engine.step()
    assert (engine.stats.failed_steps, engine.config.pools.drafts) == (1, 3)
    assert bits(engine.run(SIX[5], SIX[5])) == 2 * cold(start, SIX[5])


def test_a_checkpoint_without_a_head_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="has no MTP module"):
        Engine(write_checkpoint(tmp_path, llama_model()), EngineOptions(speculate="mtp"))
