"""Qwen4's sparse attention through the engine, on Triton kernels. Under the interpreter, CUDA graphs are stand-ins."""

import pytest

from triton_rig import INTERPRETED  # isort: skip

import cuda_doubles
from samebits_engine import EngineOptions, SelfTestError
from samebits_engine._runner.cuda import accuracy
from samebits_engine._runner.cuda.runner import CudaRunner
from smallest_hybrid import SMALLEST
from sparse_engines import check_drafts_and_a_store, engines

POOLS = {"device": "cuda", "kv_tokens": 256, "snapshots": 4, "max_running": 2, "chunk_tokens": 16}
SIZES = SMALLEST | {"num_hidden_layers": 1, "layer_types": ["full_attention"], "indexer_budget": 8, "hc_count": 2}


@pytest.fixture
def start(tmp_path, monkeypatch):
    if INTERPRETED:
        cuda_doubles.use_graphs(monkeypatch)

    def make_backend(options, shard, weights):
        return CudaRunner(tmp_path, EngineOptions(**options), shard, weights)

    with engines(tmp_path, make_backend, SIZES, POOLS) as start:
        yield start


def test_graphs_drafts_and_a_store_change_no_answer_and_no_draft(start, monkeypatch):
    check_drafts_and_a_store(start, monkeypatch, prompt_tokens=18, new_tokens=6)


def test_the_accuracy_check_finds_each_wrong_kernel(start, monkeypatch):
    for others in ("rows", "attention", "sampling"):
        monkeypatch.setattr(accuracy._Trial, others, lambda *arguments: [])
    backend = start(cuda_graphs=False).backend
    backend.check_accuracy()
    kernels = backend.device.kernels
    for name in ("attend_chosen", "choose_tokens", "pool_keys"):  # From the last to be compared to the first.
        right = getattr(kernels, name)
        setattr(kernels, name, lambda first, *rest, right=right, **options: right(-first, *rest, **options))
        with pytest.raises(SelfTestError, match=f"the kernel {name} differs"):
            backend.check_accuracy()


def test_flashinfer_is_refused(start):
    with pytest.raises(ValueError, match="'flashinfer', which has no sparse attention"):
        start(attention="flashinfer")
