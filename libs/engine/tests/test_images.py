"""Prompts with images on the CPU's kernels, with random weights: against `transformers`, and the same bits always."""

import contextlib
import functools

import attrs
import pytest
import torch

from adapters import adapter_parts, write_adapter
from checkpoints import FAMILIES, hybrid_model
from image_prompts import oracle_scores, picture, showing
from mtp_oracle import PlainMtp, add_mtp
from oracle import small_engine
from samebits_engine import EngineOptions, RequestError, TierOptions
from samebits_engine._layers.shard import Shard
from samebits_engine._layers.sparse_attention import SparseAttentionConfig
from samebits_engine._models.registry import read_config
from samebits_engine._runner.devices import load_runner
from samebits_engine._runner.graph_runner import GraphRunner
from stepping import Stepper, bits, request, text
from thread_ranks import thread_ranks
from tier_rig import MemoryStore
from vision_checkpoints import IMAGE_PAD, vision_model, write_vision_checkpoint

pytestmark = pytest.mark.slow

WITH_TOWERS = [name.removesuffix("_text") for name in FAMILIES if name.endswith("_text")]
POOLS = {"device": "cpu", "threads": 1, "kv_tokens": 2048, "snapshots": 16, "max_running": 4}
WIDE, TALL, ICON = picture(11, 4), picture(3, 9, seed=1), picture(2, 1, seed=2)
SAMPLED = {"temperature": 0.9, "seed": 7, "top_logprobs": 2, "repetition_penalty": 1.2}
REQUESTS = [
    showing(text(1, 21), WIDE, text(2, 60), TALL, ICON, text(3, 130), max_tokens=12, score_prompt=True),
    showing(text(1, 21), picture(11, 4, seed=3), text(2, 5), max_tokens=30, sampling=SAMPLED | {"n": 2}),
    showing(TALL, max_tokens=20),
    request([*text(1, 21), *[IMAGE_PAD] * 20], 12),
]


@pytest.fixture(scope="module", params=[name for name in WITH_TOWERS if name in ("qwen3_5", "qwen4_exp")])
def folder(request, tmp_path_factory):
    return write_vision_checkpoint(tmp_path_factory.mktemp("model"), vision_model(request.param))


@pytest.fixture(scope="module")
def cold(folder):
    with small_engine(folder, **POOLS | {"prefix_cache": False, "max_running": 1, "encoder_cache": 0}) as engine:
        yield functools.cache(lambda: bits(engine.generate(REQUESTS))), lambda *others: bits(engine.generate(others))


@pytest.fixture
def start(folder):
    with contextlib.ExitStack() as stack:

        def stepper(**options):
            options = POOLS | options
            runner = load_runner(folder, EngineOptions(**options), Shard())
            return Stepper(stack.enter_context(contextlib.closing(runner)), **options)

        yield stepper


@pytest.mark.parametrize("family", WITH_TOWERS)
def test_is_as_close_to_fp32_as_the_oracle_in_bfloat16(family, tmp_path):
    """The decoded tokens count too, since their positions follow from the images before them."""
    experts = FAMILIES[f"{family}_text"].get("num_experts")
    write_vision_checkpoint(tmp_path, vision_model(family, **{"num_experts_per_tok": experts} if experts else {}))
    asked = attrs.evolve(REQUESTS[0], sampling=attrs.evolve(REQUESTS[0].sampling, max_tokens=100, temperature=1))
    asked = attrs.evolve(asked, sampling=attrs.evolve(asked.sampling, allowed_token_ids=range(256)))
    with small_engine(tmp_path) as engine:
        (completion,) = engine.generate([asked])
    ours = torch.tensor([token.logprob for token in completion.prompt_scores + completion.tokens])
    exact, rough = (
        oracle_scores(tmp_path, asked, completion.token_ids, each) for each in (torch.float32, torch.bfloat16)
    )
    for part in (slice(None, -100), slice(-100, None)):
        distance, bound = ((each - exact)[part].square().mean().sqrt().item() for each in (ours, rough))
        assert 0 < distance <= 1.5 * bound < 0.1


@pytest.mark.parametrize(("chunk_tokens", "threads"), [(16, 1), (33, 2), (512, 2)])
def test_any_batch_cut_and_thread_count(start, cold, chunk_tokens, threads):
    engine = start(chunk_tokens=chunk_tokens, threads=threads)
    assert bits(engine.run(*REQUESTS)) == cold[0]()
    assert engine.stats.encoded_images == 4
    again = engine.run(*REQUESTS)
    assert min(each.cache_report.cached_tokens for each in again) >= 16
    assert (bits(again), engine.stats.encoded_images) == (cold[0](), 4)


def test_preemption_and_drafts(start, cold):
    looping = {"logit_bias": {20: 30, 21: 30}, "top_logprobs": 1}
    requests = [showing(text(n, 10), WIDE, [20, 21] * 4, max_tokens=60, sampling=looping) for n in range(3)]
    engine = start(kv_tokens=256, speculate="ngram")
    assert bits(engine.run(*requests)) == cold[1](*requests)
    assert min(engine.stats.preemptions, engine.stats.draft_tokens_accepted) > 0


