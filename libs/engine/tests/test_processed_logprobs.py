"""Log-probabilities of the distribution that was sampled from, on the CPU."""

import math

import attrs
import numpy as np
import pytest
import torch

from checkpoints import VOCABULARY, hybrid_model
from plain_penalties import process_logits
from samebits_engine import Engine, EngineOptions, ErrorKind
from samebits_engine._backend import SamplingInput
from samebits_row_kernels import reference
from stepping import bits, request, text

PROCESSED = {"logprobs_mode": "processed_logprobs"}
PROMPT = text(1, 20)
SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 1.4, "top_k": 6},
    {"temperature": 0.8, "top_p": 0.6, "min_p": 0.02},
    {"temperature": 0.9, "frequency_penalty": 0.5, "logit_bias": {PROMPT[0]: 4}},
    {"temperature": 0, "presence_penalty": 1.5, "top_k": 3},
    {"temperature": 2, "allowed_token_ids": [20, 21, 22]},
]
OPTIONS = EngineOptions(device="cpu", threads=1, kv_tokens=2048, snapshots=8, max_running=32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    hybrid_model().bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("hybrid"))
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder, OPTIONS) as running:
        yield running


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_they_agree_with_float64_and_change_no_token(engine, settings):
    """Raw log-probabilities stand in for the logits, since none of these settings depends on their offset."""
    asked = request(PROMPT, 5, sampling=settings | {"top_logprobs": VOCABULARY}, score_prompt=True)
    raw, processed = engine.generate([asked, attrs.evolve(asked, sampling=attrs.evolve(asked.sampling, **PROCESSED))])
    assert (processed.token_ids, processed.prompt_scores) == (raw.token_ids, raw.prompt_scores)
    filters = {name: settings[name] for name in ("temperature", "top_k", "top_p", "min_p") if name in settings}
    for count, (before, token) in enumerate(zip(raw.tokens, processed.tokens, strict=True)):
        logits = np.array([value for _, value in sorted(before.top)], np.float32)
        sample = SamplingInput(sampling=asked.sampling, seed=0, choice=0, prompt=PROMPT, output=raw.token_ids[:count])
        process_logits(logits, sample)
        logits[[each not in settings.get("allowed_token_ids", [each]) for each in range(VOCABULARY)]] = -np.inf
        expected = reference.probabilities(torch.from_numpy(logits), **filters if settings["temperature"] else {}).log()
        assert [value for _, value in sorted(token.top)] == pytest.approx(expected.tolist(), abs=2e-5)
        assert token.logprob == dict(token.top)[token.id] > -math.inf
        assert list(token.top) == sorted(token.top, key=lambda pair: (-pair[1], pair[0]))


def test_at_temperature_one_they_are_the_raw_ones(engine):
    settings = {"temperature": 1, "top_logprobs": 3}
    raw, processed = engine.generate([request(PROMPT, sampling=settings | mode) for mode in ({}, PROCESSED)])
    assert processed.tokens == raw.tokens


def test_neighbours_and_drafts_change_no_bit(engine, folder):
    """There are more rows than a tile holds, and the bias makes outputs repeat, so that drafts are accepted."""
    repeating = {"top_logprobs": 8, "logit_bias": {20: 7}, "n": 3}
    requests = [
        request([20] * 8, 10, sampling=repeating | settings | mode) for settings in SETTINGS for mode in ({}, PROCESSED)
    ]
    alone = [completion for each in requests for completion in engine.generate([each])]
    assert bits(alone[:3]) != bits(alone[3:6])
    assert bits(engine.generate(requests)) == bits(alone)
    with Engine(folder, attrs.evolve(OPTIONS, speculate="ngram", adaptive_drafts=False)) as drafting:
        assert bits(drafting.generate(requests[1::2])) == [each for n, each in enumerate(bits(alone)) if n // 3 % 2]
        assert 0 < drafting.stats().draft_tokens_accepted < drafting.stats().draft_tokens


def test_a_row_with_no_allowed_token_says_so(engine):
    class Nothing:
        def allowed(self):
            return np.zeros(10, np.int32)

    (completion,) = engine.generate([request(PROMPT, sampling=PROCESSED | {"temperature": 0.5}, constraint=Nothing)])
    assert completion.error_kind is ErrorKind.NO_TOKEN_ALLOWED
