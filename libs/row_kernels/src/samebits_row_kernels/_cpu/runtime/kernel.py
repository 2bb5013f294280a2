"""The JIT compiler: turns a Python function into machine code for this processor, through numba and LLVM.

The code is compiled at the kernel's first use and cached on disk. It refers to nothing in numba's runtime.
"""

import functools
import inspect
import itertools
import logging
import struct
import threading
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numba
import torch
from llvmlite import binding, ir
from numba import types

from ..simd import target
from ..simd.arm import resolve_sdot
from ..simd.vector import I64, instruction
from .kernel_cache import cache_path, read_cached, write_cached

SCRATCH_FLOATS = 1 << 18
_SCALARS = {int: types.int64, float: types.float32}
_log = logging.getLogger(__name__)

Argument: TypeAlias = "torch.Tensor | int | float | Kernel"
"""A kernel is passed as an `int`, its address, for `call_kernel`."""


def _emit_call_kernel(builder: Any, function: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(I64, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(function, signature.as_pointer()), arguments)


call_kernel = instruction(types.int64, _emit_call_kernel)
"""call_kernel(address, task, scratch, argument words) runs one task from compiled code, and returns its status."""


@attrs.frozen(eq=False)
class Launch:
    """A kernel with its arguments, whose tensors it keeps alive."""

    kernel: "Kernel"
    tasks: int
    words: list[int]
    arguments: tuple[Argument, ...]


class Kernel:
    """A decorator that makes a CPU kernel of a function. A launch calls it once for each task, on any thread.

    The function's first two parameters are the task's number and its thread's scratch memory, which holds 2**18 floats.
    The annotations of the others say how they are passed: `int`, `float` (FP32) or a pointer type. It returns 0, or 1
    if an index is out of range, which raises IndexError. Tasks must write disjoint memory.
    """

    def __init__(self, body: Callable[..., int], name: str | None = None) -> None:
        self._body = body
        self._lock = threading.Lock()
        self._code: Any = None
        self.name = name or body.__name__.strip("_")
        # Taken at import, so that an upgrade under a running process cannot file old code under the new sources' key.
        self._cache_path = cache_path(body.__module__, self.name)
        self._parameter_types = [
            _SCALARS.get(parameter.annotation) or typing.get_args(parameter.annotation)[1]
            for parameter in list(inspect.signature(body).parameters.values())[2:]
        ]

    def launch(self, tasks: int, *arguments: Argument) -> Launch:
        """Bind the arguments, for `submit`. Each becomes a 64-bit word, or two for a pointer with a row stride."""
        words = []
        for kind, argument in zip(self._parameter_types, arguments, strict=True):
            if isinstance(argument, torch.Tensor):
                words.append(argument.data_ptr())
                if isinstance(kind, types.BaseTuple):
                    words.append(argument.stride(0))
            elif isinstance(argument, Kernel):
                words.append(argument.address)
            elif kind is types.float32:
                words.append(struct.unpack("q", struct.pack("d", argument))[0])
            else:
                words.append(int(argument))
        return Launch(self, tasks, words, arguments)

    @functools.cached_property
    def address(self) -> int:
        """The address of the compiled C function (task, scratch, argument words) -> status."""
        with self._lock:
            if self._code is None:
                code = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
                code.add_object_file(binding.ObjectFileRef.from_data(self._object_code()))
                code.finalize_object()
                self._code = code  # Only now, or a call after a failed compilation would jump to address 0.
            return int(self._code.get_function_address(self._symbol))

    @property
    def _symbol(self) -> str:
        return f"samebits_{self.name}"

    def _object_code(self) -> bytes:
        code = read_cached(self._cache_path)
        if code is None:
            _log.info("compiling the kernel %s for this processor; later starts will reuse it", self.name)
            code = self._compile()
            write_cached(self._cache_path, code)
        return code

    def _compile(self) -> bytes:
        parameters = types.int64, types.CPointer(types.float32), *self._parameter_types
        compiled = numba.cfunc(types.int64(*parameters), error_model="numpy", _nrt=False)(self._body)
        module = binding.parse_assembly(resolve_sdot(compiled.inspect_llvm()))
        module.link_in(binding.parse_assembly(str(_entry_point(self._symbol, compiled.native_name, parameters))))
        # Keep only the entry point. The rest refers to numba's runtime, which a start from the cache need not load.
        for value in (*module.functions, *module.global_variables):
            if value.name != self._symbol and not value.is_declaration and value.linkage != binding.Linkage.appending:
                value.linkage = binding.Linkage.internal
        machine = _machine()
        passes = binding.create_new_module_pass_manager()
        passes.add_ipsccp_pass()  # Finds that the body cannot raise, so that numba's code for exceptions is dropped.
        passes.add_simplify_cfg_pass()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(module))


def _machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(target.TRIPLE).create_target_machine(
        cpu=target.NAME, features=target.FEATURES, opt=3, jit=True
    )


def _entry_point(symbol: str, body: str, parameters: Sequence[Any]) -> ir.Module:
    """A function that turns the words of `Kernel.launch` back into typed arguments, and calls `body` with them.

    It is written in LLVM IR, because numba would optimise and compile the whole kernel once more for a caller.
    """
    data_models = numba.core.datamodel.default_manager
    module, passed = ir.Module(), [data_models[kind].get_value_type() for kind in parameters]
    entry = ir.Function(module, ir.FunctionType(I64, [*passed[:2], I64.as_pointer()]), symbol)
    builder, (task, scratch, words), places = ir.IRBuilder(entry.append_basic_block()), entry.args, itertools.count()

    def read(kind: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            value = data_models[kind].get_value_type()(None)
            for i, part in enumerate(kind):
                value = builder.insert_value(value, read(part), i)
            return value
        word = builder.load(builder.gep(words, [I64(next(places))]))
        if kind is types.float32:
            return builder.fptrunc(builder.bitcast(word, ir.DoubleType()), ir.FloatType())
        return word if kind is types.int64 else builder.inttoptr(word, data_models[kind].get_value_type())

    callee = ir.Function(module, ir.FunctionType(I64, passed), body)
    builder.ret(builder.call(callee, [task, scratch, *map(read, parameters[2:])]))
    return module
