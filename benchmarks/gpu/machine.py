"""What the report says of the machine. A child process looks at the GPU, so that this one holds none of its memory."""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import attrs

_OTHER_PACKAGES = "fla-core", "transformers", "numpy"


@attrs.frozen(kw_only=True)
class Machine:
    rehearsal: bool
    card: str
    architecture: int
    free_bytes: int
    cores: int
    driver: str
    versions: dict[str, str]
    commit: str


def inspect(options):
    """Exits with the reason if there is no usable GPU, or if the engine refuses these options."""
    try:
        child = subprocess.run([sys.executable, __file__, json.dumps(options)], stdout=subprocess.PIPE, timeout=120)
    except subprocess.TimeoutExpired:
        sys.exit("torch did not find the GPU within two minutes.")
    if child.returncode:
        sys.exit(1)
    return Machine(**json.loads(child.stdout.splitlines()[-1]))


def _describe(options):
    import torch
    import triton

    from samebits_engine import EngineOptions

    try:
        EngineOptions(**options)
    except (TypeError, ValueError) as error:
        sys.exit(f"The engine refuses these options: {error}")
    driver = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    if rehearsal := bool(triton.knobs.runtime.interpret):
        card, (major, minor), free_bytes = "none: Triton's interpreter", (9, 0), 2**40
    elif not torch.cuda.is_available():
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        sys.exit(
            f"torch {torch.__version__} finds no GPU. It {build}, and the NVIDIA driver is {driver or 'missing'}.\n"
            "`python benchmarks/gpu` runs with any torch from 2.11 on. Without a GPU, TRITON_INTERPRET=1 rehearses it."
        )
    else:
        (major, minor), (free_bytes, total) = torch.cuda.get_device_capability(), torch.cuda.mem_get_info()
        memory = f"{free_bytes / 2**30:.1f} of {total / 2**30:.1f} GiB free"
        card = f"{torch.cuda.get_device_name()}, sm_{major}{minor}, {memory}"
        if major < 8:
            sys.exit(f"{card}: bfloat16 takes sm_80 or later.")
    versions = {"Python": platform.python_version(), "torch": torch.__version__, "triton": triton.__version__}
    commit = _first_line("git", "-C", Path(__file__).parent, "describe", "--always", "--dirty", "--abbrev=10")
    return Machine(
        rehearsal=rehearsal,
        card=card,
        architecture=10 * major + minor,
        free_bytes=free_bytes,
        cores=len(os.sched_getaffinity(0)),
        driver=driver or "unknown",
        versions=versions | {"CUDA": torch.version.cuda or "none"} | {name: _version(name) for name in _OTHER_PACKAGES},
        commit=commit or "unknown",
    )


def _version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def _first_line(program, *arguments):
    if not shutil.which(program):
        return None
    child = subprocess.run([program, *arguments], capture_output=True, text=True)
    return None if child.returncode else child.stdout.partition("\n")[0].strip()


if __name__ == "__main__":
    print(json.dumps(attrs.asdict(_describe(json.loads(sys.argv[1])))))
