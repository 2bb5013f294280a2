"""The vision tower by itself: against `transformers`, however it is sliced, from each kind of file, and updated."""

import itertools
import json
import logging
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from checkpoints import edit_config
from samebits_engine import CheckpointError
from samebits_engine._checkpoint.formats import read_checkpoint
from samebits_engine._checkpoint.gguf_names import folder_of_repository, projectors_for
from samebits_engine._layers.recipes import Floats
from samebits_engine._runner.cpu.vision_kernels import CpuVisionKernels
from samebits_engine._runner.model_weights import WeightsLostError
from samebits_engine._vision.reading import read_vision
from vision_checkpoints import (
    IMAGE_PAD,
    PREPROCESSOR,
    random_pixels,
    tower_distances,
    vision_model,
    write_vision_checkpoint,
)
from vision_files import convert_language_model, convert_mmproj, empty_embeddings, encoded, load_weights

PIXELS = random_pixels(224, 160)  # 140 patches: more than a span of keys, and no multiple of a tile.
BIAS = "model.visual.merger.linear_fc2.bias"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_vision_checkpoint(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_vision_checkpoint(tmp_path_factory.mktemp("other"), vision_model(seed=1))


@pytest.fixture(scope="module")
def loaded(original):
    return load_weights(original)


@pytest.fixture(scope="module")
def expected(loaded):
    return encoded(loaded.tower, PIXELS)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture(scope="module")
def converted(original, tmp_path_factory):
    return convert_language_model(original, tmp_path_factory.mktemp("gguf") / "tiny-BF16.gguf")


@pytest.fixture
def model_file(converted, tmp_path):
    return shutil.copy(converted, tmp_path / converted.name)


def tensors_of(folder):
    return safetensors.torch.load((folder / "model.safetensors").read_bytes())


def without_tower(tensors):
    return {name: tensor for name, tensor in tensors.items() if "visual" not in name}


def edit_tensors(folder, edit):
    safetensors.torch.save_file(edit(tensors_of(folder)), folder / "model.safetensors")


def edit_tower(folder, **changes):
    edit_config(folder, vision_config=json.loads((folder / "config.json").read_text())["vision_config"] | changes)


def edit_preprocessor(folder, **changes):
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR | changes))


def vision_of(path, mmproj=None):
    return read_vision(read_checkpoint(path), mmproj)


@pytest.mark.parametrize("size", [(224, 160), (32, 64), (512, 256)], ids=str)
def test_embeddings_are_as_close_to_transformers_as_its_own_bfloat16(original, loaded, size):
    pixels = random_pixels(*size)
    ours, theirs = tower_distances(original, pixels, encoded(loaded.tower, pixels))
    assert ours < theirs < 0.03


def test_other_settings_match_transformers_too(tmp_path):
    rope = {"rope_type": "axial", "rope_theta": 50.0}
    tower = {"hidden_size": 144, "num_heads": 2, "hidden_act": "gelu", "rope_parameters": rope, "depth": 1}
    tower |= {"patch_size": 8, "temporal_patch_size": 1, "spatial_merge_size": 3}
    write_vision_checkpoint(tmp_path, vision_model("qwen3_5_moe", tower=tower))
    processor = PREPROCESSOR | {"patch_size": 8, "temporal_patch_size": 1, "merge_size": 3, "rescale_factor": 0.01}
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": processor | {"image_std": 2}}))
    pixels = random_pixels(72, 120)
    ours, theirs = tower_distances(tmp_path, pixels, encoded(load_weights(tmp_path).tower, pixels))
    assert ours < theirs < 0.03


@pytest.mark.parametrize(("rows", "operations", "threads"), [(4, 10**6, 1), (100, 10**6, 3), (36, 10**12, 2)])
def test_no_bit_depends_on_the_slices_or_the_threads(original, expected, monkeypatch, rows, operations, threads):
    monkeypatch.setattr(CpuVisionKernels, "rows", rows)
    monkeypatch.setattr(CpuVisionKernels, "slice_operations", operations)
    assert encoded(load_weights(original, threads=threads).tower, PIXELS).equal(expected)


def test_encodings_can_take_turns_or_be_dropped_and_their_slices_are_bounded(loaded, expected, monkeypatch):
    monkeypatch.setattr(CpuVisionKernels, "rows", 16)
    monkeypatch.setattr(CpuVisionKernels, "slice_operations", limit := 10**7)
    tower, images = loaded.tower, (PIXELS, random_pixels(512, 512), random_pixels(64, 64))
    outs = [empty_embeddings(tower, pixels) for pixels in images]
    first, large, dropped = map(tower.encode, images, outs)
    next(dropped)
    dropped.close()
    slices = [each for pair in itertools.zip_longest(first, large) for each in pair if each]
    assert 4 * 16 * 1024 * 160 > limit >= max(slices), "one chunk's attention must have been cut by heads"
    assert outs[0].equal(expected)


