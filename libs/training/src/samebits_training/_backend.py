"""The engine's kernels for one device, and the types that go with them."""

import functools
from collections.abc import Callable, Sequence

import attrs
import torch

import samebits_row_kernels
from samebits_engine import modeling

_ROW_ALIGNMENT = 8  # The Triton kernels need rows to start at multiples of 16 bytes.


@attrs.frozen(kw_only=True)
class Backend:
    device: torch.device
    kernels: modeling.Kernels
    log_softmax: Callable[[torch.Tensor], torch.Tensor]
    """In place."""
    operand: torch.dtype
    """The type in which the engine keeps activations that need not be FP32."""
    gradient: torch.dtype
    """The type of the matrix products of the backward pass."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        rows, width = shape
        padded = torch.empty(rows, width + -width % _ROW_ALIGNMENT, dtype=dtype, device=self.device)
        return padded[:, :width] if width % _ROW_ALIGNMENT else padded  # FSDP warns of a layer that returns a view.

    def copy(self, x: torch.Tensor) -> torch.Tensor:
        """With rows as the kernels need them, and for those that work in place."""
        return self.empty(x.shape, x.dtype).copy_(x)

    def aligned(self, x: torch.Tensor) -> torch.Tensor:
        """With rows as the kernels need them, and copied only if they are not."""
        ready = x.stride(1) == 1 and not (x.stride(0) % _ROW_ALIGNMENT or x.storage_offset() % _ROW_ALIGNMENT)
        return x if ready else self.copy(x)


def choose_backend(device: torch.device, *, triton: bool, chunked: bool) -> Backend:
    """The CPU's kernels take as many threads as torch. The backward pass follows `torch.autocast` where that is on."""
    if triton:
        (kernels, log_softmax), operand = modeling.triton_kernels(device, chunked=chunked), torch.bfloat16
    else:
        (kernels, log_softmax), operand = modeling.cpu_kernels(_team(torch.get_num_threads())), torch.float32
    gradient = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else operand
    return Backend(device=device, kernels=kernels, log_softmax=log_softmax, operand=operand, gradient=gradient)


@functools.cache
def _team(threads: int) -> "samebits_row_kernels.Team":
    return samebits_row_kernels.Team(threads)