def test_ranks_give_the_same_answers_and_stored_bytes_and_resume_within_an_image(folder, cold, tmp_path, monkeypatch):
    stores, tiers = [MemoryStore(), MemoryStore()], TierOptions(prefetch_threshold=0, prefetch_timeout=60)
    is_sparse = read_config(folder).find(SparseAttentionConfig)
    layout = {"pipeline_parallel": 2, "tensor_parallel" if is_sparse else "decode_context_parallel": 2}
    with thread_ranks(tmp_path, monkeypatch, POOLS | {"tiers": tiers}) as start:
        for store, options in zip(stores, ({}, layout), strict=True):
            with start(folder, store=store, **options) as engine:
                completions = [completion for each in REQUESTS for completion in engine.generate([each])]
                assert bits(completions) == cold[0]()
        assert stores[0].values == stores[1].values
        with start(folder, store=stores[1]) as engine:
            (restored,) = engine.generate([REQUESTS[2]])
    assert (restored.cache_report.reused["storage"], restored.cache_report.encoded_images) == (16, 0)
    assert (bits([restored]), restored.fingerprint) == (cold[0]()[3:4], completions[3].fingerprint)


def test_text_is_the_same_without_the_tower_and_images_are_refused(folder, cold):
    stores, completions = [MemoryStore(), MemoryStore()], []
    for store, only_text in zip(stores, (False, True), strict=True):
        with small_engine(folder, **POOLS, store=store, language_model_only=only_text) as engine:
            completions += engine.generate(REQUESTS[3:])
            assert (engine.vision is None) == (engine._backend.weights.tower is None) == only_text
            if only_text:
                with pytest.raises(RequestError, match="language_model_only"):
                    engine.generate(REQUESTS[:1])
    assert bits(completions) == cold[0]()[4:] * 2
    assert completions[0].fingerprint == completions[1].fingerprint
    assert stores[0].values == stores[1].values != {}


def test_mtp_drafts_at_the_positions_that_follow_an_image(tmp_path, monkeypatch):
    add_mtp(write_vision_checkpoint(tmp_path), PlainMtp(hybrid_model()))
    asked, load, deltas = showing(text(1, 9), WIDE, max_tokens=12), GraphRunner.load, set()
    with small_engine(tmp_path, **POOLS) as plain, small_engine(tmp_path, **POOLS, speculate="mtp") as drafting:
        expected = bits(plain.generate([asked]))
        monkeypatch.setattr(GraphRunner, "load", lambda self, own: deltas.add(own[0].rope_delta) or load(self, own))
        assert bits(drafting.generate([asked])) == expected
        assert drafting.stats().draft_tokens > 0
    assert deltas == {11 - 11 * 4}


def test_an_adapter_takes_images_unless_it_has_changed_the_tower(tmp_path):
    """Both have the same matrices for text, and so the same digest."""
    tensors, config = adapter_parts(write_adapter(tmp_path / "adapter", vision_model()))
    unused = {name: 0 * tensor for name, tensor in tensors.items() if "visual" in name and "lora_B" in name}
    with small_engine(write_vision_checkpoint(tmp_path / "model"), **POOLS) as engine:
        engine.load_adapter("text", tensors | unused, config=config)
        engine.load_adapter("both", tensors, config=config)
        base, adapted = engine.generate([REQUESTS[2], attrs.evolve(REQUESTS[2], adapter="text")])
        assert (bits([base]) != bits([adapted]), engine.stats().encoded_images) == (True, 1)
        engine.generate([attrs.evolve(REQUESTS[3], adapter="both")])
        with pytest.raises(RequestError, match="it also changes the vision tower"):
            engine.generate([attrs.evolve(REQUESTS[2], adapter="both")])


@pytest.mark.parametrize("stages", [1, 2])
def test_an_update_from_files_or_tensors_changes_the_tower(tmp_path, monkeypatch, stages):
    model, asked = vision_model(seed=1), REQUESTS[2:3]
    first, second = write_vision_checkpoint(tmp_path / "first"), write_vision_checkpoint(tmp_path / "second", model)
    with thread_ranks(tmp_path, monkeypatch, POOLS) as start:
        with start(second) as fresh:
            expected = fresh.generate(asked)
        with start(first, pipeline_parallel=stages) as engine:
            before = engine.generate(asked)
            engine.update_weights(model.state_dict())
            from_tensors = engine.generate(asked)
            engine.update_weights(second)
            from_files = engine.generate(asked)
            assert engine.fingerprint_for() == engine.fingerprint != engine.fingerprint_for(images=True)
            assert from_files[0].fingerprint == engine.fingerprint_for(images=True)
    assert bits(before) != bits(expected) == bits(from_tensors) == bits(from_files)
    assert from_files[0].fingerprint == expected[0].fingerprint


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({}, (2, 256)), ({"image_max_tokens": 1}, (1, 1)), ({"image_min_tokens": 300}, (300, 300))],
)
def test_limits_on_tokens_replace_the_checkpoints(tmp_path, options, tokens):
    with small_engine(write_vision_checkpoint(tmp_path), **POOLS, **options) as engine:
        assert (engine.vision.min_pixels // 32**2, engine.vision.max_pixels // 32**2) == tokens