def test_work_bytes_is_what_an_encoding_allocates(loaded, monkeypatch):
    tower, taken = loaded.tower, []
    out = empty_embeddings(tower, PIXELS)
    for name in ("zeros", "place"):
        make = getattr(tower.device, name)
        monkeypatch.setattr(tower.device, name, lambda *given, make=make: taken.append(make(*given)) or taken[-1])
    list(tower.encode(PIXELS, out))
    assert sum(each.nbytes for each in taken) == tower.work_bytes(*PIXELS.shape[:2])


@pytest.mark.parametrize("prefix", ["visual.", "model.language_model.visual."])
def test_every_prefix_loads(folder, expected, prefix):
    edit_tensors(
        folder, lambda tensors: {name.replace("model.visual.", prefix): each for name, each in tensors.items()}
    )
    assert encoded(load_weights(folder).tower, PIXELS).equal(expected)


def test_the_tower_changes_no_numerics_of_the_text_and_quantize_leaves_it_alone(original, loaded, expected):
    text = load_weights(original, vision=False)
    assert (text.tower, text.vision_numerics, text.numerics) == (None, {}, loaded.numerics)
    quantized = load_weights(original, quantize="int8")
    assert quantized.vision_numerics == loaded.vision_numerics
    assert encoded(quantized.tower, PIXELS).equal(expected)


def test_a_tower_in_fp8_is_widened(folder, tmp_path):
    name, plain = "model.visual.blocks.0.mlp.linear_fc2.weight", shutil.copytree(folder, tmp_path / "plain")
    codes, scale = (tensors_of(folder)[name] * 8).to(torch.float8_e4m3fn), torch.full((2, 1), 0.125)
    edit_tensors(folder, lambda tensors: tensors | {name: codes, f"{name}_scale_inv": scale})
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    edit_tensors(plain, lambda tensors: tensors | {name: codes.bfloat16() / 8})
    assert encoded(load_weights(folder).tower, PIXELS).equal(encoded(load_weights(plain).tower, PIXELS))


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: edit_tower(folder, num_heads=5),
        lambda folder: edit_tower(folder, hidden_act="gelu"),
        lambda folder: edit_tower(folder, rope_parameters={"rope_theta": 100}),
        lambda folder: edit_preprocessor(folder, image_mean=0.5),
        lambda folder: edit_preprocessor(folder, do_rescale=False),
        lambda folder: edit_tensors(folder, lambda tensors: tensors | {BIAS: -tensors[BIAS]}),
    ],
)
def test_whatever_changes_an_encoding_changes_its_numerics(folder, loaded, expected, change):
    change(folder)
    changed = load_weights(folder)
    assert not encoded(changed.tower, PIXELS).equal(expected)
    assert changed.vision_numerics != loaded.vision_numerics


def test_limits_on_pixels_come_from_the_preprocessor_or_are_the_published_ones(folder):
    edit_preprocessor(folder, max_pixels=50_000)
    config = vision_of(folder)
    assert (config.min_pixels, config.max_pixels, config.token_pixels) == (2048, 50_000, 32)
    assert (config.image_token, config.mrope_section) == (IMAGE_PAD, (2, 1, 1))
    (folder / "preprocessor_config.json").unlink()
    config = vision_of(folder)
    assert (config.min_pixels, config.max_pixels, config.preprocessing.std) == (65536, 16777216, (0.5, 0.5, 0.5))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_tensors(folder, without_tower), "the weights hold no tower"),
        (lambda folder: edit_tower(folder, depth=3), "calls for a tensor visual.blocks.2"),
        (lambda folder: edit_tower(folder, depth=1), "no place for 12 of its tensors"),
        (lambda folder: edit_tower(folder, num_heads=8), "a multiple of 8 up to 128, not 20"),
        (lambda folder: edit_tower(folder, out_hidden_size=128), "hidden size of 128, but this one has 96"),
        (lambda folder: edit_tower(folder, deepstack_visual_indexes=[1]), "deepstack_visual_indexes is [1]"),
        (lambda folder: edit_config(folder, vision_config="yes"), "vision_config must be a dict"),
        (lambda folder: edit_config(folder, image_token_id=300), "image_token_id must be"),
        (lambda folder: edit_preprocessor(folder, patch_size=14), "patch_size is 14"),
        (lambda folder: edit_preprocessor(folder, image_std=[1, 0, 1]), "image_std must be"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), "is not valid JSON"),
    ],
)
def test_a_tower_that_cannot_be_served_is_logged_and_the_text_loads(folder, caplog, damage, cause):
    damage(folder)
    assert load_weights(folder).tower is None
    (warning,) = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert cause in warning


