"""Every kernel compiles for sm_80 and sm_90 at the shapes of published models. No GPU is needed."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import triton_rig

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
"""sm_80 has 163 KiB, but sm_86 and sm_89 run the same tiles with less."""
TILED_BY_BATCH = {"linear", "convolve", "expert_linear"}


def build(architecture):
    """In a process of its own, since one compiles or interprets, never both."""
    command = [sys.executable, Path(triton_rig.__file__).with_name("triton_build.py"), str(architecture)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))


@pytest.fixture(scope="module")
def builds():
    with ThreadPoolExecutor() as threads:
        return dict(zip(SHARED_MEMORY, threads.map(build, SHARED_MEMORY), strict=True))


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_kernels_fit_and_do_not_depend_on_the_batch(builds, architecture):
    built = builds[architecture]
    assert {each["name"] for each in built} >= {
        "linear",
        "attend",
        "sample",
        "recurrent",
        "prepare_wy",
        "scan_chunks",
        "route",
    }
    assert [each for each in built if each["shared_bytes"] > SHARED_MEMORY[architecture]] == []
    assert {each["name"] for each in built if not each["in_decode"]} <= TILED_BY_BATCH
    instructions = {name for each in built if each["name"] == "linear" for name in each["tensor_instructions"]}
    assert instructions == {"wgmma k16" if architecture == 90 else "mma k16"}
