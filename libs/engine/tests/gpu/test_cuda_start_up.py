"""What a GPU settles before it serves: its defaults, its graphs, and how much memory the pools may take.

No kernel runs here, so the steps can have their real sizes.
"""

import contextlib
import itertools
import pickle
import random
from types import SimpleNamespace
from unittest import mock

import attrs
import pytest
import torch

from triton_rig import INTERPRETED  # isort: skip

from triton.runtime.interpreter import InterpretedFunction

import cuda_doubles
from checkpoints import hybrid_model
from mtp_oracle import PlainMtp, add_mtp
from samebits_engine import EngineOptions, Sampling, TierOptions
from samebits_engine._backend import PoolSizes, SamplingInput, ScheduledChunk
from samebits_engine._config import resolve_config
from samebits_engine._layers.shard import Shard
from samebits_engine._runner import devices
from samebits_engine._runner.cuda.runner import CudaRunner

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="`hatch run test:gpu` checks a real card")

SAMPLING = Sampling(top_k=20, top_p=0.8, presence_penalty=1.5)
MIB = 2**20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = hybrid_model(**layers, max_position_embeddings=8192).bfloat16()
    model.save_pretrained(path := tmp_path_factory.mktemp("model"))
    return add_mtp(path, PlainMtp(model))


@pytest.fixture
def start(folder, monkeypatch):
    monkeypatch.setattr(InterpretedFunction, "run", lambda *arguments, **options: None)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)

    def make(shard=None, **settings):
        options = devices.resolve_defaults(EngineOptions(device="cuda", **settings))
        runner = CudaRunner(folder, options, Shard(mtp=options.speculate == "mtp", **shard or {}))
        stack.enter_context(contextlib.closing(runner)).device.warms_up = True
        if shard:
            runner.check_accuracy()
        pools = resolve_config(runner.info, options, runner.free_bytes()).pools
        runner.allocate(pools)
        return runner, pools

    with contextlib.ExitStack() as stack:
        yield make


def batch(lengths, *, score=False):
    sample = SamplingInput(sampling=SAMPLING, seed=0, choice=0, prompt=[1], output=[2])
    return [
        ScheduledChunk(slot=n, start=0, tokens=[1] * rows, pages=[0] * 512, sample=sample, targets=[1] * rows * score)
        for n, rows in enumerate(lengths)
    ]


def mixes(pools, count):
    """The lengths of a step's chunks: the extremes, every large bucket, and then random ones."""
    chance, running, rows = random.Random(0), pools.running, pools.step_tokens
    yield from ([1], [rows], [1] * running, [1] * (running - 1) + [rows - running + 1])
    yield from ([length] for length in range(128, rows, 128))
    for _ in range(count):
        decodes = chance.randrange(chance.choice([3, 20, running]))
        yield [1] * decodes + [chance.randint(1, chance.choice([1, 30, 300, rows - decodes]))]


@pytest.mark.parametrize(("gibibytes", "step_tokens"), [(24, 2048), (80, 8192)])
def test_a_gpu_has_its_own_defaults_and_keeps_what_was_asked_for(monkeypatch, gibibytes, step_tokens):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (8, 9))
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda: SimpleNamespace(total_memory=gibibytes << 30))

    def resolved(options):
        options = devices.resolve_defaults(options)
        return options.device, options.chunk_tokens, options.gdn

    assert resolved(EngineOptions()) == ("cuda", step_tokens, "chunked")
    assert resolved(attrs.evolve(EngineOptions(), max_running=3)) == ("cuda", step_tokens, "chunked")
    assert resolved(pickle.loads(pickle.dumps(EngineOptions()))) == ("cuda", step_tokens, "chunked")
    assert resolved(EngineOptions(chunk_tokens=512, gdn="recurrent")) == ("cuda", 512, "recurrent")
    assert resolved(EngineOptions(device="cpu")) == ("cpu", 512, "recurrent")
    for scheme in ("int4", "int8", "fp8"):
        assert resolved(EngineOptions(quantize=scheme)) == ("cuda", step_tokens, "chunked")


def test_every_graph_is_captured_before_the_first_request(start, monkeypatch):
    cuda_doubles.use_graphs(monkeypatch)
    graphs = []
    monkeypatch.setattr("torch.cuda.CUDAGraph", lambda: graphs.append(cuda_doubles.Graph()) or graphs[-1])
    runner, pools = start(chunk_tokens=2500, max_running=100, kv_tokens=1024, snapshots=0, speculate="mtp")
    captured, layers = len(graphs), runner._graph_runner
    for lengths in mixes(pools, 40):
        before = sum(graph.replays for graph in graphs)
        hidden = runner.hidden_states(chunks := batch(lengths))
        assert sum(graph.replays for graph in graphs) - before == (sum(lengths) <= 2048)
        assert sum(lengths) <= len(hidden) < sum(lengths) + 128
        runner.outputs(chunks, hidden)

        layers.load(batch([1] * len(lengths)))
        before = sum(graph.replays for graph in graphs)
        layers.run(runner._model.mtp.forward)
        assert sum(graph.replays for graph in graphs) == before + 1
    assert len(graphs) == captured


def test_each_runner_captures_on_one_stream_of_its_own(start, monkeypatch):
    """torch's default stream for captures belongs to the first GPU that the process captured on."""
    cuda_doubles.use_graphs(monkeypatch)
    graphs = []
    monkeypatch.setattr("torch.cuda.CUDAGraph", lambda: graphs.append(cuda_doubles.Graph()) or graphs[-1])
    for count in (1, 2):
        start(chunk_tokens=16, max_running=2, kv_tokens=64, snapshots=0)
        assert len({graph.stream for graph in graphs} - {None}) == count


