"""Finds the fastest tiles that keep every bit, and writes them as a tile table.

    python benchmarks/gpu/sweep.py --seconds 300 --out tiles.json [KERNEL ...]
    SAMEBITS_TILES=tiles.json samebits serve ...

Worker processes compile the candidates into Triton's cache, while this one times them in CUDA graphs. The kernels take
turns, each with its most important shapes first, until the time is up. With TRITON_INTERPRET=1 it is a rehearsal on
tiny shapes, whose times mean nothing.
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import json
import multiprocessing
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import attrs
import torch
import triton
from tile_case import REHEARSAL

from samebits_row_kernels import available_cores
from samebits_row_kernels._triton.hardware import current_architecture
from samebits_row_kernels._triton.tiles import read_table, section_name, shape_name

DEVICE = torch.device("cpu" if REHEARSAL else "cuda")
MIN_GAIN = 1.02  # Anything less may be noise.
MIN_LAUNCHES, REPLAYS = 4, 5


@attrs.frozen
class Outcome:
    shape: str
    default_seconds: float
    best_seconds: float
    best: object
    """None if the default stays."""
    other_bits: int
    failed: int


@functools.cache
def all_cases(architecture):
    """The kernels take turns, so that a short sweep reaches the first cases of each."""
    by_kernel = {}
    for path in sorted(Path(__file__).parent.glob("sweep_*.py")):
        for case in importlib.import_module(path.stem).cases(architecture):
            by_kernel.setdefault(case.table.kernel, []).append(case)
    return [case for turn in itertools.zip_longest(*by_kernel.values()) for case in turn if case]


def compile_candidate(target, case_number, tile):
    """Runs in a worker, which never touches the GPU: tensors are on the meta device, and launches only compile."""
    case, run = all_cases(target.arch)[case_number], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", lambda *args, **options: run(*args, **options | {"warmup": True})),
        case.table.forced(tile),
    ):
        case.prepare(torch.device("meta")).run(0)


def compiled_cases(numbers, deadline):
    """Yields each case once the workers have been through its candidates. A failure to compile shows when it is run."""
    cases = all_cases(current_architecture())
    if REHEARSAL:
        yield from (cases[number] for number in numbers)
        return
    target = triton.runtime.driver.active.get_current_target()
    with multiprocessing.get_context("spawn").Pool(max(1, available_cores() - 1)) as pool:
        jobs = [
            [pool.apply_async(compile_candidate, (target, number, tile)) for tile in (None, *cases[number].candidates)]
            for number in numbers
        ]
        for number, own_jobs in zip(numbers, jobs, strict=True):
            for job in own_jobs:
                job.wait(max(0, deadline - time.monotonic()))
            yield cases[number]


def output_bytes(work):
    work.reset()
    return torch.cat([tensor.flatten().contiguous().view(torch.uint8) for tensor in work.run(0)])


def seconds_per_run(work):
    if REHEARSAL:
        start = time.perf_counter()
        work.run(0)
        return time.perf_counter() - start
    graph, launches = torch.cuda.CUDAGraph(), max(work.copies, MIN_LAUNCHES)
    with torch.cuda.stream(torch.cuda.Stream()):  # `torch.cuda.graph` would also empty the allocator's cache each time.
        graph.capture_begin()
        try:
            for launch in range(launches):
                work.run(launch % work.copies)
        finally:
            graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:  # The first replay is a warm-up.
        graph.replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1000 / launches


def sweep(case, deadline):
    torch.cuda.empty_cache()  # Nothing else frees the memory of earlier graphs.
    torch.manual_seed(0)
    work = case.prepare(DEVICE)
    with case.table.forced(None) as lookups:
        expected = output_bytes(work)
        default_seconds = seconds_per_run(work)
    ((shape, default),) = set(lookups)
    times, other_bits, failed = {}, 0, 0
    for tile in case.candidates:
        if tile == default or time.monotonic() > deadline:
            continue
        with case.table.forced(tile):
            try:
                if output_bytes(work).equal(expected):
                    times[tile] = seconds_per_run(work)
                else:
                    other_bits += 1
            except (triton.TritonError, RuntimeError) as error:  # Mostly for want of shared memory.
                print(f"{case.table.kernel} {shape_name(shape)}: {tile} failed: {error!r:.160}", file=sys.stderr)
                failed += 1
    best = min(times, key=times.get, default=None)
    if best is None or times[best] * MIN_GAIN > default_seconds:
        return Outcome(shape_name(shape), default_seconds, default_seconds, None, other_bits, failed)
    return Outcome(shape_name(shape), default_seconds, times[best], best, other_bits, failed)


def record(path, kernel, outcome):
    """After every case, so that a crash loses nothing. The file's other entries stay."""
    table = read_table(path) if path.exists() else {}
    tiles = table.setdefault(section_name(), {}).setdefault(kernel, {})
    if outcome.best is None:
        tiles.pop(outcome.shape, None)
    else:
        tiles[outcome.shape] = attrs.asdict(outcome.best)
    path.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")


def describe(outcome):
    times = f"{outcome.shape}: {outcome.default_seconds * 1e6:.1f} us"
    return f"{times}, the default" if outcome.best is None else f"{times} -> {outcome.best_seconds * 1e6:.1f} us"


def summary(kernel, outcomes, cases):
    if not outcomes:
        return f"{kernel}: 0 of {cases} shapes swept"
    gains = [each.default_seconds / each.best_seconds for each in outcomes]
    other_bits, failed = sum(each.other_bits for each in outcomes), sum(each.failed for each in outcomes)
    return (
        f"{kernel}: {len(outcomes)} of {cases} shapes swept, {statistics.geometric_mean(gains):.2f}x the defaults' "
        f"speed (most at {describe(outcomes[gains.index(max(gains))])}); "
        f"{other_bits} tiles changed bits, {failed} failed"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="default: all")
    parser.add_argument("--seconds", type=float, default=300, help="the time budget (default: %(default)s)")
    parser.add_argument("--out", type=Path, required=True, help="the table to write, or to update")
    parser.add_argument("--verbose", action="store_true", help="print a line for each shape")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    if not (REHEARSAL or torch.cuda.is_available()):
        parser.error("there is no GPU; TRITON_INTERPRET=1 rehearses without one")
    kernels = [case.table.kernel for case in all_cases(current_architecture())]
    if unknown := set(options.kernels) - set(kernels):
        parser.error(f"no kernel is called {min(unknown)}; choose from {', '.join(sorted(set(kernels)))}")
    try:
        table = read_table(options.out) if options.out.exists() else {}
        options.out.write_text(json.dumps({section_name(): {}} | table, indent=1, sort_keys=True) + "\n")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    outcomes = {kernel: [] for kernel in options.kernels or kernels}
    numbers = [number for number, kernel in enumerate(kernels) if kernel in outcomes]
    with contextlib.closing(compiled_cases(numbers, deadline)) as cases:
        for case in cases:
            if time.monotonic() > deadline:
                break
            kernel, outcome = case.table.kernel, sweep(case, deadline)
            outcomes[kernel].append(outcome)
            record(options.out, kernel, outcome)
            if options.verbose:
                print(kernel, describe(outcome), outcome.best or "", flush=True)
    for kernel, own in outcomes.items():
        print(summary(kernel, own, kernels.count(kernel)))


if __name__ == "__main__":
    main()
