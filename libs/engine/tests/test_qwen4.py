"""What is particular to Qwen4, on tiny random checkpoints. The suites for all families cover the rest."""

import contextlib
import json
import shutil

import attrs
import numpy as np
import pytest
import torch
import transformers
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

from adapters import adapter_parts, peft_model, write_adapter
from checkpoints import END_OF_TEXT, FAMILIES, tiny_model, write_checkpoint
from gguf_files import convert
from mtp_oracle import add_mtp
from oracle import distances, engine_scores, oracle_scores, small_engine
from quantized_checkpoints import write_quantized
from qwen4_mtp import StreamsMtp, draft_logprobs
from samebits_engine import CheckpointError, TierOptions
from samebits_engine._checkpoint.hf_config import HfConfig
from samebits_engine._layers.ngram_hash import NgramHash
from samebits_engine._layers.shard import Shard
from samebits_engine._models.registry import read_config
from samebits_engine._runner.cpu.runner import CpuRunner
from samebits_engine._runner.sampler import Sampler
from stepping import Stepper, bits, request, text
from thread_ranks import thread_ranks
from tier_rig import MemoryStore
from updating import edit_tensors

pytestmark = pytest.mark.slow

POOLS = {"kv_tokens": 2048, "snapshots": 16, "max_running": 4}
MTP = {"speculate": "mtp", "adaptive_drafts": False}
WITH_ENDS = [
    END_OF_TEXT if place % 7 in (0, 3, 4) and place < 30 else token for place, token in enumerate(text(1, 120))
]
# Few tokens are likely, so that drafts are often right. The end token among them cuts n-grams short.
REPEATING = {"temperature": 1.0, "top_logprobs": 2, "logit_bias": {20: 30, 21: 30, END_OF_TEXT: 30}}
REQUESTS = [request(text(1, 61), 40, sampling=REPEATING), request([5], 50, sampling=REPEATING)]


@pytest.fixture(scope="module")
def model():
    """Every expert is chosen, since rounding could otherwise tip the choice."""
    return tiny_model("qwen4_exp_text", num_experts=3).bfloat16().float()


@pytest.fixture(scope="module")
def mtp(model):
    return StreamsMtp(model)


@pytest.fixture(scope="module")
def folder(model, mtp, tmp_path_factory):
    path = add_mtp(write_checkpoint(tmp_path_factory.mktemp("model"), model), mtp)
    model.float()
    return path


@pytest.fixture
def start(folder):
    def make(path=folder, asynchronous=False, **options):
        runner = stack.enter_context(
            contextlib.closing(CpuRunner(path, 1, None, Shard(mtp=options.get("speculate") == "mtp")))
        )
        runner.info, runner.skips_unread_rows = attrs.evolve(runner.info, asynchronous=asynchronous), not asynchronous
        return Stepper(runner, **POOLS | options)

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture(scope="module")
def cold(folder):
    """The answers to `REQUESTS`, and the next turn of the first with its answer."""
    with small_engine(folder, threads=1, prefix_cache=False, max_running=1) as engine:
        completions = engine.generate(REQUESTS)
        next_turn = request([*REQUESTS[0].prompt, *completions[0].token_ids, 7])
        return bits(completions), next_turn, bits(engine.generate([next_turn]))


def configured(folder, model_type, **changes):
    (folder / "config.json").write_text(json.dumps(FAMILIES[model_type] | {"model_type": model_type} | changes))
    return read_config(folder)


@pytest.mark.parametrize(("index", "settings"), [(0, {}), (1, {"ngram_size": 4, "seed": 5, "eos_token_id": [9, 8]})])
def test_the_hash_picks_the_oracles_rows_at_the_published_size(index, settings, tmp_path, monkeypatch):
    config = transformers.Qwen4ExpTextConfig(**{"eos_token_id": 9} | settings)
    numbers = torch.nn.Unflatten(2, (-1, 1))  # In place of the table, it gives the rows' numbers.
    numbers.weight = torch.empty(0)
    monkeypatch.setattr(torch.nn, "Embedding", lambda rows, width: numbers)
    theirs = Qwen4ExpTextNGramEmbedding(config, 48, 0, index)
    ours = NgramHash.read(HfConfig(tmp_path, {"vocab_size": config.vocab_size, "eos_token_id": 9} | settings), index)
    tokens = [248319, 0, 8, 77, 9, 5, 6, 9, 9, 248000, 1, 2, 3]
    ngrams = np.lib.stride_tricks.sliding_window_view([-1] * (ours.length - 1) + tokens, ours.length)[:, ::-1]
    assert ours.rows(ngrams).tolist() == theirs(torch.tensor([tokens]), None)[0].tolist()


