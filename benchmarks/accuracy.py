"""How far our log-probabilities are from `transformers` in FP32, and what int8 does to perplexity.

usage: python benchmarks/accuracy.py distance MODEL | perplexity MODEL

The text is the language reference that ships with Python, in `pydoc_data`.
"""

import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from samebits_engine import Engine, EngineOptions, Request, Sampling, fetch_checkpoint

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from oracle import distances

PASSAGE_TOKENS, PASSAGES = 512, 24


def passages(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    encoded = (tokenizer.encode(topics[name]).ids for name in sorted(topics))
    return [ids[:PASSAGE_TOKENS] for ids in encoded if len(ids) >= PASSAGE_TOKENS][:PASSAGES]


def distance(folder):
    ours, theirs = distances(folder, passages(folder)[0])
    print(f"RMS distance from transformers in FP32: ours {ours:.4f}, its own bfloat16 {theirs:.4f}")
    print(f"ratio {ours / theirs:.2f} (target: at most 1.5)")


def perplexity(folder):
    requests, found = [Request(ids, Sampling(max_tokens=0), score_prompt=True) for ids in passages(folder)], []
    for quantize in (None, "int8"):
        with Engine(folder, EngineOptions(quantize=quantize, prefix_cache=False)) as engine:
            scores = [token.logprob for completion in engine.generate(requests) for token in completion.prompt_scores]
        found.append(math.exp(-math.fsum(scores) / len(scores)))
    print(f"perplexity over {len(scores)} tokens: bfloat16 {found[0]:.3f}, int8 {found[1]:.3f}")
    print(f"change {found[1] / found[0] - 1:+.2%} (target: within 1%)")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["distance" | "perplexity" as name, model]:
            {"distance": distance, "perplexity": perplexity}[name](fetch_checkpoint(model))
        case _:
            sys.exit(__doc__)
