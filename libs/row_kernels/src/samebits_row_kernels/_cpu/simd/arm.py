"""Arm's dot-product instruction, `sdot`, and four instructions that replace it on ARMv8.0.

numba generates machine code of its own for each function, which kernels never use. It goes by the features that LLVM
detects, which may lack `sdot` although the processor has it, and LLVM would then abort. So numba sees a call of an
external function, which becomes the instruction when the kernel's own code is generated.
"""

from typing import Any

from llvmlite import binding, ir

from . import target
from .vector import I32, emit_call

_PLACEHOLDER, _SDOT = "samebits_sdot", "llvm.aarch64.neon.sdot.v4i32.v16i8"
_WORDS, _SHORTS, _BYTES = (ir.VectorType(ir.IntType(bits), 128 // bits) for bits in (32, 16, 8))


def _sdot(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    binding.add_symbol(_PLACEHOLDER, 1)  # numba's linker needs an address, which is never called.
    call = emit_call(builder, _PLACEHOLDER, _WORDS, sums, a, b)
    call.callee.attributes.update(("readnone", "nounwind"))
    return call


def _widening_dot(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    products = []
    for first in (0, 8):
        lanes = ir.VectorType(I32, 8)(list(range(first, first + 8)))
        halves = (builder.shuffle_vector(x, x, lanes) for x in (a, b))
        products.append(emit_call(builder, "llvm.aarch64.neon.smull.v8i16", _SHORTS, *halves))
    pairs = emit_call(builder, "llvm.aarch64.neon.addp.v8i16", _SHORTS, *products)
    return builder.add(sums, emit_call(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", _WORDS, pairs))


def emit_sdot(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Add to each 32-bit lane of `sums` the four products of the signed bytes in that lane of `a` and `b`.

    All three are vectors of 32-bit words, one or more registers wide. `b` must not hold -128, so that the sum of two
    products fits in 16 bits.
    """
    dot, registers = _sdot if target.ARM_DOT else _widening_dot, []
    for first in range(0, sums.type.count, _WORDS.count):
        lanes = _WORDS(list(range(first, first + _WORDS.count)))
        start, *factors = (builder.shuffle_vector(x, x, lanes) for x in (sums, a, b))
        registers.append(dot(builder, start, *(builder.bitcast(x, _BYTES) for x in factors)))
    while len(registers) > 1:
        count = 2 * registers[0].type.count
        lanes = ir.VectorType(I32, count)(list(range(count)))
        registers = [builder.shuffle_vector(*registers[i : i + 2], lanes) for i in range(0, len(registers), 2)]
    return registers[0]


def resolve_sdot(llvm_ir: str) -> str:
    return llvm_ir.replace(f"@{_PLACEHOLDER}(", f"@{_SDOT}(")
