"""A quantised MTP module drafts about as well as its floats, and changes no bit of the answers."""

import contextlib
import json

import pytest
from safetensors.torch import load_file, save_file

from gguf_files import convert
from mtp_oracle import SIX, overfitted_checkpoint
from oracle import small_engine
from quantized_checkpoints import PROJECTIONS, write_quantized
from samebits_engine._checkpoint.formats import read_checkpoint
from stepping import bits


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return overfitted_checkpoint(tmp_path_factory.getbasetemp())


def drafted(path):
    """The answers, and how many drafts were accepted."""
    with small_engine(path, threads=1, speculate="mtp") as engine:
        return bits(engine.generate(SIX[-1:])), engine.stats().draft_tokens_accepted


@pytest.fixture(scope="module")
def expected(floats):
    return drafted(floats)


def write_gguf(floats, folder, kind):
    def keep_the_trunk_in_bfloat16(metadata, tensors):
        def restore(_, plain):
            tensors.update({name: each for name, each in plain.items() if not name.startswith(block)})

        block = f"blk.{metadata['qwen35moe.block_count'] - 1}."
        convert(floats, folder / "floats.gguf", edit=restore)

    return convert(floats, folder / "model.gguf", kind, edit=keep_the_trunk_in_bfloat16)


@pytest.mark.parametrize("scheme", ["Q4_0", "W4A16", "ModelOpt mixed precision"])
def test_a_model_whose_module_alone_is_quantised(scheme, floats, expected, tmp_path):
    if scheme == "Q4_0":
        path = write_gguf(floats, tmp_path, scheme)
        with small_engine(path, threads=1) as engine:  # The converter rounds the decays.
            answers = bits(engine.generate(SIX[-1:]))
    else:
        path, answers = tmp_path / "model", expected[0]
        write_quantized(floats, path, scheme, rf"^(?=mtp\.).*({PROJECTIONS})")
    with contextlib.closing(read_checkpoint(path).open_weights()) as weights:
        quantised = {name for name in weights.sizes if weights.format_of(name)}
    assert {"mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight"} < quantised
    assert any(".experts." in name for name in quantised)
    got, accepted = drafted(path)
    assert got == answers
    assert accepted >= 0.75 * expected[1] > 3


@pytest.mark.parametrize("trunk", ["model.safetensors", "model-00001-of-00001.safetensors"])
def test_llm_compressors_file_for_the_module_is_found(trunk, floats, tmp_path):
    write_quantized(floats, folder := tmp_path / "model", "W4A16", r"^mtp\.fc\.")
    with contextlib.closing(read_checkpoint(folder).open_weights()) as weights:
        sizes = weights.sizes
    tensors = load_file((folder / "model.safetensors").rename(tmp_path / "whole"))
    places = {name: "model_mtp.safetensors" if name.startswith("mtp.") else trunk for name in tensors}
    for file in set(places.values()):
        save_file({name: each for name, each in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with contextlib.closing(read_checkpoint(folder).open_weights()) as weights:
        assert weights.sizes == sizes
