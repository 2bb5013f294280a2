"""Ranks on Triton kernels, with a tiny MoE and random weights: over NCCL on two GPUs, or interpreted and over gloo."""

import pytest
import torch

from triton_rig import INTERPRETED  # isort: skip

from checkpoints import moe_model
from mtp_oracle import PlainMtp, add_mtp
from samebits_engine import Engine, EngineOptions
from stepping import bits, request, text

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
