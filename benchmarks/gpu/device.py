"""The GPU, or in a rehearsal the CPU: tensors on it, and clocks."""

import statistics
import time

import torch
import triton
import triton.testing
from models import Model

REHEARSAL = bool(triton.knobs.runtime.interpret)
DEVICE = "cpu" if REHEARSAL else "cuda"

if REHEARSAL:
    import numpy as np

    import triton_interpreter

    triton_interpreter.speed_up()
    np.seterr(all="ignore")


def size(real, rehearsed):
    return rehearsed if REHEARSAL else real


def model_named(name):
    return Model.named(name, REHEARSAL)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def copies_beyond_l2(nbytes):
    """How many buffers of this size to use in turn, so that each has left the L2 cache before its next turn."""
    if REHEARSAL:
        return 2
    return -(-4 * torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size // nbytes)


def milliseconds(*calls):
    """The median time of a call, where they run in turn. A CUDA graph leaves out Python's share."""

    def in_turn():
        for call in calls:
            call()

    if REHEARSAL:
        return wall_milliseconds(in_turn) / len(calls)
    in_turn()
    torch.cuda.synchronize()  # The benchmark runs on a stream of its own.
    return triton.testing.do_bench_cudagraph(in_turn, return_mode="median") / len(calls)


def wall_milliseconds(call):
    """The median time of a call that cannot be captured, with Python's share."""
    times = []
    for _ in range(size(31, 1)):
        torch.get_device_module(DEVICE).synchronize()
        began = time.perf_counter()
        call()
        torch.get_device_module(DEVICE).synchronize()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)
