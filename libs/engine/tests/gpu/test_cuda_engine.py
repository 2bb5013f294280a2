"""The promise through the whole engine, on Triton kernels and tiny checkpoints with random weights.

Under the interpreter the models have two layers, and CUDA graphs and FlashInfer are stand-ins.
"""

import contextlib
import sys

import attrs
import pytest
import torch

from triton_rig import INTERPRETED  # isort: skip

import cuda_doubles
import flashinfer_double
from checkpoints import hybrid_model, moe_model, tiny_model
from mtp_oracle import PlainMtp, add_mtp
from samebits_engine import Engine, EngineOptions, SelfTestError, TierOptions
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.cuda.runner import CudaRunner
from samebits_engine._runner.self_test import check_invariance
from smallest_hybrid import SMALLEST
from stepping import Stepper, bits, request, text

SHAPE = {"head_dim": 64} | (SMALLEST if INTERPRETED else {})
POOLS = {"device": "cuda", "kv_tokens": 4096, "snapshots": 8, "max_running": 4, "chunk_tokens": 64}
SAMPLED = {"temperature": 0.9, "top_k": 50, "seed": 7, "top_logprobs": 2, "repetition_penalty": 1.3}
SYSTEM = text(1, 64)
FIRST, SECOND = request([*SYSTEM, 5, 6], 3, sampling=SAMPLED), request([*SYSTEM[:62], 7], 4)
forms = pytest.mark.parametrize("gdn", ["recurrent", "chunked"])


@pytest.fixture(scope="module")
def model():
    return hybrid_model(**SHAPE).bfloat16()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(path := tmp_path_factory.mktemp("model"))
    add_mtp(path, PlainMtp(model))
    return path


@pytest.fixture
def start(folder, monkeypatch):
    """Engines whose unused slots hold NaN."""
    if INTERPRETED:
        cuda_doubles.use_graphs(monkeypatch)

    def make(folder=folder, **settings):
        shard = Shard(mtp=settings.get("speculate") == "mtp")
        backend = CudaRunner(folder, EngineOptions(**POOLS | settings), shard)
        engine = Stepper(stack.enter_context(contextlib.closing(backend)), **POOLS | settings)
        stack.callback(engine.scheduler.close)
        for pool in (*backend.memory.kv, backend.memory.states.pool):
            pool.fill_(torch.nan)
        return engine

    with contextlib.ExitStack() as stack:
        yield make


def scores(completion):
    return torch.tensor([score.logprob for score in completion.prompt_scores if score])


