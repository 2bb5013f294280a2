"""The engine's kernels compile for four architectures, with the oldest and the newest Triton. No GPU is needed.

TRITONS names the folder that `triton_versions.py` has filled. Each pair of a Triton and an architecture compiles one
published shape, or with ALL_SHAPES=1 every one.
"""

import json
import os
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

import triton_versions
from published_shapes import SHAPES

pytestmark = pytest.mark.skipif("TRITONS" not in os.environ, reason="run by `hatch run test:builds`")

OLDEST, NEWEST = triton_versions.VERSIONS
MATRIX = {
    (OLDEST, 80): "30B-A3B",
    (OLDEST, 89): "27B",
    (OLDEST, 90): "35B-A3B",
    (OLDEST, 100): "0.8B",
    (NEWEST, 80): "0.8B",
    (NEWEST, 89): "30B-A3B",
    (NEWEST, 90): "9B",
    (NEWEST, 100): "9B",
}
SHARED_KIB = {80: 99, 89: 99, 90: 227, 100: 227}
"""sm_80 has 163 KiB, but sm_86 runs the same tiles with less."""
MOST_STACK_BYTES = 512
"""Room for registers that are spilled outside the inner loops."""
WITH_AN_ARRAY = {"rotary_angles"}
"""libdevice's sine keeps one on the stack, for the reduction of large angles."""


@pytest.fixture(scope="module", params=MATRIX, ids=lambda cell: "triton_{}-sm_{}".format(*cell))
def build(request):
    """In a process of its own, since a process has one Triton, which either compiles or interprets."""
    version, architecture = request.param
    shapes = SHAPES if os.environ.get("ALL_SHAPES") == "1" else [MATRIX[request.param]]
    script = Path(triton_versions.__file__).with_name("triton_build.py")
    path = [str(triton_versions.folder_of(version, os.environ["TRITONS"])), os.environ.get("PYTHONPATH")]
    output = subprocess.check_output(
        [sys.executable, script, str(architecture), "--json", "--shapes", *shapes],
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(filter(None, path))},
    )
    (build,) = json.loads(output).values()
    assert build["triton"] == version
    assert len({each["name"] for each in build["kernels"]}) > 10
    return build | {"architecture": architecture}


def test_the_oldest_triton_is_the_one_that_the_package_asks_for():
    extras = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert f"triton>={OLDEST.removesuffix('.0')}" in extras["cuda"]


def test_kernels_fit_the_shared_memory(build):
    for kernel in build["kernels"]:
        assert kernel["shared_bytes"] <= 1024 * SHARED_KIB[build["architecture"]], str(kernel)


def test_inner_loops_do_not_spill(build):
    for kernel in build["kernels"]:
        assert kernel["stack_bytes"] <= MOST_STACK_BYTES, str(kernel)
        if kernel["name"] not in WITH_AN_ARRAY:
            assert kernel["spills_in_loops"] == 0, str(kernel)


def test_requests_need_no_kernel_that_start_up_has_not_compiled(build):
    assert build["late"] == []


def test_all_variants_of_a_kernel_use_the_same_tensor_core_instructions(build):
    """The batch chooses the variant, and two families of instructions need not round a sum alike."""
    families = defaultdict(set)
    for each in build["kernels"]:
        families[each["name"]].add(tuple(each["tensor_instructions"]))
    assert {name: found for name, found in families.items() if len(found) > 1} == {}
    expected = {90: "wgmma k16", 100: "tcgen05 f16"}.get(build["architecture"], "mma k16")
    assert families["linear"] == {(expected,)}
    assert families["expert_linear"] | families["linear_tma"] <= families["linear"]
