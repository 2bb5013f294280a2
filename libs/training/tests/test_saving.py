"""A policy is saved in the layout that it came in, whatever that was."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from checkpoints import (
    DISTINCT_FAMILIES,
    edit_config,
    hybrid_model,
    llama_model,
    moe_model,
    tiny_model,
    write_checkpoint,
)
from gguf_files import tiny_gguf, wide_model
from mtp_oracle import PlainMtp, add_mtp
from policies import assert_served_alike, random_sequences, train
from quantized_checkpoints import SCHEMES, write_quantized
from samebits_engine import CheckpointError
from samebits_training import LoraConfig, Policy

PROMPTS = random_sequences(20, 3)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def stored(folder):
    return {path.name: safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")}


def shapes(folder):
    return {file: {name: each.shape for name, each in tensors.items()} for file, tensors in stored(folder).items()}


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in change(safetensors.torch.load_file(path)).items()}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def in_shards(folder):
    write_checkpoint(folder, moe_model(), max_shard_size="600KB")


def stacked_experts(folder):
    write_checkpoint(folder, moe_model(), save_original_format=False)


def in_fp32(folder):
    hybrid_model().save_pretrained(folder)


def in_fp16(folder):
    hybrid_model().half().save_pretrained(folder)


def tied_as_the_head(folder):
    write_checkpoint(folder, llama_model())
    rewrite(folder, lambda tensors: {name.replace(EMBEDDING, HEAD): each for name, each in tensors.items()})


def tied_and_stored_twice(folder):
    write_checkpoint(folder, llama_model())
    rewrite(folder, lambda tensors: tensors | {HEAD: tensors[EMBEDDING]})


def only_said_to_be_tied(folder):
    write_checkpoint(folder, llama_model())
    rewrite(folder, lambda tensors: tensors | {HEAD: tensors[EMBEDDING].flip(0)})


def multimodal_with_mtp(folder):
    model = hybrid_model().bfloat16()
    write_checkpoint(folder, model)
    add_mtp(folder, PlainMtp(model))
    tower = {"model.visual.patch_embed.proj.weight": torch.rand(4, 3).half()}
    rewrite(
        folder, lambda tensors: tower | {n.replace("model.", "model.language_model.", 1): t for n, t in tensors.items()}
    )
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))


@pytest.mark.parametrize(
    "write",
    [
        in_shards,
        stacked_experts,
        in_fp32,
        in_fp16,
        tied_as_the_head,
        tied_and_stored_twice,
        only_said_to_be_tied,
        multimodal_with_mtp,
    ],
)
def test_the_layout_is_kept_and_served_alike(write, tmp_path):
    write(start := tmp_path / "start")
    policy, before, layout = Policy.load(start), stored(start), shapes(start)
    assert_served_alike(policy, start, PROMPTS)
    small = {path.name: path.read_bytes() for path in start.iterdir() if "safetensors" not in path.name}
    shutil.rmtree(start)
    train(policy, PROMPTS)
    policy.save(saved := tmp_path / "new" / "folder")
    assert shapes(saved) == layout
    assert {path.name: path.read_bytes() for path in saved.iterdir() if "safetensors" not in path.name} == small
    for file, tensors in stored(saved).items():
        for name in [name for name in tensors if ".experts." not in name]:  # An expert may have had no token.
            assert tensors[name].float().equal(before[file][name].float()) == ("visual." in name or "mtp." in name)
    assert_served_alike(policy, saved, PROMPTS)


@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_transformers_loads_what_was_saved(family, tmp_path):
    policy = Policy.load(write_checkpoint(tmp_path, tiny_model(family)))
    train(policy, PROMPTS, steps=1)
    policy.save(tmp_path)
    theirs = dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).named_parameters())
    assert {name for name in theirs if "ngram_embedding" not in name} == dict(policy.named_parameters()).keys()
    assert all(theirs[name].equal(each.to(theirs[name].dtype)) for name, each in policy.named_parameters())


def test_shards_replace_a_single_file_that_would_hide_them(tmp_path):
    in_shards(tmp_path / "start")
    policy = Policy.load(tmp_path / "start")
    policy.save(write_checkpoint(tmp_path / "used", hybrid_model()))
    assert_served_alike(policy, tmp_path / "used", PROMPTS)
    index = json.loads((tmp_path / "used" / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(
        t.nbytes for each in stored(tmp_path / "used").values() for t in each.values()
    )


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    policy = Policy.load(write_checkpoint(tmp_path, llama_model()))
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        policy.save(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("lora", [None, LoraConfig()], ids=["full", "lora"])
def test_saved_files_have_the_usual_permissions(lora, tmp_path):
    Policy.load(write_checkpoint(tmp_path / "start", llama_model()), lora=lora).save(tmp_path / "saved")
    (tmp_path / "usual").touch()
    assert {path.stat().st_mode for path in (tmp_path / "saved").iterdir()} == {(tmp_path / "usual").stat().st_mode}


def test_saving_over_links_as_in_the_hubs_cache_leaves_their_targets(tmp_path):
    blobs = {path: path.read_bytes() for path in write_checkpoint(tmp_path / "blobs", llama_model()).iterdir()}
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in blobs:
        (snapshot / path.name).symlink_to(path)
    train(policy := Policy.load(snapshot), PROMPTS)
    policy.save(snapshot)
    assert {path: path.read_bytes() for path in blobs} == blobs
    assert_served_alike(policy, snapshot, PROMPTS)


def test_a_checkpoint_and_an_adapter_never_share_a_folder(tmp_path):
    base, adapter = write_checkpoint(tmp_path / "base", llama_model()), tmp_path / "adapter"
    adapted = Policy.load(base, lora=LoraConfig())
    adapted.save(adapter)
    for policy, folder in ((adapted, base), (Policy.load(base), adapter)):
        before = set(folder.iterdir())
        with pytest.raises(FileExistsError, match="cannot share a folder"):
            policy.save(folder)
        assert set(folder.iterdir()) == before
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    Policy.load(base).save(tmp_path / "saved")
    assert not list((tmp_path / "saved").glob("adapter*"))


def test_quantised_checkpoints_are_refused(tmp_path):
    plain = write_checkpoint(tmp_path / "plain", wide_model("qwen3"))
    for scheme in SCHEMES:
        write_quantized(plain, tmp_path / scheme, scheme)
        with pytest.raises(CheckpointError, match=r"training needs floats, but .* has quantised matrices"):
            Policy.load(tmp_path / scheme)
    with pytest.raises(CheckpointError, match="is a GGUF file"):
        Policy.load(tiny_gguf(tmp_path / "gguf", "qwen3"))


def test_a_state_dict_resumes_training_exactly(tmp_path):
    policy, resumed = (Policy.load(write_checkpoint(tmp_path, moe_model())) for _ in range(2))
    train(policy, PROMPTS)
    resumed.load_state_dict(policy.state_dict())
    for each in (policy, resumed):
        train(each, PROMPTS)
    assert all(ours.equal(theirs) for ours, theirs in zip(policy.parameters(), resumed.parameters(), strict=True))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_config(folder, intermediate_size=160), r"gives .*gate_proj.weight the shape \[160, 96\]"),
        (lambda folder: edit_config(folder, num_hidden_layers=1), "no place"),
        (lambda folder: edit_config(folder, model_type="gpt2"), "'gpt2' is not supported"),
        (
            lambda folder: rewrite(folder, lambda all: {n: t for n, t in all.items() if n != "model.norm.weight"}),
            "norm.weight",
        ),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cut short"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damage, message, tmp_path):
    damage(write_checkpoint(tmp_path, llama_model()))
    with pytest.raises(CheckpointError, match=message):
        Policy.load(tmp_path)
