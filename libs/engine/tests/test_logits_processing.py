"""Bias, penalties and masks, checked by redoing each greedy choice from the reported log-probabilities."""

import collections

import attrs
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import VOCABULARY, hybrid_model, write_checkpoint
from oracle import small_engine
from plain_penalties import process_logits
from samebits_engine import Engine, EngineOptions, ErrorKind, FinishReason, Request, RequestError, Sampling
from samebits_engine._backend import SamplingInput
from samebits_engine._runner.cpu.penalties import LogitsProcessor
from samebits_row_kernels import Team
from stepping import bits

PROMPT = list(range(0, 200, 2))


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with small_engine(write_checkpoint(tmp_path_factory.mktemp("hybrid"), hybrid_model())) as engine:
        yield engine


@pytest.fixture(scope="module")
def team():
    with Team(1) as team:
        yield team


class Only:
    def __init__(self, *tokens):
        self.mask = np.packbits(np.isin(np.arange(320), tokens), bitorder="little").view(np.int32)

    def allowed(self):
        return self.mask

    def accept(self, token):
        pass

    def rollback(self, tokens):
        pass


def test_each_adjustment_has_its_value(team):
    sampling = Sampling(logit_bias={0: 1, 5: -3}, repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25)
    sample = SamplingInput(
        sampling=sampling, seed=0, choice=0, prompt=[0, 1, 2], output=[2, 3, 3], allowed=Only(*range(6)).mask
    )
    logits = np.array([3, -1, 8, -4, 7, 7, 7], np.float32)
    LogitsProcessor(sample, len(logits), team).process(logits, sample)
    assert logits.tolist() == [2, -2, 3.25, -9, 7, 4, -np.inf]


@pytest.mark.parametrize(
    "penalties", [(1.1, 0.3, 0.7), (0.001, 0, 0), (1000, -2, 0), (1, 0.1, 0), (1, 0, -1.7), (1, 0.1, -0.3)], ids=str
)
def test_running_counts_give_the_bits_of_counting_anew_and_read_each_token_once(team, penalties):
    """Tokens that have been counted are overwritten with one that would be out of range."""
    chance, vocabulary = np.random.default_rng(0), 1003
    settings = dict(zip(("repetition_penalty", "frequency_penalty", "presence_penalty"), penalties, strict=True))
    sampling = Sampling(logit_bias={3: 0.1}, **settings)
    sample = SamplingInput(sampling=sampling, seed=0, choice=0, prompt=range(0, vocabulary, 3), output=[])
    processor = LogitsProcessor(sample, vocabulary, team)
    for new in (0, 1, 900, 0, 5, 1, 1):
        counted = len(sample.output)
        output, drafts = ((chance.random(size) ** 3 * vocabulary).astype(int).tolist() for size in (new, 9))
        sample = attrs.evolve(sample, output=[*sample.output, *output], drafts=drafts)
        logits = (chance.normal(size=vocabulary) * 10.0 ** chance.choice([-42, 0, 1, 37], vocabulary)).astype("f")
        logits[chance.choice(vocabulary, 50)] = [0.0, -0.0, np.inf, -np.inf, np.nan] * 10
        process_logits(expected := logits.copy(), sample)
        processor.process(logits, attrs.evolve(sample, prompt=[vocabulary], output=[vocabulary] * counted + output))
        assert logits.tobytes() == expected.tobytes()


def test_counts_stay_with_their_sequence_as_rows_move_slots_are_reused_and_drafts_are_rejected(tmp_path, monkeypatch):
    folder, words = write_checkpoint(tmp_path, hybrid_model()), dict.fromkeys(range(20, 24), 9)
    sampling = Sampling(seed=1, logit_bias=words, repetition_penalty=1.3, frequency_penalty=0.1, ignore_eos=True)
    asked = [Request([20 + n % 4, 9] * 5, attrs.evolve(sampling, max_tokens=20 + 7 * (n % 3))) for n in range(7)]
    with Engine(folder, EngineOptions(device="cpu", threads=1, max_running=3, speculate="ngram")) as engine:
        found, stats = bits(engine.generate(asked)), engine.stats()
        assert 0 < stats.draft_tokens_accepted < stats.draft_tokens
        monkeypatch.setattr(LogitsProcessor, "process", staticmethod(process_logits))
        assert found == bits(engine.generate(asked))