@pytest.mark.parametrize("kind", ["BF16", "F32"])
def test_an_mmproj_beside_the_model_gives_the_bits_of_safetensors(original, loaded, expected, model_file, kind):
    assert load_weights(model_file).tower is None
    convert_mmproj(original, model_file.with_name(f"mmproj-{kind}.gguf"), kind)
    weights = load_weights(model_file)
    assert encoded(weights.tower, PIXELS).equal(expected)
    assert weights.tower.config.image_token == IMAGE_PAD
    assert weights.tower.config.numerics() == loaded.tower.config.numerics()
    assert weights.numerics == load_weights(model_file, vision=False).numerics


@pytest.mark.parametrize(("kind", "bound"), [("F16", 1), ("Q8_0", 4)])
def test_a_given_mmproj_in_fewer_bits_is_close(original, converted, tmp_path, kind, bound):
    tower = load_weights(converted, convert_mmproj(original, tmp_path / "tower.bin", kind)).tower
    ours, theirs = tower_distances(original, PIXELS, encoded(tower, PIXELS))
    assert ours < bound * theirs
    assert (tower.weights["merger.linear_fc1.weight"].dtype == torch.bfloat16) == (kind == "F16")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda keys, _: keys.update({"general.architecture": "llama"}), "is no mmproj file"),
        (lambda keys, _: keys.update({"clip.projector_type": "gemma3"}), "its projector is 'gemma3'"),
        (lambda keys, _: keys.update({"clip.vision.projection_dim": 2048}), "2048, but this one has 96"),
        (lambda keys, _: keys.update({"clip.vision.is_deepstack_layers": [False, True]}), "is for Qwen3-VL"),
        (lambda keys, _: keys.pop("clip.vision.block_count"), "block_count is missing"),
        (lambda _, tensors: tensors.pop("v.patch_embd.weight.1"), "needs the tensors"),
        (lambda _, tensors: tensors.pop("v.blk.1.ln2.bias"), "no tensor for visual.blocks.1.norm2.bias"),
        (lambda _, tensors: tensors.update({"v.pre_ln.bias": np.ones(4, "f")}), "its tensor 'v.pre_ln.bias'"),
    ],
)
def test_an_mmproj_that_does_not_fit_is_refused_only_if_it_was_given(original, model_file, caplog, edit, cause):
    path = convert_mmproj(original, model_file.with_name("mmproj-BF16.gguf"), edit=edit)
    with pytest.raises(CheckpointError, match=f"{path}.*{cause}"):
        vision_of(model_file, path)
    assert vision_of(model_file) is None
    assert cause in caplog.text
    fitting = convert_mmproj(original, model_file.with_name("mmproj-F32.gguf"), "F32")
    assert vision_of(model_file).mmproj == fitting


def test_a_missing_or_truncated_mmproj_is_refused_by_name(original, converted, tmp_path):
    with pytest.raises(CheckpointError, match=r"tower\.gguf cannot be read: No such file"):
        vision_of(converted, path := tmp_path / "tower.gguf")
    path.write_bytes(convert_mmproj(original, path).read_bytes()[:-4096])
    with pytest.raises(CheckpointError, match=r"tower\.gguf is cut short"):
        vision_of(converted, path)


@pytest.mark.parametrize(
    ("model", "names", "chosen"),
    [
        (
            "Q-9B-Q4_K_M",
            "mmproj-Q8_0 mmproj-F32 mmproj-F16 mmproj-BF16",
            "mmproj-BF16 mmproj-F16 mmproj-F32 mmproj-Q8_0",
        ),
        ("Q-9B.Q4_K_M", "mmproj-model-bf16 Q-9B.mmproj-Q8_0 .mmproj-F16", "Q-9B.mmproj-Q8_0 mmproj-model-bf16"),
        ("Q-9B-Q8_0", "mmproj-Q-9B-OCR-BF16 Q-9B-OCR-Q8_0 mmproj-Q-9B-F16", "mmproj-Q-9B-F16"),
        ("Q-9B-OCR-Q8_0", "mmproj-Q-9B-OCR-F16 mmproj-Q-9B-BF16", "mmproj-Q-9B-OCR-F16 mmproj-Q-9B-BF16"),
        ("renamed", "mmproj-Q-9B-F16 other/mmproj-F16", "mmproj-Q-9B-F16"),
        ("Q8_0/Q-9B-Q8_0-00001-of-00002", "mmproj-BF16 Q8_0/mmproj-F16", "Q8_0/mmproj-F16 mmproj-BF16"),
    ],
)
def test_the_mmproj_is_chosen_by_its_name(model, names, chosen):
    files = [f"{name}.gguf" for name in (model, *names.split())]
    assert projectors_for(files[0], files) == [f"{name}.gguf" for name in chosen.split()]


