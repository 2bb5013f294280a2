"""Time and peak memory to load one layer of Qwen3.5-35B-A3B's shape, with random weights, from each published layout.

Needs Linux, 4 GB of memory and 2 GB of disk. Exits with 1 if loading holds much more than the weights.
"""

import contextlib
import json
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from samebits_engine._checkpoint.weights import SafetensorsWeights
from samebits_engine._layers.loader import Loader
from samebits_engine._layers.quantization import choose_methods
from samebits_engine._layers.shard import Shard
from samebits_engine._models.registry import read_config
from samebits_engine._runner.cpu.device import CpuDevice
from samebits_row_kernels import Team, Weight

HIDDEN, EXPERTS, SIZE = 2048, 256, 512
CONFIG = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "hidden_size": HIDDEN,
    "num_attention_heads": 16,
    "head_dim": 256,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": SIZE,
    "shared_expert_intermediate_size": SIZE,
}
MATRICES = {"gate_proj": (SIZE, HIDDEN), "up_proj": (SIZE, HIDDEN), "down_proj": (HIDDEN, SIZE)}
EXCESS_TARGET = 0.15


def write(folder: Path, layout: str) -> None:
    noise = torch.randn(SIZE * HIDDEN).to(torch.float8_e4m3fn if layout == "FP8" else torch.bfloat16)
    tensors = {"gate.weight": torch.randn(EXPERTS, HIDDEN), "shared_expert_gate.weight": torch.randn(1, HIDDEN)}
    if layout == "fused":
        tensors["experts.gate_up_proj"] = noise.view(SIZE, HIDDEN).repeat(EXPERTS, 2, 1)
        tensors["experts.down_proj"] = noise.view(HIDDEN, SIZE).repeat(EXPERTS, 1, 1)
    for expert in ["shared_expert", *(f"experts.{number}" for number in range(EXPERTS) if layout != "fused")]:
        for name, (rows, columns) in MATRICES.items():
            tensors[f"{expert}.{name}.weight"] = noise.view(rows, columns).clone()
            if layout == "FP8":
                tensors[f"{expert}.{name}.weight_scale_inv"] = torch.rand(rows // 128, columns // 128).bfloat16()
    save_file({f"model.layers.0.mlp.{name}": each for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def load(folder: Path) -> tuple[float, int]:
    """Seconds, and by how much the resident memory peaked."""
    with Team() as team:
        device, config = CpuDevice(team), read_config(folder)
        Weight.pack(torch.ones(16, 16), on=team)  # Loads the kernel.
        before, start = peak_bytes(), time.perf_counter()
        with contextlib.closing(SafetensorsWeights(folder)) as source:
            sizes = {"shard": Shard(), "hidden_size": HIDDEN, "norm": config.norm}
            loader = Loader(source=source, method_for=choose_methods(source), device=device, **sizes)
            config.layers[0].mlp.load(loader.within("layers.0.mlp"))
        return time.perf_counter() - start, peak_bytes() - before


def main() -> int:
    weights, excess = (EXPERTS + 1) * 3 * SIZE * HIDDEN * torch.bfloat16.itemsize, 0.0
    for layout in ("fused", "separate", "FP8"):
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            write(Path(folder), layout)
            seconds, peak = fresh.submit(load, Path(folder)).result()
        print(f"{layout}: {seconds:.1f} s, and a peak of {peak / 1e6:.0f} MB for {weights / 1e6:.0f} MB of weights")
        excess = max(excess, peak / weights - 1)
    return int(excess > EXCESS_TARGET)


if __name__ == "__main__":
    sys.exit(main())