def test_penalties_steer_the_choice_but_not_the_reported_logprobs(engine):
    bias = {7: 4.0, 10: 3.0}
    sampling = Sampling(
        temperature=0,
        max_tokens=60,
        ignore_eos=True,
        top_logprobs=VOCABULARY,
        logit_bias=bias,
        presence_penalty=0.3,
        frequency_penalty=0.2,
    )
    (completion,) = engine.generate([Request(PROMPT, sampling)])
    assert any(token.id != token.top[0][0] for token in completion.tokens)
    counts = collections.Counter()
    for token in completion.tokens:
        logprobs = dict(token.top)
        assert np.exp(list(logprobs.values())).sum() == pytest.approx(1, abs=1e-5)
        steered = {i: value + bias.get(i, 0) - 0.3 * (i in counts) - 0.2 * counts[i] for i, value in logprobs.items()}
        assert (token.id, token.logprob) == (best := max(steered, key=steered.get), logprobs[best])
        counts[token.id] += 1


def test_a_mask_holds_and_an_empty_one_fails_its_own_request(engine):
    sampling = Sampling(max_tokens=30, seed=1)
    masked, empty = engine.generate(
        [Request(PROMPT, sampling, constraint=lambda: Only(31, 32, 299)), Request(PROMPT, sampling, constraint=Only)]
    )
    assert set(masked.token_ids) == {31, 32, 299}
    assert (empty.finish_reason, empty.error) == (FinishReason.ERROR, "no token is allowed here")
    assert empty.error_kind is ErrorKind.NO_TOKEN_ALLOWED


def test_allowed_token_ids_hold_alone_and_beside_a_constraint(engine):
    sampling = Sampling(max_tokens=30, seed=1, allowed_token_ids=[31, 32, 299])
    alone, narrowed, at_odds = engine.generate(
        [Request(PROMPT, sampling, constraint=each) for each in (None, lambda: Only(32, 33), lambda: Only(33))]
    )
    assert (set(alone.token_ids), set(narrowed.token_ids)) == ({31, 32, 299}, {32})
    assert (at_odds.error_kind, "allowed_token_ids" in at_odds.error) == (ErrorKind.BAD_REQUEST, True)


def test_min_tokens_holds_back_stop_tokens_unless_nothing_else_is_allowed(engine):
    sampling = Sampling(max_tokens=30, seed=1, min_tokens=5, stop_token_ids=[7], logit_bias={7: 100})
    free, complete = engine.generate([Request(PROMPT, sampling), Request(PROMPT, sampling, constraint=lambda: Only(7))])
    assert (free.token_ids.index(7), free.finish_reason) == (5, FinishReason.STOP)
    assert (len(complete.tokens), complete.finish_reason) == (1, FinishReason.STOP)


@pytest.mark.parametrize(
    "fields",
    [{"min_tokens": -1}, {"min_tokens": 4}, {"allowed_token_ids": []}, {"allowed_token_ids": [VOCABULARY]}],
    ids=str,
)
def test_impossible_token_limits_are_refused(engine, fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        engine.generate([Request(PROMPT, Sampling(max_tokens=3, **fields))])


def test_logits_that_are_not_finite_fail_their_own_request_and_poison_no_later_one(tmp_path):
    shard = write_checkpoint(tmp_path, hybrid_model()) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    tensors["model.embed_tokens.weight"][298] = torch.nan
    save_file(tensors, shard)
    sampling = Sampling(max_tokens=3, temperature=0)
    with small_engine(tmp_path) as engine:
        (alone,) = engine.generate([Request(PROMPT, sampling)])
        engine.flush_cache()
        broken, beside = engine.generate([Request([*PROMPT[:50], 298, *PROMPT], sampling), Request(PROMPT, sampling)])
    assert (broken.finish_reason, broken.error) == (FinishReason.ERROR, "the model's logits are not finite")
    assert broken.error_kind is ErrorKind.NOT_FINITE
    assert beside.tokens == alone.tokens
