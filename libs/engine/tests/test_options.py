"""Values that callers hand in, and the pools that follow from them."""

import math

import numpy as np
import pytest

from fake_backend import FakeEngine
from samebits_engine import Engine, EngineOptions, Request, RequestError, Sampling, TierOptions

MIB = 2**20
SMALL_HYBRID = {"page_bytes": 192 * 1024, "snapshot_bytes": 19 * MIB, "context": 262_144}

FLOATS = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"]


@pytest.mark.parametrize("field", FLOATS)
@pytest.mark.parametrize("value", [math.nan, math.inf, -3, pytest.param(10**5000, id="huge"), "1", None, True])
def test_a_bad_number_is_refused_by_name(field, value):
    with pytest.raises(RequestError, match=f"^{field} must be a number from"):
        Sampling(**{field: value})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": -1}, "max_tokens must be an integer of at least 0, not -1"),
        ({"max_tokens": 1.0}, "max_tokens must be an integer"),
        ({"top_k": 2**31}, "top_k must be an integer from 0 to 2147483647"),
        ({"n": 0}, "n must be an integer from 1 to 1024"),
        ({"seed": "7"}, "seed must be an integer, not '7'"),
        ({"top_logprobs": True}, "top_logprobs must be an integer"),
        ({"repetition_penalty": 0}, "repetition_penalty must be a number from 0.001"),
        ({"logit_bias": {5: math.nan}}, r"logit_bias\[5\] must be a number from -100 to 100"),
        ({"logit_bias": {"5": 1}}, "a key of logit_bias must be an integer"),
        ({"logit_bias": [5]}, "logit_bias must be a Mapping"),
        ({"stop_token_ids": 5}, "stop_token_ids must be a list of integers"),
        ({"ignore_eos": "no"}, "ignore_eos must be a bool"),
    ],
)
def test_bad_sampling(fields, message):
    with pytest.raises(RequestError, match=message):
        Sampling(**fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": []}, "prompt must be at least one token"),
        ({"prompt": "Hello"}, "prompt must be a list of integers, not 'Hello'"),
        ({"prompt": np.array(5)}, "prompt must be a list of integers"),
        ({"prompt": [1, -1]}, r"prompt\[1\] must be an integer from 0"),
        ({"prompt": [1, True]}, r"prompt\[1\] must be an integer"),
        ({"prompt": [[1, 2]]}, r"prompt\[0\] must be an integer"),
        ({"prompt": [2**40]}, r"prompt\[0\] must be an integer"),
        ({"fork": 3}, "fork must be an integer from 0 to 2, not 3"),
        ({"anchors": [3]}, "an anchor must be an integer from 0 to 2"),
        ({"sampling": {}}, "sampling must be a Sampling"),
        ({"cache_salt": None}, "cache_salt must be a str"),
        ({"constraint": "json"}, "constraint must be callable"),
    ],
)
def test_bad_request(fields, message):
    with pytest.raises(RequestError, match=message):
        Request(**{"prompt": [1, 2]} | fields)


def test_numpy_values_become_plain_ones_and_nothing_is_shared_with_the_caller():
    biases = {np.int64(3): np.float32(0.5)}
    made = Request(np.array([1, 2]), Sampling(temperature=np.float32(0.5), logit_bias=biases))
    biases.clear()
    assert repr((made.prompt, made.sampling.temperature, made.sampling.logit_bias)) == "((1, 2), 0.5, {3: 0.5})"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "threads must be an integer of at least 1"),
        ({"max_running": 0}, "max_running must be an integer of at least 1"),
        ({"snapshots": -1}, "snapshots must be an integer of at least 0"),
        ({"kv_tokens": "4k"}, "kv_tokens must be an integer"),
        ({"chunk_tokens": 15}, "chunk_tokens is 15, below the grid of 16"),
        ({"paced_tokens": 15}, "paced_tokens is 15, below the grid of 16"),
        ({"kv_tokens": 15}, "kv_tokens is 15, below the grid of 16"),
        ({"max_model_len": 1}, "max_model_len must be an integer of at least 2"),
        ({"max_model_len": 262_145}, "max_model_len is 262145, above the model's context of 262144"),
        ({"revision": ""}, "revision must name a branch"),
        ({"fork_token": 100}, "fork_token is 100, but the vocabulary has 100"),
        ({"snapshots": 1000}, "19,000 MiB for snapshots, .* but only 1,024 MiB of memory are free"),
        ({"kv_tokens": 2**20}, "the pools need 12,288 MiB for kv_tokens"),
        ({"max_running": 64}, "1,216 MiB for max_running"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        FakeEngine(EngineOptions(**options), **SMALL_HYBRID)


def test_options_are_checked_before_the_free_memory_is_measured(monkeypatch):
    """A GPU measures it by compiling and running steps, which takes long, and which bad options can break."""
    monkeypatch.delattr("fake_backend.FakeBackend.free_bytes")
    with pytest.raises(ValueError, match="speculate needs kernels whose bits are the same"):
        FakeEngine(EngineOptions(speculate="ngram"), decode_equals_prefill=False)


def test_the_grid_is_the_least_common_multiple_of_the_back_ends():
    with pytest.raises(ValueError, match="below the grid of 192"):
        FakeEngine(EngineOptions(chunk_tokens=128), cut_grid=24, snapshot_grid=64)


@pytest.mark.parametrize("setting", [{"device": "cuda"}, {"attention": "flashinfer"}, {"gdn": "chunked"}], ids=str)
def test_what_needs_a_gpu_is_refused_before_anything_is_fetched(tmp_path, monkeypatch, setting):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=r"needs a GPU, but .*torch"):
        Engine(tmp_path / "absent", EngineOptions(**setting))
    assert EngineOptions(quantize="int4", **setting).needs_cuda


@pytest.mark.parametrize(
    ("free", "running", "snapshots", "context"),
    [(1024, 2, 5, 17_136), (8192, 21, 43, 139_472), (10**6, 32, 256, 262_144)],
)
def test_default_pools_follow_free_memory(free, running, snapshots, context, caplog):
    with FakeEngine(free_bytes=free * MIB, **SMALL_HYBRID) as engine:
        pools = engine.backend.pools
        assert (pools.running, engine.stats().snapshots_total, engine.context_limit) == (running, snapshots, context)
        assert pools.pages * 192 * 1024 + (pools.running + pools.snapshots) * 19 * MIB <= 0.4 * free * MIB
    assert not caplog.records


@pytest.mark.parametrize(
    ("options", "free", "warning"),
    [
        ({"snapshots": 0}, 1024, "no room for a snapshot"),
        ({}, 100, "no room for a snapshot"),
        ({"kv_tokens": 16}, 1024, "no prefix can be reused"),
        ({"prefix_cache": False}, 1024, "The prefix cache is off"),
        ({"tiers": TierOptions(host_cache=64 * MIB, prefetch_threshold=16)}, 1024, "There is no store"),
    ],
)
def test_options_that_prevent_reuse_are_warned_about(options, free, warning, caplog):
    FakeEngine(EngineOptions(**options), free_bytes=free * MIB, **SMALL_HYBRID).close()
    assert [(record.levelname, warning in record.getMessage()) for record in caplog.records] == [("WARNING", True)]


def test_a_model_without_recurrent_layers_needs_no_snapshots(caplog):
    FakeEngine(EngineOptions(snapshots=0), snapshot_bytes=0).close()
    assert not caplog.records
