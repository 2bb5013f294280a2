"""Quantised checkpoints, and the option `quantize`, through the whole engine on Triton kernels. Weights are random."""

import contextlib
import shutil
from functools import partial
from unittest import mock

import attrs
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from triton_rig import INTERPRETED  # isort: skip

import cuda_doubles
import samebits_row_kernels.triton as row
from checkpoints import hybrid_model, moe_model
from quantized_checkpoints import SCHEMES, packed, write_quantized
from samebits_engine import EngineOptions, SelfTestError
from samebits_engine._checkpoint.quantize_on_load import QuantizeOnLoad
from samebits_engine._checkpoint.weight_source import TensorSlice
from samebits_engine._checkpoint.weights import SafetensorsWeights
from samebits_engine._runner.cuda import accuracy
from samebits_engine._runner.cuda.runner import CudaRunner
from samebits_row_kernels._triton.packing import PackedMatrices
from smallest_hybrid import SMALLEST
from stepping import Stepper, request, text

SHAPE = SMALLEST | {"head_dim": 64, "hidden_size": 64, "intermediate_size": 64, "linear_value_head_dim": 32}
POOLS = {"device": "cuda", "kv_tokens": 4096, "snapshots": 8, "max_running": 4, "chunk_tokens": 16}
PROMPT = text(1, 6)
SCORED = request(PROMPT, 0, score_prompt=True)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    models = {"dense": hybrid_model(**SHAPE), "moe": moe_model(**SHAPE, **experts, shared_expert_intermediate_size=32)}
    paths = {name: tmp_path_factory.mktemp(name) for name in models}
    for name, model in models.items():
        model.bfloat16().save_pretrained(paths[name])
    return paths


@pytest.fixture
def start(monkeypatch):
    if INTERPRETED:
        cuda_doubles.use_graphs(monkeypatch)

    def make(folder, **settings):
        backend = stack.enter_context(contextlib.closing(CudaRunner(folder, EngineOptions(**POOLS | settings))))
        engine = Stepper(backend, **POOLS | settings)
        stack.callback(engine.scheduler.close)
        return engine

    with contextlib.ExitStack() as stack:
        yield make


def scores_of(completion):
    return torch.tensor([score.logprob for score in completion.prompt_scores if score])


def scores(engine):
    return scores_of(engine.one(SCORED))


def oracle(folder):
    model, tokens = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), torch.tensor([PROMPT])
    with torch.no_grad():
        return model(tokens).logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0]


def widened_copy(plain, parent, values):
    """A checkpoint in floats with these values in place of its own."""
    tensors = load_file(plain / "model.safetensors") | values
    save_file(tensors, shutil.copytree(plain, parent / "widened") / "model.safetensors", {"format": "pt"})
    return parent / "widened"


def quantized_and_widened(plain, parent, scheme):
    return parent / "quantized", widened_copy(plain, parent, write_quantized(plain, parent / "quantized", scheme))


def test_a_checkpoint_of_mixed_formats_has_the_bits_of_its_values_in_bfloat16(folders, start, tmp_path):
    quantized, widened = map(start, quantized_and_widened(folders["moe"], tmp_path, "mixed precision"))
    assert {form.bits for form, experts in quantized.backend._formats.items() if experts} == {4, 8}
    assert scores(quantized).equal(scores(widened))


@pytest.mark.parametrize("model", ["dense", "moe"])
def test_gate_and_up_in_different_formats_in_any_batch(folders, start, tmp_path, monkeypatch, model):
    writers = {"gate_proj": partial(packed, bits=8, group=0), "": partial(packed, reorder=True)}
    monkeypatch.setitem(SCHEMES, "apart", (SCHEMES["mixed precision"][0], writers))
    folder, widened = quantized_and_widened(folders[model], tmp_path, "apart")
    monkeypatch.setattr(row, "silu_and_mul", silu_and_mul := mock.Mock(wraps=row.silu_and_mul))
    alone = start(folder, cuda_graphs=False).one(SCORED)
    assert silu_and_mul.called
    assert (scores_of(alone) - oracle(widened)).abs().max() < 0.1

    assert scores_of(start(folder).run(request(text(3, 2), 1), SCORED)[1]).equal(scores_of(alone))


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_quantize_runs_on_the_gpu(folders, start, tmp_path, scheme):
    with contextlib.closing(SafetensorsWeights(folders["dense"])) as source:
        tensors, converted = load_file(folders["dense"] / "model.safetensors"), QuantizeOnLoad(source, scheme)
        values = {
            name: converted.read(TensorSlice(short, tuple(tensor.shape), range(len(tensor)))).contiguous()
            for name, tensor in tensors.items()
            if converted.format_of(short := name.removeprefix("model."))
        }
    assert len(values) > 10
    engine = start(folders["dense"], quantize=scheme)
    assert (4 if scheme == "int4" else 8, scheme == "fp8") in {
        (form.bits, form.fp8) for form in engine.backend._formats
    }
    assert (scores(engine) - oracle(widened_copy(folders["dense"], tmp_path, values))).abs().max() < 0.05


def test_the_accuracy_check_finds_a_kernel_that_is_wrong_for_a_format(folders, start, monkeypatch):
    for others in ("attention", "gated_delta_net", "sampling"):
        monkeypatch.setattr(accuracy._Trial, others, lambda *arguments: [])
    backend = start(folders["moe"], quantize="int4").backend
    backend.check_accuracy()
    for kernel in ("linear", "embed", "expert_linear"):
        right = getattr(row, kernel)

        def wrong(x, weight, *arguments, right=right, **settings):
            quantized = any(isinstance(each, PackedMatrices) for each in attrs.astuple(weight, recurse=False))
            return right(x, weight, *arguments, **settings).mul_(1.1 if quantized else 1)

        with (
            mock.patch.object(backend.device.kernels, kernel, wrong),
            pytest.raises(SelfTestError, match=rf"the kernel {kernel}, for QuantFormat\(bits=\d.* differs"),
        ):
            backend.check_accuracy()
