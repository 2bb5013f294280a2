"""Argument checks. Kernels work on raw addresses, so every tensor is checked here before a launch."""

import torch


def check(name: str, tensor: torch.Tensor, *shape: int | None, dtype: torch.dtype = torch.float32) -> None:
    """Raise ValueError unless the tensor is on the CPU and has this shape and dtype. None stands for any size.

    The first of several dimensions may have any stride; the rest must be contiguous.
    """
    sizes = tensor.shape
    if len(sizes) != len(shape) or any(wanted not in (None, size) for wanted, size in zip(shape, sizes, strict=True)):
        wanted_shape = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have the shape [{wanted_shape}], not {list(sizes)}")
    if tensor.dtype != dtype or not tensor.is_cpu:
        raise ValueError(f"{name} must be {dtype} on the CPU, not {tensor.dtype} on {tensor.device}")
    if not (tensor.is_contiguous() or (len(sizes) > 1 and tensor[0].is_contiguous())):
        raise ValueError(f"{name} must have contiguous rows, but has the strides {list(tensor.stride())}")


def output(out: torch.Tensor | None, *shape: int) -> torch.Tensor:
    """`out` once it is checked, or a new FP32 tensor if it is None."""
    if out is None:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    check("out", out, *shape)
    return out
