"""Qwen4's steps at a short and a long context on the CPU, beside the same model with dense attention. Needs 6 GB.

The shape is that of transformers' default `Qwen4TextConfig`, with random weights. It has a fifth of the layers and a
fifth of the vocabulary, so every part keeps its share of a step. `--experts` takes `Qwen4MoeTextConfig` instead, with
32 of its 512 experts, of which a token still reads 10, and no n-gram table.

Steps go through the model runner, sampling included, in turns. The context is not prefilled, which would take minutes:
its pages are shuffled and hold random keys. So a row's pools lie all over the context, which is the slowest case.

A decode step at the long context should take at most 1.3 times one at the short. Exits with 1 if not.
"""

import argparse
import contextlib
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from published_shapes import SHAPES
from random_weights import RandomWeights
from samebits_engine import Sampling
from samebits_engine._backend import PoolSizes, SamplingInput, ScheduledChunk
from samebits_engine._layers.sparse_attention import SparseAttentionConfig
from samebits_engine._runner.cpu.runner import CpuRunner
from samebits_row_kernels import PAGE_TOKENS

SHORT, LONG = CONTEXTS = 4096, 32768
SHARE = 5
DECODES, PREFILLS, PREFILL_TOKENS = 40, 3, 256
PAGES = LONG // PAGE_TOKENS + 4
TARGET = 1.3


def start(config: dict, threads: int | None, quantize: str | None) -> CpuRunner:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        runner = CpuRunner(Path(folder), threads, quantize, weights=RandomWeights())
    runner.allocate(
        PoolSizes(pages=len(CONTEXTS) * PAGES, running=len(CONTEXTS), snapshots=0, step_tokens=PREFILL_TOKENS)
    )
    for pool in runner.memory.kv:
        pool.normal_()
    return runner


def step_seconds(runner: CpuRunner, slot: int, first: int, count: int, pages: list[int]) -> float:
    tokens = random.choices(range(runner.info.vocabulary), k=count)
    sample = SamplingInput(sampling=Sampling(temperature=0), seed=0, choice=0, prompt=[0], output=[])
    chunk = ScheduledChunk(slot=slot, start=first, tokens=tokens, pages=pages, sample=sample, decode=count == 1)
    began = time.perf_counter()
    (output,) = runner.forward([chunk])
    assert output.sampled is not None, output.error
    return time.perf_counter() - began


def measure(runners: dict[str, CpuRunner]) -> tuple[dict, dict]:
    """The median seconds of a prefill chunk that ends at each context, and of the decode steps that follow it."""
    order = random.sample(range(len(CONTEXTS) * PAGES), len(CONTEXTS) * PAGES)
    steps = [(-PREFILL_TOKENS, PREFILL_TOKENS)] * PREFILLS + [(step, 1) for step in range(DECODES)]
    times = {(name, context): [] for name in runners for context in CONTEXTS}
    for offset, count in steps:
        for (name, context), seconds in times.items():
            slot = CONTEXTS.index(context)
            pages = order[slot * PAGES : (slot + 1) * PAGES]
            seconds.append(step_seconds(runners[name], slot, context + offset, count, pages))
    prefill = {key: statistics.median(seconds[:PREFILLS]) for key, seconds in times.items()}
    return prefill, {key: statistics.median(seconds[PREFILLS:]) for key, seconds in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = SHAPES["Qwen4-MoE"] | {"num_experts": 32, "ple_layer_ids": []} if given.experts else SHAPES["Qwen4"]
    config = config | {name: config[name] // SHARE for name in ("num_hidden_layers", "vocab_size")}
    with contextlib.ExitStack() as stack:
        runners = {"sparse": stack.enter_context(contextlib.closing(start(config, given.threads, given.quantize)))}
        with mock.patch.object(SparseAttentionConfig, "read", lambda hf, attention, **_: attention):
            runners["dense"] = stack.enter_context(contextlib.closing(start(config, given.threads, given.quantize)))
        prefill, decode = measure(runners)

    print(f"{config['model_type']}, {config['num_hidden_layers']} layers, {given.quantize or 'bfloat16'}")
    print(f"| Attention | Decode at {SHORT:,} | At {LONG:,} | Ratio | Prefill at {SHORT:,} | At {LONG:,} |")
    print("| --- " * 6 + "|")
    for name in runners:
        steps = " | ".join(f"{1000 * decode[name, context]:.1f} ms" for context in CONTEXTS)
        speeds = " | ".join(f"{PREFILL_TOKENS / prefill[name, context]:.0f} tokens/s" for context in CONTEXTS)
        print(f"| {name} | {steps} | {decode[name, LONG] / decode[name, SHORT]:.2f} | {speeds} |")
    return int(decode["sparse", LONG] > TARGET * decode["sparse", SHORT])


if __name__ == "__main__":
    sys.exit(main())
