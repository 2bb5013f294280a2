"""Whole models on the quantised kernels, with random weights: their accuracy, and the promise."""

import contextlib
import logging

import pytest
import torch

from checkpoints import moe_model, write_checkpoint
from oracle import engine_scores
from quantized_checkpoints import write_quantized
from quantized_models import QUANTIZED_MODELS
from samebits_engine import Engine, EngineOptions
from samebits_engine._layers.quantization import BFLOAT16
from samebits_engine._runner import model_weights
from samebits_engine._runner.cpu.runner import CpuRunner
from stepping import Stepper, bits, request, text


@pytest.fixture(scope="module", params=QUANTIZED_MODELS)
def model(request, tmp_path_factory):
    write, quantize = QUANTIZED_MODELS[request.param]
    return write(tmp_path_factory.mktemp("model")), quantize


def scores_as_bfloat16(monkeypatch, path, tokens, **options):
    monkeypatch.setattr(model_weights, "choose_methods", lambda *_, **__: lambda name: BFLOAT16)
    return engine_scores(path, tokens, **options)


def test_the_scores_are_those_of_the_dequantised_weights(model, monkeypatch):
    """The median, since rounding sends a few tokens to other experts. A misplaced matrix would give about 1."""
    (path, quantize), tokens = model, text(1, 100)
    got = engine_scores(path, tokens, quantize=quantize)
    expected = scores_as_bfloat16(monkeypatch, path, tokens, quantize=quantize)
    assert (got - expected).abs().median() < 0.15 * expected.std()


def test_the_same_bits_alone_batched_cut_preempted_cached_and_drafted(model):
    (path, quantize), sampling = model, {"temperature": 0.9, "seed": 7, "top_logprobs": 3}
    requests = [request(text(1, 70) + text(n, 3 + 17 * n), 30, sampling=sampling) for n in range(6)]
    requests.append(request(text(1, 70) * 2, 30, sampling={"logit_bias": {20: 100}, "top_logprobs": 3}))
    alone = EngineOptions(device="cpu", prefix_cache=False, threads=1, max_running=1, kv_tokens=512, quantize=quantize)
    with Engine(path, alone) as engine:
        expected = bits(engine.generate(requests))
    with contextlib.closing(CpuRunner(path, 3, quantize)) as backend:
        stepper = Stepper(backend, kv_tokens=352, snapshots=32, max_running=6, chunk_tokens=37, speculate="ngram")
        rounds = stepper.run(*requests), stepper.run(*requests[::-1])[::-1]
    assert min(stepper.stats.prefill_cuts, stepper.stats.preemptions, stepper.stats.draft_tokens_accepted) > 0
    assert min(each.cache_report.cached_tokens for each in rounds[1]) >= 64
    assert [bits(completions) for completions in rounds] == [expected] * 2


@pytest.mark.parametrize("matrices", [r"up_proj\.weight", r"experts\.3\.\w+\.weight"], ids=["up", "one expert"])
def test_fp8_beside_bfloat16_in_one_mlp_has_the_bits_of_bfloat16(matrices, tmp_path, monkeypatch, caplog):
    write_quantized(write_checkpoint(tmp_path / "floats", moe_model()), tmp_path / "mixed", "fp8", matrices)
    with caplog.at_level(logging.WARNING):
        got = engine_scores(tmp_path / "mixed", text(1, 40))
    assert ("differ in their format" in caplog.text) == ("experts" in matrices)
    assert torch.equal(got, scores_as_bfloat16(monkeypatch, tmp_path / "mixed", text(1, 40)))
