"""Takes bookkeeping out of Triton's interpreter, where it is most of the time. No operation's result changes.

The patches are written for the Triton that `hatch.toml` pins.
"""

import dataclasses
import functools

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from triton_replay import replayed


def speed_up():
    _skip_unread_overflow_checks()
    _patch_the_language_once()
    _build_each_type_once()
    _replay_operations()
    _widen_floats_by_table()
    _leave_arguments_in_place()


def _skip_unread_overflow_checks():
    """Each 32-bit `+`, `-` and `*` is repeated in 64 bits, for an assertion that only debug mode evaluates."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once():
    """The interpreter patches Triton's modules at each launch and each call of a device function.

    Here they stay patched, so a process that interprets kernels cannot also compile them.
    """
    patch, seen = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in seen:
            seen.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()  # Empty, so that the end of a launch restores nothing.

    interpreter._patch_lang = patch_once


def _build_each_type_once():
    """Every intermediate value builds its type, shape and numpy dtype anew, though they never change."""
    block_init, tensor_init, blocks, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def init_block(block, element_ty, shape):
        if (key := (element_ty.name, *map(int, shape))) not in blocks:
            block_init(block, element_ty, shape)
            blocks[key] = vars(block).copy()
        vars(block).update(blocks[key])

    def init_tensor(tensor, handle, type):
        if type.name not in tensors:
            tensor_init(tensor, None, type)
            tensors[type.name] = vars(tensor).copy()
        vars(tensor).update(tensors[type.name], handle=handle)

    def get_numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    numpy_dtype, dtypes = interpreter._get_np_dtype, {}
    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = init_block, init_tensor, get_numpy_dtype


def _replay_operations():
    interpreter._patch_attr = lambda owner, name, builtin, _, scope: scope.set_attr(owner, name, replayed(builtin))


def _widen_floats_by_table():
    """Converting a float takes some fifty array operations. Their result for each value of 8 or 16 bits is kept."""
    convert = interpreter._convert_float

    @functools.cache
    def table(source, target, rounding):
        bits = source.primitive_bitwidth
        return convert(np.arange(2**bits, dtype=f"uint{bits}"), source, target, rounding)

    def by_table(values, source, target, rounding):
        if source.primitive_bitwidth >= min(32, target.primitive_bitwidth):
            return convert(values, source, target, rounding)
        return table(source, target, rounding).take(values.view(f"uint{source.primitive_bitwidth}"))

    interpreter._convert_float = by_table


def _leave_arguments_in_place():
    """Each launch copies its tensors to the host and back, and here they are on the host already."""
    interpreter.GridExecutor._init_args_hst = lambda _, arguments, options: (arguments, options)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
