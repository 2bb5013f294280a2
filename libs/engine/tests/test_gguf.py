"""GGUF models against the safetensors checkpoints that they were converted from."""

import contextlib
import functools
import hashlib
import os

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import mtp_oracle
from checkpoints import END_OF_TEXT, FAMILIES, IM_END, IM_START, tiny_model, write_checkpoint
from gguf_files import ARCHITECTURES, convert, wide_model
from oracle import engine_scores, small_engine
from samebits_engine import CheckpointError, fetch_checkpoint
from samebits_engine._checkpoint.formats import read_checkpoint
from samebits_engine._checkpoint.gguf.header import Strings, read_header
from samebits_engine._checkpoint.hashed_file import HashedFile
from samebits_engine._checkpoint.weight_source import TensorSlice
from samebits_engine._models.fingerprint import config_numerics
from samebits_engine._models.registry import read_config
from stepping import request, text

TOKENS = text(1, 40)
# With 2 key heads and 4 value heads, tiling is its own inverse, which would hide a mistake.
SIX_VALUE_HEADS = {"linear_num_value_heads": 6}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @functools.cache
    def write(model_type, wide=False):
        hybrid = "linear_num_value_heads" in FAMILIES[model_type]
        model = wide_model(model_type) if wide else tiny_model(model_type, **SIX_VALUE_HEADS if hybrid else {})
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if name.endswith("A_log"):  # Below -1, the logarithm of the rounded exponential is exact.
                    weight.copy_(-1.5 - weight.abs())
        folder = write_checkpoint(tmp_path_factory.mktemp(model_type), model)
        return mtp_oracle.add_mtp(folder, mtp_oracle.PlainMtp(model)) if "qwen3_5" in model_type else folder

    return write


def scores(path, **options):
    return engine_scores(path, TOKENS, threads=1, **options)


def opened(path):
    return contextlib.closing(read_checkpoint(path).open_weights())


def whole(name, *shape):
    return TensorSlice(name, shape, range(shape[0]))


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_bfloat16_file_gives_the_bits_of_its_original(original, model_type, tmp_path):
    folder = original(model_type)
    expected = scores(folder)
    for joined in (False, True):
        edit = group_by_key_head if model_type == "qwen3_next" and joined else None
        path = convert(folder, tmp_path / f"{joined}.gguf", joined=joined, edit=edit)
        assert read_config(path) == read_config(folder)
        assert scores(path).equal(expected)


def group_by_key_head(metadata, tensors):
    """The first files of Qwen3-Next keep `in_proj_qkvz` as it is: grouped by key head, in `ssm_in`."""
    for name in [name for name in tensors if "attn_qkv_gate" in name]:
        data, kind = tensors.pop(name)
        parts = [each.reshape(2, -1, data.shape[1]) for each in np.split(data, [32, 64, 64 + 192])]
        tensors[name.replace("attn_qkv_gate", "ssm_in")] = np.hstack(parts).reshape(data.shape), kind


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_a_file_of_ollamas_converter_gives_the_bits_of_its_original(original, model_type, tmp_path):
    def edit(metadata, tensors):
        prefix = f"{metadata['general.architecture']}."
        layers = metadata[prefix + "block_count"] - metadata.pop(prefix + "nextn_predict_layers", 0)
        recurrent = metadata.pop(prefix + "attention.recurrent_layers")[:layers]
        keys = {
            "block_count": layers,
            "attention.head_count_kv": [metadata[prefix + "attention.head_count_kv"] * (not r) for r in recurrent],
            "ssm.v_head_reordered": model_type != "qwen3_next",
            "rope.mrope_interleaved": True,
            "vision.image_mean": [0.5] * 3,
        }
        keys |= dict.fromkeys(["mrope_sections", "rope.mrope_section", "rope.dimension_sections"], (2, 1, 1))
        keys |= dict.fromkeys(["image_token_id", "vision_start_token_id", "vision_end_token_id"], 9)
        keys |= {"norm_top_k_prob": True} if prefix + "expert_count" in metadata else {}
        metadata |= {prefix + key: list(value) if isinstance(value, tuple) else value for key, value in keys.items()}
        metadata["tokenizer.ggml.eos_token_ids"] = [IM_END, 5]
        for name in list(tensors):
            tensors[name.replace("ssm_dt.bias", "ssm_dt").replace(f"blk.{layers}.", "mtp.layers.0.")] = tensors.pop(
                name
            )
        tensors["v.patch_embed.weight"] = np.ones((6, 2, 4, 4), np.float16)

    folder = original(model_type)
    path = convert(folder, tmp_path / "sha256-0123", edit=edit)
    assert scores(path).equal(scores(folder))
    assert read_checkpoint(path).end_tokens() == {END_OF_TEXT, IM_END, 5}


