"""What each of two ranks holds of a model's layers, and how quickly they run on this machine's CPU.

    python benchmarks/parallelism.py MODEL

Every layout has the same cores in all. Exits with 1 if a rank holds more than 55% of the layers, or an answer differs.
"""

import argparse
import contextlib
import gc
import random
import time

import psutil

from samebits_engine import Engine, EngineOptions, Request, Sampling, fetch_checkpoint
from samebits_engine._distributed.sharding import shard_of
from samebits_engine._models.registry import read_config
from samebits_engine._runner.cpu.runner import CpuRunner

LAYOUTS = {"one rank": {}, "PP=2": {"pipeline_parallel": 2}, "TP=2": {"tensor_parallel": 2}}
PROMPT_TOKENS, OUTPUT_TOKENS, BATCH = 512, 16, 8
LARGEST_SHARE = 0.55


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def layer_bytes(folder, rank, options):
    """The resident memory that is freed with the rank's layers."""
    with contextlib.closing(CpuRunner(folder, shard=shard_of(rank, options, read_config(folder)))) as backend:
        with_layers = resident()
        backend._model._layers.clear()
        backend._model.loras.clear()
        backend.weights._held.clear()
        return with_layers - resident()


def speeds(folder, options):
    """Tokens a second in prefill, in decode and in a batch's decode, at the better of two tries; and the answers."""
    chance, rates, answers = random.Random(0), [], []
    with Engine(folder, options) as engine:
        for count, length, output in ((1, PROMPT_TOKENS, 1), (1, 1, OUTPUT_TOKENS), (BATCH, 1, OUTPUT_TOKENS)):
            sampling, seconds = Sampling(max_tokens=output, temperature=0, ignore_eos=True), []
            requests = [Request(chance.choices(range(engine.vocabulary), k=length), sampling) for _ in range(count)]
            for _ in range(2):
                began = time.perf_counter()
                answers += [completion.tokens for completion in engine.generate(requests)]
                seconds.append(time.perf_counter() - began)
            rates.append(count * (length + output - 1) / min(seconds))
    return rates, answers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    folder, first = fetch_checkpoint(parser.parse_args().model), None
    print(f"{'':10}{'MiB of layers':>16}{'prefill':>10}{'decode':>10}{f'decode x{BATCH}':>12}")
    for name, layout in LAYOUTS.items():
        options = EngineOptions(device="cpu", prefix_cache=False, kv_tokens=1024, max_running=BATCH, **layout)
        held = [layer_bytes(folder, rank, options) for rank in range(options.ranks)]
        (prefill, decode, batched), answers = speeds(folder, options)
        sizes = " + ".join(f"{size / 2**20:.0f}" for size in held)
        print(f"{name:10}{sizes:>16}{prefill:10.0f}{decode:10.1f}{batched:12.1f}", flush=True)
        whole, expected = first = first or (held[0], answers)
        if answers != expected or (layout and not 0 < max(held) <= LARGEST_SHARE * whole):
            raise SystemExit(f"{name}: an answer differs, or a rank holds too much")


if __name__ == "__main__":
    main()
