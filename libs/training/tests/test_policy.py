"""A policy's log-probabilities against the engine's, with `==`."""

import copy
import pickle

import numpy as np
import pytest
import torch

from checkpoints import FAMILIES, hybrid_model, moe_model, tiny_model, write_checkpoint
from oracle import small_engine
from policies import assert_served_alike, random_sequences, rollouts, train
from samebits_training import LoraConfig, Policy, _matmul

PROMPTS = random_sequences(70, 1, 33)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "biases-and-yarn": ("qwen3", {"attention_bias": True, "rope_parameters": YARN}),
    "unnormalised-routing": ("qwen3_moe", {"norm_topk_prob": False}),
    "odd-key-size": ("qwen3_next", {"linear_key_head_dim": 5, "linear_num_key_heads": 1}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("moe"), moe_model())


@pytest.fixture(scope="module")
def policy(folder):
    return Policy.load(folder)


def values(logprobs):
    return [each.tolist() for each in logprobs]


@pytest.mark.parametrize(("family", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_a_trained_policy_has_the_bits_of_an_engine_on_its_checkpoint(family, settings, tmp_path):
    policy = Policy.load(write_checkpoint(tmp_path / "start", tiny_model(family, **settings)))
    before = values(policy.logprobs(PROMPTS))
    train(policy, PROMPTS)
    assert values(policy.logprobs(PROMPTS)) != before
    policy.save(tmp_path / "trained")
    assert_served_alike(policy, tmp_path / "trained", PROMPTS, chunk_tokens=24)


@pytest.mark.parametrize("temperature", [0, 1e-40, 0.3, 0.7, 1.9])
def test_the_temperature_gives_the_processed_logprobs(policy, folder, temperature):
    with small_engine(folder) as engine:
        sequences, served = rollouts(engine, PROMPTS, 8, temperature)
    assert [each[-8:] for each in values(policy.logprobs(sequences, temperature))] == [each[-8:] for each in served]
    assert (values(policy.logprobs(sequences, temperature)) == served) == (temperature == 0)


def test_its_parameters_update_an_engine_as_they_are(folder):
    policy = Policy.load(folder)
    with small_engine(folder) as engine:
        for _ in range(2):
            train(policy, PROMPTS, steps=1)
            engine.update_weights(policy.named_parameters())
            sequences, served = rollouts(engine, PROMPTS, 4)
            assert values(policy.logprobs(sequences)) == served


def test_no_bit_depends_on_the_batch_the_threads_or_the_mode(policy, monkeypatch):
    sequences = random_sequences(5, 130, 2, 17)
    together = values(policy.logprobs(sequences, 0.8))
    assert [values(policy.logprobs([each], 0.8))[0] for each in sequences] == together
    assert values(policy.logprobs([sequences[1][:40]], 0.8)) == [together[1][:39]]
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu", torch.bfloat16)):
        with mode:
            assert values(policy.logprobs(sequences, 0.8)) == together
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(_matmul, "_LOGITS_AT_A_TIME", 2000)
    assert values(policy.logprobs(sequences, 0.8)) == together


def test_a_copy_is_a_reference_model(folder):
    policy = Policy.load(folder)
    before, copies = values(policy(PROMPTS)), [copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))]
    train(policy, PROMPTS, steps=1)
    assert [values(each.eval()(PROMPTS)) for each in copies] == [before, before]


def test_torch_compile_changes_no_bit(policy):
    assert values(torch.compile(policy, backend="eager")(PROMPTS)) == values(policy(PROMPTS))


def test_torchs_default_type_and_device_change_nothing(folder):
    def trained():
        policy = Policy.load(folder, lora=LoraConfig(r=2))
        torch.cat(policy(PROMPTS)).sum().backward()
        return [(each.dtype, each.grad.tolist()) for each in policy.parameters() if each.requires_grad]

    expected = trained()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):  # In the place of a GPU.
            assert trained() == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_results_can_be_masked_in_place(policy):
    masked, sliced = policy(PROMPTS)[0], policy(PROMPTS)[0][10:]
    masked[:10] = 0
    found, expected = (torch.autograd.grad(each.sum(), policy.model.norm.weight)[0] for each in (masked, sliced))
    assert found.equal(expected)


def test_a_change_behind_autograds_back_is_seen(folder):
    policy = Policy.load(folder)
    before = values(policy.logprobs(PROMPTS))
    policy.model.layers[0].mlp.experts.down_proj.data.mul_(2)
    assert values(policy.logprobs(PROMPTS)) != before


def test_a_policy_in_bfloat16_is_served_alike(folder, tmp_path):
    policy = Policy.load(folder).bfloat16()
    train(policy, PROMPTS)
    policy.save(tmp_path)
    assert_served_alike(policy, tmp_path, PROMPTS)


def test_weights_that_the_kernels_flush_to_zero(tmp_path):
    model = hybrid_model()
    with torch.no_grad():
        model.model.embed_tokens.weight[:128] *= 2.0**-57
    policy = Policy.load(write_checkpoint(tmp_path, model))
    assert_served_alike(policy, tmp_path, PROMPTS)


def test_sequences_may_be_short_and_of_any_kind(policy):
    assert policy.logprobs([]) == []
    lone, *others = policy.logprobs(iter([[7], (1, 2, 3), torch.tensor([1, 2, 3]), np.array([1, 2, 3]), range(1, 4)]))
    assert lone.shape == (0,)
    assert values(others) == values(policy.logprobs([[1, 2, 3]])) * 4
    policy.zero_grad()
    policy.logprobs([[7]])[0].sum().backward()
    assert all(not each.grad.any() for each in policy.parameters())


@pytest.mark.parametrize(
    ("sequences", "temperature", "message"),
    [
        ([[1], []], 1, "sequence 1 is no list of token ids"),
        ([1, 2, 3], 1, "sequence 0 is no list of token ids"),
        (["text"], 1, "sequence 0 is no list of token ids"),
        ([[1, -100]], 1, "sequence 0 is no list of token ids"),
        ([torch.ones(3)], 1, "sequence 0 is no list of token ids"),
        ([[1, 300]], 1, "has the token 300, but the vocabulary has 300"),
        ([[1] * 32769], 1, "32769 tokens, but the model's context holds 32768"),
        ([[1, 2]], -1, "temperature"),
        ([[1, 2]], float("nan"), "temperature"),
    ],
)
def test_bad_input_is_named(policy, sequences, temperature, message):
    with pytest.raises(ValueError, match=message):
        policy.logprobs(sequences, temperature)
