"""New weights on Triton kernels, with a tiny hybrid with experts. Under the interpreter, CUDA graphs are stand-ins."""

import pytest
import torch

from triton_rig import DEVICE, INTERPRETED  # isort: skip

import cuda_doubles
from checkpoints import moe_model
from quantized_checkpoints import write_quantized
from samebits_engine import Engine, EngineOptions
from samebits_engine._runner.cuda.runner import CudaRunner
from smallest_hybrid import SMALLEST
from stepping import bits, request, text
from updating import edit_tensors, save

SHAPE = SMALLEST | {
    "head_dim": 64,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
POOLS = {"device": "cuda", "kv_tokens": 32, "snapshots": 1, "max_running": 1, "chunk_tokens": 16, "gdn": "recurrent"}


@pytest.fixture(autouse=True)
def _quick_start(monkeypatch):
    """The tests at the start have tests of their own, and are slow under the interpreter."""
    monkeypatch.setattr("samebits_engine._engine.check_invariance", lambda *_: None)
    monkeypatch.setattr(CudaRunner, "check_accuracy", lambda _: None)


def state_of(engine):
    return engine.fingerprint, bits(engine.generate([request(text(1, 3), 1)]))


def test_the_graphs_of_the_start_replay_with_new_weights(tmp_path, monkeypatch):
    model = moe_model(1, **SHAPE)
    old, new = save(tmp_path / "old", moe_model(**SHAPE).bfloat16()), save(tmp_path / "new", model)
    with Engine(new, EngineOptions(cuda_graphs=False, **POOLS)) as engine:
        expected = state_of(engine)
    if INTERPRETED:
        cuda_doubles.use_graphs(monkeypatch)
    with Engine(old, EngineOptions(**POOLS)) as engine:
        assert engine._backend.device.captures
        before = state_of(engine)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: pytest.fail("a graph was captured again"))
        engine.update_weights(model.to(DEVICE).named_parameters())
        assert state_of(engine)[1] == expected[1] != before[1]
        engine.update_weights(old)
        assert state_of(engine) == before


def test_quantised_weights_take_a_new_order_of_inputs(tmp_path):
    def shuffle_inputs(tensors):
        tensors |= {name: each.flip(0) for name, each in tensors.items() if name.endswith("g_idx")}

    old, new = tmp_path / "old", tmp_path / "new"
    for seed, folder in enumerate((old, new)):
        floats = save(folder.with_suffix(".floats"), moe_model(seed, **SHAPE | {"hidden_size": 64}).bfloat16())
        write_quantized(floats, folder, "GPTQ with activation order")
    with Engine(edit_tensors(new, shuffle_inputs), EngineOptions(**POOLS)) as engine:
        expected = state_of(engine)
    with Engine(old, EngineOptions(**POOLS)) as engine:
        engine.update_weights(new)
        assert state_of(engine) == expected