def test_two_tables_end_tokens_and_the_other_settings_mean_what_they_do_in_transformers(tmp_path):
    """No token is left out here, so the bound is not widened by choices that rounding tips."""
    model = tiny_model(
        "qwen4_moe_text",
        num_hidden_layers=3,
        layer_types=["linear_attention", "qwen_sparse_attention", "linear_attention"],
        ple_layer_ids=[3, 1],
        ngram_size=3,
        num_experts=3,
        indexer_budget=128,
        output_gate_type=None,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "default", "mrope_section": [6, 5, 5]},
    )
    ours, theirs = distances(write_checkpoint(tmp_path, model), WITH_ENDS, threads=1)
    assert 0 < ours <= theirs < 0.02


def test_every_spelling_of_a_config_is_the_same_model(tmp_path):
    expected = configured(tmp_path, "qwen4_exp_text")
    for kind in ("indexed_attention", "qwen_sparse_attention"):
        assert configured(tmp_path, "qwen4_exp_text", layer_types=["linear_attention", kind]) == expected
    assert configured(tmp_path, "qwen4_exp_text", layer_types=None, full_attention_interval=2) == expected
    for model_type in ("qwen4_moe", "qwen4_exp"):
        (tmp_path / "config.json").write_text(
            json.dumps({"model_type": model_type, "text_config": FAMILIES["qwen4_exp_text"]})
        )
        assert read_config(tmp_path) == expected


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("qwen4_text", {"ple_layer_ids": [1]}, r"ple_layer_ids is \[1\], but only \[\]"),
        ("qwen4_text", {"hc_count": 1}, "hc_count must be at least 2"),
        ("qwen4_exp_text", {"indexer_n_heads": None}, "indexer_n_heads is missing"),
        ("qwen4_exp_text", {"ple_layer_ids": [0]}, "counts from 1"),
        ("qwen4_exp_text", {"ple_layer_ids": [2]}, "only linear_attention layers, which 2 is not"),
        ("qwen4_exp_text", {"heads_per_ngram": 3}, r"ple_embed_dim \(64\) is no multiple of the 6 n-gram heads"),
        ("qwen4_exp_text", {"eos_token_id": []}, "needs a token of the vocabulary as its eos_token_id"),
        ("qwen4_exp_text", {"ngram_hash": [[1, 1], [2]]}, "ngram_hash must be"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(tmp_path, model_type, changes, message):
    with pytest.raises(CheckpointError, match=message):
        configured(tmp_path, model_type, **changes)


def test_the_mtp_module_matches_a_plain_reference(start, model, mtp, folder, tmp_path, monkeypatch):
    """Short prompts show a key too many or too few, and the long ones a pool in the wrong place."""
    sampled, launch, errors = [], Sampler.launch, []

    def watch(self, chunks, hidden):
        outputs = list(launch(self, chunks, hidden))
        sampled.extend(output.sampled for output in outputs if output.sampled)
        return outputs

    monkeypatch.setattr(Sampler, "launch", watch)
    engine = start(chunk_tokens=32, **MTP)
    for length in (1, 2, 5, 35, 70, 121):
        sampled.clear()
        first = engine.one(request(prompt := text(length, length), 5)).token_ids[0]
        expected = draft_logprobs(model, mtp, [*prompt, first], [token.id for token in sampled[1:4]])
        for token, logprobs in zip(sampled[1:4], expected, strict=True):
            errors += [token.logprob - logprobs[token.id], token.logprob - logprobs.max()]
    assert len(errors) == 36
    assert torch.tensor(errors).abs().max() < 0.02

    drafted, converted = list(sampled), start(convert(folder, tmp_path / "model.gguf"), **MTP)
    sampled.clear()
    converted.one(request(prompt, 5))
    assert max(abs(a.logprob - b.logprob) for a, b in zip(sampled, drafted, strict=True)) < 0.01


@pytest.mark.parametrize(
    "options", [{"speculate": "ngram"}, MTP, MTP | {"asynchronous": True}, {"asynchronous": True}], ids=str
)
def test_drafts_and_tokens_that_are_still_on_the_device_change_no_bit_of_an_answer_or_a_snapshot(start, cold, options):
    expected, next_turn, next_answer = cold
    engine = start(chunk_tokens=20, **options)
    assert bits(engine.run(*REQUESTS)) == expected
    assert engine.config.async_scheduling == ("asynchronous" in options)
    assert (0 < engine.stats.draft_tokens_accepted < engine.stats.draft_tokens) == ("speculate" in options)
    resumed = engine.one(next_turn)
    assert (resumed.cache_report.cached_tokens, bits([resumed])) == (96, next_answer)


def test_stages_and_ranks_draft_store_and_resume_as_one_rank_does(start, folder, cold, tmp_path, monkeypatch):
    expected, next_turn, next_answer = cold
    alone = start(**MTP)
    alone.run(*REQUESTS)
    options = {"store": MemoryStore(), "tiers": TierOptions(prefetch_threshold=16, prefetch_timeout=60), "threads": 1}
    with thread_ranks(tmp_path, monkeypatch, POOLS | options) as make:
        with make(folder, pipeline_parallel=2, tensor_parallel=2, **MTP) as engine:
            assert bits(engine.generate(REQUESTS)) == expected
            assert engine.stats().draft_tokens_accepted == alone.stats.draft_tokens_accepted
        with make(folder, **MTP) as engine:
            (resumed,) = engine.generate([next_turn])
    assert (resumed.cache_report.reused["storage"], bits([resumed])) == (96, next_answer)


def test_an_adapter_of_the_indexer_has_pefts_effect(model, folder, tmp_path):
    settings, tokens = {"target_modules": ["index_qk_proj"]}, torch.tensor(WITH_ENDS)
    tensors, config = adapter_parts(write_adapter(tmp_path, model, **settings))
    with small_engine(folder, threads=1) as engine:
        engine.load_adapter("indexer", tensors, config=config)
        (completion,) = engine.generate([request(WITH_ENDS, 0, score_prompt=True, adapter="indexer")])
    with torch.no_grad():
        logprobs = peft_model(model, **settings)(tokens[None]).logits[0, :-1].log_softmax(-1)
    expected, base = logprobs.gather(1, tokens[1:, None])[:, 0], oracle_scores(folder, WITH_ENDS, torch.float32)
    ours = torch.tensor([token.logprob for token in completion.prompt_scores])
    assert (ours - expected).abs().sum() < 0.3 * (base - expected).abs().sum()


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantising_on_load_stays_close(folder, quantize):
    moved = (
        engine_scores(folder, WITH_ENDS, threads=1, quantize=quantize) - engine_scores(folder, WITH_ENDS, threads=1)
    ).abs()
    assert 0 < moved.median() < {"int8": 0.02, "int4": 0.1}[quantize]


def test_an_fp8_checkpoint_with_an_fp8_table_has_the_bits_of_its_values(folder, tmp_path):
    values = write_quantized(folder, tmp_path / "fp8", "fp8 by tensor", r"(_proj|mix_weight_\w+)\.weight$")

    def quantize_table(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = (tensors[name].float() / 0.003).to(torch.float8_e4m3fn)
            tensors[name.split("shard_")[0] + "weight_scale"] = scale = torch.tensor(0.003)
            values[name] = tensors[name].float() * scale

    edit_tensors(tmp_path / "fp8", quantize_table)
    edit_tensors(shutil.copytree(folder, tmp_path / "floats"), lambda tensors: tensors.update(values))
    assert engine_scores(tmp_path / "fp8", WITH_ENDS, threads=1).equal(
        engine_scores(tmp_path / "floats", WITH_ENDS, threads=1)
    )
