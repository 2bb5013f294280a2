"""The sparse attention layer alone, with random weights, beside the module in `transformers`."""

import math
from pathlib import Path

import attrs
import pytest
import torch
import transformers
from transformers.models.qwen4_exp import modeling_qwen4_exp as oracle

from checkpoints import _randomised
from samebits_engine import CheckpointError
from samebits_engine._checkpoint.hf_config import HfConfig
from samebits_engine._layers.attention import AttentionConfig
from samebits_engine._layers.cache_spec import LayerCache, Scope
from samebits_engine._layers.forward_batch import Buffers, ForwardBatch
from samebits_engine._layers.loader import Loader
from samebits_engine._layers.norm import NormConfig
from samebits_engine._layers.quantization import BFLOAT16
from samebits_engine._layers.shard import Shard
from samebits_engine._layers.sparse_attention import SparseAttentionConfig, _index_projection
from samebits_engine._runner.cpu.device import CpuDevice
from samebits_row_kernels import PAGE_TOKENS, Team, linear, rotary_frequencies
from tensors import error, ints, normal, same_bits

TOKENS, HIDDEN, ROTARY = 400, 64, 16
SETTINGS = {
    "hidden_size": HIDDEN,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 48,
    "indexer_compress_ratio": 4,
}
X = normal(TOKENS, HIDDEN).bfloat16().float()
TURNS = (torch.arange(TOKENS) * 3 % 211)[:, None] * rotary_frequencies(ROTARY, 100.0)
"""Images make positions that are not the tokens' indices."""
ANGLES = torch.stack([TURNS.cos(), TURNS.sin()], 1)


class Weights:
    def __init__(self, tensors):
        self.tensors, self.sizes = tensors, {name: tensor.numel() for name, tensor in tensors.items()}

    def check(self, part):
        assert self.tensors[part.name].shape == part.shape

    def read(self, part):
        return self.tensors[part.name][list(part.rows)]


def read(**changes):
    hf = HfConfig(Path("config.json"), SETTINGS | changes)
    return SparseAttentionConfig.read(hf, AttentionConfig.read(hf, qk_norm=True, output_gate=True))


def module_of(**changes):
    config = transformers.Qwen4ExpTextConfig(**SETTINGS | changes, attn_implementation="eager")
    return _randomised(oracle.Qwen4ExpTextAttention(config, 0), seed=0).bfloat16().float().requires_grad_(False)


@pytest.fixture(scope="module")
def loader():
    with Team(1) as team:
        settings = {"device": CpuDevice(team), "hidden_size": HIDDEN, "norm": NormConfig(eps=1e-6, zero_centered=True)}
        yield lambda tensors, **shard: Loader(
            source=Weights(tensors), method_for=lambda _: BFLOAT16, shard=Shard(**shard), **settings
        )


