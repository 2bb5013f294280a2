"""Every kernel compiles for sm_80 and sm_90 at the shapes of published models. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import triton_rig

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
"""sm_80 has 163 KiB, but sm_86 and sm_89 run the same tiles with less."""
TILED_BY_BATCH = {"linear", "convolve", "expert_linear"}


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_kernels_fit_and_do_not_depend_on_the_batch(architecture):
    """A process compiles or interprets, never both."""
    script = Path(triton_rig.__file__).with_name("triton_build.py")
    command, environment = [sys.executable, script, str(architecture)], os.environ | {"TRITON_INTERPRET": "0"}
    built = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    assert {each["name"] for each in built} >= {"linear", "attend", "sample", "recur", "solve", "carry", "route"}
    assert [each for each in built if each["shared_bytes"] > SHARED_MEMORY[architecture]] == []
    assert {each["name"] for each in built if not each["in_decode"]} <= TILED_BY_BATCH
    instructions = {name for each in built if each["name"] == "linear" for name in each["tensor_instructions"]}
    assert instructions == {"wgmma k16" if architecture == 90 else "mma k16"}
