"""Importing this skips a test module, unless Triton kernels can run: on a GPU, or with TRITON_INTERPRET=1."""

import numpy as np
import pytest
import torch

import tensors

triton = pytest.importorskip("triton")
INTERPRETED = triton.knobs.runtime.interpret
if not (INTERPRETED or torch.cuda.is_available()):
    pytest.skip("needs a GPU, or `hatch run test:triton`", allow_module_level=True)

DEVICE = "cpu" if INTERPRETED else "cuda"
on_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
np.seterr(all="ignore")  # The interpreter computes with numpy, and a GPU overflows without a warning.


def normal(*shape, seed=0):
    return tensors.normal(*shape, seed=seed).to(DEVICE)


def ints(values):
    return tensors.ints(values).to(DEVICE)


def nans(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def rounded(x):
    return x.bfloat16().float()


def shapes(small, real):
    """The shapes to test. Those of real models need a GPU: the interpreter is too slow for them."""
    return small if INTERPRETED else small + real


def _patch_the_language_once():
    """A speed-up: the interpreter spends most of its time patching Triton's modules at every device function call."""
    from triton.runtime import interpreter

    patch, launch, seen = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def call(function, *arguments, **options):
        if function.fn.__module__ not in seen:
            seen.add(function.fn.__module__)
            patch(function.fn)
        return function.rewrite()(*arguments, **options)

    def launch_afresh(executor, *arguments, **options):
        seen.clear()
        return launch(executor, *arguments, **options)

    interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__ = call, launch_afresh


if INTERPRETED:
    _patch_the_language_once()
