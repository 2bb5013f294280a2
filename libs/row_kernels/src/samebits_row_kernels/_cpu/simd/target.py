"""The processor that kernels are compiled for. It decides tile shapes and instructions, never results.

NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override the host, which is how other instruction sets are tested.
"""

import ctypes
import sys

import numba
from llvmlite import binding

TRIPLE: str = binding.get_process_triple()
X86 = TRIPLE.startswith("x86_64")
ARM = TRIPLE.startswith(("aarch64", "arm64"))

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def _has_arm_dot() -> bool:
    """LLVM leaves this feature out of the host's, and cannot infer it from the name of a new or virtual processor."""
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    return sys.platform == "darwin"  # Every Arm Mac has it.


def _host_features() -> str:
    features = binding.get_host_cpu_features()
    if ARM:
        features["dotprod"] = _has_arm_dot()
    return str(features.flatten())


NAME: str = numba.config.CPU_NAME or binding.get_host_cpu_name()
FEATURES: str = _host_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES

_PRESENT = FEATURES.split(",")
AVX2 = "+avx2" in _PRESENT
AVX512 = "+avx512bw" in _PRESENT
BF16_DOT = AVX512 and "+avx512bf16" in _PRESENT
INT8_DOT = ("+avx512vnni" if AVX512 else "+avxvnni") in _PRESENT
"""x86's dot product of unsigned and signed bytes (VNNI)."""
ARM_DOT = "+dotprod" in _PRESENT
"""Arm's dot product of signed bytes."""
