"""On a CPU, the weights, the pools, the host cache and the staging buffer share one memory."""

import contextlib
import queue
from unittest import mock

import psutil
import pytest

from checkpoints import hybrid_model, write_checkpoint
from samebits_engine import Engine, EngineOptions, TierOptions
from samebits_engine._distributed.backend import DistributedBackend
from samebits_engine._distributed.messages import Command, Reply
from samebits_engine._distributed.rendezvous import Rendezvous
from samebits_engine._distributed.worker import Worker
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.cpu.runner import CpuRunner
from samebits_engine._runner.host_memory import HostTiers, free_memory

MIB = 2**20


@pytest.fixture(scope="module")
def model():
    return hybrid_model(tie_word_embeddings=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), model)


@pytest.fixture
def set_free(monkeypatch):
    """As the limit of a cgroup."""
    return lambda size: monkeypatch.setattr("samebits_engine._runner.host_memory.cgroup_free_memory", lambda: size)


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
    with pytest.raises(ValueError, match=r"needs \d+ MiB for the weights, but only \d+ MiB of the host's memory"):
        CpuRunner(folder, 1, quantize, shard)
    set_free(needed)
    with contextlib.closing(CpuRunner(folder, 1, quantize, shard)) as backend:
        assert backend.free_bytes() == needed


@pytest.mark.parametrize("allowed", [None, 2**63])
def test_without_a_tighter_limit_the_machine_s_memory_counts(set_free, allowed):
    set_free(allowed)
    assert 0 < free_memory() <= psutil.virtual_memory().total


def test_the_pools_leave_room_for_the_host_cache_and_with_a_store_for_staging(folder, set_free, tmp_path):
    def pages(free, host_cache=0, staging=None, **options):
        set_free(free * MIB)
        tiers = TierOptions(host_cache=host_cache * MIB, staging=staging and staging * MIB)
        with Engine(folder, EngineOptions(device="cpu", threads=1, tiers=tiers, **options)) as engine:
            return engine.stats().pages_total

    assert pages(64, 40, 30) == pages(64, 10, 30, store=tmp_path) == pages(536, store=tmp_path) == pages(24) < pages(64)
    with pytest.raises(
        ValueError, match="weights, 34 MiB for the host cache, 30 MiB for the staging buffer, but only 64"
    ):
        pages(64, 34, 30, store=tmp_path)
    with pytest.raises(ValueError, match="only 4 MiB of memory are free beside the host cache"):
        pages(64, 60, kv_tokens=2**14)


def test_the_pools_leave_room_for_the_buffers_of_large_snapshots_that_are_kept_for_reuse(tmp_path, set_free):
    write_checkpoint(tmp_path, hybrid_model(linear_key_head_dim=256, linear_value_head_dim=128))
    set_free(1000 * MIB)
    with contextlib.closing(CpuRunner(tmp_path, 1, tiers=HostTiers(TierOptions(host_cache=300 * MIB)))) as backend:
        assert backend.info.snapshot_bytes > MIB
        assert backend.free_bytes() == (1000 - 300 - 192) * MIB


@pytest.fixture
def with_ranks(tmp_path):
    tiers = TierOptions(host_cache=34 * MIB, staging=30 * MIB)
    return {"threads": 1, "tiers": tiers, "store": tmp_path}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tiers_that_cannot_fit_are_refused_before_any_rank_starts(folder, set_free, with_ranks, device):
    set_free(63 * MIB)
    with pytest.raises(ValueError, match=r"^the engine needs 34 MiB for the host cache, 30 MiB for the staging buffer"):
        DistributedBackend(folder, EngineOptions(device=device, pipeline_parallel=2, **with_ranks))


@pytest.mark.parametrize(("rank", "local_size", "free"), [(0, 1, 36), (1, 2, 18), (1, 1, 100), (2, 2, 50)])
def test_the_ranks_on_the_leader_s_machine_share_what_its_tiers_leave(
    folder, set_free, with_ranks, rank, local_size, free
):
    set_free(100 * MIB)
    place = Rendezvous(store=None, rank=rank, size=4, local_rank=rank % local_size, local_size=local_size)
    replies, tiers = queue.SimpleQueue(), HostTiers.of(EngineOptions(**with_ranks))
    with mock.patch.object(Rendezvous, "group"):
        worker = Worker(place, folder, EngineOptions(device="cpu", threads=1, pipeline_parallel=4), replies.put)
        worker.submit(Command("load", ([Shard(pp_rank=stage, pp_size=4) for stage in range(4)], tiers), answer=False))
        worker.submit(Command("free_bytes", (), answer=True))
        worker.stop(graceful=True)
        worker.join()
    assert replies.get_nowait() == Reply(free * MIB)


def test_the_leader_tells_its_ranks_of_the_tiers_and_checks_again_once_they_have_loaded(folder, set_free, with_ranks):
    """A group of one rank runs in this process."""
    set_free(100 * MIB)
    options, load = EngineOptions(device="cpu", **with_ranks), Worker.load
    with contextlib.closing(DistributedBackend(folder, options)) as backend:
        assert backend.free_bytes() == 36 * MIB
    with (
        mock.patch.object(Worker, "load", lambda *given: (load(*given), set_free(63 * MIB))[0]),
        pytest.raises(ValueError, match="for the staging buffer, but only 63 MiB"),
    ):
        DistributedBackend(folder, options)
