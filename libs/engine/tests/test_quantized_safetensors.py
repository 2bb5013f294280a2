"""Quantised safetensors checkpoints read as the numbers that were written, or are refused by name."""

import contextlib
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import VOCABULARY, moe_model, next_model, write_checkpoint
from oracle import engine_scores
from quantized_checkpoints import (
    PROJECTIONS,
    SCHEMES,
    SIZES,
    compressed_tensors,
    gptq,
    quantize_tensors,
    write_quantized,
)
from samebits_engine import CheckpointError
from samebits_engine._checkpoint.hashed_file import HashedFile
from samebits_engine._checkpoint.quantized import fp8, packing, transposed
from samebits_engine._checkpoint.quantized.matrix import shared_format
from samebits_engine._checkpoint.weight_source import TensorSlice
from samebits_engine._checkpoint.weights import SafetensorsWeights
from samebits_engine._models.registry import read_config
from samebits_row_kernels import QuantizedMatrix

LAYER = "layers.0.mlp.down_proj."
DOWN, SHAPE = LAYER + "weight", (200, 160)  # The last word of outputs and the last group of inputs are short.
WHOLE = TensorSlice(DOWN, SHAPE, range(SHAPE[0]))


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def source(tmp_path_factory):
    """Opens some tensors under a `quantization_config`. Those that are None are left out."""
    with contextlib.ExitStack() as stack:

        def open_source(tensors, config, modelopt_file=None, prefix="model."):
            folder = tmp_path_factory.mktemp("weights")
            if modelopt_file:
                (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": modelopt_file}))
            stored = {prefix + name: each for name, each in tensors.items() if each is not None}
            save_file(stored, folder / "model.safetensors")
            (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
            return stack.enter_context(contextlib.closing(SafetensorsWeights(folder)))

        yield open_source


def one_matrix(scheme):
    """(the config, the stored tensors, their values)"""
    config, writers = SCHEMES[scheme]
    stored, values = quantize_tensors({DOWN: noise(*SHAPE)}, writers)
    return config, stored, values[DOWN]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_rows_read_as_they_were_written(scheme, source, monkeypatch):
    config, stored, values = one_matrix(scheme)
    monkeypatch.setattr(packing, "_CODES_AT_ONCE", 5000)
    for band_bytes in (transposed.BAND_BYTES, 4000):
        monkeypatch.setattr(transposed, "BAND_BYTES", band_bytes)
        weights = source(stored, config)
        assert weights.sizes == {DOWN: 200 * 160}
        for rows in (range(200), range(3, 4), range(33, 131), range(197, 200), [150, 7, 8, 64, 199]):
            part = TensorSlice(DOWN, SHAPE, rows)
            assert weights.read(part).float().equal(values[list(rows)])
            assert weights.read_quantized(part).format == weights.format_of(DOWN)
    weights.finish([])


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [("W4A16", 4.5), ("GPTQ", 4.5), ("AWQ", 4.75), ("NVFP4", 4.5), ("MXFP4", 4.25), ("W8A8", 8), ("fp8", 8.125)],
)
def test_scales_stay_as_small_as_in_the_file(scheme, bits, source):
    config, stored, _ = one_matrix(scheme)
    form = source(stored, config).format_of(DOWN)
    assert (form.bits_per_weight(), form.reordered) == (bits, False)


@pytest.mark.parametrize("scheme", ["W3A16 with zero points", "W8A8", "FP8 by tensor", "fp8", "NVFP4"])
def test_stacked_experts_have_their_own_scales(scheme, source):
    (config, writers), name, shape = SCHEMES[scheme], "layers.0.mlp.experts.gate_up_proj", (3, 136, 160)
    stored, values = quantize_tensors({name: noise(*shape)}, writers)
    weights = source(stored, config)
    assert weights.sizes == {name: 3 * 136 * 160}
    for expert in range(3):
        assert weights.read(TensorSlice(name, shape, range(68, 136), expert)).float().equal(values[name][expert, 68:])


def test_one_reordered_expert_gives_its_format_to_all_that_are_computed_with_it(source):
    names = [f"layers.0.mlp.experts.{n}.{role}_proj.weight" for n in range(2) for role in ("gate", "up", "down")]
    writers = {"1.up": lambda matrix: gptq(matrix, reorder=True), "": gptq}
    stored, values = quantize_tensors({name: noise(64, 96, seed=n) for n, name in enumerate(names)}, writers)
    weights = source(stored, SCHEMES["GPTQ"][0])
    assert [weights.format_of(name).reordered for name in names] == [True, True, False] * 2
    assert all(weights.read(TensorSlice(name, (64, 96), range(64))).equal(values[name]) for name in names)


@pytest.mark.parametrize("scheme", ["GPTQ v2", "AWQ"])
def test_pieces_of_a_transposed_matrix_read_the_file_once_from_any_threads(scheme, source, monkeypatch):
    config, stored, values = one_matrix(scheme)
    stored.pop(LAYER + "g_idx", None)
    weights, counts, read_into = source(stored, config), [], HashedFile.read_into
    weights.finish([""])  # It waits for the hashing.
    monkeypatch.setattr(HashedFile, "read_into", lambda *given: (counts.append(given[1].nbytes), read_into(*given)))
    with ThreadPoolExecutor(4) as threads:
        pieces = list(threads.map(weights.read_quantized, (WHOLE[first : first + 10] for first in range(0, 200, 10))))
    assert torch.cat([piece.dequantize() for piece in pieces]).equal(values)
    assert sum(counts) == sum(each.nbytes for each in stored.values())


def test_fp8_rounds_every_code_times_its_scale_to_bfloat16():
    codes, scales = torch.arange(256, dtype=torch.uint8).repeat(300, 1), noise(300, 2).exp()
    scales[:4, 0] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1e-40, 1e38])  # Ties, subnormals and overflow.
    matrix = QuantizedMatrix(shared_format(bits=8, scales=((torch.float32, 128),), fp8=True), codes, (scales,))
    got, expected = fp8.dequantize(matrix), matrix.dequantize().bfloat16()
    assert got.isnan().equal(expected.isnan())
    assert got.nan_to_num().view(torch.int16).equal(expected.nan_to_num().view(torch.int16))


