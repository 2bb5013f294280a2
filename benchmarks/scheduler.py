"""The scheduler's own cost for one decode step, on a back end that computes nothing. Exits with 1 if it grows."""

import random
import statistics
import sys
import time
from collections.abc import Sequence

from samebits_engine import EngineOptions, Request, Sampling, Token
from samebits_engine._backend import BackendInfo, PoolSizes, ScheduledChunk, StepOutput
from samebits_engine._config import resolve_config
from samebits_engine._scheduler.scheduler import Scheduler
from samebits_engine._scheduler.sequence import make_sequences

GROWTH_TARGET = 1.5


class IdleBackend:
    info = BackendInfo(
        fingerprint="idle",
        vocabulary=256,
        context=2**18,
        end_tokens=frozenset(),
        page_tokens=16,
        cut_grid=1,
        snapshot_grid=1,
        decode_equals_prefill=True,
        page_bytes=1,
        snapshot_bytes=1,
    )

    def free_bytes(self) -> int:
        return 2**40

    def allocate(self, pools: PoolSizes) -> None:
        pass

    def begin(self, slot: int, snapshot: int | None) -> None:
        pass

    def forward(self, chunks: Sequence[ScheduledChunk]) -> list[StepOutput]:
        return [StepOutput(sampled=Token(1, 0.0) if chunk.sample else None) for chunk in chunks]

    def close(self) -> None:
        pass


def step_us(decoders: int, context: int, cached_prompts: int) -> float:
    """The mean of the fastest of five runs of 160 steps, which include page growth and rolling snapshots."""
    backend, chance = IdleBackend(), random.Random(0)
    layout = resolve_config(backend.info, EngineOptions(kv_tokens=2**21), backend.free_bytes())
    scheduler = Scheduler(backend, layout)

    def add(count: int, length: int, max_tokens: int | None) -> None:
        requests = [Request(list(chance.randbytes(length)), Sampling(max_tokens=max_tokens)) for _ in range(count)]
        before = scheduler.stats().prompt_tokens
        scheduler.add(make_sequences(requests, layout))
        while scheduler.stats().prompt_tokens < before + count * length:
            scheduler.step()

    add(cached_prompts, 40, 1)
    add(decoders, context, None)
    runs: list[list[float]] = [[] for _ in range(5)]
    for times in runs:
        for _ in range(160):
            start = time.perf_counter()
            scheduler.step()
            scheduler.stats()
            scheduler.take_events()
            times.append(time.perf_counter() - start)
    assert scheduler.stats().running == decoders
    return min(map(statistics.mean, runs)) * 1e6


def main() -> int:
    growth = 0.0
    for decoders in (1, 8):
        small, large = step_us(decoders, 100, 0), step_us(decoders, 100_000, 10_000)
        print(f"{decoders} decoding: {small:.0f} us a step at 100 tokens; {large:.0f} us at 100,000, 10,000 cached")
        growth = max(growth, large / small)
    return int(growth > GROWTH_TARGET)


if __name__ == "__main__":
    sys.exit(main())
