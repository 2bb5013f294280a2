import json
import os
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import END_OF_TEXT, FAMILIES, IM_END, edit_config, hybrid_model, write_checkpoint
from oracle import distances, engine_scores, small_engine
from samebits_engine import CheckpointError, CheckpointUnavailableError, fetch_checkpoint
from samebits_engine._checkpoint.weights import SafetensorsWeights
from stepping import bits, request

TOKENS = list(range(5, 45))
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("original"), hybrid_model())


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def replace_weights_by_an_index(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "b"}}')


def fingerprint(folder, **options):
    with small_engine(folder, **options) as engine:
        return engine.fingerprint


def test_the_published_layout_reads_like_the_plain_one(original, folder):
    plain = load_file(original / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in plain.items()}
    tensors |= {
        name: tensor.float() for name, tensor in tensors.items() if name.endswith(("A_log", "attn.norm.weight"))
    }
    tensors |= {"model.visual.pos_embed.weight": torch.ones(3), "mtp.fc.weight": torch.ones(3)}
    places = {name: f"model.safetensors-0000{1 + i % 3}-of-00003.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensor for name, tensor in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    text = json.loads((original / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text, "vision_config": {}}))
    assert engine_scores(folder, TOKENS).equal(engine_scores(original, TOKENS))


def test_a_stale_index_beside_the_single_file_is_ignored(original, folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    assert fingerprint(folder) == fingerprint(original)


def test_the_config_may_name_the_file_of_weights(original, folder):
    (folder / "model.safetensors").rename(folder / "ema.safetensors")
    write_checkpoint(folder, hybrid_model(seed=1))
    edit_config(folder, transformers_weights="ema.safetensors")
    assert fingerprint(folder) == fingerprint(original)


def test_older_names_of_layer_types_read_the_same(original, folder):
    edit_config(folder, layer_types=["mamba", "attention"] * 2)
    assert fingerprint(folder) == fingerprint(original)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: None,
        lambda tensors: tensors.pop("lm_head.weight"),
        lambda tensors: tensors.pop("model.embed_tokens.weight"),
        lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}),
    ],
    ids=["two that differ", "only the embedding", "only the LM head", "two that are equal"],
)
def test_a_tied_config_loads_as_in_transformers_whichever_matrices_are_stored(folder, change):
    edit_config(folder, tie_word_embeddings=True)
    edit_tensors(folder, change)
    ours, theirs = distances(folder, TOKENS)
    assert 0 < ours <= 1.5 * theirs < 0.1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(original, folder, encoding):
    (folder / "config.json").write_text((original / "config.json").read_text(), encoding=encoding, newline="\r\n")
    assert fingerprint(folder) == fingerprint(original)


def test_turns_end_at_the_configs_token_and_at_the_tokenizers(folder):
    with small_engine(folder) as engine:
        assert engine.end_tokens == {END_OF_TEXT, IM_END}
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    (folder / "tokenizer.json").unlink()
    with small_engine(folder) as engine:
        assert engine.end_tokens == {END_OF_TEXT, 7, 8}


def test_the_fingerprint_follows_what_changes_bits_and_nothing_else(original, folder):
    base = fingerprint(original)
    edit_config(folder, max_position_embeddings=999, transformers_version="9")
    assert fingerprint(folder, threads=1, chunk_tokens=32) == base
    assert fingerprint(folder, quantize="int8") != base
    edit_config(folder, rms_norm_eps=1e-5)
    assert fingerprint(folder) != base


def test_the_fingerprint_sees_a_weight_changed_in_place_under_the_old_date(folder):
    shard, before = folder / "model.safetensors", fingerprint(folder)
    status = shard.stat()
    with shard.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\x80\x3f")
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint(folder) != before


def during_the_load(monkeypatch, action):
    """Once, after some tensors have been read and before the others."""
    read, pending = SafetensorsWeights.read, [action]

    def read_after_action(source, part):
        if pending and part.name.startswith("layers.2."):
            pending.pop()()
        return read(source, part)

    monkeypatch.setattr(SafetensorsWeights, "read", read_after_action)


@pytest.fixture
def other(tmp_path):
    return write_checkpoint(tmp_path / "other", hybrid_model(seed=1))


@pytest.mark.parametrize("whole_folder", [False, True])
def test_files_replaced_during_a_load_give_the_bits_and_fingerprint_of_the_old(
    original, folder, other, monkeypatch, whole_folder
):
    old, new = fingerprint(original), fingerprint(other)

    def replace():
        if whole_folder:
            shutil.rmtree(folder)
            other.rename(folder)
        else:
            (other / "model.safetensors").replace(folder / "model.safetensors")

    during_the_load(monkeypatch, replace)
    with small_engine(folder) as raced, small_engine(original) as undisturbed:
        assert raced.fingerprint == old != new
        assert bits(raced.generate([request(TOKENS)])) == bits(undisturbed.generate([request(TOKENS)]))
    assert fingerprint(folder) == new


def test_a_change_of_mode_during_a_load_is_no_write(original, folder, monkeypatch):
    expected = fingerprint(original)
    during_the_load(monkeypatch, lambda: (folder / "model.safetensors").chmod(0o400))
    assert fingerprint(folder) == expected


