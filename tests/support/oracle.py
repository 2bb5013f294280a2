"""Log-probabilities of a prompt from the engine, and from `transformers` as the oracle."""

import torch
import transformers

from samebits_engine import Engine, EngineOptions, Request, Sampling


def small_engine(folder, **options):
    return Engine(folder, EngineOptions(**{"kv_tokens": 4096, "max_running": 2, "snapshots": 4} | options))


def engine_scores(folder, tokens, **options):
    with small_engine(folder, **options) as engine:
        (completion,) = engine.generate([Request(tokens, Sampling(max_tokens=0), score_prompt=True)])
    return torch.tensor([token.logprob for token in completion.prompt_scores])


@torch.no_grad()
def oracle_scores(folder, tokens, dtype):
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), torch.tensor(tokens)
    return model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def distances(folder, tokens, **options):
    """The root-mean-square distances from the oracle in FP32: the engine's, and the oracle's own in bfloat16."""
    exact = oracle_scores(folder, tokens, torch.float32)
    both = engine_scores(folder, tokens, **options), oracle_scores(folder, tokens, torch.bfloat16)
    return [(scores - exact).square().mean().sqrt().item() for scores in both]
