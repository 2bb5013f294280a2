"""Engines for a tiny Qwen4 with random weights and an MTP module, and what its sparse attention must survive."""

import contextlib
import json

import torch

from checkpoints import FAMILIES
from random_weights import RandomWeights
from samebits_engine import TierOptions
from samebits_engine._layers.shard import Shard
from stepping import Stepper, bits, request, text
from tier_rig import MemoryStore

DRAFTS = {"speculate": "mtp", "draft_tokens": 3, "adaptive_drafts": False}
_FEW_TOKENS = {"logit_bias": {20: 30, 21: 30}}  # So that a random module's drafts are often right.


@contextlib.contextmanager
def engines(folder, make_backend, sizes, pools):
    """Gives a function that starts an engine whose pools hold NaN. `make_backend` takes options, shard and weights."""
    (folder / "config.json").write_text(json.dumps(FAMILIES["qwen4_text"] | {"model_type": "qwen4_text"} | sizes))

    def start(**options):
        options = pools | {"tiers": TierOptions(prefetch_threshold=16, prefetch_timeout=60)} | options
        backend = make_backend(options, Shard(mtp="speculate" in options), RandomWeights())
        engine = Stepper(stack.enter_context(contextlib.closing(backend)), **options)
        stack.callback(engine.scheduler.close)
        for pool in (*backend.memory.kv, backend.memory.states.pool):
            pool.fill_(torch.nan)
        return engine

    with contextlib.ExitStack() as stack:
        yield start


def check_drafts_and_a_store(start, monkeypatch, prompt_tokens, new_tokens):
    """A draft changes no answer, so the drafts' own log-probabilities are compared too.

    The module's pools begin at position 1. So at the end of a page, where a snapshot is, its open pool holds 3 tokens.
    """
    drawn, store = [], MemoryStore()
    asked, reused = request(text(1, prompt_tokens), new_tokens, sampling=_FEW_TOKENS), (prompt_tokens - 1) // 16 * 16
    expected = bits(start(prefix_cache=False).run(asked))
    writer, reader = (start(store=store, **DRAFTS) for _ in range(2))

    def run(engine):
        sampler = engine.backend._sampler
        launch = sampler.launch
        monkeypatch.setattr(sampler, "launch", lambda *step: drawn.append(list(launch(*step))) or drawn[-1])
        completion, tokens = engine.one(asked), [each.sampled for step in drawn for each in step if each.sampled]
        assert bits([completion]) == expected
        drawn.clear()
        return completion.cache_report.reused, tokens

    _, cold = run(writer)
    assert 0 < writer.stats.draft_tokens_accepted < writer.stats.draft_tokens
    writer.flush()
    report, warm = run(reader)
    assert (report["storage"], warm) == (reused, cold)
    return asked, store