@pytest.mark.parametrize("key", ["expert_weights_norm", "norm_top_k_prob"])
def test_either_converter_can_say_that_routing_weights_are_not_renormalised(key, tmp_path):
    folder = write_checkpoint(tmp_path, tiny_model("qwen3_moe", norm_topk_prob=False))
    path = convert(folder, tmp_path / "m.gguf", edit=lambda metadata, _: metadata.update({f"qwen3moe.{key}": False}))
    assert read_config(path) == read_config(folder)


def test_llamas_biases_are_permuted_with_their_rows(tmp_path):
    folder = write_checkpoint(tmp_path, tiny_model("llama", attention_bias=True, tie_word_embeddings=False))
    assert scores(convert(folder, tmp_path / "model.gguf")).equal(scores(folder))


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_mtp_block_is_the_originals_module(original, model_type, tmp_path):
    folder = original(model_type)
    path = convert(folder, tmp_path / "model.gguf")
    with opened(folder) as theirs, opened(path) as ours:
        views = {name: view for name, view in ours._views.items() if name.startswith("mtp.") and "experts." not in name}
        assert views.keys() == {name for name in theirs.sizes if name.startswith("mtp.") and "experts." not in name}
        for name, view in views.items():
            centre = float("norm" in name)
            part = whole(name, *view.shape)
            assert (ours.read(part).float() + centre).equal(theirs.read(part).float() + centre), name
    results = []
    for model in (folder, path):
        with small_engine(model, threads=1, speculate="mtp") as engine:
            results.append(engine.generate([request(TOKENS, 8)])[0].tokens)
    assert results[0] == results[1]


def test_an_mtp_head_of_its_own_is_refused_only_when_it_would_be_used(original, tmp_path):
    def add_head(metadata, tensors):
        tensors["blk.4.nextn.shared_head_head.weight"] = tensors["token_embd.weight"]

    path = convert(original("qwen3_5_text"), tmp_path / "model.gguf", edit=add_head)
    assert scores(path).equal(scores(original("qwen3_5_text")))
    with pytest.raises(
        CheckpointError, match=r"no place for 1 of its tensors, such as 'blk\.4\.nextn\.shared_head_head"
    ):
        small_engine(path, threads=1, speculate="mtp")


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 2.5},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16384},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
        | {"attention_factor": 1.2, "beta_fast": 16.0, "truncate": False},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "attn_factor": 0.878},
    ],
)
def test_rope_scaling_is_the_originals(scaling, tmp_path):
    folder = write_checkpoint(tmp_path, tiny_model("qwen2", rope_parameters={"rope_theta": 1e6} | scaling))
    assert read_config(convert(folder, tmp_path / "model.gguf")).rope == read_config(folder).rope


