"""Time and peak memory to load weights. Needs Linux. Exits with 1 if the peak is much more than the files' size.

usage: python benchmarks/loading.py [MODEL]

Without a model, it loads one layer of Qwen3.5-35B-A3B's shape, with random weights, from each published layout. That
needs 4 GB of memory and 2 GB of disk.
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

from samebits_engine import fetch_checkpoint
from samebits_engine._checkpoint.weights import SafetensorsWeights
from samebits_engine._layers.loader import Loader
from samebits_engine._layers.quantization import choose_methods
from samebits_engine._layers.shard import Shard
from samebits_engine._models.registry import read_config
from samebits_engine._runner.cpu.device import CpuDevice
from samebits_engine._runner.cpu.runner import CpuRunner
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
TARGET = 1.15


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


def load_model(path: Path) -> tuple[float, int]:
    before, start = peak_bytes(), time.perf_counter()
    with contextlib.closing(CpuRunner(path)):
        return time.perf_counter() - start, peak_bytes() - before


def measure(name: str, function, path: Path) -> float:
    """The peak over the files' size. A first process compiles the kernels, which takes memory of its own."""
    for _ in range(2):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, peak = fresh.submit(function, path).result()
    size = sum(file.stat().st_size for file in (path.glob("*.safetensors") if path.is_dir() else [path]))
    print(
        f"{name}: {seconds:.1f} s, and a peak of {peak / 1e6:.0f} MB, {peak / size:.2f} times the {size / 1e6:.0f} MB"
    )
    return peak / size


def measure_layout(layout: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), layout)
        return measure(layout, load, Path(folder))


if __name__ == "__main__":
    ratios = [measure(model, load_model, fetch_checkpoint(model)) for model in sys.argv[1:]]
    sys.exit(int(max(ratios or map(measure_layout, ("fused", "separate", "FP8"))) > TARGET))
