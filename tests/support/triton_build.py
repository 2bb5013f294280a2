"""Compiles the kernels of a model for a GPU that is not there. `python tests/support/triton_build.py` prints a table.

With an architecture as its argument, such as 90, it prints that one's kernels as JSON.

The real layers run on meta tensors, and each launch stops once Triton has compiled it. So what is compiled is what
a server would compile, with the same specialisation.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import attrs
import torch
import triton
from triton.backends.compiler import GPUTarget

from random_weights import RandomWeights
from samebits_engine._backend import PoolSizes, ScheduledChunk
from samebits_engine._checkpoint.hf_config import HfConfig
from samebits_engine._layers.loader import Loader
from samebits_engine._layers.quantization import choose_methods
from samebits_engine._layers.shard import Shard
from samebits_engine._models.registry import FAMILIES
from samebits_engine._models.transformer import Transformer
from samebits_engine._runner.cache_layout import CacheLayout
from samebits_engine._runner.cuda.device import CudaDevice
from samebits_engine._runner.cuda.graph_runner import CudaGraphRunner
from samebits_engine._runner.cuda.kernels import TritonKernels
from samebits_engine._runner.memory_pool import MemoryPool
from samebits_row_kernels import Sampler

ARCHITECTURES = 80, 90
META = torch.device("meta")


def published(model_type, hidden, heads, kv_heads, **settings):
    """With one layer of each kind."""
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    common = {"vocab_size": 248320, "max_position_embeddings": 262144, "num_hidden_layers": 1}
    return FAMILIES[model_type](HfConfig(Path(model_type), common | sizes | settings))


def gdn(value_heads):
    return {
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }


def experts(count, size):
    sizes = dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], size)
    return {"num_experts": count, "num_experts_per_tok": 8} | sizes


YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}
MODELS = {
    "0.8B": published("qwen3_5", 1024, 8, 2, intermediate_size=3584, **gdn(16)),
    "9B": published("qwen3_5", 4096, 16, 4, intermediate_size=12288, **gdn(32)),
    "27B": published("qwen3_5", 5120, 24, 4, intermediate_size=17408, **gdn(48)),
    "35B-A3B": published("qwen3_5_moe", 2048, 16, 2, **gdn(32), **experts(256, 512)),
    # Qwen3-30B-A3B, but with a bias and YaRN, which covers the kernels that only attention-only families use.
    "30B-A3B": published(
        "qwen3_moe", 2048, 32, 4, head_dim=128, attention_bias=True, rope_parameters=YARN, **experts(128, 768)
    ),
}


@attrs.frozen
class Built:
    name: str
    registers: int
    stack_bytes: int
    shared_bytes: int
    tensor_instructions: list[str]
    in_decode: bool = False


@contextlib.contextmanager
def compiling(architecture):
    """Gives a dictionary that fills with a `Built` for each distinct kernel that is launched."""
    built, run = {}, triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )

    def compile_only(function, *arguments, grid, warmup, **options):
        assert grid[0] < 2**31
        assert all(size < 2**16 for size in grid[1:])
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in built:
            built[kernel.hash] = _describe(kernel)

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield built


def _describe(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    products = {" ".join(each) for each in re.findall(r"\b(wgmma|mma)\.\S*?m\d+n\d+(k\d+)", kernel.asm["ptx"])}
    return Built(kernel.name.lstrip("_"), registers, stack, kernel.metadata.shared, sorted(products))


def run_model(config, batches):
    """Launch a model's kernels in both forms of the delta rule. A batch is a list of (start, length)."""
    pools, shard = PoolSizes(pages=20_000, running=256, snapshots=1, step_tokens=4096), Shard()
    for chunked in (False, True):
        device = CudaDevice(META, kernels := TritonKernels(META, chunked=chunked), graphs=False)
        sizes = {"shard": shard, "hidden_size": config.hidden_size, "norm": config.norm}
        loader = Loader(source=RandomWeights(META), method_for=choose_methods(None), device=device, **sizes)
        model, memory = Transformer(config, loader), MemoryPool(CacheLayout(config, shard), pools, device)
        model.bind(memory.layers)
        steps = CudaGraphRunner(config, pools, memory.states, device.zeros((1,)), device)
        for batch in batches:
            pages = range(pools.pages)
            steps.load(
                [ScheduledChunk(slot=n, start=at, tokens=[0] * rows, pages=pages) for n, (at, rows) in enumerate(batch)]
            )
            steps.run(model.forward)
            count = min(len(batch), device.logits_rows)
            logits = device.zeros((count, config.vocab_size))
            model.logits(device.zeros((count, config.hidden_size)), logits, kernels)
            kernels.top_tokens(kernels.log_softmax(logits), count)
            kernels.sample(logits, [Sampler()] * count)


def table(built):
    """The worst of each kernel's variants."""
    names = sorted({each.name for kernels in built.values() for each in kernels})
    lines = [["Kernel", *(f"sm_{architecture}" for architecture in built)], ["---"] * (len(built) + 1)]
    for name in names:
        cells = []
        for kernels in built.values():
            variants = [(each.registers, each.stack_bytes, each.shared_bytes) for each in kernels if each.name == name]
            registers, stack, shared = map(max, zip(*variants, strict=True))
            cells.append(f"{registers} / {stack} / {-(-shared // 1024)}")
        lines.append([f"`{name}`", *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def build(architecture):
    """The kernels of all models. A lone decode comes first, to show which of them other batches compile anew."""
    with compiling(architecture) as built:
        for config in MODELS.values():
            run_model(config, [[(5000, 1)]])
        decode = set(built)
        for config in MODELS.values():
            run_model(config, [[(0, 512)], [(7, 30)] * 128, [(16, 1)] * 17])
    return [attrs.evolve(each, in_decode=key in decode) for key, each in built.items()]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps([attrs.asdict(each) for each in build(int(sys.argv[1]))]))
    else:
        print("Registers / bytes of stack, which hold any spills / KiB of shared memory\n")
        print(table({architecture: build(architecture) for architecture in ARCHITECTURES}))
