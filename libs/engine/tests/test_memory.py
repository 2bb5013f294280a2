"""On a CPU, the weights, the pools and the host cache share one memory."""

import contextlib

import pytest

from checkpoints import hybrid_model, write_checkpoint
from samebits_engine import Engine, EngineOptions, TierOptions
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.cpu.runner import CpuRunner

MIB = 2**20


@pytest.fixture(scope="module")
def model():
    return hybrid_model(tie_word_embeddings=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), model)


@pytest.fixture
def set_free(monkeypatch):
    return lambda size: monkeypatch.setattr("samebits_engine._runner.cpu.runner.free_memory", lambda: size)


def values(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


@pytest.mark.parametrize(
    ("quantize", "shard", "size"),
    [
        (None, Shard(), lambda embed, layers, lm_head: 2 * values(embed, layers, lm_head)),
        ("int8", Shard(), lambda embed, layers, lm_head: values(embed, layers, lm_head)),
        (None, Shard(pp_size=2), lambda embed, layers, lm_head: 2 * values(embed, layers[:2])),
        (None, Shard(pp_size=2, pp_rank=1), lambda embed, layers, lm_head: 2 * values(layers[2:], lm_head)),
        (None, Shard(tp_size=2), lambda embed, layers, lm_head: 2 * values(embed) + values(layers, lm_head)),
    ],
    ids=["whole", "int8", "first stage", "last stage", "tensor parallel"],
)
def test_weights_that_cannot_fit_are_refused(folder, model, set_free, quantize, shard, size):
    needed = size(model.model.embed_tokens, model.model.layers, model.lm_head)
    set_free(needed - 1)
    with pytest.raises(ValueError, match=r"the weights need \d+ MiB, but only \d+ MiB of memory are free"):
        CpuRunner(folder, 1, quantize, shard)
    set_free(needed)
    with contextlib.closing(CpuRunner(folder, 1, quantize, shard)) as backend:
        assert backend.free_bytes() == needed


def test_the_pools_leave_room_for_the_host_cache(folder, set_free):
    def pages(free, host_cache):
        set_free(free * MIB)
        with Engine(folder, EngineOptions(device="cpu", tiers=TierOptions(host_cache=host_cache * MIB))) as engine:
            return engine.stats().pages_total

    assert pages(64, 40) == pages(24, 0) < pages(64, 0)
    with pytest.raises(ValueError, match="and the host cache 64 MiB, but only 64 MiB"):
        pages(64, 64)


def test_the_host_cache_counts_with_several_ranks_too(folder, monkeypatch):
    options = EngineOptions(device="cpu", pipeline_parallel=2, threads=1, tiers=TierOptions(host_cache=64 * MIB))
    monkeypatch.setattr("samebits_engine._distributed.backend.free_memory", lambda: 63 * MIB)
    with pytest.raises(ValueError, match="the host cache needs 64 MiB, but only 63 MiB are free"):
        Engine(folder, options)
