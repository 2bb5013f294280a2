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


if INTERPRETED:
    import triton_interpreter

    triton_interpreter.speed_up()
