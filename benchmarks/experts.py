"""Mixture-of-experts layers of Qwen3.5-35B-A3B's shape, with random weights, on the CPU. Needs 4 GB of memory.

A decode step should take about as long as a dense layer that is as large as its active experts. Exits with 1 if not.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import attrs
import torch

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from random_weights import RandomWeights
from samebits_engine._layers.forward_batch import Buffers, ForwardBatch
from samebits_engine._layers.kernels import Kernels
from samebits_engine._layers.loader import Loader
from samebits_engine._layers.mlp import Mlp
from samebits_engine._layers.moe import Moe, MoeConfig
from samebits_engine._layers.norm import NormConfig
from samebits_engine._layers.quantization import choose_methods
from samebits_engine._layers.shard import Shard
from samebits_engine._runner.cpu.device import CpuDevice
from samebits_row_kernels import Team

HIDDEN, LAYERS, MOST_ROWS = 2048, 2, 2048
SHAPE = MoeConfig(num_experts=256, top_k=8, intermediate_size=512, shared_intermediate_size=512, renormalize=True)
EXPERT_VALUES = 3 * SHAPE.intermediate_size * HIDDEN
DENSE_LAYERS = 16  # Enough that they do not stay in the processor's cache.
SLOWDOWN_TARGET = 1.25


def time_layers(layers: list[Moe] | list[Mlp], device: CpuDevice, rows: int, steps: int) -> tuple[float, float]:
    """The median seconds that a layer takes, and the mean number of experts that it uses. Each step has new inputs."""
    buffers = Buffers(device, MOST_ROWS)
    x, residual = buffers.get("x", rows, HIDDEN), buffers.get("residual", rows, HIDDEN)
    chosen = buffers.get("topk ids", rows, SHAPE.top_k).view(torch.int32).numpy()
    inputs = torch.randn(steps + 1, rows, HIDDEN).numpy()

    def run(kernels: Kernels) -> None:
        needed = {"tokens": torch.zeros(rows), "buffers": buffers, "kernels": kernels}
        batch = ForwardBatch(**dict.fromkeys(attrs.fields_dict(ForwardBatch)) | needed)
        for layer in layers:
            layer.forward(residual, x, batch)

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
    quantize = parser.parse_args().quantize
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with Team() as team:
        device = CpuDevice(team)
        load = Loader(
            source=(source := RandomWeights()),
            method_for=choose_methods(source, int8=bool(quantize)),
            device=device,
            shard=Shard(),
            hidden_size=HIDDEN,
            norm=NormConfig(eps=1e-6),
        )
        sparse = [Moe(SHAPE, load.within("mlp")) for _ in range(LAYERS)]
        dense = [
            Mlp(SHAPE.top_k * SHAPE.intermediate_size + SHAPE.shared_intermediate_size, load)
            for _ in range(DENSE_LAYERS)
        ]
        expert_bytes, router_bytes = EXPERT_VALUES * (1 if quantize else 2), (SHAPE.num_experts + 1) * HIDDEN * 2
        layer_bytes = (SHAPE.num_experts + 1) * expert_bytes + router_bytes
        print(f"{team.threads} threads; a layer holds {layer_bytes / 1e6:.0f} MB")
        print(" rows  experts  their MB  ms a layer  GB/s  GFLOP/s  dense ms")
        for rows, steps in ((1, 200), (4, 50), (8, 30), (32, 10), (512, 5), (MOST_ROWS, 3)):
            seconds, active = time_layers(sparse, device, rows, steps)
            dense_seconds, _ = time_layers(dense[: 2 if rows > 32 else None], device, rows, min(steps, 30))
            read = (active + 1) * expert_bytes + router_bytes
            operations = 2 * rows * ((SHAPE.top_k + 1) * EXPERT_VALUES + (SHAPE.num_experts + 1) * HIDDEN)
            print(
                f"{rows:5} {active:8.1f} {read / 1e6:9.0f} {seconds * 1e3:11.2f} {read / seconds / 1e9:5.1f}"
                f" {operations / seconds / 1e9:8.0f} {dense_seconds * 1e3:9.2f}"
            )
            if rows == 1:
                slowdown = seconds / dense_seconds
    return int(slowdown > SLOWDOWN_TARGET)


if __name__ == "__main__":
    sys.exit(main())
