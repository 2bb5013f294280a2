"""Ranks on Triton kernels, with a tiny MoE and random weights: over NCCL on two GPUs, or interpreted and over gloo."""

import pytest
import torch

from triton_rig import INTERPRETED  # isort: skip

from checkpoints import moe_model
from mtp_oracle import PlainMtp, add_mtp
from samebits_engine import Engine, EngineOptions, TierOptions
from stepping import bits, request, text
from tier_rig import MemoryStore

pytestmark = pytest.mark.skipif(not INTERPRETED and torch.cuda.device_count() < 2, reason="needs two GPUs")

SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_value_heads": 2,
    "linear_value_head_dim": 16,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "vocab_size": 112,
    "eos_token_id": 0,
}
POOLS = {"device": "cuda", "kv_tokens": 32, "snapshots": 1, "max_running": 1}
ASKED = request(text(1, 18), 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = moe_model(**SHAPE).bfloat16()
    model.save_pretrained(path := tmp_path_factory.mktemp("model"))
    return add_mtp(path, PlainMtp(model))


@pytest.fixture(scope="module", autouse=True)
def _no_self_test():
    """It has tests of its own, and is slow under the interpreter."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("samebits_engine._engine.check_invariance", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def expected(folder):
    with Engine(folder, EngineOptions(**POOLS)) as engine:
        return bits(engine.generate([ASKED]))


@pytest.mark.parametrize("layout", ["pipeline_parallel", "tensor_parallel"])
def test_two_ranks_with_drafts_give_the_bits_of_one(folder, expected, layout):
    with Engine(folder, EngineOptions(speculate="mtp", adaptive_drafts=False, **POOLS, **{layout: 2})) as engine:
        completions = engine.generate([ASKED])
        assert engine.stats().draft_tokens > engine.stats().draft_tokens_accepted
    assert bits(completions) == expected


# The interpreter computes masked lanes too, and `triton_rig` silences numpy only on the main thread.
@pytest.mark.filterwarnings("ignore:divide by zero|invalid value:RuntimeWarning")
def test_context_parallel_ranks_give_the_bits_and_stored_bytes_of_one(folder):
    """The short prompt's keys are gathered. The long one resumes from a single process's state, and then crosses into
    a second split, which lies on the other rank.
    """
    long, stores = text(2, 1030), [MemoryStore(), MemoryStore()]
    asked = [request(long, 3), ASKED]
    options = POOLS | {"kv_tokens": 2200, "snapshots": 4, "max_running": 2, "tiers": TierOptions(prefetch_timeout=60)}
    options |= {"speculate": "mtp", "adaptive_drafts": False, "cuda_graphs": False}
    with Engine(folder, EngineOptions(store=stores[0], **options)) as engine:
        engine.generate([request(long[:1010], 1)])
        engine.flush_cache()
        stores[1].values.update(stores[0].values)
        expected = bits(engine.generate(asked))
    before = len(stores[1].values)
    with Engine(folder, EngineOptions(store=stores[1], decode_context_parallel=2, **options)) as engine:
        completions = engine.generate(asked)
        assert completions[0].cache_report.reused["storage"] == 1008
        assert engine.stats().draft_tokens
    assert bits(completions) == expected
    assert stores[1].values == stores[0].values
    assert len(stores[1].values) > before
