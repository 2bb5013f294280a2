"""Takes bookkeeping out of Triton's interpreter, where it is most of the time. No operation's result changes.

The patches are written for the Triton that `hatch.toml` pins.
"""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    _skip_unread_overflow_checks()
    _patch_the_language_once()
    _build_each_type_once()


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

    numpy_dtype = interpreter._get_np_dtype
    of_scalar = functools.cache(numpy_dtype)
    tl.block_type.__init__, tl.tensor.__init__ = init_block, init_tensor
    interpreter._get_np_dtype = lambda type: of_scalar(type) if type.__class__ is tl.dtype else numpy_dtype(type)
