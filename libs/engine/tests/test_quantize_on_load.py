"""The option `quantize`, as a source of weights."""

import contextlib
import hashlib
import json

import pytest
import torch
from safetensors.torch import save_file

from quantized_checkpoints import SCHEMES, quantize_tensors
from samebits_engine import CheckpointError
from samebits_engine._checkpoint import quantize_on_load
from samebits_engine._checkpoint.quantize_on_load import QuantizeOnLoad
from samebits_engine._checkpoint.weight_source import TensorSlice
from samebits_engine._checkpoint.weights import SafetensorsWeights

UP = "layers.0.mlp.up_proj.weight"
ALL = ["int4", "int8", "fp8"]


def bell(rows, inputs):
    """Nearly normal, and the same on every machine."""
    stream = bytearray(hashlib.shake_128(b"weights").digest(rows * inputs * 6))
    return (torch.frombuffer(stream, dtype=torch.int8).view(rows, inputs, 6).sum(2) / 8192).bfloat16()


@pytest.fixture
def wrapped(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def wrap(tensors, scheme, config=None):
            folder = tmp_path_factory.mktemp("weights")
            save_file(tensors, folder / "model.safetensors")
            (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
            return QuantizeOnLoad(stack.enter_context(contextlib.closing(SafetensorsWeights(folder))), scheme)

        yield wrap


def whole(tensor, name=UP):
    return TensorSlice(name, tuple(tensor.shape), range(len(tensor)))


def digest(matrix):
    stored = (matrix.codes, *matrix.factors)
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in stored)).hexdigest()[:16]


@pytest.mark.parametrize(
    ("scheme", "pinned"), [("int4", "ede2ad1a130bd153"), ("int8", "3e6c951ee39ab309"), ("fp8", "f37953756a1a21d5")]
)
def test_the_codes_are_pinned_and_do_not_depend_on_the_pieces(scheme, pinned, wrapped):
    """New digests need a new ARITHMETIC_VERSION."""
    matrix = bell(500, 304)
    source, part = wrapped({UP: matrix}, scheme), whole(matrix)
    quantized = source.read_quantized(part)
    assert (quantize_on_load.ARITHMETIC_VERSION, digest(quantized)) == (1, pinned)
    for rows in (slice(7, 8), slice(429, 440)):
        assert digest(source.read_quantized(part[rows])) == digest(quantized[rows])


@pytest.mark.parametrize("inputs", [16, 304, 1024])
@pytest.mark.parametrize(("scheme", "most"), [("int4", 0.073), ("int8", 0.0056), ("fp8", 0.027)])
def test_the_error_is_small_in_every_column(scheme, most, inputs, wrapped):
    """Without the search for a scale, int4's is 0.077."""
    matrix = bell(256, inputs).float()
    errors = wrapped({UP: matrix}, scheme).read(whole(matrix)) - matrix
    assert 0 < errors.norm() / matrix.norm() < most
    assert (errors.norm(dim=0) / matrix.norm(dim=0)).max() < 1.5 * most


def test_fp8_rounds_as_torch_does(wrapped):
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    matrix = every[every.abs() <= 448].sort().values[None, 2:].contiguous()
    codes = wrapped({UP: matrix}, "fp8").read_quantized(whole(matrix)).codes
    assert codes.equal(matrix.to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize("scheme", ALL)
def test_zeros_constants_and_tiny_values_survive(scheme, wrapped):
    noise = bell(1, 64)[0].float()
    matrix = torch.stack([0 * noise, 0 * noise - 3, noise.abs() + 1, noise * 1e-3, noise * 1e-38, noise * 1e5])
    errors = wrapped({UP: matrix}, scheme).read(whole(matrix)) - matrix
    assert errors[0].count_nonzero() == 0
    assert (errors.abs().amax(1) <= 0.1 * matrix.abs().amax(1) + 1e-30).all()


@pytest.mark.parametrize("scheme", ALL)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_is_refused(scheme, value, wrapped):
    matrix = bell(4, 64)
    matrix[2, 40] = value
    with pytest.raises(CheckpointError, match=f"{UP} cannot be quantised to {scheme}"):
        wrapped({UP: matrix}, scheme).read_quantized(whole(matrix))


def test_which_tensors_are_quantised(wrapped):
    bits = {
        "layers.0.self_attn.q_proj.weight": 4,
        "layers.0.linear_attn.in_proj_qkvz.weight": 4,
        "layers.0.linear_attn.in_proj_a.weight": 8,
        "layers.0.linear_attn.in_proj_ba.weight": 8,
        "layers.0.mlp.experts.3.gate_proj.weight": 4,
        "layers.0.mlp.experts.gate_up_proj": 4,
        "mtp.fc.weight": 4,
        "embed_tokens.weight": 8,
        "lm_head.weight": 8,
        "layers.0.mlp.gate.weight": None,
        "layers.0.mlp.shared_expert_gate.weight": None,
        "layers.0.self_attn.q_proj.bias": None,
        "layers.0.linear_attn.conv1d.weight": None,
        "mtp.pre_fc_norm_hidden.weight": None,
    }
    (config, writer), matrix = SCHEMES["W3A16 with zero points"], bell(8, 64)
    stored, values = quantize_tensors({UP: matrix}, writer)
    source = wrapped({name: matrix.clone() for name in bits} | stored, "int4", config)
    assert {name: getattr(source.format_of(name), "bits", None) for name in bits} == bits
    assert all(source.read(whole(matrix, name)).equal(matrix) for name in bits if bits[name] is None)
    assert source.read_quantized(whole(matrix)).dequantize().equal(values[UP])
    assert source.format_of("layers.9.mlp.up_proj.weight") is None
