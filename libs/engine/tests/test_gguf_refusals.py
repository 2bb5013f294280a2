"""A GGUF file that cannot be served is refused by name, from its header."""

import contextlib
import errno
import os
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from checkpoints import hybrid_model, llama_model, write_checkpoint
from gguf_files import convert, write
from oracle import small_engine
from samebits_engine import CheckpointError, CheckpointUnavailableError, fetch_checkpoint
from samebits_engine._checkpoint.hashed_file import HashedFile
from samebits_engine._models.registry import read_config


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    """The metadata and tensors of a model, by its architecture."""
    found = {}
    for architecture, model in (("llama", llama_model()), ("qwen35", hybrid_model())):
        folder = write_checkpoint(tmp_path_factory.mktemp(architecture), model)
        convert(folder, folder / "model.gguf", "Q8_0", edit=lambda *both, key=architecture: found.update({key: both}))
    return found


@pytest.fixture
def written(contents, tmp_path):
    def make(changes=(), architecture="llama", name="model.gguf", **options):
        """A change to None removes the key or tensor."""
        metadata, tensors = map(dict, contents[architecture])
        for key, value in dict(changes).items():
            (tensors if key in tensors or isinstance(value, tuple | np.ndarray) else metadata)[key] = value
        kept = ({key: value for key, value in each.items() if value is not None} for each in (metadata, tensors))
        return write(tmp_path / name, *kept, **options)

    return make


def refused(path, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        read_config(fetch_checkpoint(path))
    assert str(path.parent) in str(caught.value)


def floats(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "gemma3"}, "the architecture 'gemma3' is not supported; .* llama, qwen2"),
        ({"general.architecture": "clip"}, r"is a vision projector \(mmproj\)"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"general.type": "imatrix"}, "is an importance matrix"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version"),
        ({"general.alignment": 24}, "general.alignment is 24"),
        ({"llama.block_count": None}, "llama.block_count is missing"),
        ({"llama.block_count": 2**31 - 1}, "llama.block_count must be"),
        ({"llama.block_count": 3}, "the tensor blk.2.attn_norm.weight is missing"),
        ({"llama.block_count": 1}, "no place for 9 of its tensors, such as 'blk.1.attn_k.weight'"),
        ({"llama.attention.head_count": "six"}, "llama.attention.head_count must be"),
        ({"llama.attention.head_count_kv": [2, 1]}, r"llama.attention.head_count_kv must be .*\[2, 1\]"),
        ({"llama.attention.key_length": 2**24}, r"blk.0.attn_q.weight has the shape \[96, 96\]"),
        ({"llama.attention.value_length": 32}, "llama.attention.value_length is 32, but only 16"),
        ({"llama.attention.sliding_window": 4096}, "llama.attention.sliding_window is 4096"),
        ({"llama.attention.causal": False}, "llama.attention.causal is False"),
        ({"llama.expert_count": 8}, "llama.expert_count is 8"),
        ({"llama.pooling_type": 3}, "llama.pooling_type is 3"),
        ({"llama.logit_scale": 0.5}, "the setting 'llama.logit_scale' is not supported"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count is 8"),
        ({"llama.rope.scaling.type": "longrope"}, "llama.rope.scaling.type must be .*longrope"),
        ({"blk.0.ffn_up.bias": floats(176)}, "no place for 1 of its tensors, such as 'blk.0.ffn_up.bias'"),
        ({"blk.0.ffn_up.scale": floats(176)}, r"blk.0.ffn_up.scale has the shape \[176\]"),
        ({"blk.1.ffn_up.weight": floats(96, 176)}, r"has the shape \[96, 176\], but the settings imply \[176, 96\]"),
        ({"blk.1.ffn_up.weight": np.ones((176, 96), np.int8)}, "'blk.1.ffn_up.weight' has the type I8, which is not"),
        ({"token_embd.weight": None}, "the tensor token_embd.weight is missing"),
        ({"rope_freqs.weight": floats(7)}, r"rope_freqs.weight has the shape \[7\], not \[8\]"),
        ({"rope_freqs.weight": 0 * floats(8)}, "rope_freqs.weight must hold positive numbers"),
        ({"qwen35.ssm.time_step_rank": 3}, "qwen35.ssm.time_step_rank must be a multiple of 2"),
        ({"qwen35.ssm.v_head_reordered": False}, "qwen35.ssm.v_head_reordered is False"),
        ({"qwen35.attention.head_count_kv": [0, 1, 0, 2]}, r"head_count_kv must be .*\[0, 1, 0, 2\]"),
        ({"qwen35.nextn_predict_layers": 4}, "qwen35.nextn_predict_layers must be"),
        ({"qwen35.attention.recurrent_layers": [True]}, "lists 1 of 4 layers"),
        ({"qwen35.attention.recurrent_layers": None}, "the tensor blk.1.ssm_conv1d.weight is missing"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(written, changes, message):
    refused(written(changes, "qwen35" if "qwen35" in str(changes.keys()) else "llama"), message)


def test_settings_without_an_effect_are_accepted(written):
    changes = {"expert_count": 0, "attention.head_count_kv": [2, 2], "rope.scaling.type": "none", "vocab_size": 300}
    assert read_config(written({f"llama.{key}": value for key, value in changes.items()})) == read_config(written())


def test_a_decay_that_is_not_negative_is_refused(written):
    with pytest.raises(CheckpointError, match=r"blk\.0\.ssm_a must hold negative numbers"):
        small_engine(written({"blk.0.ssm_a": floats(4)}, "qwen35"), threads=1)


def after(data, marker, skip, new):
    start = data.index(marker) + len(marker) + skip
    return data[:start] + new + data[start + len(new) :]


HUGE = struct.pack("<Q", 2**63)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is cut short: it ends in its header"),
        (lambda data: data[:2000], "is cut short: it ends in its header"),
        (lambda data: data[:-40], r"is cut short: it has [\d,]+ bytes, but its tensors need"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "is a Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>", "is not a GGUF file, but a web page"),
        (lambda data: b"some private notes", "is not a GGUF file$"),
        (lambda data: after(data, b"GGUF", 0, b"\1"), "is in version 1 of GGUF"),
        (lambda data: after(data, b"GGUF", 4, HUGE), r"it claims [\d,]+ tensors"),
        (lambda data: after(data, b"GGUF", 12, HUGE), r"it claims [\d,]+ settings"),
        (lambda data: after(data, b"GGUF", 20, HUGE), "its header would have more than"),
        (lambda data: after(data, b"ggml.tokens", 8, HUGE), "elements for 'tokenizer.ggml.tokens'"),
        (lambda data: after(data, b"ggml.tokens", 16, HUGE), "its header would have more than"),
        (lambda data: after(data, b"block_count", 0, b"\x63"), "'llama.block_count' has the unknown type 99"),
        (lambda data: after(data, b"token_embd.weight", 0, b"\5"), "it claims 5 dimensions"),
        (lambda data: after(data, b"token_embd.weight", 4, b"\x61"), r"\[300, 97\], which blocks of Q8_0 cannot fill"),
        (lambda data: after(data, b"token_embd.weight", 12, HUGE), "is cut short"),
        (lambda data: after(data, b"token_embd.weight", 20, b"\x90"), "'token_embd.weight' has the type number 144"),
        (lambda data: data.replace(b"blk.1.attn_k", b"blk.0.attn_k"), "'blk.0.attn_k.weight' is stored twice"),
    ],
)
def test_a_damaged_file_is_refused(written, damage, message):
    path = written()
    path.write_bytes(damage(path.read_bytes()))
    refused(path, message)


