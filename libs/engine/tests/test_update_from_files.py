"""New weights from a folder or a GGUF file, on tiny models with random weights. The reference is a fresh start."""

import contextlib
import json
import math
import os
import shutil

import psutil
import pytest
import torch

from checkpoints import (
    DISTINCT_FAMILIES,
    edit_config,
    hybrid_model,
    llama_model,
    tiny_model,
    write_checkpoint,
)
from gguf_files import convert, wide_model
from mtp_oracle import PlainMtp, add_mtp
from quantized_checkpoints import write_quantized
from samebits_engine import CheckpointError
from samebits_engine._checkpoint import hashed_file
from samebits_engine._runner.cpu.device import CpuDevice
from samebits_row_kernels._cpu import weight as cpu_weight
from stepping import request, text
from tier_rig import MemoryStore
from updating import edit_tensors, fresh, halfway, save, small_engine, state_of

LAST = "model.layers.3.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return [save(tmp_path_factory.mktemp("model"), hybrid_model(seed).bfloat16()) for seed in range(2)]


@pytest.fixture
def old(pair, tmp_path):
    return shutil.copytree(pair[0], tmp_path / "old")


@pytest.fixture
def new(pair, tmp_path):
    return shutil.copytree(pair[1], tmp_path / "new")


@pytest.fixture(scope="module")
def serving(pair):
    """An engine that is only ever offered what it must refuse."""
    with small_engine(pair[0], prefix_cache=False) as engine:
        yield engine, state_of(engine)


def check_update(old, new, **options):
    with small_engine(old, **options) as engine:
        before, expected = state_of(engine), fresh(new, **options)
        assert engine.update_weights(new) == expected[0]
        assert state_of(engine) == expected
        assert all(ours != theirs for ours, theirs in zip(before, expected, strict=True))
        engine.update_weights(old)
        assert state_of(engine) == before


@pytest.mark.parametrize("model_type", DISTINCT_FAMILIES)
def test_every_family_gets_the_bits_and_fingerprint_of_a_fresh_start(model_type, tmp_path):
    """The new checkpoint has stacked experts, FP32 and several files, and the old one none of these."""
    tiny_model(model_type, 1).save_pretrained(tmp_path / "new", save_original_format=False, max_shard_size="300KB")
    assert (tmp_path / "new" / "model.safetensors.index.json").exists()
    check_update(save(tmp_path / "old", tiny_model(model_type).bfloat16()), tmp_path / "new")


@pytest.mark.parametrize("quantize", ["int8", "int4", "fp8"])
def test_weights_are_quantised_as_at_the_start(pair, quantize):
    check_update(*pair, quantize=quantize)


@pytest.mark.parametrize("scheme", ["GPTQ with activation order", "fp8"])
def test_quantised_files_replace_those_of_their_format(tmp_path, scheme):
    for seed in range(2):
        torch.manual_seed(seed)
        floats = save(tmp_path / f"floats{seed}", tiny_model("qwen3_5_moe_text", seed, num_experts=3).bfloat16())
        write_quantized(floats, tmp_path / str(seed), scheme)

    def shuffle_inputs(tensors):
        tensors |= {name: each.flip(0) for name, each in tensors.items() if name.endswith("g_idx")}

    check_update(tmp_path / "0", edit_tensors(tmp_path / "1", shuffle_inputs))


def test_a_gguf_file_replaces_one_of_its_types(tmp_path):
    folders = [write_checkpoint(tmp_path / str(seed), wide_model("qwen3", seed=seed)) for seed in range(2)]
    files = [convert(folder, folder / "model.gguf", "Q4_K_M") for folder in folders]
    check_update(*files)
    with small_engine(files[0]) as engine, pytest.raises(CheckpointError, match="cannot change a format"):
        engine.update_weights(convert(folders[1], tmp_path / "other.gguf", "Q8_0"))


