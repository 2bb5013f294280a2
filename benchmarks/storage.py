"""What a store gives and what it costs. Exits with 1 if a target is missed.

    python benchmarks/storage.py restore MODEL [--folder DIR]
    python benchmarks/storage.py overhead MODEL [--folder DIR]

`restore` times one 8,000-token prompt over HTTP: computed by one server, and then as the first request of each of
three freshly started ones, with the store's files dropped from the page cache. A plain read of the same files, as
cold, is timed beside it. `overhead` runs the same batches on two engines in turn, one with a store.
"""

import argparse
import contextlib
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from samebits_engine import Engine, EngineOptions, Request, Sampling

PREFIX_TOKENS = 8000
RESTARTS = 3
SPEED_UP_TARGET = 30
COST_TARGET = 0.05
BATCH = 8


def tokens(chance: random.Random, count: int) -> list[int]:
    return [chance.randrange(10, 250) for _ in range(count)]


@contextlib.contextmanager
def server(model: str, store: Path) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "samebits_server", "serve", "--model", model, "--port", "0", "--store", store]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (announced := re.search(r"Serving \S+ at (\S+)", log)):
                log += process.stderr.readline() or sys.exit(log)
            with httpx.Client(base_url=announced[1], timeout=3600, trust_env=False) as client:
                client.get("/health")
                yield client
        finally:
            process.terminate()
            process.communicate()


def first_token(client: httpx.Client, prompt: list[int]) -> tuple[float, dict[str, Any]]:
    body = {"prompt": prompt, "max_tokens": 1, "logprobs": 5, "temperature": 0}
    began = time.perf_counter()
    reply = client.post("/v1/completions", json=body).raise_for_status().json()
    return time.perf_counter() - began, reply


def bytes_read(client: httpx.Client) -> float:
    families = text_string_to_metric_families(client.get("/metrics").text)
    return next(family.samples[0].value for family in families if family.name == "samebits_store_read_bytes")


def drop_from_page_cache(files: list[Path]) -> None:
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_read(files: list[Path]) -> float:
    """One file after another into one buffer, with no check."""
    buffer = bytearray(max(file.stat().st_size for file in files))
    drop_from_page_cache(files)
    began = time.perf_counter()
    for file in files:
        with file.open("rb", buffering=0) as opened:
            opened.readinto(buffer)
    return time.perf_counter() - began


def restore(model: str, folder: Path) -> bool:
    prompt = tokens(random.Random(0), PREFIX_TOKENS + 1)
    with server(model, folder) as client:
        computed, expected = first_token(client, prompt)
    *pages, snapshot = sorted(folder.glob("*.block"), key=lambda file: file.stat().st_size)
    # Of the snapshots, which are the largest files, a restore reads one.
    files = [*(file for file in pages if file.stat().st_size == pages[0].stat().st_size), snapshot]
    size = sum(file.stat().st_size for file in files)

    restored, plain = [], []
    for _ in range(RESTARTS):
        with server(model, folder) as client:
            drop_from_page_cache(list(folder.glob("*.block")))
            seconds, reply = first_token(client, prompt)
            if (reply["cache_report"]["reused"]["storage"], bytes_read(client)) != (PREFIX_TOKENS, size):
                sys.exit(f"the prefix did not come from the store as expected: {reply['cache_report']}")
            if reply["choices"] != expected["choices"]:
                sys.exit("the restored prefix gave other bits")
            restored.append(seconds)
            plain.append(plain_read(files))

    print(f"{PREFIX_TOKENS:,} tokens, {size / 1e6:.0f} MB in {len(files)} files; computed in {computed:.2f} s")
    for name, times in [("first token after a restart", restored), ("plain read", plain)]:
        middle = statistics.median(times)
        print(f"{name}: {middle:.3f} s ({min(times):.3f} to {max(times):.3f}), {size / middle / 1e6:,.0f} MB/s")
    speed_up = computed / statistics.median(restored)
    print(f"{speed_up:.0f} times sooner (target: {SPEED_UP_TARGET})")
    return speed_up >= SPEED_UP_TARGET


def overhead(model: str, folder: Path, prompt_tokens: int, output_tokens: int, rounds: int) -> bool:
    chance = random.Random(0)
    sampling = Sampling(max_tokens=output_tokens, ignore_eos=True, temperature=0)
    plain, writing = [], []
    with Engine(model) as without, Engine(model, EngineOptions(store=folder)) as through:
        # The first round touches the pools' memory, and is not counted.
        for index in range(rounds + 1):
            prompts = [tokens(chance, prompt_tokens) for _ in range(BATCH)]
            requests = [Request(prompt, sampling, fork=prompt_tokens - 4) for prompt in prompts]
            turns = [(without, plain), (through, writing)]
            for engine, times in reversed(turns) if index % 2 else turns:
                began = time.perf_counter()
                engine.generate(requests)
                engine.flush_cache()  # Returns once all is written.
                times.append(time.perf_counter() - began)
        tiers = through.stats().tiers
    if sum(tiers.writes.values()) != tiers.writes["stored"]:
        sys.exit(f"not every block was written: {tiers.writes}")

    total = BATCH * (prompt_tokens + output_tokens)
    written = tiers.written_bytes / (rounds + 1) / 1e6
    print(f"{BATCH} prompts of {prompt_tokens} tokens with {output_tokens} of output write {written:.0f} MB")
    for name, times in [("no store", plain[1:]), ("write-through", writing[1:])]:
        print(
            f"{name}: {total * rounds / sum(times):.0f} tokens/s; batches of {', '.join(f'{t:.2f}' for t in times)} s"
        )
    cost = 1 - sum(plain[1:]) / sum(writing[1:])
    print(f"write-through costs {cost:.1%} of throughput (target: under {COST_TARGET:.0%})")
    return cost < COST_TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["restore", "overhead"])
    parser.add_argument("model")
    parser.add_argument("--folder", help="where the temporary store goes; it should be on a disk")
    parser.add_argument("--prompt-tokens", type=int, default=384, help="for overhead")
    parser.add_argument("--output-tokens", type=int, default=32, help="for overhead")
    parser.add_argument("--rounds", type=int, default=4, help="for overhead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        if arguments.measure == "restore":
            return int(not restore(arguments.model, Path(folder)))
        sizes = arguments.prompt_tokens, arguments.output_tokens, arguments.rounds
        return int(not overhead(arguments.model, Path(folder), *sizes))


if __name__ == "__main__":
    sys.exit(main())
