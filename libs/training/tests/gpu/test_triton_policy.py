"""The policy on Triton kernels. Under the interpreter the models have two layers."""

import pytest
import torch

from triton_rig import DEVICE, INTERPRETED, on_gpu  # isort: skip

from checkpoints import FAMILIES, tiny_model
from policies import assert_as_close_as_bfloat16, assert_served_alike, random_sequences, relative_errors, train
from samebits_engine import _engine
from samebits_training import LoraConfig, Policy, _delta_rule
from smallest_hybrid import SMALLEST

PROMPTS = random_sequences(17, 2, vocabulary=100) if INTERPRETED else random_sequences(300, 2, 70)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ADAPTER = LoraConfig(
    r=5, lora_alpha=7, target_parameters=["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"]
)


def write(folder, family, **settings):
    if INTERPRETED:
        small = {name: size for name, size in (SMALLEST | EXPERTS).items() if name in FAMILIES[family]}
        settings = small | settings | ({} if "layer_types" in small else {"num_hidden_layers": 1})
    tiny_model(family, **settings).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "settings", "gdn", "lora"),
    [
        ("qwen3_5_moe_text", {}, "chunked", None),
        ("qwen3_next", {"mlp_only_layers": [1], "linear_key_head_dim": 12}, "recurrent", None),
        ("qwen3_5_moe_text", {}, "chunked", ADAPTER),
        ("qwen3", {"attention_bias": True}, "chunked", LoraConfig(r=20)),
        ("olmo_hybrid", {}, "chunked", None),
        ("qwen4_exp_text", {"indexer_budget": 8}, "chunked", LoraConfig(r=5)),
    ],
)
def test_a_trained_policy_has_the_engines_bits(family, settings, gdn, lora, tmp_path, monkeypatch):
    monkeypatch.setattr(_engine, "check_invariance", lambda *_: None)  # The engine's own tests run that.
    policy = Policy.load(write(tmp_path / "base", family, **settings), device="cuda", gdn=gdn, lora=lora)
    train(policy, PROMPTS, steps=1)
    policy.save(tmp_path / "trained")
    folder, adapter = (tmp_path / "base", tmp_path / "trained") if lora else (tmp_path / "trained", None)
    temperature = 1 if lora else 0.7  # Which takes the policy a second pass.
    assert_served_alike(policy, folder, PROMPTS, 2, temperature, adapter, device="cuda", gdn=gdn, chunk_tokens=16)


def test_the_gradients_are_as_close_as_in_bfloat16(tmp_path):
    layers = {name: SMALLEST[name] for name in ("num_hidden_layers", "layer_types")}
    tiny_model("qwen3_5_moe_text", **layers, num_experts=4, num_experts_per_tok=2).bfloat16().save_pretrained(tmp_path)
    policy = Policy.load(tmp_path, device="cuda")
    assert_as_close_as_bfloat16(policy, tmp_path, random_sequences(40, 9, vocabulary=100))


@on_gpu
def test_flas_gradients_are_those_of_plain_torch():
    pytest.importorskip("fla")
    generator = torch.Generator().manual_seed(0)
    q, k, v, weights = (torch.randn(2, 70, heads, 32, generator=generator).to(DEVICE) for heads in (1, 1, 2, 2))
    g, beta = torch.rand(2, 2, 70, 2, generator=generator).to(DEVICE)
    inputs = [each.requires_grad_() for each in (q, k, v, -0.1 * g, beta)]
    theirs, ours = (
        dict(enumerate(torch.autograd.grad((rule(*inputs) * weights).sum(), inputs)))
        for rule in (_delta_rule.with_fla, _delta_rule.in_chunks)
    )
    assert max(relative_errors(theirs, ours).values()) < 0.03
