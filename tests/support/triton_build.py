"""Compiles the kernels of published models for GPUs that are not there, and prints what they use.

The real engine starts and serves requests on meta tensors, and each distinct launch is compiled. So what is compiled
is what a server would compile, with the same specialisation, and a server finds it in Triton's cache.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import attrs
import triton
from triton.backends.compiler import GPUTarget

import hopper_sass
import quantized_launches
import vision_launches
from meta_engine import load_full_adapter, meta_engine, serve_varied_requests
from published_shapes import SHAPES, shortened
from samebits_engine._distributed.sharding import shard_of
from samebits_engine._runner.cuda.context_check import check_context

ARCHITECTURES = 80, 89, 90, 100
_OPTIONS = {"0.8B": {"gdn": "recurrent"}, "35B-A3B": {"speculate": "mtp"}, "Qwen4-MoE": {"speculate": "mtp"}}
"""So that all shapes together launch all kernels."""
_LONGEST_POLL = 8
_RUN = triton.JITFunction.run
_forked_launches = []
"""What `compile_all` leaves for its processes to inherit, since a launch cannot be pickled."""


@attrs.frozen
class Widening:
    """The inner loop of a product with quantised weights."""

    tile_rows: int
    instructions_per_weight: float
    shared_stores: int
    unpipelined_loads: int
    operand_widths: list[int]
    """How many neighbouring inputs a thread holds of a factor in registers."""
    faults: list[str]
    """Those that `hopper_sass` knows."""


@attrs.frozen
class Built:
    name: str
    registers: int
    stack_bytes: int
    shared_bytes: int
    tensor_instructions: list[str]
    """The families of its matrix instructions, each with the depth that one instruction sums."""
    spills_in_loops: int
    """Loads and stores of local memory in its innermost loops."""
    constants: str
    widening: Widening | None = None


@attrs.frozen
class Launch:
    architecture: int
    function: triton.JITFunction
    arguments: tuple
    options: dict

    @property
    def name(self):
        return self.function.__name__.lstrip("_")

    def compile(self):
        with _target(self.architecture):
            kernel = _RUN(self.function, *self.arguments, grid=None, warmup=True, **self.options)
        given = dict(zip(self.function.arg_names, self.arguments, strict=False)) | self.options
        constants = [f"{name}={value}" for name, value in given.items() if name.isupper() or name.startswith("num_")]
        built = _describe(self.name, kernel, " ".join(constants))
        widens = given.get("LAYOUT") and built.tensor_instructions
        return attrs.evolve(built, widening=_describe_widening(kernel, given)) if widens else built


def _target(architecture):
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    return mock.patch.object(triton.runtime.driver, "_active", driver)


@contextlib.contextmanager
def recording(architecture):
    """Gives a dictionary that fills with a `Launch` for each specialisation of a kernel. Nothing is compiled or run."""
    launches = {}

    def record(function, *arguments, grid, warmup, **options):
        assert grid[0] < 2**31
        assert all(size < 2**16 for size in grid[1:])
        *_, bind = function.device_caches[f"sm_{architecture}"]
        _, specialisation, settings = bind(*arguments, **options)
        key = function.__module__, function.__name__, str(specialisation), str(settings)
        launches.setdefault(key, Launch(architecture, function, arguments, options))

    with _target(architecture), mock.patch.object(triton.JITFunction, "run", record):
        yield launches


@contextlib.contextmanager
def compiling(architecture):
    """Gives a dictionary that, once the block has ended, has a `Built` for each distinct kernel that it launched."""
    built = {}
    with recording(architecture) as launches:
        yield built
    built.update((key, launch.compile()) for key, launch in launches.items())


def _describe(name, kernel, constants):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        dump = [triton.knobs.nvidia.cuobjdump.path, cubin]
        usage = subprocess.check_output([*dump, "-res-usage"], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        spills = 0
        if stack:
            sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)
            spills = spills_in_loops(sass)
    products = tensor_instructions(kernel.asm["ptx"])
    return Built(name, registers, stack, kernel.metadata.shared, products, spills, constants)


def _describe_widening(kernel, given):
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        sass = hopper_sass.disassemble(cubin)
    lines = sass.splitlines()
    loops = ("\n".join(lines[loop.start : loop.stop + 1]) for loop in loops_of(lines))
    loop = min((each for each in loops if "MMA" in each and "F2FP" in each), key=len)
    counts = collections.Counter(re.findall(r"\*/\s+(?:@!?\w+\s+)?([A-Z]\w*)", loop))
    return Widening(
        given["ROWS"],
        round(counts.total() * 32 * given["num_warps"] / (given["COLUMNS"] * given["DEPTH"]), 1),
        counts["STS"] + counts["STSM"],
        counts["LDG"],
        sorted({int(each) for each in re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])}),
        hopper_sass.faults(sass),
    )


def tensor_instructions(ptx):
    found = {" ".join(each) for each in re.findall(r"\b(wgmma|mma)\.\S*?m\d+n\d+(k\d+)", ptx)}
    return sorted(found | {f"tcgen05 {kind}" for kind in re.findall(r"\btcgen05\.mma\S*?kind::(\w+)", ptx)})


def loops_of(lines):
    """A loop runs from a label to a branch back to it.

    Those that only poll a barrier do not count. Nor does the way back from a poll that lies after the kernel's end.
    """
    labels = {}
    for number, line in enumerate(lines):
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = number
        branch = re.search(r"\bBRA\b.*`\((\.L\w+)\)", line)
        if branch and number - labels.get(branch[1], number) > _LONGEST_POLL:
            loop = range(labels[branch[1]], number)
            leaves_poll = "TRYWAIT" in lines[number - 2] and "BRA" in lines[number - 1]
            if not (leaves_poll and any(re.search(r"\*/\s+EXIT", lines[each]) for each in loop)):
                yield loop


def spills_in_loops(sass):
    lines = sass.splitlines()
    loops = [set(loop) for loop in loops_of(lines)]
    innermost = [loop for loop in loops if not any(other < loop for other in loops)]
    return sum(bool(re.search(r"\b(LDL|STL)\b", lines[number])) for number in set().union(*innermost))


def launches_of(config, architecture, *, lora=False, context_ranks=1, **options):
    """All of an engine's launches, and the names of the kernels that only requests made it launch.

    With `context_ranks`, also those of attention on one such rank.
    """
    with recording(architecture) as launches, meta_engine(shortened(config), architecture, **options) as engine:
        if lora:
            load_full_adapter(engine, "full")
        if context_ranks > 1:
            backend, layout = engine._backend, attrs.evolve(engine.options, decode_context_parallel=context_ranks)
            shard = shard_of(0, layout, backend.config)
            check_context(backend.config.attention, shard, layout.chunk_tokens, backend._where)
        at_start = {*launches}
        serve_varied_requests(engine, "full" if lora else None)
    return launches, {launch.name for key, launch in launches.items() if key not in at_start}


def compile_all(launches, jobs):
    if jobs == 1:
        return [launch.compile() for launch in launches]
    _forked_launches[:] = launches
    first = launches[0].compile()  # Triton hashes its own files on first use, which the processes then inherit.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        return [first, *pool.map(_compile_inherited, range(1, len(launches)))]


def _compile_inherited(number):
    return _forked_launches[number].compile()


def build(architecture, shapes, jobs, quantized=(), lora=False, towers=(), context_ranks=1):
    with recording(architecture) as launches:
        for tower in towers:
            vision_launches.launch(tower)
        for case in quantized:
            quantized_launches.launch(case)
    late = set()
    for shape in shapes:
        options = _OPTIONS.get(shape, {})
        own, own_late = launches_of(SHAPES[shape], architecture, lora=lora, context_ranks=context_ranks, **options)
        launches, late = launches | own, late | own_late
    kernels = [attrs.asdict(each) for each in compile_all([*launches.values()], jobs)]
    return {"triton": triton.__version__, "late": sorted(late), "kernels": kernels}


def table(builds):
    """The worst of each kernel's variants."""
    names = sorted({each["name"] for build in builds.values() for each in build["kernels"]})
    lines = [["Kernel", *(f"sm_{architecture}" for architecture in builds)], ["---"] * (len(builds) + 1)]
    for name in names:
        cells = []
        for build in builds.values():
            variants = [each for each in build["kernels"] if each["name"] == name]
            registers, stack, spills, shared = (
                max((each[key] for each in variants), default=0)
                for key in ("registers", "stack_bytes", "spills_in_loops", "shared_bytes")
            )
            cells.append(f"{registers} / {stack} / {spills} / {-(-shared // 1024)}")
        lines.append([f"`{name}`", *cells])
    legend = "Registers / bytes of stack / spill instructions in innermost loops / KiB of shared memory"
    text = [legend, "", *(f"| {' | '.join(line)} |" for line in lines)]
    for architecture, build in builds.items():
        if counts := [each["widening"]["instructions_per_weight"] for each in build["kernels"] if each["widening"]]:
            text += ["", f"Instructions per quantised weight on sm_{architecture}, case by case: {counts}"]
    return "\n".join(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", type=int, default=ARCHITECTURES, help="such as 90")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=[*SHAPES])
    parser.add_argument("--quantized", nargs="+", default=[], metavar="FORMAT:WORK:ROWS", help="such as Q4_K:linear:8")
    parser.add_argument("--lora", action="store_true", help="with an adapter on every layer")
    parser.add_argument("--towers", nargs="*", choices=vision_launches.TOWERS, default=[], help="vision towers")
    parser.add_argument("--context-ranks", type=int, default=1, help="with attention on one of that many ranks")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile")
    parser.add_argument("--json", action="store_true", help="print every variant")
    given = parser.parse_args()
    builds = {
        each: build(each, given.shapes, given.jobs, given.quantized, given.lora, given.towers, given.context_ranks)
        for each in given.architectures
    }
    print(json.dumps(builds) if given.json else table(builds))


if __name__ == "__main__":
    main()