@pytest.fixture
def seen(start, monkeypatch):
    """The variants that were launched. A variant is a kernel with its compile-time arguments."""
    seen = set()

    def note(function, *arguments, grid, warmup, **options):
        given = dict(zip(function.arg_names, arguments, strict=False)) | options
        fixed = {name: repr(value) for name, value in given.items() if name.isupper() or name.startswith("num_")}
        types = tuple(each.dtype for each in given.values() if torch.is_tensor(each))
        seen.add((function.fn.__qualname__, types, *sorted(fixed.items())))

    monkeypatch.setattr(InterpretedFunction, "run", note)
    return seen


def test_the_warm_up_launches_every_variant_of_every_kernel(start, seen):
    """A GPU would compile a new one while a request waits."""
    runner, pools = start(chunk_tokens=5000, max_running=200, kv_tokens=1024, snapshots=0, speculate="mtp")
    warmed = seen.copy()
    assert len(warmed) > 20
    for number, lengths in enumerate(mixes(pools, 60)):
        runner.forward([attrs.evolve(chunk, top_logprobs=number % 21) for chunk in batch(lengths, score=number == 1)])
    assert seen - warmed == set()


@pytest.fixture
def context_rank(start, monkeypatch):
    """Starts the first of four context-parallel ranks, which has half of the heads for its own."""
    monkeypatch.setattr("samebits_engine._runner.cuda.runner.check_accuracy", lambda *_: None)
    group = mock.Mock(["all_to_all", "broadcast_parts"])
    shard = {"tp_size": 2, "all_gather": lambda *_: None, "cp_size": 4, "cp_shards": 2, "context_group": group}
    return lambda **settings: start(shard, snapshots=0, **settings)[0]


def test_a_context_parallel_rank_compiles_and_connects_before_it_serves(context_rank, seen):
    runner = context_rank(chunk_tokens=2048, max_running=2, kv_tokens=40_000, speculate="mtp")
    warmed, group = seen.copy(), runner.shard.context_group
    assert [1] * 4 in [call.args[2] for call in group.all_to_all.mock_calls]
    assert [1] * 4 in [[*map(len, call.args[0])] for call in group.broadcast_parts.mock_calls]
    seen.clear()
    for rows, position in itertools.product([1, 17, 100, 2048], [0, 6000]):
        (chunk,) = batch([rows])
        runner.forward([attrs.evolve(chunk, start=position, pages=range(512), next_drafts=2)])
    assert seen - warmed == set()
    assert sum(name == "_attend_splits" for name, *_ in seen) > 2


def test_decodes_get_no_programs_for_the_rows_of_a_prefill(context_rank, monkeypatch):
    runner, launches = context_rank(chunk_tokens=128, max_running=4, kv_tokens=200_000), []

    def note(q, cache, work, *tables, most_rows, skip_first):
        launches.append((set(work[:, 1].tolist()), most_rows))

    monkeypatch.setattr(runner.device.kernels, "attend_splits", note)
    runner.forward([attrs.evolve(chunk, start=2000, pages=range(512)) for chunk in batch([1, 20, 3])])
    assert launches == [({1, 3}, 3), ({20}, 20)]


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr("samebits_engine._runner.cuda.runner._RESERVED_BYTES", MIB)
    return lambda mebibytes: cuda_doubles.Memory(monkeypatch, mebibytes * MIB)


def test_a_context_parallel_rank_measures_its_memory_after_it_has_connected(context_rank, card, monkeypatch):
    runner, broadcasts = context_rank(chunk_tokens=64, max_running=2, kv_tokens=64), []
    (group := runner.shard.context_group).reset_mock()
    with card(500):
        monkeypatch.setattr(
            "torch.cuda.mem_get_info", lambda _: broadcasts.append(group.broadcast_parts.called) or (0, 0)
        )
        runner.free_bytes()
    assert broadcasts == [True]


@pytest.mark.parametrize(
    "settings", [{}, {"speculate": "mtp", "tiers": TierOptions(host_cache=MIB)}], ids=["plain", "drafts and tiers"]
)
def test_pools_that_take_all_free_memory_leave_room_for_every_step(folder, start, card, settings):
    options = devices.resolve_defaults(EngineOptions(device="cuda", chunk_tokens=4096, max_running=64, **settings))
    with card(500) as memory, contextlib.closing(CudaRunner(folder, options, Shard(mtp=bool(settings)))) as runner:
        runner.device.warms_up = True
        free, info = runner.free_bytes(), runner.info
        pools = PoolSizes(pages=0, running=64, snapshots=0, step_tokens=4096)
        pages = (free - pools.running * (info.snapshot_bytes + info.running_extra_bytes)) // info.page_bytes
        runner.allocate(attrs.evolve(pools, pages=pages))
        for number, lengths in enumerate(mixes(pools, 20)):
            runner.forward(batch(lengths, score=number == 1))
        assert 0 <= memory.capacity - memory.reserved < 3 * MIB


def test_a_step_that_cannot_fit_is_refused_with_the_remedy(start, card):
    with card(10), pytest.raises(ValueError, match=r"a step of 8192 tokens .* lower chunk_tokens or max_running"):
        start(chunk_tokens=8192)