def test_a_published_multimodal_checkpoint_takes_a_text_only_one(old, new):
    def publish(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        tensors["model.visual.pos_embed.weight"] = torch.ones(3)

    settings = json.loads((old / "config.json").read_text())
    (old / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": settings}))
    check_update(edit_tensors(old, publish), new)


def test_fused_gdn_projections_replace_separate_ones(old, new):
    def fuse(tensors):
        for stem in [name.removesuffix("z.weight") for name in tensors if name.endswith("in_proj_z.weight")]:
            qkv, z, b, a = (tensors.pop(f"{stem}{name}.weight") for name in ("qkv", "z", "b", "a"))
            for name, parts in {"qkvz": [*qkv.split([32, 32, 128]), z], "ba": [b, a]}.items():
                by_key_head = torch.cat([each.unflatten(0, (2, -1)) for each in parts], 1)
                tensors[f"{stem}{name}.weight"] = by_key_head.flatten(0, 1)

    check_update(old, edit_tensors(new, fuse))


def test_a_tied_head_may_be_stored_once_or_twice_but_cannot_come_apart(tmp_path):
    def with_head(name, factor):
        def add(tensors):
            tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]

        return edit_tensors(save(tmp_path / name, llama_model(1)), add)

    once, twice, apart = save(tmp_path / "once", llama_model()), with_head("twice", 1), with_head("apart", 2)
    check_update(once, twice)
    check_update(apart, once)
    with small_engine(once) as engine, pytest.raises(CheckpointError, match="LM head differs from the embedding"):
        engine.update_weights(apart)


def test_a_folder_of_weights_alone_takes_the_loaded_config(old, new):
    expected = fresh(new)
    (new / "config.json").unlink()
    with small_engine(old) as engine:
        engine.update_weights(new)
        assert state_of(engine) == expected


def test_end_tokens_and_context_length_stay_those_of_the_start(old, new):
    edit_config(new, eos_token_id=5, max_position_embeddings=20)
    with small_engine(old) as engine:
        before = engine.end_tokens, engine.context_limit
        engine.update_weights(new)
        assert (engine.end_tokens, engine.context_limit) == before


def test_no_weight_is_allocated_and_no_graph_recorded(old, new, monkeypatch):
    expected = fresh(new)
    with small_engine(old, prefix_cache=False) as engine:
        state_of(engine)
        monkeypatch.delattr(CpuDevice, "record")
        monkeypatch.delattr(cpu_weight, "allocate_weight")
        engine.update_weights(new)
        assert state_of(engine) == expected


def test_a_folder_that_is_overwritten_at_every_step_leaves_nothing_behind(pair, old, tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    expected, file = [fresh(folder) for folder in pair], old / "model.safetensors"
    with small_engine(old) as engine:
        memos, descriptors, status = {*(tmp_path / "cache").rglob("*")}, psutil.Process().num_fds(), file.stat()
        for step in (1, 0, 1, 0):
            shutil.copyfile(pair[step] / file.name, file)
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
            engine.update_weights(old)
            assert state_of(engine) == expected[step]
        assert {*(tmp_path / "cache").rglob("*")} == memos
        assert psutil.Process().num_fds() <= descriptors


def test_a_write_straight_after_a_file_is_opened_is_noticed(tmp_path, monkeypatch):
    """Where files are stamped by a coarse clock, two writes in one tick leave the same times."""

    def coarse(status):
        return status.st_ino, status.st_size, status.st_ctime_ns // 10_000_000

    monkeypatch.setattr(hashed_file, "_identity", coarse)
    for _ in range(3):
        (path := tmp_path / "weights").write_bytes(b"old")
        with contextlib.closing(hashed_file.HashedFile(path)) as file:
            digest = file.digest(memo=False)
            path.write_bytes(b"new")
            with pytest.raises(CheckpointError, match="changed while"):
                file.confirm(digest, memo=False)


def tensor(name, change):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors.get(name))}))


def last_value(name, value, dtype=torch.bfloat16):
    def change(values):
        values = values.to(dtype)
        values.view(-1)[-1] = value
        return values

    return tensor(name, change)


FAULTS = {
    "config.json cannot be read": shutil.rmtree,
    "holds neither model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "missing or cut short": lambda folder: os.truncate(folder / "model.safetensors", 900_000),
    "not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "config.eps is 0.001 here, and 1e-06 in the model": lambda folder: edit_config(folder, rms_norm_eps=1e-3),
    "config.intermediate is 64 here, and 176": lambda folder: edit_config(folder, intermediate_size=64),
    "calls for a tensor layers.3.mlp.down_proj": lambda folder: edit_tensors(folder, lambda each: each.pop(LAST)),
    r"down_proj.weight the shape \[96, 176\]": tensor(LAST, lambda values: values[:48]),
    "down_proj.weight is I64": tensor(LAST, torch.Tensor.long),
    "no place, such as model.extra": tensor("model.extra", lambda _: torch.ones(3)),
    "layers.3.mlp.down_proj.weight holds NaN": last_value(LAST, math.nan),
    "lm_head.weight holds NaN, infinity": last_value("lm_head.weight", -math.inf, torch.float16),
    "norm.weight holds NaN, infinity": last_value("model.norm.weight", math.inf, torch.float32),
    "a value too large": last_value(LAST, -3.4e38, torch.float32),
    "cannot change a format: layers.0.linear_attn": lambda folder: [
        write_quantized(folder.rename(folder.with_name("floats")), folder, "fp8")
    ],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_refused_before_anything_is_written(serving, new, monkeypatch, message):
    engine, before = serving
    FAULTS[message](new)
    monkeypatch.setattr("samebits_engine._runner.model_weights.ModelWeights.write", lambda *_: pytest.fail("written"))
    with pytest.raises(CheckpointError, match=message):
        engine.update_weights(new)
    assert state_of(engine) == before


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "adapter_config.json", "tokenizer.json"])
def test_a_pipe_in_place_of_a_file_is_refused_and_not_waited_for(serving, new, name):
    engine, before = serving
    (new / name).unlink(missing_ok=True)
    os.mkfifo(new / name)
    readers = {"adapter_config.json": lambda folder: engine.load_adapter("a", folder), "tokenizer.json": small_engine}
    with pytest.raises(CheckpointError, match=f"{name} cannot be read: it is not a regular file"):
        readers.get(name, engine.update_weights)(new)
    assert state_of(engine) == before