def oracle(model, tokens):
    with torch.no_grad():
        logprobs = model.float()(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
    return logprobs.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


@forms
def test_batches_cuts_hits_graphs_and_drafts_change_no_bit(start, gdn):
    cold = start(gdn=gdn, cuda_graphs=False, prefix_cache=False, max_running=1)
    expected = bits(cold.run(FIRST, SECOND))
    drafts = {"speculate": "mtp", "draft_tokens": 2, "adaptive_drafts": False}
    engine = start(gdn=gdn, **drafts)
    unrelated = request(text(2, 3), 2)
    _, *completions = engine.run(unrelated, FIRST, SECOND)
    assert bits(completions) == expected
    assert engine.stats.prefill_cuts > 0
    assert engine.stats.draft_tokens > engine.stats.draft_tokens_accepted
    assert all(graph._captured for graph in engine.backend._graph_runner._graphs.values())

    again = engine.one(FIRST)
    assert (again.cache_report.reused["device"], bits([again])) == (64, expected[:1])
    begin = engine.backend.begin
    engine.backend.begin = lambda slot, snapshot: begin(slot, None)
    assert bits(engine.run(FIRST)) != expected[:1], "a wrong snapshot would go unnoticed"


def test_a_prefix_comes_back_from_a_store(start, tmp_path):
    asked = request(SYSTEM[:18], 1)
    writer, reader = (start(store=tmp_path, tiers=TierOptions(prefetch_threshold=16)) for _ in range(2))
    expected = bits(writer.run(asked))
    writer.flush()
    restored = reader.one(asked)
    assert (restored.cache_report.reused["storage"], bits([restored])) == (16, expected)


def test_an_engine_passes_its_self_test_and_matches_transformers(folder, model, caplog):
    caplog.set_level("INFO")
    with Engine(folder, EngineOptions(**POOLS)) as engine:
        (completion,) = engine.generate([request(SYSTEM[:20], 0, score_prompt=True)])
        assert engine.numerics["arithmetic"].startswith("cuda interpreter triton" if INTERPRETED else "cuda sm_")
    assert "the same bits when repeated; resumed from a snapshot; cut and then decoded; batched" in caplog.text
    assert (scores(completion) - oracle(model, SYSTEM[:20])).abs().max() < 0.05


def test_experts_match_transformers_in_a_padded_batch(start, tmp_path):
    model = moe_model(**SHAPE).bfloat16()
    model.save_pretrained(tmp_path)
    completion = start(tmp_path).one(request(SYSTEM[:5], 0, score_prompt=True))
    assert (scores(completion) - oracle(model, SYSTEM[:5])).abs().median() < 0.03


def test_biases_yarn_and_experts_without_a_shared_one_match_transformers(start, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 512.0, "original_max_position_embeddings": 64}
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 64}
    experts = {"num_experts": 2, "num_experts_per_tok": 2}
    model = tiny_model("qwen3_moe", attention_bias=True, rope_parameters=yarn, **sizes, **experts).bfloat16()
    model.save_pretrained(tmp_path)
    completion = start(tmp_path).one(request(SYSTEM[:5], 0, score_prompt=True))
    assert (scores(completion) - oracle(model, SYSTEM[:5])).abs().max() < 0.05


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda step: step.live > step.paged.starts[1], "failed: batched, token 0"),
        (lambda step: step.paged.starts[1] == 1, "failed: cut and then decoded, token 2"),
    ],
    ids=["batch", "decode"],
)
def test_the_self_test_finds_bits_that_move(start, fault, message):
    engine = start(cuda_graphs=False, snapshots=0)
    backend, forward = engine.backend, engine.backend._model.forward
    backend.info = attrs.evolve(backend.info, self_test_tokens=7)
    backend._model.forward = lambda step: forward(step).add_(0.01 * fault(step))
    with pytest.raises(SelfTestError, match=message):
        check_invariance(backend, engine.config.pools)


@pytest.mark.parametrize("kernel", ["rotate", "sample_and_score"])
def test_an_engine_with_a_wrong_kernel_does_not_start(folder, monkeypatch, kernel):
    monkeypatch.setattr(f"samebits_row_kernels.triton.{kernel}", lambda *arguments: None)
    with pytest.raises(SelfTestError, match=f"the kernel {kernel} differs from its float64 reference"):
        Engine(folder, EngineOptions(**POOLS))


def test_flashinfer_declares_what_it_keeps(start, model, monkeypatch, caplog, tmp_path):
    if INTERPRETED:
        monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_double.FLASHINFER)
    else:
        pytest.importorskip("flashinfer")
    caplog.set_level("INFO")
    engine = start(attention="flashinfer", chunk_tokens=512)
    assert "With FlashInfer, answers can change with the batch" in caplog.text
    assert (engine.config.grid.step, engine.backend.info.decode_equals_prefill) == (512, False)
    prompts = SYSTEM[:16], text(2, 19)
    completions = engine.run(*(request(prompt, 2, score_prompt=True) for prompt in prompts))
    for prompt, each in zip(prompts, completions, strict=True):
        got = torch.cat([scores(each), torch.tensor([token.logprob for token in each.tokens])])
        assert (got - oracle(model, [*prompt, *each.token_ids])).abs().max() < 0.05

    engine.backend.info = attrs.evolve(engine.backend.info, self_test_tokens=3)
    check_invariance(engine.backend, engine.config.pools)
    assert caplog.messages[-1].endswith("the same bits when repeated")
    with pytest.raises(ValueError, match="a store needs kernels whose bits do not depend on the batch"):
        start(attention="flashinfer", chunk_tokens=512, store=tmp_path)


def test_flashinfer_is_an_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(ValueError, match="needs the package flashinfer-python"):
        Engine(folder, EngineOptions(attention="flashinfer"))