def test_scales_of_activations_and_biases_of_zeros_are_passed_over(source):
    config, stored, _ = one_matrix("GPTQ")
    stored |= {LAYER + "input_scale": torch.ones(1), "layers.0.self_attn.k_scale": torch.ones(())}
    weights = source(stored | {LAYER + "bias": torch.zeros(200)}, config)
    weights.read(WHOLE)
    weights.finish([])
    for name in ("bias", "pre_quant_scale"):
        weights = source(stored | {LAYER + name: torch.ones(200)}, config)
        weights.read(WHOLE)
        with pytest.raises(CheckpointError, match=f"no place, such as model.{LAYER}{name}"):
            weights.finish([])


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("declared", [None, "gptq", "gptq_v2"])
def test_symmetric_gptq_reads_alike_in_either_version_whatever_the_config_says(bits, version, declared, source):
    """Qwen3.5's own GPTQ files are in version 2, and have no `checkpoint_format`."""
    stored, values = quantize_tensors({DOWN: noise(*SHAPE)}, lambda matrix: gptq(matrix, bits, version=version))
    weights = source(stored, GPTQ | {"bits": bits, "checkpoint_format": declared})
    assert weights.read(WHOLE).equal(values[DOWN])


@pytest.mark.parametrize("place", ["config.json", "nested in config.json", "hf_quant_config.json"])
def test_modelopt_gives_each_matrix_its_own_scheme_wherever_its_settings_are(place, source):
    config, writers = SCHEMES["ModelOpt mixed precision"]
    names = [f"layers.0.{each}_proj.weight" for each in ("mlp.down", "mlp.up", "self_attn.q")]
    stored, values = quantize_tensors({name: noise(*SHAPE, seed=n) for n, name in enumerate(names)}, writers)
    nested = {"quant_method": "modelopt", "quantization": config}
    weights = source(stored, *{"config.json": [config], "nested in config.json": [nested]}.get(place, [None, config]))
    assert [weights.format_of(name).bits for name in names] == [8, 4, 8]
    assert all(weights.read(TensorSlice(name, SHAPE, range(200))).float().equal(values[name]) for name in names)
    assert weights.finish([]) == source(stored, config).finish([""])


