"""The chunked delta rule in the engine: reuse in steps of 16, drafts across a chunk's end, and the self-test."""

import contextlib
from unittest import mock

import attrs
import pytest
import torch

from triton_rig import INTERPRETED  # isort: skip

from checkpoints import hybrid_model
from samebits_engine import EngineOptions
from samebits_engine._runner.cuda.kernels import TritonKernels
from samebits_engine._runner.cuda.runner import CudaRunner
from samebits_engine._runner.self_test import check_invariance
from smallest_hybrid import SMALLEST
from stepping import Stepper, bits, request, text

SMALLER = SMALLEST | {"num_attention_heads": 1}
REAL_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
OPTIONS = {
    "device": "cuda",
    "gdn": "chunked",
    "kv_tokens": 512,
    "snapshots": 8,
    "max_running": 2,
    "chunk_tokens": 32,
    "cuda_graphs": not INTERPRETED,
}
ASKED = request(text(1, 12), 9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = hybrid_model(head_dim=64, **SMALLER if INTERPRETED else REAL_HEADS).bfloat16()
    model.save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


@pytest.fixture(scope="module")
def start(folder):
    """Engines whose pools and open chunks hold NaN."""

    def poisoned(kernels, *sizes, open_chunks=TritonKernels.open_chunks):
        for part in attrs.astuple(chunks := open_chunks(kernels, *sizes)):
            part.fill_(torch.nan)
        return chunks

    def make(**settings):
        with mock.patch.object(TritonKernels, "open_chunks", poisoned):
            backend = CudaRunner(folder, EngineOptions(**OPTIONS | settings))
            engine = Stepper(stack.enter_context(contextlib.closing(backend)), **OPTIONS | settings)
        stack.callback(engine.scheduler.close)
        for pool in (*backend.memory.kv, backend.memory.states.pool):
            pool.fill_(torch.nan)
        return engine

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture(scope="module")
def cold(start):
    """The answer to ASKED, a request that continues the two, and the answer to that."""
    engine = start(prefix_cache=False)
    answer = engine.one(ASKED)
    follow_up = request([*ASKED.prompt, *answer.token_ids, 5], 1)
    return answer, follow_up, engine.one(follow_up)


@pytest.fixture(scope="module")
def speculating(start):
    return start(speculate="ngram", draft_tokens=6, adaptive_drafts=False)


@pytest.mark.parametrize("right", [1, 4], ids=["rejected", "accepted"])
def test_drafts_across_the_end_of_a_chunk_change_no_bit_and_leave_a_snapshot(speculating, cold, monkeypatch, right):
    """The first step with drafts covers positions 12 to 18."""
    answer, follow_up, expected = cold

    def propose(lookup, most):
        ahead = answer.token_ids[len(lookup) - len(ASKED.prompt) :]
        return [*ahead[:right], *(token % 100 + 1 for token in ahead[right:most])]

    monkeypatch.setattr("samebits_engine._scheduler.speculation.ngram.PromptLookup.propose", propose)
    before, salt = speculating.stats, str(right)
    assert bits(speculating.run(attrs.evolve(ASKED, cache_salt=salt))) == bits([answer])
    drafted, accepted = (
        getattr(speculating.stats, name) - getattr(before, name) for name in ("draft_tokens", "draft_tokens_accepted")
    )
    assert right <= accepted < drafted
    again = speculating.one(attrs.evolve(follow_up, cache_salt=salt))
    assert (again.cache_report.reused["device"], bits([again])) == (16, bits([expected]))


def test_a_request_that_is_preempted_inside_a_chunk_keeps_its_bits(start, cold):
    engine = start(kv_tokens=64)
    _, preempted = engine.run(request(text(2, 26), 9), ASKED)
    assert engine.stats.preemptions > 0
    assert bits([preempted]) == bits(cold[:1])


def test_the_self_test_passes_with_drafts(speculating, caplog):
    caplog.set_level("INFO")
    backend = speculating.backend
    if INTERPRETED:
        backend.info = attrs.evolve(backend.info, self_test_tokens=19)
    check_invariance(backend, speculating.config.pools)
    assert caplog.messages[-1].endswith("drafts are rolled back")