def test_a_write_that_restores_the_date_is_still_found(folder, other, monkeypatch):
    shard = folder / "model.safetensors"
    status = shard.stat()
    fingerprint(folder)

    def write():
        shutil.copyfile(other / shard.name, shard)
        os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))

    during_the_load(monkeypatch, write)
    with pytest.raises(CheckpointError, match="changed while it was being loaded"):
        small_engine(folder)


def test_linear_rope_scaling_beside_rope_parameters_keeps_their_theta_with_a_warning(original, folder, caplog):
    scaling, rope = {"rope_type": "linear", "factor": 2.0}, FAMILIES["qwen3_5_text"]["rope_parameters"]
    edit_config(folder, rope_scaling=scaling)
    beside = fingerprint(folder)
    assert "loses its rope_theta" in caplog.text
    edit_config(folder, rope_scaling=None, rope_parameters=rope | scaling)
    assert beside == fingerprint(folder) != fingerprint(original)


@pytest.mark.parametrize("remembered", [False, True], ids=["first start", "digest remembered"])
@pytest.mark.parametrize("write", [shutil.copyfile, shutil.copy2, lambda _, path: os.truncate(path, 9000)])
def test_a_file_written_to_during_a_load_is_refused(folder, other, monkeypatch, write, remembered):
    if remembered:
        fingerprint(folder)
    during_the_load(monkeypatch, lambda: write(other / "model.safetensors", folder / "model.safetensors"))
    with pytest.raises(CheckpointError, match=r"model\.safetensors changed while it was being loaded"):
        small_engine(folder)
    shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
    assert fingerprint(folder) == fingerprint(other)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2' is not supported"),
        (
            {"intermediate_size": 192},
            r"gate_proj.weight the shape \[192, 96\], but in model.safetensors it has \[176, 96\]",
        ),
        ({"vocab_size": 10**7}, r"the shape \[10000000, 96\], but"),
        ({"head_dim": 2**40}, "head_dim"),
        ({"num_hidden_layers": 10**12, "layer_types": None}, "num_hidden_layers"),
        ({"linear_num_value_heads": 2}, "in_proj_qkv.weight the shape"),
        ({"num_hidden_layers": 3}, "num_hidden_layers is 3, but layer_types lists 4"),
        ({"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "no place, such as model.layers.1."),
        ({"layer_types": ["full_attention"] * 4}, "calls for a tensor layers.0.self_attn"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "96"}, "hidden_size must be an integer from 1 to 16777216, not '96'"),
        ({"num_key_value_heads": 3}, "no multiple of num_key_value_heads"),
        ({"hidden_act": "gelu"}, "hidden_act must be 'silu' or 'swish', not 'gelu'"),
        ({"attention_bias": True}, r"calls for a tensor layers.1.self_attn.\w_proj.bias"),
        ({"output_gate_type": "relu"}, "output_gate_type must be .*, not 'relu'"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 3}, "sliding windows are not"),
        ({"model_type": "qwen3_moe", "use_sliding_window": True}, "sliding windows are not"),
        ({"is_causal": False}, "is_causal is False"),
        ({"head_dim": 528}, "head_dim must be an integer from 1 to 512"),
        ({"num_attention_heads": 100}, "50 query heads share a KV head"),
        ({"quantization_config": {"load_in_8bit": True}}, "has no quant_method"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rope_scaling replaces rope_parameters, and so loses"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 1e9}}, "makes a context above the limit"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type must be .*, not 'longrope'"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(CheckpointError, match=message):
        small_engine(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "config.json cannot be read"),
        (lambda folder: (folder / "config.json").write_text("{,"), "config.json is not valid JSON"),
        (lambda folder: (folder / "model.safetensors").unlink(), "neither model.safetensors nor"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), "cut short"),
        (replace_weights_by_an_index, "missing"),
        (lambda folder: (folder / "tokenizer.json").write_text('{"added_tokens": [{}]}'), "an id and a content"),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
            "pytorch_model.bin is in a format that is not",
        ),
        (lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"), "holds a PEFT adapter"),
        (
            lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(UP)),
            "calls for a tensor layers.1.mlp.up_proj",
        ),
        (lambda folder: edit_tensors(folder, lambda tensors: tensors.update({UP: tensors[UP].int()})), "is I32"),
    ],
)
def test_damaged_files_are_refused_by_name(folder, damage, message):
    damage(folder)
    with pytest.raises(CheckpointError, match=message):
        small_engine(folder)


def test_a_model_that_cannot_be_found_is_named(tmp_path, original, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointUnavailableError, match="nobody/nothing is no folder, and the hub will not give it"):
        fetch_checkpoint("nobody/nothing")
    for name in (tmp_path / "absent", "~no-such-user/model", "x" * 300):
        with pytest.raises(CheckpointUnavailableError, match="neither a folder nor"):
            fetch_checkpoint(name)
    with pytest.raises(CheckpointError, match="is a file"):
        fetch_checkpoint(original / "config.json")
