"""Qwen4's n-gram table stays in its files, and no answer ever comes from other bytes than the fingerprint's."""

import contextlib
import gc
import os
import shutil
import threading
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from checkpoints import edit_config, tiny_model, write_checkpoint
from gguf_files import convert
from samebits_engine import CheckpointError, FinishReason
from samebits_engine._checkpoint import mapped_table
from samebits_engine._checkpoint.formats import read_checkpoint
from samebits_engine._checkpoint.hashed_file import HashedFile
from samebits_engine._checkpoint.ngram_tables import StoredTable
from samebits_engine._checkpoint.weight_source import TensorSlice
from samebits_engine._models.registry import read_config
from samebits_engine._runner.cpu.runner import CpuRunner
from updating import ASKED, edit_tensors, fresh, halfway, small_engine, state_of

MODULE = "model.layers.0.ple.ple_embedding."
TABLE = MODULE + "ngram_embedding.weight"
SHARD = MODULE + "ngram_embedding.shard_{}.weight"


def make(seed=0, **overrides):
    """A row of the table is a block of GGUF's."""
    return tiny_model("qwen4_exp_text", seed, ple_embed_dim=128, **overrides).bfloat16()


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two models, each with its folder and what an engine on that gives."""
    models = [make(seed) for seed in range(2)]
    folders = [write_checkpoint(tmp_path_factory.mktemp("model"), model) for model in models]
    return [(model, folder, fresh(folder)) for model, folder in zip(models, folders, strict=True)]


@pytest.fixture
def folder(versions, tmp_path):
    return shutil.copytree(versions[0][1], tmp_path / "model")


def mapped(path):
    config = read_config(path).ngrams[0]
    part = TensorSlice(TABLE.removeprefix("model."), config.table_shape, range(config.table_rows))
    with contextlib.closing(read_checkpoint(path).open_weights(memo=False)) as source:
        table = source.map_table(part, config.hash_tensors)
        source.finish([""])
    return table


def test_any_rows_come_from_shards_in_several_files_or_from_one_piece(tmp_path):
    """Twelve shards sort otherwise by name than by number."""
    model = make(split_ngram_parts=12)
    model.save_pretrained(tmp_path / "shards", max_shard_size="30KB")
    model.float().save_pretrained(tmp_path / "whole", save_original_format=False)
    values = model.state_dict()[TABLE].numpy()
    for name, count in (("shards", 20_000), ("whole", 3)):
        rows, table = np.random.default_rng(0).integers(len(values), size=count), mapped(tmp_path / name)
        assert (table.read(rows) == values[rows]).all()
    with pytest.raises(IndexError, match="asked of a table of 896"):
        table.read(np.array([896]))


@pytest.mark.parametrize("cached_calls", [1, 5, 100])
def test_threads_share_only_the_rows_after_a_wait_for_the_disk(versions, monkeypatch, cached_calls):
    """So many rows take every thread, and each several calls."""
    (model, folder, _), callers, copy = versions[0], [], mapped_table._copy_rows
    monkeypatch.setattr(mapped_table, "_waits_for_disk", lambda: int(len(callers) >= cached_calls))
    monkeypatch.setattr(mapped_table, "_copy_rows", lambda *rows: callers.append(threading.get_ident()) or copy(*rows))
    values = model.state_dict()[TABLE].float().numpy()
    rows = np.random.default_rng(0).integers(len(values), size=20_000)
    assert (mapped(folder).read(rows) == values[rows]).all()
    own = callers.count(threading.get_ident())
    assert (own, len(callers) - own) == {1: (1, 16), 5: (5, 16), 100: (23, 0)}[cached_calls]


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_table_is_neither_loaded_nor_counted_as_memory(versions, tmp_path, monkeypatch, quantize):
    make(ngram_vocab_size_base=5000).save_pretrained(tmp_path)
    asked = []
    monkeypatch.setattr(CpuRunner, "_check_room", lambda self, size: asked.append(size))
    monkeypatch.delattr(StoredTable, "read")
    for path in (versions[0][1], tmp_path):
        CpuRunner(path, 1, quantize).close()
    assert asked[0] == asked[1]


def test_files_that_are_touched_replaced_or_deleted_are_served_on(versions, folder):
    file = folder / "model.safetensors"
    with small_engine(folder, prefix_cache=False) as engine:
        os.utime(file)
        assert state_of(engine) == versions[0][2]
        shutil.copy(versions[1][1] / file.name, folder / "new").replace(file)
        shutil.rmtree(folder)
        assert state_of(engine) == versions[0][2]


@pytest.mark.parametrize("damage", ["overwritten", "overwritten with its old times", "truncated"])
def test_a_file_that_is_changed_in_place_fails_requests_until_it_is_restored_or_loaded(versions, folder, damage):
    file = folder / "model.safetensors"
    old, new, before = file.read_bytes(), (versions[1][1] / file.name).read_bytes(), file.stat()
    with small_engine(folder, prefix_cache=False) as engine:
        file.write_bytes(b"" if damage == "truncated" else new)
        if "old times" in damage:
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        (completion,) = engine.generate([ASKED])
        assert (completion.finish_reason, completion.tokens) == (FinishReason.ERROR, ())
        assert "model.safetensors has been overwritten while its n-gram table is in use" in str(completion.error)
        file.write_bytes(old)
        assert state_of(engine) == versions[0][2]
        file.write_bytes(new)
        engine.update_weights(folder)
        assert state_of(engine) == versions[1][2]


def test_a_file_that_was_found_overwritten_is_not_trusted_once_another_takes_its_name(versions, folder):
    """As when someone restores it with `mv`. Its old times are all that a deleted file is otherwise known by."""
    table, file, rows = mapped(folder), folder / "model.safetensors", np.arange(4)
    before = file.stat()
    shutil.copyfile(versions[1][1] / file.name, file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(CheckpointError, match="has been overwritten"):
            table.read(rows)
        shutil.copy(versions[0][1] / file.name, folder / "good").replace(file)


def test_a_write_during_a_read_is_noticed(versions, folder, monkeypatch):
    table, copy = mapped(folder), mapped_table._copy_rows

    def overtaken(*arguments):
        shutil.copyfile(versions[1][1] / "model.safetensors", folder / "model.safetensors")
        return copy(*arguments)

    monkeypatch.setattr(mapped_table, "_copy_rows", overtaken)
    with pytest.raises(CheckpointError, match="has been overwritten"):
        table.read(np.arange(4))


def test_tensors_without_the_table_keep_it_and_its_origin_is_in_the_fingerprint(versions, folder):
    (_, _, first), (model, second, _) = versions
    others = {name: each for name, each in model.state_dict().items() if name != TABLE}
    mixed = edit_tensors(
        folder, lambda tensors: tensors.update({n: others[n] for n in tensors if ".shard_" not in n and n in others})
    )
    others |= {
        name: each for name, each in versions[0][0].state_dict().items() if ".experts." in name
    }  # Saved one by one.
    with small_engine(versions[0][1]) as engine, small_engine(second) as other:
        fingerprint = engine.update_weights(others)
        assert state_of(engine) == (fingerprint, fresh(mixed)[1])
        assert engine.update_weights(others) == fingerprint
        assert other.update_weights(others) not in (fingerprint, first[0])


def test_an_update_that_fails_halfway_maps_the_old_table_again(versions, monkeypatch):
    with small_engine(versions[0][1], prefix_cache=False) as engine:
        halfway(monkeypatch, lambda: 1 / 0)
        with pytest.raises(CheckpointError, match="have been restored"):
            engine.update_weights(versions[1][1])
        assert state_of(engine) == versions[0][2]


def test_a_table_that_is_replaced_or_closed_lets_go_of_its_files(versions):
    def descriptors():
        gc.collect()
        return len([*Path("/dev/fd").iterdir()])

    before = descriptors()
    with small_engine(versions[0][1]) as engine:
        serving = descriptors()
        for weights in (versions[1][1], versions[0][0].state_dict()):
            engine.update_weights(weights)
            state_of(engine)
        assert descriptors() <= serving
    assert descriptors() <= before


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (SHARD.format(2), torch.nan, r"ngram_embedding\.weight holds NaN"),
        (MODULE + "layer_multipliers", 1, "layer_multipliers is not the .* ngram_vocab_size_base$"),
    ],
)
def test_an_update_with_a_damaged_table_is_refused_before_any_write(versions, folder, name, value, message):
    edit_tensors(folder, lambda tensors: tensors[name][-1].fill_(value))
    with (
        small_engine(versions[1][1]) as engine,
        pytest.raises(CheckpointError, match=message),
    ):
        engine.update_weights(folder)


@pytest.mark.parametrize(
    ("edit", "settings", "message"),
    [
        (lambda tensors: tensors.pop(SHARD.format(1)), {}, r"\[896, 32\], but its 1 shards make \[299, 32\]"),
        (lambda tensors: [tensors.pop(SHARD.format(n)) for n in range(3)], {}, "calls for a tensor .*ngram_embedding"),
        (lambda tensors: tensors.update({SHARD.format(1): torch.zeros(299, 32)}), {}, "shard_1.weight differs from"),
        (lambda tensors: tensors.update({TABLE + "_scale": torch.ones(2)}), {}, "must be a single float"),
        (lambda tensors: None, {"seed": 1}, r"layer_multipliers is not the \[.*\] that config.json implies"),
    ],
)
def test_a_table_that_does_not_fit_the_config_is_refused(folder, edit, settings, message):
    edit_config(edit_tensors(folder, edit), **settings)
    with pytest.raises(CheckpointError, match=message):
        small_engine(folder)


def test_a_quantised_gguf_table_is_mapped_and_gives_its_own_values_times_its_scale(versions, tmp_path, monkeypatch):
    def add_scale(metadata, tensors):
        tensors["per_layer_token_embd.scale"] = np.array([0.3], np.float32)

    path = convert(versions[0][1], tmp_path / "model.gguf", "Q4_0", edit=add_scale)
    (stored,) = (each for each in gguf.GGUFReader(path).tensors if each.name == "per_layer_token_embd.weight")
    assert stored.tensor_type.name == "Q4_0"
    table, rows = mapped(path), np.array([895, 0, 17, 17])
    monkeypatch.delattr(HashedFile, "read_into")
    assert (table.read(rows) == gguf.quants.dequantize(stored.data, stored.tensor_type)[rows] * np.float32(0.3)).all()
    monkeypatch.undo()
    with small_engine(path) as engine:
        assert engine.generate([ASKED])[0].finish_reason == FinishReason.LENGTH


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("ple.layers", [0, 1], "ple.layers has 2 values, but the other settings imply 1"),
        ("ple.layer_multipliers", (1, 2, 2**62), "layer_multipliers must be an integer from 0 to"),
        ("ple.head_vocab_sizes", (211, 223, 227, 300), "must follow one another within the 896 rows"),
        ("embedding_length_per_layer_input", 16, "its rows must have 16 values"),
        ("attention.compress_ratios", [2, 4], "the layers differ"),
    ],
)
def test_a_gguf_file_with_impossible_settings_is_refused(versions, tmp_path, key, value, message):
    path = convert(
        versions[0][1], tmp_path / "model.gguf", edit=lambda keys, _: keys.update({f"qwen4exp.{key}": value})
    )
    with pytest.raises(CheckpointError, match=message):
        read_config(path)


def test_a_gguf_file_without_a_compress_ratio_has_the_published_one(versions, tmp_path, caplog):
    """llama.cpp's converter writes zeros if `transformers` has renamed the layer types."""
    zeros = {"qwen4exp.attention.compress_ratios": [0, 0]}
    path = convert(versions[0][1], tmp_path / "model.gguf", edit=lambda keys, _: keys.update(zeros))
    assert read_config(path) == read_config(versions[0][1])
    assert "taken to be 4" in caplog.text
