"""Qwen4's streams and n-gram embedding through the engine, on Triton kernels, with CUDA graphs and async scheduling."""

import contextlib

import pytest
import torch

from triton_rig import INTERPRETED  # isort: skip

import cuda_doubles
from checkpoints import tiny_model
from oracle import oracle_scores
from samebits_engine import EngineOptions, SelfTestError
from samebits_engine._runner.cuda import accuracy
from samebits_engine._runner.cuda.runner import CudaRunner
from smallest_hybrid import SMALLEST
from stepping import Stepper, request, text

POOLS = {"device": "cuda", "kv_tokens": 256, "snapshots": 4, "max_running": 2, "chunk_tokens": 16}
SIZES = SMALLEST | {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "hc_count": 2, "num_experts": 3}


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Its unused slots hold NaN."""
    if INTERPRETED:
        cuda_doubles.use_graphs(monkeypatch)
    tiny_model("qwen4_exp_text", **SIZES, use_cache=False).bfloat16().save_pretrained(tmp_path)
    with contextlib.closing(CudaRunner(tmp_path, EngineOptions(**POOLS))) as backend:
        stepper = Stepper(backend, **POOLS)
        backend.memory.states.pool.fill_(torch.nan)
        yield stepper


def test_decoded_tokens_match_transformers_and_have_the_bits_of_a_prefill_from_their_snapshot(engine, tmp_path):
    assert engine.config.async_scheduling
    prompt = text(1, 14)
    reply, _ = engine.run(request(prompt, 5, sampling={"temperature": 1}), request(text(2, 1), 3))
    tokens = [*prompt, *reply.token_ids]
    decoded = torch.tensor([token.logprob for token in reply.tokens])
    assert (decoded - oracle_scores(tmp_path, tokens, torch.float32)[-5:]).abs().max() < 0.03

    resumed = engine.one(request(tokens[:-1], 1, sampling={"allowed_token_ids": tokens[-1:]}))
    assert (resumed.cache_report.cached_tokens, resumed.tokens[0].logprob) == (16, reply.tokens[-1].logprob)


def test_the_accuracy_check_finds_each_wrong_kernel(engine, monkeypatch):
    for others in ("rows", "attention", "sampling", "gated_delta_net"):
        monkeypatch.setattr(accuracy._Trial, others, lambda *arguments: [])
    engine.backend.check_accuracy()
    kernels = engine.backend.device.kernels
    for name in ("dilated_conv", "gate_value", "spread", "mix_streams", "scaled_silu", "norm_streams"):  # Last first.
        right = getattr(kernels, name)
        setattr(kernels, name, lambda first, *rest, right=right, **options: right(-first, *rest, **options))
        with pytest.raises(SelfTestError, match=f"the kernel {name} differs"):
            engine.backend.check_accuracy()
