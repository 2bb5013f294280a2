"""The memory that a long context takes on each context-parallel rank, and the speed there, on this machine's CPU.

    python benchmarks/context_parallel.py MODEL [--tokens 32768] [--ranks 2 4]

Memory is a rank's resident size after a prompt that fills the pool, less that with a pool and a prompt of one step. So
it includes the buffers for what the ranks exchange, and what grows in any process, such as its recorded graphs. The
column `KV alone` leaves out the latter, as measured on one rank. Every layout has the same cores in all, or one for
each rank. Exits with 1 if an answer differs, or a rank's KV and buffers take 10% more than its share of the KV.
"""

import argparse
import itertools
import queue
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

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


def fill(folder, tokens, layout):
    pools = {"prefix_cache": False, "kv_tokens": tokens, "max_running": 1, "chunk_tokens": STEP_TOKENS}
    with Engine(folder, EngineOptions(device="cpu", language_model_only=True, **pools, **layout)) as engine:
        answer, first, step = generate(engine, tokens - OUTPUT_TOKENS)
        kv_bytes = engine.stats().pages_total * engine._config.info.page_bytes
        return answer, resident(), kv_bytes, (tokens - OUTPUT_TOKENS) / first, 1 / step


def measure(folder, tokens, **layout):
    """Each engine has a process of its own, whose memory no earlier one has touched."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        _, before, few_bytes, _, _ = processes.submit(fill, folder, STEP_TOKENS + OUTPUT_TOKENS, layout).result()
        answer, after, kv_bytes, prefill, decode = processes.submit(fill, folder, tokens, layout).result()
    grown = [more - less for less, more in zip(before, after, strict=True)]
    return answer, grown, kv_bytes - few_bytes, prefill, decode


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    arguments, first, missed = parser.parse_args(), None, []
    folder = fetch_checkpoint(arguments.model)
    print(f"{'ranks':6}{'MiB on each rank':>28}{'of a share':>12}{'KV alone':>10}{'prefill':>10}{'decode':>10}")
    for ranks in (1, *arguments.ranks):
        answer, grown, kv_bytes, prefill, decode = measure(folder, arguments.tokens, decode_context_parallel=ranks)
        expected, not_kv = first = first or (answer, grown[0] - kv_bytes)
        whole, alone = (size * ranks / kv_bytes for size in (max(grown), max(grown) - not_kv))
        sizes = " ".join(f"{size / 2**20:.1f}" for size in grown)
        print(f"{ranks:<6}{sizes:>28}{whole:12.3f}{alone:10.3f}{prefill:10.0f}{decode:10.1f}", flush=True)
        if answer != expected:
            raise SystemExit(f"{ranks} ranks give another answer")
        if alone > MOST_EXCESS:
            missed.append(ranks)
    if missed:
        raise SystemExit(f"A rank holds too much with this many ranks: {missed}")


if __name__ == "__main__":
    main()