def test_a_big_endian_file_is_refused(written):
    refused(written(endianess=gguf.GGUFEndian.BIG), "is big-endian")


def test_any_damage_to_a_header_is_refused_or_harmless(written):
    path, random, refusals = written(architecture="qwen35"), np.random.default_rng(0), 0
    data = path.read_bytes()
    # The settings come before the tokenizer, and the list of tensors after its template.
    places = [*range(data.index(b"tokenizer.ggml")), *range(data.index(b"blk.0."), data.index(b"blk.1."))]
    with path.open("r+b", buffering=0) as file:
        for place in random.choice(places, 400):
            os.pwrite(file.fileno(), bytes([data[place] ^ 1 << random.integers(8)]), place)
            refusals += 1
            with contextlib.suppress(CheckpointError):
                read_config(path)
                refusals -= 1
            os.pwrite(file.fileno(), data[place : place + 1], place)
    assert refusals > 300


def test_a_refusal_reads_only_the_header(written, monkeypatch):
    path, sizes, read_into = (
        written({"late.weight": (np.zeros((4096, 292), np.uint8), Type.Q8_K)}),
        [],
        HashedFile.read_into,
    )
    monkeypatch.setattr(HashedFile, "read_into", lambda *args: (sizes.append(len(args[1])), read_into(*args)))
    refused(path, "'late.weight' has the type Q8_K")
    assert 0 < sum(sizes) < path.stat().st_size / 10


def test_a_split_set_must_be_whole_and_keep_its_names(written, tmp_path):
    first = written(split_max_tensors=8)
    _, second, third = sorted(tmp_path.iterdir())
    whole_third = third.read_bytes()
    third.write_bytes(whole_third[:-40])
    refused(first, "model-00003-of-00003.gguf is cut short")
    third.write_bytes(second.read_bytes())
    refused(first, "model-00003-of-00003.gguf is part 2 of 3, but its name does not say so")
    third.write_bytes(whole_third)
    renamed = first.rename(tmp_path / "model.gguf")
    refused(renamed, "model.gguf is part 1 of 3, but its name does not say so")
    refused(second, "model-00001-of-00003.gguf is missing")


def test_a_folder_with_several_models_lists_them(written, tmp_path):
    written(name="a-Q8_0.gguf")
    written(name="a-Q4_0.gguf", split_max_tensors=15)
    refused(tmp_path, "holds 2 GGUF models; name one of them: a-Q4_0-00001-of-00002.gguf, a-Q8_0.gguf")


def test_a_file_has_no_revision(written):
    with pytest.raises(CheckpointError, match="is a file, and only a model on the hub has a revision"):
        fetch_checkpoint(written(), revision="main")


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for name in ("absent.gguf", "models/absent.gguf", "someone/model/absent.gguf"):
        with pytest.raises(CheckpointUnavailableError, match=f"there is no file {name}"):
            fetch_checkpoint(name)


@pytest.mark.parametrize("name", ["model.gguf", "sha256-0123"])
def test_a_path_that_cannot_be_followed_says_why(name, tmp_path, monkeypatch):
    (path := tmp_path / name).symlink_to(tmp_path / "moved")
    refused(path, "is a link to .*moved, which is missing")

    def deny(*_, **__):  # Modes would not stop root.
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "stat", deny)
        refused(path, "cannot be read: Permission denied")
    (tmp_path / "moved").touch()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", deny)
        patch.setattr(os, "open", deny)
        refused(path, "cannot be read: Permission denied")


def test_fetching_alone_refuses_what_is_no_supported_model(written):
    path = written({"general.architecture": "gemma3"})
    with pytest.raises(CheckpointError, match="the architecture 'gemma3' is not supported"):
        fetch_checkpoint(path)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(CheckpointError, match="is a Git LFS pointer"):
        fetch_checkpoint(path)
