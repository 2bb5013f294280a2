"""What LoRA adapters on all linear layers cost, in prefill and in decode.

    python benchmarks/lora.py MODEL [--quantize int4] [--rank 16]

One engine takes turns at each workload with and without random adapters, and a figure is the median of the rounds'
ratios. Decode is timed from when every stream has a token. Exits with 1 if any workload is over 15% slower.
"""

import argparse
import queue
import random
import re
import statistics
import sys
import time
from pathlib import Path

import torch

from samebits_engine import Engine, EngineOptions, Finished, Generated, Request, Sampling, fetch_checkpoint
from samebits_engine._models.registry import read_config

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from adapter_tensors import distinct_shapes, lora_tensors

TARGET = 1.15
STREAMS = 8
_ROUTED = re.compile(r"\.experts\.|\.gate$")


def random_adapter(shapes, rank, seed):
    """Small enough to leave the routing of experts about as it is."""
    generator = torch.Generator().manual_seed(seed)
    return lora_tensors(shapes, rank, lambda *shape: 0.005 * torch.randn(shape, generator=generator))


def seconds(engine, clock, prompts, adapters, tokens):
    """For one token, the whole time. For more, the time of a step in which all streams decode."""
    sampling = Sampling(max_tokens=tokens, temperature=0, ignore_eos=True)
    requests = [Request(prompt, sampling, adapter=name) for prompt, name in zip(prompts, adapters, strict=True)]
    inbox, steps, finished, start = queue.SimpleQueue(), [], 0, clock()
    engine.submit(requests, lambda events: inbox.put((clock(), events)))
    while finished < len(requests):
        now, events = inbox.get()
        if errors := [event.error for event in events if isinstance(event, Finished) and event.error]:
            raise SystemExit(errors[0])
        finished += sum(isinstance(event, Finished) for event in events)
        if sum(isinstance(event, Generated) for event in events) == len(requests):
            steps.append(now)
    return steps[0] - start if tokens == 1 else (steps[-1] - steps[0]) / (len(steps) - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--experts", action="store_true", help="adapt the router and the routed experts too")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--decode-tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cpu-time", action="store_true", help="with --threads 1, for a machine that is busy")
    given = parser.parse_args()
    path, clock = fetch_checkpoint(given.model), time.process_time if given.cpu_time else time.perf_counter
    config, chance = read_config(path), random.Random(0)
    shapes = {
        name: shape
        for name, shape in distinct_shapes(config).items()
        if name != "lm_head" and (given.experts or not _ROUTED.search(name))
    }
    names = [str(number) for number in range(STREAMS)]
    workloads = {
        f"Prefill of {given.prompt_tokens}": (names[:1], given.prompt_tokens, 1),
        "Decode, 1 stream": (names[:1], 4, given.decode_tokens),
        f"Decode, {STREAMS} streams, 1 adapter": (names[:1] * STREAMS, 4, given.decode_tokens),
        f"Decode, {STREAMS} streams, {STREAMS} adapters": (names, 4, given.decode_tokens),
    }
    pools = {"kv_tokens": given.prompt_tokens + 4096, "max_running": STREAMS, "max_lora_rank": given.rank}
    options, missed = EngineOptions(prefix_cache=False, quantize=given.quantize, threads=given.threads, **pools), []
    with Engine(path, options) as engine:
        for seed, name in enumerate(names):
            settings = {"r": given.rank, "lora_alpha": given.rank}
            engine.load_adapter(name, random_adapter(shapes, given.rank, seed), config=settings)
        print("| Workload | Base (tokens/s) | With LoRA | Slower by |\n| --- | --- | --- | --- |")
        for label, (adapters, length, tokens) in workloads.items():
            prompts = [chance.choices(range(config.vocab_size), k=length) for _ in adapters]
            _, *rounds = (  # The first round records the graphs.
                [seconds(engine, clock, prompts, each, tokens) for each in ([None] * len(adapters), adapters)]
                for _ in range(1 + given.rounds)
            )
            ratio = statistics.median(adapted / base for base, adapted in rounds)
            work = length if tokens == 1 else len(adapters)
            rates = " | ".join(f"{work / statistics.median(each):.1f}" for each in zip(*rounds, strict=True))
            print(f"| {label} | {rates} | {ratio - 1:.1%} |", flush=True)
            missed += [label] * (ratio > TARGET)
    if missed:
        raise SystemExit(f"over the target: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