def test_modelopts_own_file_counts_only_for_weights_that_need_it(source):
    floats, unsupported = {DOWN: noise(*SHAPE)}, {"quant_algo": "W4A8_AWQ"}
    assert source(floats, None, unsupported).finish([""]) == source(floats, None).finish([""])
    with pytest.raises(CheckpointError, match=r"hf_quant_config\.json: quant_algo must be .*, not 'W4A8_AWQ'"):
        source(one_matrix("ModelOpt NVFP4")[1], None, unsupported)


def test_names_may_be_wrapped_several_times(source):
    config, stored, values = one_matrix("W4A16")
    assert source(stored, config, prefix="model." + 3 * "language_model.").read(WHOLE).equal(values)


def test_the_digests_tell_apart_two_readings_of_one_file(source):
    config, stored, _ = one_matrix("GPTQ v2")
    changes = {}, {"damp_percent": 0.1}, {"checkpoint_format": "gptq"}
    first, same, other = (source(stored, config | each).finish([""]) for each in changes)
    assert first == same != other


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("W4A16", {"weight_scale": None}, f"have no model.{DOWN}_scale$"),
        ("W4A16", {"weight_scale": torch.ones(200, 4)}, r"weight_scale has the shape \[200, 4\], .* \[200, 5\]"),
        ("W4A16", {"weight_scale": torch.ones(200, 5).double()}, "weight_scale is F64"),
        ("W4A16", {"weight_shape": None}, "have no .*weight_shape"),
        ("W4A16", {"weight_shape": torch.tensor([200, 80])}, r"weight_packed has the shape \[200, 20\]"),
        ("W4A16", {"weight": torch.ones(SHAPE)}, r"both .*weight and .*weight_packed"),
        ("W4A16", {"weight_g_idx": torch.zeros(160).int()}, "g_idx does not give each group as many inputs"),
        ("W4A16", {"weight_g_idx": torch.zeros(16).int()}, r"g_idx has the shape \[16\]"),
        ("W4A16 with zero points", {"weight_zero_point": None}, "have no .*weight_zero_point"),
        ("W4A16 with zero points", {"weight_zero_point": torch.ones(200, 3).int()}, r"calls for \[25, 3\]"),
        ("W4A8 with zero points", {"weight": torch.full(SHAPE, 8).char()}, "does not fit the config's 4 bits"),
        ("W8A8", {"weight": torch.ones(SHAPE).to(torch.float8_e4m3fn)}, "F8_E4M3, but .* no quantization_config"),
        ("FP8 by tensor", {"weight_scale_2": torch.ones(())}, "weight_scale_2 is a second scale"),
        ("NVFP4", {"weight_global_scale": None}, "have no .*weight_global_scale"),
        ("NVFP4", {"weight_global_scale": torch.zeros(1)}, "weight_global_scale is 0.0"),
        ("ModelOpt NVFP4", {"weight_scale_2": None}, "have no .*weight_scale_2"),
        ("GPTQ", {"scales": None}, f"have no model.{LAYER}scales"),
        ("GPTQ", {"scales": torch.ones(200, 5)}, r"scales has the shape \[200, 5\], .* \[5, 200\]"),
        ("GPTQ", {"qzeros": torch.zeros(5, 25).int()}, "says sym, but .*qzeros holds zero points other than 8"),
        ("GPTQ", {"g_idx": torch.zeros(80).int()}, r"g_idx has the shape \[80\]"),
        ("AWQ", {"qzeros": None}, "have no .*qzeros"),
        ("AWQ", {"qzeros": torch.zeros(5, 50).int()}, r"qzeros has the shape \[5, 50\], .* \[5, 25\]"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(scheme, changes, message, source):
    config, stored, _ = one_matrix(scheme)
    weights = source(stored | {LAYER + suffix: tensor for suffix, tensor in changes.items()}, config)
    with pytest.raises(CheckpointError, match=message):
        weights.read(WHOLE)
    weights.finish([LAYER])  # A matrix that is not needed does no harm.


def test_codes_that_the_config_does_not_explain_are_refused(source):
    config, stored, _ = one_matrix("GPTQ")
    with pytest.raises(CheckpointError, match=r"qweight is GPTQ's or AWQ's, but config\.json has no such"):
        source(stored, None).check(WHOLE)
    stored, _ = quantize_tensors({DOWN: noise(*SHAPE)}, lambda matrix: gptq(matrix, group=96))
    with pytest.raises(CheckpointError, match="scales fits several group sizes"):
        source(stored, config | {"group_size": 96, "dynamic": {".*": {"group_size": 128}}}).check(WHOLE)


W4A16, GPTQ, AWQ, FP8, AUTO_ROUND = (SCHEMES[name][0] for name in ("W4A16", "GPTQ", "AWQ", "fp8", "AutoRound"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method is 'bitsandbytes'"),
        ({"group_size": 64, "bits": 4}, "has no quant_method"),
        (W4A16 | {"transform_config": {"config_groups": {"u": {}}}}, "transforms are not supported"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask', but sparse"),
        (W4A16 | {"format": "marlin-24"}, "format must be .*, not 'marlin-24'"),
        (W4A16 | {"format": "dense"}, "format must be .*, not 'dense'"),
        (W4A16 | {"config_groups": ["W4A16"]}, "config_groups must be a dict"),
        (compressed_tensors("pack-quantized", {"num_bits": 7}), "num_bits must be .*, not 7"),
        (compressed_tensors("pack-quantized", {"strategy": "attn_head"}), "strategy must be .*, not 'attn_head'"),
        (compressed_tensors("float-quantized", {"type": "float", "symmetric": False}), "symmetric is False"),
        (GPTQ | {"group_size": 48}, "group_size must be -1, 16 or a multiple of 32, not 48"),
        (GPTQ | {"dynamic": {".*": {"bits": 5}}}, "bits must be 2, 3, 4 or 8, not 5"),
        (GPTQ | {"dynamic": {".*": {"format": "gptq_v2"}}}, "format is 'gptq_v2'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format must be .*, not 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format is True"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotations are not supported"),
        ({"quant_method": "gptq"}, "in quantization_config, bits is missing"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits is 8, but only 4"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format must be .*, not 'auto_round:mlx'"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (FP8 | {"weight_block_size": [128]}, r"weight_block_size must be .*, not \[128\]"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "scales that divide"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8"}}}, "not 'INT8'"),
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo must be .*, not 'W4A8_AWQ'"),
    ],
)
def test_what_would_give_wrong_answers_is_refused_from_the_config_alone(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    with pytest.raises(CheckpointError, match=message):
        read_config(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "scheme"),
    [
        (lambda: next_model(**SIZES), {}, "GPTQ with activation order"),
        (moe_model, {"save_original_format": False}, "W4A16"),
    ],
    ids=["separate", "stacked"],
)
def test_a_quantised_model_scores_like_its_values_as_floats(model, options, scheme, tmp_path):
    """The kernels round differently, and a few tokens go to other experts."""
    plain = write_checkpoint(tmp_path / "plain", model(), **options)
    values = write_quantized(plain, tmp_path / "quantised", scheme, PROJECTIONS + r"|lm_head|embed_|mlp\.gate\.")
    floats = shutil.copytree(plain, tmp_path / "floats")
    save_file(load_file(plain / "model.safetensors") | values, floats / "model.safetensors")
    tokens = random.Random(0).choices(range(VOCABULARY), k=40)
    got, expected, unquantised = (engine_scores(each, tokens) for each in (tmp_path / "quantised", floats, plain))
    assert (got - expected).abs().median() < (unquantised - expected).abs().median() / 4
