"""How far our log-probabilities are from `transformers` in FP32, and what quantisation does to perplexity.

usage: python benchmarks/accuracy.py distance MODEL | perplexity MODEL | gguf FILE

The text is the language reference that ships with Python, in `pydoc_data`.
"""

import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from tokenizers import Tokenizer

from samebits_engine import Engine, EngineOptions, Request, Sampling, fetch_checkpoint

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from oracle import distances

PASSAGE_TOKENS, PASSAGES = 512, 24


def passages(path):
    if path.is_dir():
        tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name).backend_tokenizer
    encoded = (tokenizer.encode(topics[name]).ids for name in sorted(topics))
    return [ids[:PASSAGE_TOKENS] for ids in encoded if len(ids) >= PASSAGE_TOKENS][:PASSAGES]


def distance(folder):
    ours, theirs = distances(folder, passages(folder)[0])
    print(f"RMS distance from transformers in FP32: ours {ours:.4f}, its own bfloat16 {theirs:.4f}")
    print(f"ratio {ours / theirs:.2f} (target: at most 1.5)")


def our_perplexity(path, texts, quantize=None):
    requests = [Request(ids, Sampling(max_tokens=0), score_prompt=True) for ids in texts]
    with Engine(path, EngineOptions(quantize=quantize, prefix_cache=False, kv_tokens=4096)) as engine:
        scores = [token.logprob for completion in engine.generate(requests) for token in completion.prompt_scores]
    return math.exp(-math.fsum(scores) / len(scores))


def perplexity(folder):
    texts = passages(folder)
    plain = our_perplexity(folder, texts)
    print(f"perplexity over {len(texts) * (PASSAGE_TOKENS - 1)} tokens: bfloat16 {plain:.3f}")
    for quantize in ("int8", "fp8", "int4"):
        found = our_perplexity(folder, texts, quantize)
        print(f"{quantize} {found:.3f}, {found / plain - 1:+.2%}")


@torch.no_grad()
def gguf(file):
    """`transformers` dequantises the file, and computes in FP32."""
    texts = passages(file)
    ours = our_perplexity(file, texts)
    model = transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    theirs = math.exp(math.fsum(model(ids, labels=ids).loss for ids in torch.tensor(texts)[:, None]) / len(texts))
    print(f"perplexity: ours {ours:.3f}, transformers {theirs:.3f}, {ours / theirs - 1:+.2%} (target: within 0.5%)")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["distance" | "perplexity" | "gguf" as name, model]:
            {"distance": distance, "perplexity": perplexity, "gguf": gguf}[name](fetch_checkpoint(model))
        case _:
            sys.exit(__doc__)
