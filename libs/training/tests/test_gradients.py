"""Gradients against `transformers` in FP32, with its own bfloat16 run as the yardstick."""

import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import policies
from checkpoints import DISTINCT_FAMILIES, hybrid_model, moe_model, tiny_model, write_checkpoint
from policies import (
    assert_as_close_as_bfloat16,
    assert_served_alike,
    backward,
    random_sequences,
    relative_errors,
)
from samebits_gdn_kernels import reference
from samebits_training import LoraConfig, Policy, _delta_rule, _matmul

SEQUENCES = random_sequences(70, 9, 62, 2)
VARIANTS = {
    **{family: (family, {}) for family in DISTINCT_FAMILIES},
    "biases-and-unnormalised-routing": ("qwen3_moe", {"attention_bias": True, "norm_topk_prob": False}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("moe"), moe_model())


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not ours[name].equal(theirs[name])] == []


@pytest.mark.parametrize(("family", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_every_gradient_is_as_close_as_in_bfloat16(family, settings, tmp_path):
    policy = Policy.load(write_checkpoint(tmp_path, tiny_model(family, **settings)))
    assert_as_close_as_bfloat16(policy, tmp_path, SEQUENCES)


def test_so_they_are_with_the_products_of_autocast(folder):
    policy = Policy.load(folder)
    in_fp32 = backward(policy, SEQUENCES)
    with torch.autocast("cpu", torch.bfloat16):
        assert min(relative_errors(backward(policy, SEQUENCES), in_fp32).values()) > 1e-4
    assert_as_close_as_bfloat16(policy, folder, SEQUENCES, autocast=True)


@pytest.mark.parametrize("tokens", [1, 7, 64, 131])
def test_the_delta_rule_in_chunks_has_the_gradients_of_the_recurrence(tokens):
    generator = torch.Generator().manual_seed(tokens)
    q, k, v, weights = (torch.randn(2, tokens, *each, generator=generator) for each in [(2, 8)] * 2 + [(6, 4)] * 2)
    g, beta = torch.rand(2, 2, tokens, 6, generator=generator)
    g = -(g**4) * torch.tensor(
        [0, 0.01, 0.1, 1, 10, 200]
    )  # From heads that never forget to one that nearly always does.
    inputs = [each.requires_grad_() for each in (q, k, v, g, beta)]
    ours = _delta_rule.in_chunks(*inputs)
    exact = torch.stack(
        [reference.gated_delta_rule(*each, torch.zeros(6, 8, 4))[0] for each in zip(*inputs, strict=True)]
    )
    torch.testing.assert_close(ours, exact.float(), atol=2e-4, rtol=1e-3)
    found, expected = (torch.autograd.grad((each * weights).sum(), inputs) for each in (ours, exact))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)


def test_fla_gets_a_key_head_for_each_value_head(monkeypatch):
    """With fewer, fla-core 0.4 reads the wrong memory and raises nothing."""

    def rule(q, k, v, g, beta, use_qk_l2norm_in_kernel):
        assert q.shape[2] == k.shape[2] == v.shape[2]
        return _delta_rule.in_chunks(q.float(), k.float(), v.float(), g, beta), None

    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", types.SimpleNamespace(chunk_gated_delta_rule=rule))
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 9, heads, 8, generator=generator).bfloat16().float() for heads in (2, 2, 6))
    g, beta = torch.rand(2, 1, 9, 6, generator=generator)
    torch.testing.assert_close(_delta_rule.with_fla(q, k, v, -g, beta), _delta_rule.in_chunks(q, k, v, -g, beta))


def test_tiles_of_logits_add_up(tmp_path, monkeypatch):
    policy = Policy.load(write_checkpoint(tmp_path, hybrid_model(tie_word_embeddings=True)))
    whole = backward(policy, SEQUENCES, 0.5)
    monkeypatch.setattr(_matmul, "_LOGITS_AT_A_TIME", 7 * 300)
    assert max(relative_errors(backward(policy, SEQUENCES, 0.5), whole).values()) < 1e-4


