"""More layouts and kinds of model, with random weights. To start quickly, the ranks are threads that talk over gloo."""

import contextlib
import functools
import threading

import pytest

from checkpoints import hybrid_model, llama_model, moe_model, next_model, tiny_model, write_checkpoint
from quantized_models import QUANTIZED_MODELS
from samebits_engine import Engine, EngineOptions, Sampling, TierOptions
from samebits_engine._backend import SamplingInput, ScheduledChunk
from samebits_engine._distributed.micro_batches import split_batch
from samebits_engine._distributed.sharding import shard_of
from samebits_engine._layers.attention import Attention
from samebits_engine._layers.decoder_layer import DecoderLayer
from samebits_engine._layers.gated_delta_net import GatedDeltaNet
from samebits_engine._layers.linear import Linear
from samebits_engine._layers.mlp import Mlp
from samebits_engine._layers.moe import Moe, _ExpertLinear
from samebits_engine._models.registry import read_config
from samebits_engine._runner.cpu.runner import CpuRunner
from samebits_row_kernels import ExpertWeights, Weight
from stepping import bits, request, text
from thread_ranks import thread_ranks
from tier_rig import MemoryStore

pytestmark = pytest.mark.slow

POOLS = {"device": "cpu", "threads": 1, "kv_tokens": 2048, "snapshots": 8, "max_running": 4}
PENALISED = {"temperature": 0.5, "repetition_penalty": 1.1, "logit_bias": {20: 30, 21: 30, 22: 30}, "top_logprobs": 2}
REQUESTS = [request(text(1, 290), 12, score_prompt=True, anchors=[100]), request(text(2, 9), 24, sampling=PENALISED)]


@pytest.fixture
def start(tmp_path, monkeypatch):
    with thread_ranks(tmp_path, monkeypatch, POOLS) as make:
        yield make


@pytest.mark.parametrize(
    ("make", "stages", "tp_size", "options"),
    [
        (hybrid_model, 4, 1, {}),  # Stages with no KV, and stages with no state.
        (hybrid_model, 3, 1, {"quantize": "int8"}),
        (next_model, 2, 2, {}),
        (moe_model, 1, 2, {"quantize": "int8"}),
        (functools.partial(llama_model, num_attention_heads=4, head_dim=16), 1, 4, {}),  # Two ranks to a KV head.
        (functools.partial(tiny_model, "qwen2"), 2, 2, {}),
        (functools.partial(tiny_model, "qwen3_moe", attention_bias=True), 1, 2, {}),
        (functools.partial(hybrid_model, tie_word_embeddings=True), 2, 1, {}),
        (functools.partial(hybrid_model, vocab_size=301), 1, 2, {}),
        (functools.partial(tiny_model, "olmo_hybrid", rope_parameters={}), 2, 2, {"quantize": "int4"}),
        (hybrid_model, 1, 1, {"decode_context_parallel": 3}),  # The weights cannot be sharded in three.
        (next_model, 2, 1, {"decode_context_parallel": 2, "quantize": "int8"}),  # A stage without KV.
        (moe_model, 1, 2, {"decode_context_parallel": 2}),
        (
            functools.partial(llama_model, num_attention_heads=4, head_dim=16, attention_bias=True),
            1,
            2,
            {"decode_context_parallel": 2},
        ),
        (functools.partial(tiny_model, "olmo_hybrid", rope_parameters={}), 1, 1, {"decode_context_parallel": 4}),
    ],
)
def test_the_same_answers_and_stored_bytes_as_one_rank(start, tmp_path, make, stages, tp_size, options):
    check_layout(start, write_checkpoint(tmp_path / "model", make()), stages, tp_size, options)


@pytest.mark.parametrize("name", QUANTIZED_MODELS)
def test_a_quantised_model_has_the_answers_and_stored_bytes_of_one_rank(start, tmp_path, name):
    write, quantize = QUANTIZED_MODELS[name]
    check_layout(start, write(tmp_path), 2, 2, {"quantize": quantize})


def check_layout(start, folder, stages, tp_size, options):
    stores = [MemoryStore(), MemoryStore()]
    again = request([*REQUESTS[0].prompt, 7], 4)
    with start(folder, store=stores[0], **options | {"decode_context_parallel": 1}) as alone:
        expected = bits(alone.generate(REQUESTS) + alone.generate([again]))
    layout = {"pipeline_parallel": stages, "tensor_parallel": tp_size, "tiers": TierOptions(prefetch_timeout=60)}
    with start(folder, store=stores[1], speculate="ngram", **layout, **options) as engine:
        completions = engine.generate(REQUESTS)
        engine.flush_cache()
        completions += engine.generate([again])
        assert completions[-1].cache_report.reused["storage"] == 288
        assert 0 < engine.stats().draft_tokens_accepted < engine.stats().draft_tokens
    assert bits(completions) == expected
    assert stores[1].values == stores[0].values