def test_a_large_value_is_refused_only_where_its_format_cannot_hold_it(old, new):
    check_update(old, last_value(LAST, 1e9)(new))
    with small_engine(old, quantize="int4") as engine, pytest.raises(CheckpointError, match=r"to int4: .* too large$"):
        engine.update_weights(new)


@pytest.mark.parametrize("name", [LAST, LAST + "_scale_inv"])
def test_nan_in_the_codes_or_scales_of_a_quantised_file_is_refused(old, new, tmp_path, name):
    for folder in (old, new):
        write_quantized(folder, folder.with_suffix(".fp8"), "fp8")
    tensor(name, lambda values: torch.full(values.shape, math.nan).to(values.dtype))(tmp_path / "new.fp8")
    with small_engine(tmp_path / "old.fp8") as engine, pytest.raises(CheckpointError, match=r"diverged\?$"):
        engine.update_weights(tmp_path / "new.fp8")


@pytest.mark.parametrize("harm", [shutil.copyfile, lambda _, path: os.truncate(path, 9000)], ids=["rewritten", "cut"])
def test_a_file_that_changes_halfway_brings_the_old_weights_back(old, new, tmp_path, monkeypatch, harm):
    (link := tmp_path / "latest").symlink_to(old)
    with small_engine(link, prefix_cache=False) as engine:
        before = state_of(engine)
        link.unlink()
        link.symlink_to(new)
        halfway(monkeypatch, lambda: harm(old / "model.safetensors", new / "model.safetensors"), after=2)
        with pytest.raises(CheckpointError, match=r"changed while it was being loaded.* have been restored"):
            engine.update_weights(link)
        assert state_of(engine) == before


def test_without_the_old_files_a_failure_halfway_stops_the_engine(old, new, monkeypatch):
    with small_engine(old) as engine:
        shutil.copyfile(new / "model.safetensors", old / "model.safetensors")
        halfway(monkeypatch, lambda: os.truncate(new / "model.safetensors", 9000))
        with pytest.raises(RuntimeError, match=r"old weights are lost: .* holds other weights by now"):
            engine.update_weights(new)
        assert not engine.healthy


def with_mtp(folder, seed):
    model = hybrid_model(seed)
    mtp = PlainMtp(model)
    mtp.fc.weight.data *= 1 + seed
    return add_mtp(save(folder, model), mtp)


def stored_by(engine, store):
    """The blocks of one prompt, which hold the MTP module's KV too."""
    store.values.clear()
    engine.generate([request(text(2, 33), 1)])
    engine.flush_cache()
    assert store.values
    return dict(store.values)


def stored_after(start, *updates):
    with small_engine(start, speculate="mtp", store=(store := MemoryStore())) as engine:
        for each in updates:
            engine.update_weights(each)
        return engine.fingerprint, stored_by(engine, store)


def test_the_mtp_module_is_updated_or_kept_and_its_stored_state_is_keyed_by_it(new, tmp_path):
    first, second = with_mtp(tmp_path / "first", 0), with_mtp(tmp_path / "second", 1)
    whole = stored_after(second)
    assert stored_after(first, new, second) == whole

    (fingerprint, kept), (same, other) = stored_after(first, new), stored_after(second, new)
    assert fingerprint == same == fresh(new)[0]
    assert not kept.keys() & other.keys()
    assert stored_after(second, first, new, new)[1] == kept


def test_a_kept_mtp_module_is_restored_too(new, tmp_path, monkeypatch):
    first, second = with_mtp(tmp_path / "first", 0), with_mtp(tmp_path / "second", 1)
    expected = stored_after(first, new)[1]
    with small_engine(first, speculate="mtp", store=(store := MemoryStore())) as engine:
        engine.update_weights(new)
        halfway(monkeypatch, lambda: os.truncate(second / "model.safetensors", 9000), after=4)
        with pytest.raises(CheckpointError, match="have been restored"):
            engine.update_weights(second)
        assert stored_by(engine, store) == expected
