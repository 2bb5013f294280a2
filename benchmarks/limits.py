"""This machine's roofline: peak GEMM throughput with both matrices in the L1 cache, and memory read bandwidth.

usage: python benchmarks/limits.py
"""

import time

import torch

from samebits_row_kernels import Graph, Team, allocate
from samebits_row_kernels._cpu.runtime.kernel import Kernel
from samebits_row_kernels._cpu.runtime.thread_pool import submit
from samebits_row_kernels._cpu.simd.gemm import BLOCK_BYTES, PANEL, STRIPS, TILE_ROWS, gemm_tile
from samebits_row_kernels._cpu.simd.memory import FloatRows, Floats, address, as_longs, load, prefetch, row, store
from samebits_row_kernels._cpu.simd.vector import LANES, zeros

BLOCKS, ROUNDS, TASKS = 32, 1000, 64
STREAM_FLOATS = 1 << 20


@Kernel
def _peak_flops(task: int, scratch: Floats, values: Floats) -> int:
    strip_addresses = as_longs(scratch + TILE_ROWS * PANEL)
    for strip in range(STRIPS):
        strip_addresses[strip] = address(values) + strip * BLOCK_BYTES
    for block in range(BLOCKS):
        strip_addresses[STRIPS + block] = 0
    for _ in range(ROUNDS):
        gemm_tile(TILE_ROWS, scratch, PANEL, values, strip_addresses, strip_addresses + STRIPS, BLOCKS)
    return 0


@Kernel
def _read(task: int, scratch: Floats, streams: FloatRows) -> int:
    total = zeros()
    for i in range(0, STREAM_FLOATS, LANES):
        line = zeros()
        for stream in range(4 * task, 4 * task + 4):
            prefetch(row(streams, stream) + i + 32 * LANES)
            line += load(row(streams, stream) + i)
        total += line
    store(scratch, total)
    return 0


def best_seconds(team, launch):
    submit(graph := Graph(team), launch)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        graph.replay()
        times.append(time.perf_counter() - start)
    return min(times)


def measure():
    """(bfloat16 FLOP/s, bytes/s) on all cores."""
    values, memory = allocate((1 << 14,), torch.bfloat16), allocate((4 * TASKS, STREAM_FLOATS + 1040))
    values.copy_(torch.randn(len(values)))
    memory.numpy().fill(1)
    with Team() as team:
        operations = 2 * TILE_ROWS * PANEL * BLOCKS * LANES * ROUNDS * TASKS
        peak = operations / best_seconds(team, _peak_flops.launch(TASKS, values))
        return peak, 16 * TASKS * STREAM_FLOATS / best_seconds(team, _read.launch(TASKS, memory))


if __name__ == "__main__":
    peak, bandwidth = measure()
    print(f"{peak / 1e9:.0f} GFLOP/s in bfloat16; {bandwidth / 1e9:.1f} GB/s from memory")
