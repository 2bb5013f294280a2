"""Training with LoRA: the engine's bits, and PEFT as the oracle for the files and the gradients."""

import json

import peft
import pytest
import torch
import transformers

from checkpoints import DISTINCT_FAMILIES, hybrid_model, moe_model, tiny_model, write_checkpoint
from oracle import small_engine
from policies import (
    assert_served_alike,
    assert_within_the_yardstick,
    backward,
    loss_of,
    oracle_logprobs,
    random_sequences,
    train,
)
from samebits_engine import CheckpointError
from samebits_training import LoraConfig, Policy

PROMPTS = random_sequences(40, 2, 17)
EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
EVERYTHING = LoraConfig(r=5, lora_alpha=7, target_parameters=[*EXPERTS, "mlp.gate.weight"])
CASES = {
    **{family: (family, {}, LoraConfig(r=16)) for family in DISTINCT_FAMILIES},
    "biases": ("qwen3", {"attention_bias": True}, LoraConfig(r=20, lora_alpha=3)),
    "some": ("qwen3_5_text", {}, LoraConfig(r=1, target_modules=["up_proj", "in_proj_b", "layers.3.self_attn.v_proj"])),
    "experts": ("qwen3_5_moe_text", {}, EVERYTHING),
    "experts-fused-gdn": ("qwen3_next", {}, EVERYTHING),
    "experts-down-only": ("qwen3_moe", {}, LoraConfig(r=4, target_modules="q_proj", target_parameters=EXPERTS[1])),
}


def values(policy):
    return [each.tolist() for each in policy.logprobs(PROMPTS)]


def trained(case, folder, **overrides):
    family, settings, lora = CASES[case]
    write_checkpoint(folder / "base", tiny_model(family, **settings | overrides))
    policy = Policy.load(folder / "base", lora=lora)
    train(policy, PROMPTS)
    policy.save(folder / "adapter")
    return policy


@pytest.mark.parametrize("case", CASES)
def test_a_trained_adapter_is_served_with_the_policys_bits(case, tmp_path):
    policy = trained(case, tmp_path)
    assert values(policy) != values(Policy.load(tmp_path / "base"))
    assert sorted(path.name for path in (tmp_path / "adapter").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    assert_served_alike(policy, tmp_path / "base", PROMPTS, adapter=tmp_path / "adapter", chunk_tokens=24)
    assert values(Policy.load(tmp_path / "base", lora=tmp_path / "adapter")) == values(policy)


def from_peft(folder, dtype):
    """Log-probabilities and gradients. These are saved in the adapter's place, and read back under our names."""
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=dtype)
    oracle = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)
    loss_of(logprobs := oracle_logprobs(oracle, PROMPTS)).backward()
    for each in oracle.parameters():
        each.data = each.grad if each.requires_grad else each.data
    oracle.save_pretrained(folder / "gradients")
    read = Policy.load(folder / "base", lora=folder / "gradients")
    return torch.cat(logprobs), {name: each.detach() for name, each in read.named_parameters() if each.requires_grad}


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
@pytest.mark.parametrize(
    "case",
    ["biases", "qwen3_5_text", "qwen4_exp_text", "qwen3_moe", "experts", "experts-fused-gdn", "experts-down-only"],
)
def test_peft_loads_it_and_has_its_gradients(case, tmp_path):
    """Every token goes to all four experts, so that no rounding changes the routing."""
    policy = trained(
        case,
        tmp_path,
        **({"num_experts": 4, "num_experts_per_tok": 4} if "num_experts" in DISTINCT_FAMILIES[CASES[case][0]] else {}),
    )
    exact, expected = from_peft(tmp_path, torch.float32)
    without = torch.cat(Policy.load(tmp_path / "base").logprobs(PROMPTS))
    assert (torch.cat(policy.logprobs(PROMPTS)) - exact).norm() < (without - exact).norm() / 10
    assert_within_the_yardstick(backward(policy, PROMPTS), from_peft(tmp_path, torch.bfloat16)[1], expected)


def test_peft_loads_it_on_a_model_with_a_vision_tower(tmp_path):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 96}
    text = hybrid_model()
    model = transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    )
    model.model.language_model, model.lm_head = text.model, text.lm_head
    policy = Policy.load(write_checkpoint(tmp_path / "base", model), lora=LoraConfig())
    without = torch.cat(policy(PROMPTS))
    train(policy, PROMPTS)
    policy.save(tmp_path / "adapter")
    assert_served_alike(policy, tmp_path / "base", PROMPTS, adapter=tmp_path / "adapter")
    exact = torch.cat(oracle_logprobs(peft.PeftModel.from_pretrained(model.float(), tmp_path / "adapter"), PROMPTS))
    assert (torch.cat(policy(PROMPTS)) - exact).norm() < (without - exact).norm() / 10


def test_a_trainer_with_another_default_device_loads_it_into_an_engine(tmp_path):
    trained("some", tmp_path)
    with small_engine(tmp_path / "base") as engine:
        usual = engine.load_adapter("usual", tmp_path / "adapter")
        with torch.device("meta"):  # In the place of a GPU.
            assert engine.load_adapter("other", tmp_path / "adapter") == usual


def test_only_the_adapter_is_trained_and_it_starts_as_the_base(tmp_path):
    folder, state = write_checkpoint(tmp_path, moe_model()), torch.get_rng_state()
    policy, again, other = (Policy.load(folder, lora=LoraConfig(seed=seed)) for seed in (0, 0, 1))
    assert torch.get_rng_state().equal(state)
    assert values(policy) == values(Policy.load(folder))
    assert all(each.requires_grad == ("lora" in name) for name, each in policy.named_parameters())
    assert policy.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16
    first, second, third = (each.model.layers[0].linear_attn.in_proj_qkv.lora.A for each in (policy, again, other))
    assert first.equal(second)
    assert not first.equal(third)


def test_pefts_adapter_with_ranks_of_its_own_trains_on(tmp_path):
    folder = write_checkpoint(tmp_path / "base", hybrid_model())
    patterns = {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"out_proj": 5}}
    config = peft.LoraConfig(r=6, target_modules="all-linear", use_rslora=True, init_lora_weights=False, **patterns)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config).save_pretrained(
        tmp_path / "peft"
    )
    policy = Policy.load(folder, lora=tmp_path / "peft")
    assert_served_alike(policy, folder, PROMPTS, adapter=tmp_path / "peft")
    train(policy, PROMPTS)
    policy.save(tmp_path / "ours")
    assert set(json.loads((tmp_path / "ours" / "adapter_config.json").read_text())["rank_pattern"].values()) == {3}
    assert_served_alike(policy, folder, PROMPTS, adapter=tmp_path / "ours")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_modules": ["q_proj", "qkv"]}, "has 'qkv', but .* linear_attn.in_proj_qkv, "),
        ({"target_modules": "lm_head"}, "has 'lm_head'"),
        ({"target_parameters": EXPERTS}, "target_parameters has 'experts.gate_up_proj', but .* nothing"),
        ({"target_modules": []}, "needs target_modules"),
        ({"r": 0}, "'r' must be > 0"),
        ({"lora_alpha": float("nan")}, "'lora_alpha' must be"),
    ],
)
def test_a_config_that_cannot_work_is_refused(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Policy.load(write_checkpoint(tmp_path, hybrid_model()), lora=LoraConfig(**settings))


def test_a_missing_adapter_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="absent is not a folder"):
        Policy.load(write_checkpoint(tmp_path, hybrid_model()), lora=tmp_path / "absent")
