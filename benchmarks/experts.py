"""Mixture-of-experts layers of Qwen3.5-35B-A3B's shape, with random weights, on the CPU. Needs 4 GB of memory.

A decode step should take about as long as a dense layer that is as large as its active experts. Exits with 1 if not.
"""

import argparse
import statistics
import sys
import time
from types import SimpleNamespace

import attrs
import torch

from samebits_engine._checkpoint.config import ExpertShape
from samebits_engine._layers.device import Kernels
from samebits_engine._layers.forward_batch import Buffers, ForwardBatch
from samebits_engine._layers.loader import Loader
from samebits_engine._layers.moe import Mlp, Moe
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.cpu.device import CpuDevice
from samebits_row_kernels import Team

HIDDEN, LAYERS, MOST_ROWS = 2048, 2, 2048
SHAPE = ExpertShape(layers=(), count=256, top=8, size=512, shared_size=512, normalize=True)
EXPERT_VALUES = 3 * SHAPE.size * HIDDEN
DENSE_LAYERS = 16  # Enough that they do not stay in the processor's cache.
SLOWDOWN_TARGET = 1.25


class RandomTensors:
    """Every matrix is the start of the same noise, which the layers copy."""

    def __init__(self) -> None:
        self._noise = (torch.randn(4 * EXPERT_VALUES) / HIDDEN**0.5).bfloat16()

    def read(self, name: str, rows: int, columns: int) -> torch.Tensor:
        return self._noise[: rows * columns].view(rows, columns)

    def pieces(self, name: str, rows: int, columns: int) -> list[tuple[int, torch.Tensor]]:
        return [(0, self.read(name, rows, columns))]


def time_layers(layers: list[Moe] | list[Mlp], device: CpuDevice, rows: int, steps: int) -> tuple[float, float]:
    """The median seconds that a layer takes, and the mean number of experts that it uses. Each step has new inputs."""
    buffers = Buffers(device, MOST_ROWS)
    x, residual = buffers.get("x", rows, HIDDEN), buffers.get("residual", rows, HIDDEN)
    chosen = buffers.get("chosen", rows, SHAPE.top).view(torch.int32).numpy()
    inputs = torch.randn(steps + 1, rows, HIDDEN).numpy()

    def run(kernels: Kernels) -> None:
        needed = {"tokens": torch.zeros(rows), "buffers": buffers, "kernels": kernels}
        step = ForwardBatch(**dict.fromkeys(attrs.fields_dict(ForwardBatch)) | needed)
        for layer in layers:
            layer.add_to(residual, x, step)

    replay, seconds, active = device.record(run), [], []
    for values in inputs:
        x.numpy()[:] = values
        start = time.perf_counter()
        replay()
        seconds.append((time.perf_counter() - start) / len(layers))
        active.append(len(set(chosen.flat)))
    return statistics.median(seconds[1:]), statistics.mean(active[1:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=["int8"])
    dtype = torch.int8 if parser.parse_args().quantize else torch.bfloat16
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with Team() as team:
        device = CpuDevice(team, dtype)
        load = Loader(SimpleNamespace(hidden=HIDDEN), RandomTensors(), device, Shard())
        sparse = [Moe(load, SHAPE) for _ in range(LAYERS)]
        dense = [Mlp(load, SHAPE.top * SHAPE.size + SHAPE.shared_size) for _ in range(DENSE_LAYERS)]
        expert_bytes, router_bytes = EXPERT_VALUES * dtype.itemsize, (SHAPE.count + 1) * HIDDEN * 2
        print(f"{team.threads} threads; a layer holds {((SHAPE.count + 1) * expert_bytes + router_bytes) / 1e6:.0f} MB")
        print(" rows  experts  their MB  ms a layer  GB/s  GFLOP/s  dense ms")
        for rows, steps in ((1, 200), (4, 50), (8, 30), (32, 10), (512, 5), (MOST_ROWS, 3)):
            seconds, active = time_layers(sparse, device, rows, steps)
            dense_seconds, _ = time_layers(dense[: 2 if rows > 32 else None], device, rows, min(steps, 30))
            read = (active + 1) * expert_bytes + router_bytes
            operations = 2 * rows * ((SHAPE.top + 1) * EXPERT_VALUES + (SHAPE.count + 1) * HIDDEN)
            print(
                f"{rows:5} {active:8.1f} {read / 1e6:9.0f} {seconds * 1e3:11.2f} {read / seconds / 1e9:5.1f}"
                f" {operations / seconds / 1e9:8.0f} {dense_seconds * 1e3:9.2f}"
            )
            if rows == 1:
                slowdown = seconds / dense_seconds
    return int(slowdown > SLOWDOWN_TARGET)


if __name__ == "__main__":
    sys.exit(main())
