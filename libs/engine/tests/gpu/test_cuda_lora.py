"""Adapters through the CUDA runner, on a tiny hybrid with experts. Under the interpreter, graphs are stand-ins."""

import contextlib

import pytest
import torch

from triton_rig import INTERPRETED  # isort: skip

import cuda_doubles
from adapters import everything, peft_model, write_adapter
from checkpoints import moe_model
from samebits_engine import EngineOptions, SelfTestError
from samebits_engine._runner.cuda.graph_runner import CudaGraphRunner
from samebits_engine._runner.cuda.runner import CudaRunner
from samebits_engine._runner.cuda.sampler import CudaSampler
from samebits_engine._runner.graph_runner import Adapted
from samebits_row_kernels.triton import LoraWeights
from smallest_hybrid import SMALLEST
from stepping import Stepper, bits, request, text

EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
POOLS = {"device": "cuda", "kv_tokens": 256, "snapshots": 0, "max_running": 3, "chunk_tokens": 16}
PROMPT = text(1, 5)
REQUESTS = [request(PROMPT, 2, score_prompt=True, adapter=name) for name in (None, "small", "full")]


@pytest.fixture(scope="module")
def model():
    return moe_model(head_dim=64, shared_expert_intermediate_size=16, **SMALLEST, **EXPERTS).bfloat16()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(path := tmp_path_factory.mktemp("model"))
    write_adapter(path / "small", model, r=2, target_modules=["v_proj", "up_proj"])
    write_adapter(path / "full", model, **everything(model))
    return path


@pytest.fixture
def start(folder, monkeypatch):
    if INTERPRETED:
        cuda_doubles.use_graphs(monkeypatch)
        # To save time, only the graphs that the mixed batch will replay are captured beforehand.
        monkeypatch.setattr(CudaGraphRunner, "_shapes", lambda runner, rows: [runner._padded(rows, 3)])
        monkeypatch.setattr(CudaSampler, "_run_on_padding", lambda sampler, graphs: None)

    def make(**settings):
        backend = CudaRunner(folder, EngineOptions(**POOLS | settings))
        return Stepper(stack.enter_context(contextlib.closing(backend)), **POOLS | settings)

    with contextlib.ExitStack() as stack:
        yield make


def test_a_mixed_batch_in_graphs_has_the_bits_of_each_request_alone_and_matches_peft(start, folder, model):
    alone, engine, expected = start(cuda_graphs=False, max_loras=1, max_lora_rank=4), start(max_lora_rank=8), []
    for each in REQUESTS:
        for own in (alone, engine) if each.adapter else ():
            own.load(each.adapter, folder / each.adapter)
        expected += bits(alone.run(each))
    graphs = [graph for (each, _), graph in engine.backend._graph_runner._graphs.items() if isinstance(each, Adapted)]
    assert graphs
    assert all(graph._captured for graph in graphs)
    assert bits(engine.run(*REQUESTS)) == expected
    assert not INTERPRETED or graphs[0]._captured[0].replays == 1
    assert any(graph._captured for graph in engine.backend._sampler._adapted_graphs.values())

    with torch.no_grad():
        logits = peft_model(model, **everything(model))(torch.tensor([PROMPT])).logits[0, :-1]
    exact = logits.log_softmax(1).gather(1, torch.tensor(PROMPT[1:])[:, None])[:, 0]
    base, small, full = (torch.tensor([each.logprob for each in scores]) for _, scores, _ in expected)
    assert (full - exact).norm() < 0.1 * (base - exact).norm()
    assert not small.equal(base)


def test_a_wrong_kernel_or_a_full_card_refuses_the_adapter(start, folder, monkeypatch):
    engine = start(cuda_graphs=False)
    with monkeypatch.context() as patch:
        patch.setattr("samebits_row_kernels.triton.add_lora", lambda *_, **__: None)
        with pytest.raises(SelfTestError, match="add_lora differs from two calls of linear"):
            engine.load("small", folder / "small")

    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(LoraWeights, "_joined", out_of_memory)
    with pytest.raises(ValueError, match="the adapter does not fit the GPU's free memory"):
        engine.load("small", folder / "small")
