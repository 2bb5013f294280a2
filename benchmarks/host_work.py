"""The host's work for one decode step of 8 streams, at contexts of 1,000 and 100,000 tokens. Exits with 1 if it grows.

    python benchmarks/host_work.py

The real scheduler drives the real runners, with Qwen3.5's vocabulary. The layers, the LM head and the choice of a token
are skipped, so what is left is the work around them, and the CUDA runner needs no GPU. Half of each context is prompt
and half is output, with words as unevenly frequent as in text. Times are the process's CPU time.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
import numpy as np
import torch

from samebits_engine import EngineOptions, Request, Sampling
from samebits_engine._backend import Backend
from samebits_engine._config import resolve_config
from samebits_engine._distributed.backend import DistributedBackend
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.devices import load_runner
from samebits_engine._scheduler.scheduler import Scheduler
from samebits_engine._scheduler.sequence import make_sequences

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from random_weights import RandomWeights

GROWTH_TARGET = 1.5
STREAMS, VOCABULARY = 8, 248_320
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2**18,
}
PLAIN = Sampling(ignore_eos=True)
PENALTIES = attrs.evolve(PLAIN, repetition_penalty=1.1, presence_penalty=1.5)
CPU = EngineOptions(device="cpu", threads=1, max_running=STREAMS, kv_tokens=2**20, chunk_tokens=8192, paced_tokens=8192)
CUDA = attrs.evolve(CPU, device="cuda")

Load = Callable[[Path, EngineOptions], Backend]
chance = np.random.default_rng(0)


def words(count: int) -> list[int]:
    """By Zipf's law. The commonest is 6% of them."""
    return [int(word) for word in VOCABULARY ** chance.random(count)]


def alone(folder: Path, options: EngineOptions) -> Backend:
    return load_runner(folder, options, Shard())


def taking_turns(folder: Path, options: EngineOptions) -> Backend:
    """As in a pipeline, two batches alternate, so every row of a batch changes its sequence at every step."""
    runner = load_runner(folder, options, Shard())
    runner.info = attrs.evolve(runner.info, stages=2, asynchronous=False)
    return runner


CASES: dict[str, tuple[Load, EngineOptions, Sampling]] = {
    "CPU": (alone, CPU, PLAIN),
    "CPU, penalties": (alone, CPU, PENALTIES),
    "CPU, two batches in turn": (taking_turns, CPU, PLAIN),
    "CPU, prompt lookup": (alone, attrs.evolve(CPU, speculate="ngram"), PLAIN),
    "CPU, penalties, through a rank's messages": (DistributedBackend, CPU, PENALTIES),
    "CUDA, penalties": (alone, CUDA, PENALTIES),
    "CUDA, two batches in turn": (taking_turns, CUDA, PLAIN),
}


@contextlib.contextmanager
def without_the_model() -> Iterator[None]:
    def sample(logits: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor(words(len(logits)))

    def nothing(*_: Any, **__: Any) -> None:
        pass

    cuda = "samebits_engine._runner.cuda"
    replacements = {
        "samebits_engine._checkpoint.formats.SafetensorsWeights": lambda *_, **__: RandomWeights(),
        "samebits_row_kernels.Graph.replay": nothing,
        "samebits_row_kernels.sample": sample,
        "samebits_row_kernels.triton_primitives.Kernel.__getitem__": lambda *_: nothing,
        f"{cuda}.runner.CudaRunner.check_accuracy": nothing,
        f"{cuda}.graph_runner.CudaGraphRunner.run": lambda graph_runner, _: graph_runner.residual,
        f"{cuda}.sampler.CudaSampler._run": nothing,
        f"{cuda}.sampler.CudaSampler.tile_rows": STREAMS,
    }
    with contextlib.ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        yield


def step_us(backend: Backend, options: EngineOptions, sampling: Sampling, context: int) -> float:
    """The mean of the fastest of five runs of 64 steps."""
    config = resolve_config(backend.info, options, 2**40)
    backend.allocate(config.pools)
    scheduler = Scheduler(backend, config)
    seqs = make_sequences([Request(words(context // 2), sampling) for _ in range(STREAMS)], config)
    for seq in seqs:
        seq.output += words(context // 2)  # As after a preemption.
    scheduler.add(seqs)
    while any(seq.length < context + 4 for seq in seqs):
        scheduler.step()
    runs = []
    for _ in range(5):
        start = time.process_time()
        for _ in range(64):
            scheduler.step()
            scheduler.take_events()
        runs.append((time.process_time() - start) / 64)
    assert scheduler.stats().running == STREAMS
    return min(runs) * 1e6


def main() -> int:
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    growth = 0.0
    with tempfile.TemporaryDirectory() as folder, without_the_model():
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for name, (load, options, sampling) in CASES.items():
            with contextlib.closing(load(Path(folder), options)) as backend:
                short, long = (step_us(backend, options, sampling, context) for context in (1_000, 100_000))
            print(f"{name}: {short:,.0f} us a step at 1,000 tokens, {long:,.0f} us at 100,000", flush=True)
            growth = max(growth, long / short)
    return int(growth > GROWTH_TARGET)


if __name__ == "__main__":
    sys.exit(main())
