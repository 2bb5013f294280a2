"""Runs the CPU kernels in a subprocess, compiled for another x86 instruction set that this processor supports."""

import os
import subprocess
import sys

import pytest
from llvmlite import binding

FEATURES = {
    "portable": "+avx,+fma",
    "avx2": "+avx2,+fma",
    "avx2-vnni": "+avx2,+fma,+avxvnni",
    "avx512": "+avx512f,+avx512bw,+avx512dq,+avx512vl",
}


def run_on(processor, *arguments):
    """Run Python with these arguments and its kernels compiled for `processor`. Returns its output."""
    if missing := set(FEATURES[processor].split(",")) - set(binding.get_host_cpu_features().flatten().split(",")):
        pytest.skip(f"this processor lacks {missing}")
    settings = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": FEATURES[processor],
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | settings, text=True)
