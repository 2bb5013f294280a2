"""What the model runner offers beyond what published checkpoints need: mixed formats and new state."""

import contextlib

import pytest
import torch

from checkpoints import hybrid_model, tiny_model, write_checkpoint
from oracle import engine_scores
from samebits_engine._layers.attention import AttentionConfig
from samebits_engine._layers.cache_spec import CacheSpec, Scope
from samebits_engine._layers.quantization import BFLOAT16, INT8
from samebits_engine._runner import model_weights
from samebits_engine._runner.cpu import runner as cpu_runner
from stepping import Stepper, bits, request, text

POOLS = {"kv_tokens": 512, "snapshots": 4, "max_running": 2}
ASKED = request(text(1, 40))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("first"), hybrid_model())


@pytest.fixture
def load():
    with contextlib.ExitStack() as stack:
        yield lambda folder: stack.enter_context(contextlib.closing(cpu_runner.CpuRunner(folder, 1)))


def use_int8_for(monkeypatch, suffix):
    monkeypatch.setattr(
        model_weights, "choose_methods", lambda *_, **__: lambda name: INT8 if name.endswith(suffix) else BFLOAT16
    )


@pytest.mark.parametrize("suffix", ["k_proj.weight", "in_proj_z.weight", "up_proj.weight"])
def test_one_projection_of_a_fused_layer_may_have_its_own_format(first, monkeypatch, suffix):
    plain = engine_scores(first, ASKED.prompt)
    use_int8_for(monkeypatch, suffix)
    mixed = engine_scores(first, ASKED.prompt)
    assert 0 < (mixed - plain).abs().max() < 0.1
    assert engine_scores(first, ASKED.prompt, chunk_tokens=16).equal(mixed)


def test_state_that_a_layer_declares_is_pooled_and_snapshotted(load, tmp_path, monkeypatch):
    folder, specs = write_checkpoint(tmp_path, tiny_model("qwen3")), AttentionConfig.cache_specs
    plain = Stepper(load(folder), **POOLS)
    extra = [CacheSpec(name=scope.value, scope=scope, heads=(1,), inner=(8,)) for scope in Scope]
    monkeypatch.setattr(AttentionConfig, "cache_specs", lambda self: specs(self) + extra)
    engine = Stepper(load(folder), **POOLS)
    layers, info, before = engine.backend.memory.layers, engine.backend.info, plain.backend.info
    assert info.page_bytes - before.page_bytes == len(layers) * 16 * 8 * torch.bfloat16.itemsize
    assert info.snapshot_bytes - before.snapshot_bytes == len(layers) * 8 * torch.float32.itemsize

    states = layers[1].tensors["sequence"]
    states[POOLS["max_running"] + 3] = 7
    engine.backend.begin(0, 3)
    assert states[0].tolist() == [[7] * 8]
    assert bits(engine.run(ASKED, ASKED)) == bits(plain.run(ASKED, ASKED))