def test_a_model_in_a_subfolder_of_its_type_finds_the_mmproj_above(original, model_file):
    path = convert_mmproj(original, model_file.with_name("mmproj-F16.gguf"))
    for name, found in (("UD-Q4_K_XL", path), ("mine", None)):
        (subfolder := path.with_name(name)).mkdir()
        config = vision_of(shutil.copy(model_file, subfolder / model_file.name))
        assert (config and config.mmproj) == found
    assert folder_of_repository(path.parent / "Q-122B-Q8_0/Q-122B-Q8_0-00001-of-00004.gguf") == path.parent


def test_an_update_refills_the_tower_only_if_it_has_one(original, other, loaded, expected, folder):
    weights, fresh = load_weights(original), load_weights(other)
    weights.update(other)
    assert weights.vision_numerics == fresh.vision_numerics != loaded.vision_numerics
    edit_tensors(folder, without_tower)
    for text in (folder, without_tower(tensors_of(original))):
        weights.update(text)
        assert weights.vision_numerics == fresh.vision_numerics
        assert encoded(weights.tower, PIXELS).equal(encoded(fresh.tower, PIXELS))
    numerics = weights.numerics
    weights.update(tensors := tensors_of(original))
    assert encoded(weights.tower, PIXELS).equal(expected)
    assert weights.numerics == numerics
    before = weights.vision_numerics
    weights.update(tensors | {BIAS: -tensors[BIAS]})
    assert fresh.vision_numerics != before != weights.vision_numerics


def test_an_update_of_a_gguf_takes_the_mmproj_beside_it_unless_one_was_given(original, other, model_file, expected):
    mmproj = convert_mmproj(other, model_file.with_name("mmproj-BF16.gguf"))
    found, given = load_weights(model_file), load_weights(model_file, mmproj)
    convert_mmproj(original, mmproj)
    for weights in (found, given):
        weights.update(model_file)
    assert [encoded(weights.tower, PIXELS).equal(expected) for weights in (found, given)] == [True, False]
    convert_mmproj(original, mmproj, "Q8_0")
    with pytest.raises(CheckpointError, match=r"cannot change a format: visual\.blocks\.0"):
        found.update(model_file)


def test_a_bad_tower_in_an_update_is_refused_unless_none_is_loaded(original, loaded, expected, folder):
    tensors, text, before = tensors_of(original), load_weights(original, vision=False), loaded.vision_numerics
    edit_tower(folder, num_heads=5)
    for update, cause in (
        (tensors | {BIAS: tensors[BIAS] / 0}, "holds NaN, infinity"),
        (tensors | {BIAS: tensors[BIAS].to("meta")}, "must be a dense tensor"),
        (without_tower(tensors) | {BIAS: tensors[BIAS]}, "needs a tensor visual.patch_embed"),
        (folder, "cannot change the vision tower, but num_heads is 5 here, and 4"),
    ):
        with pytest.raises(CheckpointError, match=cause):
            loaded.update(update)
        text.update(update)
    assert loaded.vision_numerics == before
    assert encoded(loaded.tower, PIXELS).equal(expected)


def test_a_failed_write_restores_the_tower_from_its_files(original, other, expected, monkeypatch):
    weights, fill, failures = load_weights(original), Floats.fill, []

    def fail_once(recipe, *arguments):
        if recipe.parts[0].name == "visual.merger.norm.bias" and failures:
            raise failures.pop()
        fill(recipe, *arguments)

    monkeypatch.setattr(Floats, "fill", fail_once)
    failures.append(OSError("the disk is gone"))
    with pytest.raises(CheckpointError, match="old weights have been restored"):
        weights.update(other)
    assert encoded(weights.tower, PIXELS).equal(expected)
    weights.update(tensors_of(original))
    failures.append(OSError("the disk is gone"))
    with pytest.raises(WeightsLostError):
        weights.update(other)
