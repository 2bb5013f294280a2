"""Runs a Python script here, and its CPU kernels on an emulated Arm processor.

    python emulated_arm.py QEMU_CPU LLVM_FEATURES SCRIPT [ARGUMENT ...]

Emulating Python, torch and the compiler too would take a quarter of an hour. So the kernels are cross-compiled, and
linked into a small program that `qemu-aarch64` runs. Each list of launches is sent to it with copies of its tensors.
"""

import ctypes
import mmap
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from llvmlite import binding

PROGRAMS = "qemu-aarch64", "aarch64-linux-gnu-gcc"
BASE, SIZE = 1 << 32, 1 << 30
"""Where the emulated program maps the memory that it shares with this process."""

# Shared memory starts with the arguments of the thread pool's loop, whose result replaces the first.
DRIVER = r"""
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int64_t samebits_work(int64_t launches, int64_t scratch, int64_t *words);

int main(int count, char **arguments) {
    int64_t *shared = mmap((void *)BASE, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, atoi(arguments[1]), 0);
    const unsigned flush_to_zero = 1 << 24;  /* The kernels must turn this off, and then on again. */
    __builtin_aarch64_set_fpcr(flush_to_zero);
    for (char byte; read(0, &byte, 1) == 1; write(1, &byte, 1)) {
        shared[0] = samebits_work(shared[0], shared[1], shared + 2);
        if (__builtin_aarch64_get_fpcr() != flush_to_zero) return 1;
    }
    return 0;
}
"""


class Qemu:
    """The emulated program. It is linked again, and restarted, when a new kernel is needed."""

    def __init__(self, cpu, folder):
        self._cpu, self._folder, self._process = cpu, folder, None
        self._file = (folder / "memory").open("w+b")
        self._file.truncate(SIZE)
        self.memory = np.frombuffer(mmap.mmap(self._file.fileno(), SIZE), np.uint8)
        self.addresses = {}
        self._gcc("-c", f"-DBASE={BASE}", f"-DSIZE={SIZE}", "-xc", "-", "-o", "driver.o", input=DRIVER)

    def _gcc(self, *arguments, **options):
        subprocess.run(["aarch64-linux-gnu-gcc", *arguments], cwd=self._folder, check=True, text=True, **options)

    def load(self, kernels):
        if not (missing := [kernel for kernel in kernels if kernel._symbol not in self.addresses]):
            return
        self.close()
        for kernel in missing:
            (self._folder / f"{kernel._symbol}.o").write_bytes(kernel._object_code())
        program, memory = self._folder / "program", self._file.fileno()
        self._gcc("-static", *self._folder.glob("*.o"), "-lm", "-o", program)
        symbols = map(str.split, subprocess.check_output(["aarch64-linux-gnu-nm", program], text=True).splitlines())
        self.addresses = {fields[2]: int(fields[0], 16) for fields in symbols if len(fields) == 3}
        command = "qemu-aarch64", "-cpu", self._cpu, program, str(memory)
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[memory])

    def run(self, used):
        self._process.stdin.write(b".")
        self._process.stdin.flush()
        if not self._process.stdout.read(1):
            raise RuntimeError(f"the emulated kernels ended with status {self._process.wait()}")

    def close(self):
        if self._process:
            self._process.communicate()


def compile_for_arm(features):
    """numba itself is given plain ARMv8.0, as on a processor whose name LLVM does not know."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.get_process_triple = binding.get_default_triple = lambda: "aarch64-unknown-linux-gnu"
    from numba.core import config, registry

    from without_jit import skip_numbas_machine_code

    skip_numbas_machine_code()
    config.CPU_NAME, config.CPU_FEATURES = "generic", "+neon"
    registry.cpu_target.target_context.codegen()
    config.CPU_FEATURES = features


def run_kernels_on(emulator):
    """Replace the thread pool's way of running launches. A kernel's address becomes its `id` until it is sent."""
    from samebits_row_kernels._cpu.runtime import thread_pool
    from samebits_row_kernels._cpu.runtime.kernel import SCRATCH_FLOATS, Kernel

    def run(team, launches, table):
        arguments = [argument for launch in launches for argument in (launch.kernel, *launch.arguments)]
        kernels = {thread_pool._work, *(argument for argument in arguments if isinstance(argument, Kernel))}
        emulator.load(kernels)
        moved, copies, used = {id(kernel): emulator.addresses[kernel._symbol] for kernel in kernels}, {}, 64

        def send(values):
            nonlocal used
            start, used = used, used + -(-values.nbytes // 64) * 64
            emulator.memory[start : start + values.nbytes] = values.view(np.uint8)
            return start

        for tensor in arguments:
            if isinstance(tensor, torch.Tensor) and tensor.data_ptr():
                origin, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
                if origin not in copies:
                    original = np.frombuffer((ctypes.c_uint8 * size).from_address(origin), np.uint8)
                    copies[origin] = original, send(original)
                moved[tensor.data_ptr()] = BASE + copies[origin][1] + tensor.data_ptr() - origin
        table = send(np.array([moved.get(word, word) for word in table.tolist()], np.int64))
        counters = send(np.zeros(len(launches) * thread_pool._COUNTER_WORDS, np.int64))
        header = emulator.memory[:32].view(np.int64)
        header[:] = len(launches), BASE + SIZE - 4 * SCRATCH_FLOATS, BASE + table, BASE + counters
        emulator.run(used)
        for original, start in copies.values():
            if not np.array_equal(original, result := emulator.memory[start : start + len(original)]):
                original[:] = result  # Only if changed, since a checkpoint may be mapped read-only.
        if header[0]:
            raise IndexError(launches[header[0] - 1].kernel.name)

    Kernel.address = property(id)
    thread_pool.Team._run = run


if __name__ == "__main__":
    _, cpu, features, *sys.argv = sys.argv
    compile_for_arm(features)
    with tempfile.TemporaryDirectory() as folder:
        run_kernels_on(qemu := Qemu(cpu, Path(folder)))
        runpy.run_path(sys.argv[0], run_name="__main__")
        assert qemu.addresses, "the script ran no kernel"
        qemu.close()