@pytest.mark.parametrize("work", ["one long prompt", "two decodes"])
def test_stages_overlap(start, tmp_path, monkeypatch, work):
    """The last stage does not go on with a batch until the first has computed the next one."""
    compute, computed, overlapped = CpuRunner.hidden_states, threading.Semaphore(0), []

    def watched(backend, chunks):
        hidden = compute(backend, chunks)
        if work == "one long prompt" or chunks[0].decode:
            if backend.shard.is_first_stage:
                computed.release()
            elif not overlapped:
                overlapped.append(computed.acquire(timeout=20) and computed.acquire(timeout=20))
        return hidden

    requests = [request(text(1, 256), 1)] if work == "one long prompt" else [request(text(n, 5), 3) for n in range(2)]
    with start(write_checkpoint(tmp_path / "model", hybrid_model()), pipeline_parallel=2) as engine:
        monkeypatch.setattr(CpuRunner, "hidden_states", watched)
        engine.generate(requests)
    assert overlapped == [True]


def test_a_step_that_raises_on_one_rank_stops_all(start, tmp_path, monkeypatch):
    compute = CpuRunner.hidden_states
    with start(write_checkpoint(tmp_path / "model", hybrid_model()), tensor_parallel=2) as engine:
        monkeypatch.setattr(
            CpuRunner,
            "hidden_states",
            lambda self, chunks: 1 / 0 if self.shard.tp_rank else compute(self, chunks),
        )
        (completion,) = engine.generate(REQUESTS[:1])
    assert "rank 1 failed: ZeroDivisionError" in completion.error


def test_ranks_with_different_weights_are_refused(start, tmp_path):
    ours, theirs = (write_checkpoint(tmp_path / str(seed), hybrid_model(seed)) for seed in range(2))
    with pytest.raises(ValueError, match=r"the ranks differ in their weights: \w+ on rank 0, and \w+ on rank 1"):
        start(ours, others=theirs, pipeline_parallel=2)


def values_in(thing):
    if isinstance(thing, Weight | ExpertWeights):
        return thing.outputs * thing.inputs * getattr(thing, "experts", 1)
    if isinstance(thing, list):
        return sum(map(values_in, thing))
    if isinstance(thing, Linear):
        return values_in(thing.weights)
    return (
        values_in(list(vars(thing).values()))
        if isinstance(thing, DecoderLayer | Attention | GatedDeltaNet | Mlp | Moe | _ExpertLinear)
        else 0
    )


@pytest.mark.parametrize("layout", ["pipeline_parallel", "tensor_parallel"])
def test_each_of_two_ranks_holds_half_of_the_layers_weights(tmp_path, layout):
    """But for the routers, which every rank has whole: 4 layers of 13 rows."""

    def held(rank, **options):
        shard = shard_of(rank, EngineOptions(**options), read_config(tmp_path))
        with contextlib.closing(CpuRunner(tmp_path, 1, None, shard)) as backend:
            return values_in(list(backend._model._layers.values()))

    write_checkpoint(tmp_path, moe_model())
    whole, copies = held(0), 4 * 13 * 96 if layout == "tensor_parallel" else 0
    assert whole == 854_400  # A gated pair of matrices counts once.
    assert [2 * held(rank, **{layout: 2}) for rank in range(2)] == [whole + copies] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel": 5}, "pipeline_parallel is 5, but the model has only 4 layers"),
        ({"tensor_parallel": 3}, "does not divide the model's num_attention_heads of 4"),
        ({"tensor_parallel": 4}, "does not divide the model's linear_num_key_heads of 2"),
        ({"tensor_parallel": 0}, "tensor_parallel must be an integer from 1 to 256"),
        ({"tensor_parallel": 2, "attention": "flashinfer"}, "ranks need kernels whose bits"),
        ({"tensor_parallel": 2, "torchrun": True}, "environment variable RANK expected"),
    ],
)
def test_layouts_that_cannot_work_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        Engine(write_checkpoint(tmp_path, hybrid_model()), EngineOptions(**options))


def test_a_batch_is_cut_in_its_prefills_alone():
    sample = SamplingInput(sampling=Sampling(), seed=0, choice=0, prompt=[1], output=[])
    verifying = ScheduledChunk(
        slot=0, start=9, tokens=[1] * 6, pages=[], sample=sample, verify=[sample] * 5, decode=True
    )
    prefill = ScheduledChunk(
        slot=1, start=16, tokens=range(10), pages=[], snapshots=[(20, 7), (21, 8)], sample=sample, next_drafts=3
    )
    found = [
        [
            (number, chunk.start, len(chunk.tokens), list(chunk.snapshots), chunk.next_drafts)
            for number, chunk in batch.items()
        ]
        for batch in split_batch([verifying, prefill], 4)
    ]
    assert found == [[(0, 9, 6, [], 0)], [(1, 16, 4, [(20, 7)], 0)], [(1, 20, 4, [(21, 8)], 0)], [(1, 24, 2, [], 3)]]
