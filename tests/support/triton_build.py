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

from samebits_engine._backend import PoolSizes, ScheduledChunk
from samebits_engine._checkpoint.config import DeltaShape, ExpertShape, ModelConfig, Rope
from samebits_engine._layers.cache_layout import CacheLayout
from samebits_engine._layers.shard import Shard
from samebits_engine._layers.transformer import Transformer
from samebits_engine._runner.cuda.device import CudaDevice
from samebits_engine._runner.cuda.kernels import ChunkedForm, triton_kernels
from samebits_engine._runner.graph_runner import GraphRunner
from samebits_engine._runner.state_pool import StatePool
from samebits_row_kernels import Sampler

ARCHITECTURES = 80, 90
META = torch.device("meta")


def qwen(hidden, intermediate, heads, kv_heads, value_heads, experts=None):
    """One layer of each kind."""
    return ModelConfig(
        qwen=True,
        recurrent=(True, False),
        vocabulary=248320,
        context=262144,
        hidden=hidden,
        intermediate=intermediate,
        heads=heads,
        kv_heads=kv_heads,
        head_size=256,
        eps=1e-6,
        tied_head=False,
        rope=Rope(dimensions=64, base=1e7),
        delta=DeltaShape(key_heads=16, value_heads=value_heads, key_size=128, value_size=128),
        experts=experts,
    )


EXPERTS = ExpertShape(layers=(0, 1), count=256, top=8, size=512, shared_size=512, normalize=True)
MODELS = {
    "0.8B": qwen(1024, 3584, 8, 2, 16),
    "9B": qwen(4096, 12288, 16, 4, 32),
    "27B": qwen(5120, 17408, 24, 4, 48),
    "35B-A3B": qwen(2048, 0, 16, 2, 32, EXPERTS),
}


class MadeUpTensors:
    """A checkpoint with whatever tensor is asked for."""

    def read(self, name, *shape):
        return torch.empty(shape, device=META)

    def pieces(self, name, *shape, **options):
        yield 0, torch.empty(shape, device=META)

    def check_all_read(self):
        pass

    def pass_over(self, prefixes):
        pass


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
    pools, cache_layout = (
        PoolSizes(pages=20_000, running=256, snapshots=1, step_tokens=4096),
        CacheLayout(config, Shard()),
    )
    plain, chunked = triton_kernels(META), ChunkedForm()
    for kernels in (plain, chunked.install(plain)):
        device = CudaDevice(META, kernels, graphs=False)
        decoder = Transformer(config, MadeUpTensors(), device, cache_layout.shard)
        *heads, page = cache_layout.page_shape
        kv = device.zeros((*heads, pools.pages, page), torch.bfloat16)
        steps = GraphRunner(cache_layout, pools, kv, StatePool(pools, cache_layout.state_size, device), device)
        for batch in batches:
            pages = range(pools.pages)
            steps.load(
                [ScheduledChunk(slot=n, start=at, tokens=[0] * rows, pages=pages) for n, (at, rows) in enumerate(batch)]
            )
            steps.run(decoder.hidden_states)
            count = min(len(batch), device.logits_rows)
            logits = device.zeros((count, config.vocabulary))
            decoder.logits(device.zeros((count, config.hidden)), logits, kernels)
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
