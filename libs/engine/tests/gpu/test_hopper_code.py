"""The installed Triton's machine code for an H100 has none of the faults that `hopper_sass` knows. No GPU is needed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import triton_rig  # noqa: F401  # isort: skip

import hopper_sass

BUILD = """
from published_shapes import SHAPES
from triton_build import launches_of

launches, _ = launches_of(SHAPES["9B"], 90, context_ranks=2)
for launch in launches.values():
    if launch.name in ("attend", "attend_splits", "scan_chunks"):
        launch.compile()
"""
"""The kernels whose products take a factor from registers."""

DESCRIPTOR = ["UMOV UR6, 0x40", "UMOV UR7, 0x40000040"]
PRODUCT = "HGMMA.64x16x16.F32.BF16 R8, R4, gdesc[UR4].tnspB, R8, gsb0"
OTHER_PRODUCT = "HGMMA.64x16x16.F32.BF16 R24, R20, gdesc[UR4], R24, gsb0"
WAIT, WAIT_FOR_OLDER = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"


def faulty(*lines):
    sass = "\n".join(line if line.endswith(":") else f"/*0a10*/ {line} ;" for line in [*lines, "EXIT"])
    return [fault.partition(": ")[2] for fault in hopper_sass.faults(sass)]


def test_a_descriptor_must_be_written_on_every_path():
    assert faulty(*DESCRIPTOR, PRODUCT, WAIT) == []
    assert faulty("@P0 BRA `(.L_x_0)", *DESCRIPTOR, ".L_x_0:", PRODUCT, WAIT) == [PRODUCT]
    unwritten = "UIADD3 UR6, UP0, UR45, 0x40, URZ"
    assert faulty(*DESCRIPTOR, unwritten, PRODUCT, WAIT) == [unwritten]


@pytest.mark.parametrize("use", ["MOV R7, RZ", "LDS.128 R12, [R2]", "FADD R0, R15, R1"])
def test_the_registers_of_a_product_are_busy_until_it_is_waited_for(use):
    assert faulty(*DESCRIPTOR, PRODUCT, "MOV R16, R4", WAIT, use) == []
    assert faulty(*DESCRIPTOR, PRODUCT, OTHER_PRODUCT, WAIT_FOR_OLDER, use, WAIT) == []
    assert faulty(*DESCRIPTOR, OTHER_PRODUCT, PRODUCT, WAIT_FOR_OLDER, use, WAIT) == [use]
    assert faulty(*DESCRIPTOR, ".L_x_0:", use, PRODUCT, "@P0 BRA `(.L_x_0)", WAIT) == [use]


def test_attention_and_the_delta_rule_are_assembled_correctly(tmp_path):
    """In a process of its own, since one that interprets cannot compile."""
    path = os.pathsep.join(filter(None, [str(Path(hopper_sass.__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", BUILD], env=environment, check=True)
    kernels = {cubin: hopper_sass.disassemble(cubin) for cubin in tmp_path.glob("*/*.cubin")}
    # Two tiles of attention. The self-test adds no variant, since it checks those that serve.
    with_products = sorted(cubin.stem for cubin, sass in kernels.items() if "HGMMA" in sass)
    assert with_products == [*["_attend"] * 2, *["_attend_splits"] * 2, "scan_chunks"]
    assert [(cubin.stem, fault) for cubin, sass in kernels.items() for fault in hopper_sass.faults(sass)] == []
