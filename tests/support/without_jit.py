"""Runs a Python script, and spares numba the machine code that no kernel uses: `without_jit.py SCRIPT [ARGUMENT ...]`.

A kernel takes numba's optimised LLVM IR and makes its own machine code of that. numba makes some too, for calls from
Python, and this is a fifth or more of a compilation.
"""

import runpy
import sys

from numba.core import codegen


def skip_numbas_machine_code():
    codegen.JITCodeLibrary._finalize_specific = lambda library: None
    codegen.JITCodeLibrary.get_pointer_to_function = lambda library, name: library._ensure_finalized() or 0
    codegen.JITCPUCodegen.set_env = lambda *_: None


if __name__ == "__main__":
    _, *sys.argv = sys.argv
    skip_numbas_machine_code()
    runpy.run_path(sys.argv[0], run_name="__main__")