class Layer:
    """One sequence, in caches that start as NaN."""

    def __init__(self, config, load):
        self.config, self.mixer, self.device, self.tensors = config, config.load(load), load.device, {}
        for spec in config.cache_specs():
            if spec.scope is Scope.TOKEN:
                shape = *spec.outer, *spec.heads, TOKENS // PAGE_TOKENS, PAGE_TOKENS // spec.tokens * spec.inner[0]
                self.tensors[spec.name] = torch.full(shape, math.nan, dtype=torch.bfloat16)
            else:
                self.tensors[spec.name] = torch.full((1, *spec.heads, *spec.inner), math.nan)
        self.mixer.bind(LayerCache(self.tensors, 1))

    def run(self, method, start, stop, x=X):
        """The output, and the tokens that were chosen."""
        kernels, rows, zero = self.device.kernels, stop - start, ints([0])
        given = {
            "tokens": torch.zeros(rows),
            "paged": kernels.paged_batch(ints([0, rows]), ints([start]), ints([[*range(TOKENS // PAGE_TOKENS)]])),
            "recurrent": kernels.state_batch(ints([0, rows]), zero, ints([-1] * rows), ints([start]), zero),
            "buffers": Buffers(self.device, rows),
            "kernels": kernels,
        }
        batch, out = ForwardBatch(**dict.fromkeys(attrs.fields_dict(ForwardBatch)) | given), torch.zeros(rows, HIDDEN)
        getattr(self.mixer, method)(out, x[start:stop], ANGLES[start:stop], batch)
        return out, self.mixer._chosen(batch)


@pytest.mark.parametrize(
    ("changes", "mtp"),
    [({}, False), ({}, True), ({"indexer_n_heads": 16, "indexer_compress_ratio": 2, "attention_bias": True}, False)],
)
def test_agrees_with_transformers_far_past_the_budget(loader, monkeypatch, changes, mtp):
    """Rounding may swap two pools whose scores are close. So the choices and the outputs are compared apart."""
    module, config, seen = module_of(**changes), attrs.evolve(read(**changes), mtp=mtp), []
    out, chosen = (each[mtp:] for each in Layer(config, loader(module.state_dict())).run("forward", 0, TOKENS))
    chosen, select = torch.where(chosen < 0, chosen, chosen - int(mtp)), oracle.select_compression_indices

    def take_ours(scores, *arguments, **options):
        seen.extend([scores[0], select(scores, *arguments, **options)[0]])
        return chosen[None]

    monkeypatch.setattr(oracle, "select_compression_indices", take_ours)
    rotations = tuple(each.repeat(1, 2)[None] for each in ANGLES[mtp:].unbind(1))
    expected, _ = module(X[None, mtp:], rotations, torch.arange(TOKENS + 1 - mtp)[None])
    assert error(out, expected[0]) < 0.01

    scores, theirs = seen
    assert (chosen.sort().values == theirs.sort().values).all(1).float().mean() > 0.85
    for own, mine, their in zip(scores, chosen.tolist(), theirs.tolist(), strict=True):
        assert mine.count(-1) == their.count(-1)
        if swapped := [token // config.pool for token in set(mine) ^ set(their)]:
            assert own[swapped].max() - own[swapped].min() < 0.01 * own.max()


def test_a_decode_reads_only_its_chosen_tokens_and_has_the_bits_of_a_prefill(loader):
    load = loader(module_of().state_dict())
    (expected, chosen), layer = Layer(read(), load).run("forward", 0, TOKENS - 1), Layer(read(), load)
    layer.run("fill_cache", 0, 201)
    layer.run("fill_cache", 201, TOKENS - 2)
    unchosen = sorted(set(range(TOKENS)) - set(chosen[-1].tolist()))
    assert len(unchosen) == TOKENS - 51
    layer.tensors["kv"].view(2, 2, TOKENS, -1)[:, :, unchosen] = math.nan
    assert same_bits(layer.run("forward", TOKENS - 2, TOKENS - 1)[0], expected[-1:])


def test_the_mtp_module_forgets_its_drafts(loader):
    """Each run of drafts begins with the right token, and goes on with wrong ones past the end of a pool."""
    config, load = attrs.evolve(read(), mtp=True), loader(module_of().state_dict())
    (expected, _), layer = Layer(config, load).run("forward", 0, 120), Layer(config, load)
    layer.run("fill_cache", 0, 100)
    for position in range(100, 109):
        assert same_bits(layer.run("forward", position, position + 1)[0][0], expected[position])
        for draft in range(position + 1, position + 6):
            layer.run("forward", draft, draft + 1, -X)
        layer.run("fill_cache", position, position + 1)


@pytest.mark.parametrize(("ranks", "outputs"), [(1, 96), (2, 48), (3, 32), (4, 96)])
def test_ranks_share_the_indexer_s_projection_in_either_layout(loader, ranks, outputs):
    whole = normal(96, HIDDEN)
    layouts = {"index_qk_proj.weight": whole}, {"q_proj.weight": whole[:64], "k_proj.weight": whole[64:]}
    for tensors in layouts:
        for rank in range(ranks):
            projection = _index_projection(read(), loader(tensors, tp_rank=rank, tp_size=ranks))
            rows = range(96)[rank * outputs % 96 :][:outputs]
            assert error(linear(X, *projection.weights), X.double() @ whole[rows].double().T) < 0.01
            assert projection.lora.projections[0].sources == {"index_qk_proj": [rows]}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("indexer_kv_heads", 2),
        ("indexer_n_heads", 65),
        ("indexer_head_dim", 40),
        ("indexer_head_dim", 272),
        ("indexer_compress_ratio", 3),
        ("indexer_compress_ratio", 32),
        ("indexer_budget", 50),
        ("indexer_budget", 0),
        ("head_dim", 512),
    ],
)
def test_refuses_a_setting_by_its_name(name, value):
    with pytest.raises(CheckpointError, match=f"json: {name} .*{value}"):
        read(**{name: value})


def test_refuses_an_indexer_that_is_too_small_for_rope():
    with pytest.raises(CheckpointError, match="indexer_head_dim is 32, which is less than the 64 dimensions of RoPE"):
        read(head_dim=256)
