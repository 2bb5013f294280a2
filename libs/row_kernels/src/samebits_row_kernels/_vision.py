"""The argument checks that the CPU's and Triton's vision kernels share."""

import torch

MAX_HEAD_SIZE = 128


def check_head_size(size: int) -> None:
    if not 0 < size <= MAX_HEAD_SIZE or size % 8:
        raise ValueError(f"a head's size must be a multiple of 8 up to {MAX_HEAD_SIZE}, not {size}")


def check_stored(first: int, rows: int, tokens: int) -> None:
    if not 0 <= first <= tokens - rows:
        raise ValueError(f"{rows} rows from {first} on do not fit a sequence of {tokens}")


def check_contiguous(**tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, but has the strides {list(tensor.stride())}")
