"""The engine's kernels compile for four architectures, with the oldest and the newest Triton. No GPU is needed.

TRITONS names the folder that `triton_versions.py` has filled. Each pair of a Triton and an architecture compiles one
published shape and a few kernels for quantised weights, or with ALL_SHAPES=1 every shape and every sample format.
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
from quantized import FORMATS

pytestmark = pytest.mark.skipif("TRITONS" not in os.environ, reason="run by `hatch run test:builds`")

OLDEST, NEWEST = triton_versions.VERSIONS
MATRIX = {
    (OLDEST, 80): "30B-A3B",
    (OLDEST, 89): "27B",
    (OLDEST, 90): "Qwen4-MoE",  # It has the kernels of 35B-A3B, and its own.
    (OLDEST, 100): "0.8B",
    (NEWEST, 80): "0.8B",
    (NEWEST, 89): "30B-A3B",
    (NEWEST, 90): "9B",
    (NEWEST, 100): "Olmo-7B",
}
QUANTIZED = {
    (OLDEST, 80): "FP8:linear:8 Q3_K:experts:8192 Q4_K:embed:8",
    (OLDEST, 89): "IQ2:linear:32 GPTQ:experts:8 Q4_K:linear:64",
    (OLDEST, 90): "Q4_K:linear:8 Q6_K:experts:8 NVFP4:experts:8192 Q8_0:linear:2048",
    (OLDEST, 100): "Q5_1:linear:8 GPTQ:linear:1024 IQ4:linear:1024",
    (NEWEST, 80): "Q4_K:linear:8 W8:experts:128",
    (NEWEST, 89): "Q5_1:linear:1024 GPTQ:embed:8 Q4_K:silu_and_mul:8",
    (NEWEST, 90): "GPTQ:linear:8 IQ4:linear:128 FP8:experts:128",
    (NEWEST, 100): "MXFP4:experts:8",
}
WITH_LORA = {(OLDEST, 90), (NEWEST, 80)}
"""A model with experts and a dense one."""
WITH_CONTEXT_RANKS = {(OLDEST, 89), (OLDEST, 100), (NEWEST, 80), (NEWEST, 90)}
TOWERS = {(OLDEST, 90): ["large"], (NEWEST, 80): ["small"]}
ALL_ROWS = {
    "linear": [8, 64, 1024, 2048],
    "gate_up": [32, 1024],
    "down": [32, 64, 128, 1024],
    "experts": [8, 128, 512, 1024, 8192],
    "embed": [8],
}
"""Steps that reach the default tiles, from the lowest to the tallest."""
ALL_QUANTIZED = [f"{name}:{work}:{rows}" for name in FORMATS for work, counts in ALL_ROWS.items() for rows in counts]
MOST_INSTRUCTIONS_PER_WEIGHT = 10
"""It is about 25 if Triton widens the weights in another layout than the tensor core's."""
SHARED_KIB = {80: 99, 89: 99, 90: 227, 100: 227}
"""sm_80 has 163 KiB, but sm_86 runs the same tiles with less."""
MOST_STACK_BYTES = 512
"""Room for registers that are spilled outside the inner loops."""
WITH_AN_ARRAY = {"rotary_angles"}
"""libdevice's sine keeps one on the stack, for the reduction of large angles."""


@pytest.fixture(scope="module", params=MATRIX, ids=lambda cell: "triton_{}-sm_{}".format(*cell))
def build(request):
    """In a process of its own, since a process has one Triton, which either compiles or interprets."""
    (version, architecture), everything = request.param, os.environ.get("ALL_SHAPES") == "1"
    shapes = SHAPES if everything else [MATRIX[request.param]]
    cases = ALL_QUANTIZED if everything else QUANTIZED[request.param].split()
    script = Path(triton_versions.__file__).with_name("triton_build.py")
    path = [str(triton_versions.folder_of(version, os.environ["TRITONS"])), os.environ.get("PYTHONPATH")]
    lora = ["--lora"] if everything or request.param in WITH_LORA else []
    towers = ["--towers", *(["small", "large"] if everything else TOWERS.get(request.param, []))]
    ranks = 8 if everything else 2 if request.param in WITH_CONTEXT_RANKS else 1
    output = subprocess.check_output(
        [
            sys.executable,
            script,
            str(architecture),
            "--json",
            *lora,
            *towers,
            f"--context-ranks={ranks}",
            "--shapes",
            *shapes,
            "--quantized",
            *cases,
        ],
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(filter(None, path))},
    )
    (build,) = json.loads(output).values()
    assert build["triton"] == version
    assert len({each["name"] for each in build["kernels"]}) > 10
    assert bool(lora) == ({"lora_shrink", "lora_expand"} < {each["name"] for each in build["kernels"]})
    assert (ranks > 1) == ({"attend_splits", "merge_partials"} < {each["name"] for each in build["kernels"]})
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
    spilling = [
        str(kernel)
        for kernel in build["kernels"]
        if kernel["stack_bytes"] > MOST_STACK_BYTES
        or (kernel["spills_in_loops"] and kernel["name"] not in WITH_AN_ARRAY)
    ]
    assert not spilling, "\n".join(spilling)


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
    for name in ("expert_linear", "linear_tma", "lora_shrink", "lora_expand"):
        assert families[name] <= families["linear"], name
    assert families["attend_splits"] <= families["attend"]


def test_quantised_weights_are_widened_in_registers_and_summed_in_the_order_of_bfloat16(build):
    """If a thread held more than two neighbouring inputs, one instruction would sum other inputs than in bfloat16."""
    loops = [(kernel, kernel["widening"]) for kernel in build["kernels"] if kernel["widening"]]
    assert loops
    for kernel, loop in loops:
        assert loop["operand_widths"] == ([] if build["architecture"] == 100 else [2]), str(kernel)
        assert (loop["shared_stores"], loop["unpipelined_loads"], loop["faults"]) == (0, 0, []), str(kernel)
        warps_per_weight = 2 if build["architecture"] < 90 and loop["tile_rows"] > 32 else 1
        assert loop["instructions_per_weight"] <= warps_per_weight * MOST_INSTRUCTIONS_PER_WEIGHT, str(kernel)