def saved_bytes(policy):
    sizes, parameters = [], {each.data_ptr() for each in policy.parameters()}

    def count(tensor):
        sizes.append(0 if tensor.data_ptr() in parameters else tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        policy.logprobs(SEQUENCES)
    return sum(sizes)


@pytest.mark.parametrize("lora", [None, LoraConfig(r=4)], ids=["full", "lora"])
def test_activation_checkpointing_saves_memory_and_changes_no_gradient(folder, lora):
    policy = Policy.load(folder, lora=lora)
    policies.train(policy, SEQUENCES, steps=1)
    plain, memory = backward(policy, SEQUENCES), saved_bytes(policy)
    policy.gradient_checkpointing_enable()
    assert_equal(backward(policy, SEQUENCES), plain)
    assert saved_bytes(policy) < memory / 10
    policy.gradient_checkpointing_disable()
    assert saved_bytes(policy) == memory


def test_torchs_own_checkpoint_wrapper_works_too(folder, tmp_path):
    policy = Policy.load(folder)
    plain, layers = backward(policy, SEQUENCES), list(policy.model.layers)
    apply_activation_checkpointing(policy, check_fn=lambda module: module in layers)
    assert policy.model.layers[0] is not layers[0]
    wrapped = backward(policy, SEQUENCES)
    assert_equal(dict(zip(plain, wrapped.values(), strict=True)), plain)
    policy.save(tmp_path)
    assert_served_alike(policy, tmp_path, SEQUENCES)


RANK = """
import sys, torch, warnings
sys.path.append(sys.argv[1])
from policies import backward, loss_of, random_sequences
from samebits_training import LoraConfig, Policy
from torch.distributed.fsdp import fully_shard

warnings.filterwarnings("error", "FSDP")
folder, out, rank = sys.argv[2], sys.argv[3], int(sys.argv[4])
torch.distributed.init_process_group("gloo", f"file://{out}/rendezvous", rank=rank, world_size=2)
results = []
for name, lora in (("full", None), ("lora", LoraConfig(r=3, target_parameters="experts.down_proj"))):
    policy = Policy.load(folder, lora=lora)
    policy.gradient_checkpointing_enable()
    sequences = random_sequences(2 + 20 * rank, seed=rank)  # The first rank's one row reaches few experts.
    sharded = Policy.load(folder, lora=lora)
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    own = {name: each.clone() for name, each in backward(policy, sequences).items()}
    wrapped = torch.nn.parallel.DistributedDataParallel(policy)
    shared = [backward(wrapped, sequences) for _ in range(2)][1]
    loss_of(sharded.logprobs(sequences)).backward()
    gathered = {name: each.grad.full_tensor() for name, each in sharded.named_parameters() if each.requires_grad}
    results.append((own, shared, gathered))
    for each, way in ((policy, "ddp"), (sharded, "fsdp")):
        torch.optim.SGD(each.parameters(), lr=0.5).step()
        each.save(f"{out}/{name}-{way}")
torch.save(results, f"{out}/{rank}.pt")
torch.distributed.destroy_process_group()
"""


def test_ddp_and_fsdp_average_the_gradients_and_save_alike(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", RANK, Path(policies.__file__).parent, folder, tmp_path]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [each.wait(300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    for (own, shared, gathered), (other, also_shared, _) in zip(
        *(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), strict=True
    ):
        assert_equal(shared, also_shared)
        assert_equal(shared, {name: own[name] / 2 + other[name] / 2 for name in own})
        assert any(not shared[name].equal(own[name]) for name in own)
        assert_equal(gathered, shared)
    for name in ("full", "lora"):
        ddp, fsdp = (
            {path.name: path.read_bytes() for path in (tmp_path / f"{name}-{way}").iterdir()} for way in ("ddp", "fsdp")
        )
        assert ddp == fsdp
