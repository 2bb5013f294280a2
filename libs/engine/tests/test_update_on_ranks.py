"""New weights, adapters and processed log-probabilities on several ranks. The reference is one rank."""

import math
import shutil

import pytest
import torch

from adapters import everything, write_adapter
from checkpoints import hybrid_model, llama_model, next_model
from mtp_oracle import PlainMtp, add_mtp
from samebits_engine import CheckpointError
from samebits_engine._checkpoint import weight_source
from samebits_engine._distributed.control_channel import ControlChannel
from samebits_engine._runner.cpu.runner import CpuRunner
from samebits_engine._runner.model_weights import ModelWeights
from stepping import bits, request, text
from thread_ranks import thread_ranks
from tier_rig import MemoryStore
from updating import POOLS, fresh, halfway, save, state_of

pytestmark = pytest.mark.slow

LAST = "model.layers.3.mlp.down_proj.weight"
BOTH = {"pipeline_parallel": 2, "tensor_parallel": 2}


@pytest.fixture
def start(tmp_path, monkeypatch):
    with thread_ranks(tmp_path, monkeypatch, POOLS) as make:
        yield make


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return [save(tmp_path_factory.mktemp("model"), hybrid_model(seed).bfloat16()) for seed in range(2)]


@pytest.mark.parametrize(
    ("make", "layout", "options"),
    [
        (lambda seed: next_model(seed, num_experts=4), BOTH, {}),
        (lambda seed: hybrid_model(seed, tie_word_embeddings=True), {"pipeline_parallel": 3}, {}),
        (hybrid_model, {"tensor_parallel": 2}, {"quantize": "int4"}),
    ],
    ids=["both", "pipeline", "tensor"],
)
def test_files_and_tensors_give_the_bits_and_fingerprints_of_one_rank(start, tmp_path, make, layout, options):
    old, new, tensors = save(tmp_path / "old", make(0)), save(tmp_path / "new", make(1)), make(2).state_dict()
    with start(old, **options) as alone, start(old, **layout, **options) as engine:
        for weights in (new, tensors):
            before = state_of(engine)
            assert engine.update_weights(weights) == alone.update_weights(weights)
            assert state_of(engine) == state_of(alone)
            assert state_of(engine)[1] != before[1]


def test_a_kept_mtp_module_stores_the_bytes_of_one_rank(start, tmp_path):
    old = add_mtp(save(tmp_path / "old", hybrid_model()), PlainMtp(hybrid_model()))
    stores = [MemoryStore(), MemoryStore()]
    for store, layout in zip(stores, [{}, {"pipeline_parallel": 2}], strict=True):
        with start(old, speculate="mtp", store=store, **layout) as engine:
            engine.update_weights(hybrid_model(1).state_dict())
            engine.generate([request(text(2, 33), 1)])
    assert stores[0].values == stores[1].values != {}


def test_a_rank_is_sent_only_its_own_rows_and_in_pieces(start, pair, monkeypatch):
    tensors, sizes, send = hybrid_model(1).bfloat16().state_dict(), [], ControlChannel.send
    monkeypatch.setattr(weight_source, "PIECE_VALUES", 4096)
    with start(pair[0], pipeline_parallel=2) as engine:
        monkeypatch.setattr(ControlChannel, "send", lambda self, data: [sizes.append(len(data)), send(self, data)])
        engine.update_weights(tensors)
        assert max(sizes) < 2 * 4096 + 1000
        assert 0.45 < sum(sizes) / sum(each.nbytes for each in tensors.values()) < 0.6
        assert state_of(engine)[1] == fresh(pair[1])[1]


def test_what_one_rank_refuses_changes_no_rank(start, pair, tmp_path, monkeypatch):
    def on_the_last_stage(path):
        """As on another machine, where the same name is another folder."""
        monkeypatch.setattr(
            ModelWeights,
            "check_files",
            lambda self, own, stack: check_files(self, path if self._shard.pp_rank else own, stack),
        )

    check_files, tensors = ModelWeights.check_files, hybrid_model(1).state_dict()
    with start(pair[0], prefix_cache=False, **BOTH) as engine:
        before = state_of(engine)
        with pytest.raises(CheckpointError, match=r"^rank 2: layers\.3\.mlp\.down_proj\.weight holds NaN"):
            engine.update_weights(tensors | {LAST: torch.full((96, 176), math.nan)})
        on_the_last_stage(tmp_path / "missing")
        with pytest.raises(CheckpointError, match=r"^rank 2: .*config\.json cannot be read"):
            engine.update_weights(pair[1])
        on_the_last_stage(pair[0])
        with pytest.raises(CheckpointError, match=r"the ranks differ in their weights: .* on rank 2"):
            engine.update_weights(pair[1])
        assert state_of(engine) == before


