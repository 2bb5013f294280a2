"""The memory that a long context takes on each context-parallel rank, and the speed there, on this machine's CPU.

    python benchmarks/context_parallel.py MODEL [--tokens 16384] [--ranks 2 4]

Memory is how much a process's resident size grows from a short prompt to the long one, so it includes the buffers for
what the ranks exchange. Every layout has the same cores in all, or one for each rank. Exits with 1 if a rank takes 10%
more than its share of the KV, or an answer differs.
"""

import argparse
import itertools
import queue
import random
import statistics
import time

import psutil

from samebits_engine import Engine, EngineOptions, Finished, Generated, Request, Sampling, fetch_checkpoint

STEP_TOKENS, OUTPUT_TOKENS = 512, 16
MOST_EXCESS = 1.1


def resident():
    """Of each rank, without the files that it maps."""
    leader = psutil.Process()
    return [(memory := each.memory_info()).rss - memory.shared for each in (leader, *leader.children())]


def generate(engine, length):
    """The tokens, the seconds to the first, and the median seconds to each later one."""
    prompt, events = random.Random(0).choices(range(engine.vocabulary), k=length), queue.SimpleQueue()
    request = Request(prompt, Sampling(max_tokens=OUTPUT_TOKENS, temperature=0, ignore_eos=True))
    tokens, times = [], [time.perf_counter()]
    engine.submit([request], lambda arrived: [events.put((each, time.perf_counter())) for each in arrived])
    while not isinstance((event := events.get())[0], Finished):
        if isinstance(event[0], Generated):
            tokens.append(event[0].token)
            times.append(event[1])
    first, *later = (after - before for before, after in itertools.pairwise(times))
    return tokens, first, statistics.median(later)


def measure(folder, tokens, **layout):
    pools = {"prefix_cache": False, "kv_tokens": tokens, "max_running": 1, "chunk_tokens": STEP_TOKENS}
    with Engine(folder, EngineOptions(device="cpu", language_model_only=True, **pools, **layout)) as engine:
        page_bytes = engine._config.info.page_bytes
        generate(engine, STEP_TOKENS)
        before = resident()
        answer, first, step = generate(engine, tokens - OUTPUT_TOKENS)
        grown = [after - earlier for earlier, after in zip(before, resident(), strict=True)]
    return answer, grown, (tokens - STEP_TOKENS) // 16 * page_bytes, (tokens - OUTPUT_TOKENS) / first, 1 / step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    arguments, expected, missed = parser.parse_args(), None, []
    folder = fetch_checkpoint(arguments.model)
    layouts = [("decode_context_parallel", ranks) for ranks in (1, *arguments.ranks)] + [("tensor_parallel", 2)]
    print(f"{'':26}{'MiB on each rank':>24}{'of a share':>12}{'prefill':>10}{'decode':>10}")
    for option, ranks in layouts:
        answer, grown, kv_bytes, prefill, decode = measure(folder, arguments.tokens, **{option: ranks})
        name, excess = f"{option} {ranks}", max(grown) * ranks / kv_bytes
        sizes = " ".join(f"{size / 2**20:.1f}" for size in grown)
        print(f"{name:26}{sizes:>24}{excess:12.3f}{prefill:10.0f}{decode:10.1f}", flush=True)
        if answer != (expected := expected or answer) or (option != "tensor_parallel" and excess > MOST_EXCESS):
            missed.append(name)
    if missed:
        raise SystemExit(f"An answer differs, or a rank holds too much: {', '.join(missed)}")


if __name__ == "__main__":
    main()