def test_llama_3s_divisors_give_its_frequencies_and_are_in_the_fingerprint(original, tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}
    model = tiny_model("llama", rope_parameters={"rope_type": "llama3", "rope_theta": 1e4} | scaling)
    config = read_config(convert(write_checkpoint(tmp_path, model), tmp_path / "model.gguf"))
    assert len(set(config.rope.divisors)) > 2
    expected = tiny_model("llama", rope_parameters=model.config.rope_parameters).model.rotary_emb.inv_freq
    torch.testing.assert_close(config.rope.frequencies(), expected, rtol=1e-6, atol=0)
    assert config_numerics(config) != config_numerics(read_config(original("llama")))


@pytest.mark.parametrize(("kind", "reordered"), [("Q4_K_M", True), ("Q8_0", False)])
def test_quantised_tensors_have_their_rows_and_columns_in_place(original, kind, reordered, tmp_path):
    """The oracle is the same file with every tensor dequantised by `gguf`."""

    def dequantize(metadata, tensors):
        tensors |= {name: gguf.quants.dequantize(*each) for name, each in tensors.items() if isinstance(each, tuple)}

    folder = original("qwen3_5_moe_text", wide=True)
    paths = [convert(folder, tmp_path / f"{bool(e)}.gguf", kind, joined=True, edit=e) for e in (None, dequantize)]
    with opened(paths[0]) as ours, opened(paths[1]) as floats, opened(folder) as exact:
        out_proj = whole("layers.0.linear_attn.out_proj.weight", 256, 256)
        assert ours.format_of(out_proj.name).reordered == reordered
        assert (ours.read(out_proj) - exact.read(out_proj)).abs().max() < 0.03
        for name, view in ours._views.items():
            part = whole(name, *view.shape)
            some = TensorSlice(name, view.shape, [*part.rows[::-3]])
            assert ours.read(part).equal(floats.read(part)), name
            assert ours.read(some).equal(floats.read(part)[some.rows]), name
            if form := ours.format_of(name):
                assert ours.read_quantized(some).format == form


def test_a_norm_that_is_stored_quantised_reads_as_floats(original, tmp_path):
    values = np.linspace(0.5, 1.5, 96, dtype=np.float32)
    stored = gguf.quants.quantize(values, Type.Q8_0), Type.Q8_0
    path = convert(original("llama"), tmp_path / "m.gguf", edit=lambda _, t: t.update({"output_norm.weight": stored}))
    with opened(path) as weights:
        assert weights.format_of("norm.weight") is None
        assert weights.read(whole("norm.weight", 96)[5:9]).tolist() == gguf.quants.dequantize(*stored)[5:9].tolist()


def test_each_expert_in_nvfp4_has_its_own_second_scale(original, tmp_path):
    data = np.random.default_rng(0).integers(0, 120, (12, 96, 36), dtype=np.uint8)
    scales = np.arange(1, 13, dtype=np.float32) / 8
    stack = {"weight": (data, Type.NVFP4), "scale": scales, "input_scale": scales}
    added = {f"blk.1.ffn_down_exps.{suffix}": tensor for suffix, tensor in stack.items()}
    with opened(convert(original("qwen3_moe"), tmp_path / "m.gguf", edit=lambda _, t: t.update(added))) as weights:
        actual = weights.read(whole("layers.1.mlp.experts.5.down_proj.weight", 96, 64))
    assert np.array_equal(actual.numpy(), gguf.quants.dequantize(data, Type.NVFP4)[5] * scales[5])


def test_the_end_tokens_are_those_named_and_the_special_ones_that_end_a_turn(original, tmp_path):
    def end_tokens(**named):
        def edit(metadata, tensors):
            metadata["tokenizer.ggml.tokens"][7] = "</s>"  # Qwen has this as an ordinary token.
            metadata |= {f"tokenizer.ggml.{key}_token_id": token for key, token in named.items()}

        return read_checkpoint(convert(original("llama"), tmp_path / "model.gguf", edit=edit)).end_tokens()

    assert end_tokens(eos=END_OF_TEXT, eot=-1) == {END_OF_TEXT, IM_END}
    assert end_tokens(eos=3, eot=IM_START) == {3, END_OF_TEXT, IM_START, IM_END}


