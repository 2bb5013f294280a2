"""Runs the CPU kernels in a subprocess, compiled for another instruction set: x86's natively, Arm's under QEMU."""

import os
import shutil
import subprocess
import sys

import pytest
from llvmlite import binding

import emulated_arm
import without_jit

FEATURES = {
    "portable": "+avx,+fma",
    "avx2": "+avx2,+fma",
    "avx2-vnni": "+avx2,+fma,+avxvnni",
    "avx512": "+avx512f,+avx512bw,+avx512dq,+avx512vl",
    "arm": "+neon",
    "arm-dot": "+neon,+dotprod",
}
_QEMU_CPUS = {"arm": "cortex-a53", "arm-dot": "neoverse-n1"}


def run_on(processor, *arguments):
    """Run a script with these arguments and its kernels compiled for `processor`. Returns its output."""
    if processor in _QEMU_CPUS:
        if missing := [program for program in emulated_arm.PROGRAMS if not shutil.which(program)]:
            pytest.skip(f"Arm's kernels need {' and '.join(missing)}")
        arguments = emulated_arm.__file__, _QEMU_CPUS[processor], FEATURES[processor], *arguments
    elif missing := set(FEATURES[processor].split(",")) - set(binding.get_host_cpu_features().flatten().split(",")):
        pytest.skip(f"this processor lacks {missing}")
    else:
        arguments = without_jit.__file__, *arguments
    settings = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": FEATURES[processor],
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | settings, text=True)
