"""What only Qwen4 has: frozen indexers, and n-gram tables that stay in their files. And a real vision tower."""

import copy
import json
import os
import pickle
import shutil

import pytest
import safetensors.torch
import torch

from checkpoints import END_OF_TEXT, tiny_model, write_checkpoint
from oracle import small_engine
from policies import assert_served_alike, backward, random_sequences, relative_errors, rollouts, train
from samebits_engine import CheckpointError
from samebits_training import LoraConfig, Policy, _files, _sparse_attention
from vision_checkpoints import vision_model, write_vision_checkpoint

PROMPTS = [*random_sequences(90, 1), [5, END_OF_TEXT, 6, 7, END_OF_TEXT, END_OF_TEXT, 8]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("qwen4"), tiny_model("qwen4_exp_text"))


def stored(folder):
    files = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return {name: each.clone() for file in files for name, each in file.items()}


def values(policy):
    return [each.tolist() for each in policy(PROMPTS)]


@pytest.mark.parametrize("shard_size", ["1GB", "8KB"], ids=["one file", "files of the table's own"])
def test_the_tower_the_table_and_the_indexer_are_saved_as_they_came(shard_size, tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "_COPY_BYTES", 1000)
    start = write_vision_checkpoint(tmp_path / "start", vision_model("qwen4_exp"), max_shard_size=shard_size)
    policy, before, files = Policy.load(start), stored(start), {path.name for path in start.iterdir()}
    shutil.rmtree(start)
    train(policy, PROMPTS, steps=1)
    for _ in range(2):
        policy.save(start)
    after = stored(start)
    assert (after.keys(), {path.name for path in start.iterdir()}) == (before.keys(), files)
    kept = {name for name, each in after.items() if each.double().equal(before[name].double())}
    frozen = [{name for name in after if part in name} for part in ("visual.", ".ple_embedding.", ".indexer.")]
    assert all(frozen)
    assert kept == set().union(*frozen)
    for index in start.glob("*.index.json"):
        assert json.loads(index.read_text())["metadata"]["total_size"] == sum(each.nbytes for each in after.values())
    assert_served_alike(policy, start, PROMPTS)


def test_its_parameters_update_an_engine_which_keeps_its_table(folder):
    policy = Policy.load(folder)
    train(policy, PROMPTS, steps=1)
    with small_engine(folder) as engine:
        engine.update_weights(policy.named_parameters())
        sequences, served = rollouts(engine, PROMPTS, 4)
    assert [each.tolist() for each in policy(sequences)] == served


def test_a_table_is_never_held(folder):
    """A pickle has all that a policy holds."""
    table = next(each for name, each in stored(folder).items() if "ngram_embedding.shard" in name)
    norm = Policy.load(folder).model.hyper_connection_mixer.hc_norm.weight
    pickled = pickle.dumps(Policy.load(folder))
    assert norm.detach().numpy().tobytes() in pickled
    assert all(row.view(torch.uint8).numpy().tobytes() not in pickled for row in (table[0], table[0].float()))


def test_copies_map_the_same_table_or_say_that_it_is_gone(folder, tmp_path):
    policy = Policy.load(shutil.copytree(folder, own := tmp_path / "own"))
    before, pickled = values(policy), pickle.dumps(policy)
    copies = [copy.deepcopy(policy), pickle.loads(pickled)]
    train(policy, PROMPTS, steps=1)
    policy.save(own)
    assert [values(each) for each in copies] == [before, before]
    with pytest.raises(CheckpointError, match="holds other weights by now"):
        pickle.loads(pickled)


def test_a_table_that_is_touched_is_saved_and_one_that_is_written_to_is_neither_used_nor_saved(folder, tmp_path):
    policy = Policy.load(shutil.copytree(folder, own := tmp_path / "own"))
    before = (own / "model.safetensors").stat()
    (own / "model.safetensors").touch()
    policy.save(tmp_path / "touched")
    with (own / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"late")
    os.utime(own / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(CheckpointError, match="has been overwritten"):
        policy(PROMPTS)
    with pytest.raises(CheckpointError, match="has been overwritten"):
        policy.save(tmp_path / "saved")
    assert list((tmp_path / "saved").iterdir()) == []


def test_blocks_of_queries_and_checkpointing_change_no_gradient(folder, monkeypatch):
    policy = Policy.load(folder)
    whole = backward(policy, PROMPTS)
    monkeypatch.setattr(_sparse_attention, "_QUERIES_AT_A_TIME", 16)
    policy.gradient_checkpointing_enable()
    assert max(relative_errors(backward(policy, PROMPTS), whole).values()) < 1e-4


def test_an_adapter_for_an_indexer_is_applied_but_never_trained(folder, tmp_path):
    with pytest.raises(ValueError, match="target_modules has 'index_qk_proj'"):
        Policy.load(folder, lora=LoraConfig(target_modules="index_qk_proj"))
    Policy.load(folder, lora=LoraConfig(r=4, target_modules="q_proj")).save(tmp_path)
    module, generator = "layers.1.self_attn.indexer.index_qk_proj", torch.Generator().manual_seed(0)
    tensors = stored(tmp_path) | {
        f"base_model.model.model.{module}.lora_{half}.weight": torch.randn(shape, generator=generator)
        for half, shape in (("A", (4, 96)), ("B", (160, 4)))
    }
    safetensors.torch.save_file(tensors, tmp_path / "adapter_model.safetensors")
    policy = Policy.load(folder, lora=tmp_path)
    assert values(policy) != values(Policy.load(folder))
    assert [name for name in backward(policy, PROMPTS) if "q_proj" not in name] == []
    assert_served_alike(policy, folder, PROMPTS, adapter=tmp_path)