def test_a_split_set_loads_by_any_part_by_its_folder_and_through_links(original, tmp_path):
    folder, (blobs, links) = original("qwen3"), (tmp_path / "blobs", tmp_path / "links")
    blobs.mkdir()
    links.mkdir()
    first = convert(folder, links / "model.gguf", split_max_tensors=9, small_first_shard=True)
    parts = sorted(links.iterdir())
    for number, part in enumerate(parts):
        part.symlink_to(part.rename(blobs / str(number)))
    for other in ("mmproj-F16.gguf", "imatrix.gguf", "._model.gguf", "config.json"):
        (links / other).write_text("{}")
    assert len(parts) == 4
    assert {fetch_checkpoint(each) for each in (links, *parts)} == {first}
    assert scores(parts[2]).equal(scores(folder))
    with small_engine(links, threads=1) as engine:
        digests = sorted(hashlib.sha256(part.read_bytes()).hexdigest() for part in parts)
        assert engine.numerics["weights"] == " ".join(digests)


def test_a_file_is_known_by_its_first_bytes(original, tmp_path):
    blob = convert(original("llama"), tmp_path / "sha256-0123")
    assert read_config(fetch_checkpoint(blob)) == read_config(original("llama"))


def test_safetensors_win_over_a_gguf_file_beside_them(tmp_path):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "model.gguf").touch()
    assert fetch_checkpoint(tmp_path) == tmp_path


def test_a_model_may_have_imatrix_in_its_name(original, tmp_path):
    for other in ("model-imatrix.gguf", "model-Q8_0.imatrix.gguf", "imatrix-Q4_K_M.gguf"):
        (tmp_path / other).touch()
    path = convert(original("llama"), tmp_path / "model-Imatrix-IQ4_XS.gguf")
    assert fetch_checkpoint(tmp_path) == path


def test_two_ranks_give_the_bits_of_one(original, tmp_path):
    path = convert(original("qwen3_5_text", wide=True), tmp_path / "model.gguf", "Q4_K_M", split_max_tensors=40)
    assert engine_scores(path, TOKENS, threads=2, tensor_parallel=2).equal(scores(path))


def test_the_header_is_what_the_gguf_package_reads(original, tmp_path):
    def edit(metadata, tensors):  # Longer than the first pieces that are read.
        metadata["general.tags"] = [f"{'é' * (number % 900)}{number}" for number in range(700)]

    path = convert(original("qwen3_next"), tmp_path / "model.gguf", "Q4_0", edit=edit)
    reader = gguf.GGUFReader(path)
    with contextlib.closing(HashedFile(path)) as file:
        header = read_header(file)
    assert list(header.metadata) == [key for key in reader.fields if not key.startswith("GGUF.")]
    for key, value in header.metadata.items():
        plain = [value[i] for i in range(len(value))] if isinstance(value, Strings | np.ndarray) else value
        assert (np.float32(plain) if isinstance(plain, float) else plain) == reader.fields[key].contents(), key
    assert [(each.name, each.type.name, each.shape[::-1], each.offset) for each in header.tensors] == [
        (each.name, each.tensor_type.name, tuple(each.shape), each.data_offset) for each in reader.tensors
    ]


def test_a_file_that_changes_while_it_loads_is_refused(original, tmp_path):
    path = convert(original("llama"), tmp_path / "model.gguf")
    checkpoint = read_checkpoint(path)
    convert(original("llama"), tmp_path / "other.gguf", "F32").replace(path)
    with pytest.raises(CheckpointError, match="changed while it was being loaded"):
        checkpoint.open_weights()
    with opened(path) as weights:
        os.truncate(path, 1000)
        with pytest.raises(CheckpointError, match="changed while it was being loaded"):
            weights.read(whole("norm.weight", 96))