def test_a_failure_halfway_on_one_rank_restores_all_or_stops_all(start, pair, tmp_path, monkeypatch):
    old, tensors = shutil.copytree(pair[0], tmp_path / "old"), hybrid_model(1).state_dict()
    with start(old, prefix_cache=False, pipeline_parallel=2) as engine:
        before = state_of(engine)
        for weights, harm in [(pair[1], lambda: 1 / 0), (tensors, lambda: 1 / 0), (tensors, tensors[LAST].neg_)]:
            halfway(monkeypatch, harm, after=1)
            with pytest.raises(CheckpointError, match="have been restored"):
                engine.update_weights(weights)
            assert state_of(engine) == before

        (old / "model.safetensors").unlink()
        halfway(monkeypatch, lambda: 1 / 0)
        with pytest.raises(RuntimeError, match="old weights are lost"):
            engine.update_weights(pair[1])
        assert not engine.healthy


def test_processed_logprobs_reach_the_ranks(start, pair):
    settings = {"temperature": 0.5, "top_k": 20, "top_logprobs": 2}
    modes = ["processed_logprobs", "raw_logprobs"]
    requests = [request(text(1, 9), sampling=settings | {"logprobs_mode": mode}) for mode in modes]
    with start(pair[0]) as alone, start(pair[0], **BOTH) as engine:
        processed, raw = bits(engine.generate(requests))
        assert [processed, raw] == bits(alone.generate(requests))
        assert processed != raw


def mixed_batch(engine):
    """A prompt that a pipeline cuts into micro-batches, and short ones, with each adapter and with none."""
    names = [*engine.adapters, None]
    requests = [request(text(1, length), 3, adapter=name) for length in (9, 140) for name in names]
    completions = engine.generate(requests)
    assert len({each.tokens for each in completions}) == len(requests)
    return [each.fingerprint for each in completions], bits(completions)


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (lambda seed: next_model(seed, num_experts=4), BOTH),
        (lambda seed: llama_model(seed, num_attention_heads=4, head_dim=16), {"tensor_parallel": 4}),
        (hybrid_model, {"pipeline_parallel": 2, "max_loras": 1}),
        (hybrid_model, {"decode_context_parallel": 2}),
    ],
    ids=["experts", "copied KV heads", "swapped", "shared KV"],
)
def test_adapters_have_the_bits_of_one_rank_and_outlast_an_update(start, tmp_path, make, layout):
    old, new = (save(tmp_path / str(seed), make(seed)) for seed in range(2))
    targets = {4: {}, 20: everything(model := make(0))}
    adapters = {f"rank {r}": write_adapter(tmp_path / f"r{r}", model, r, r=r, **each) for r, each in targets.items()}
    room = {"kv_tokens": 1024, "max_running": 6}
    with start(new, **room) as alone, start(old, **room, **layout) as engine:
        for name, folder in adapters.items():
            engine.load_adapter(name, folder)
            alone.load_adapter(name, folder)
        before = mixed_batch(engine)
        engine.update_weights(new)
        assert mixed_batch(engine) == mixed_batch(alone) != before


def test_an_adapter_that_one_rank_has_no_room_for_is_refused_and_the_ranks_go_on(start, pair, tmp_path, monkeypatch):
    def check_room(runner, size):
        if runner.shard.tp_rank:
            raise ValueError("no room")

    folder = write_adapter(tmp_path / "adapter", hybrid_model())
    with start(pair[0]) as alone, start(pair[0], tensor_parallel=2) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(CpuRunner, "_check_adapter_room", check_room)
            with pytest.raises(ValueError, match="rank 1: no room"):
                engine.load_adapter("a", folder)
        assert state_of(engine) == state_of(alone)
        for each in (engine, alone):
            each.load_adapter("a", folder)
        assert mixed_batch(engine) == mixed_batch(alone)
        engine.unload_adapter("a")
        assert state_of(engine) == state_of(alone)
