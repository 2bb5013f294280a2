"""The processor that kernels are compiled for. It decides tile shapes and instructions, never results.

NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override the host, which is how other instruction sets are tested.
"""

import numba
from llvmlite import binding

TRIPLE: str = binding.get_process_triple()
NAME: str = numba.config.CPU_NAME or binding.get_host_cpu_name()
FEATURES: str = (
    binding.get_host_cpu_features().flatten() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
)

X86 = TRIPLE.startswith("x86_64")
_PRESENT = FEATURES.split(",")
AVX2 = "+avx2" in _PRESENT
AVX512 = "+avx512bw" in _PRESENT
BF16_DOT = AVX512 and "+avx512bf16" in _PRESENT
INT8_DOT = ("+avx512vnni" if AVX512 else "+avxvnni") in _PRESENT

ARM = TRIPLE.startswith(("aarch64", "arm64"))
ARM_DOT = ARM and "+dotprod" in _PRESENT
