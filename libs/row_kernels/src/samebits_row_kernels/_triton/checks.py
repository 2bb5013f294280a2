"""Kernels see raw addresses, so every tensor is checked here first.

The values in index tensors are not checked, since reading them would wait for the GPU.
"""

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FP32, BF16, INT32 = (torch.float32,), (torch.bfloat16,), (torch.int32,)
_ALIGNMENT = 16


def check(name: str, tensor: torch.Tensor, *shape: int | None, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    """None stands for any size. The first of several dimensions may have any stride; the rest must be contiguous."""
    sizes = list(tensor.shape)
    if len(sizes) != len(shape) or any(wanted not in (None, size) for wanted, size in zip(shape, sizes, strict=True)):
        raise ValueError(f"{name} must have the shape {list(shape)}, not {sizes}".replace("None", "any"))
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if not (tensor[:1] if len(sizes) > 1 else tensor).is_contiguous():
        raise ValueError(f"{name} must have contiguous rows, but has the strides {list(tensor.stride())}")


def aligned(
    name: str, tensor: torch.Tensor, *shape: int | None, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> tuple[torch.Tensor, int]:
    """Check a tensor, and give the `Pointer` and the stride that `language.row` takes."""
    check(name, tensor, *shape, dtypes=dtypes)
    units, rest = divmod(tensor.stride(0) * tensor.itemsize, _ALIGNMENT)
    if tensor.data_ptr() % _ALIGNMENT or (rest and len(tensor) > 1):
        raise ValueError(f"each row of {name} must start at a multiple of {_ALIGNMENT} bytes")
    return tensor, units


def strided(
    name: str, tensor: torch.Tensor, *shape: int | None, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> tuple[torch.Tensor, int]:
    """Check a tensor, and give a `Table` and its stride in elements."""
    check(name, tensor, *shape, dtypes=dtypes)
    return tensor, tensor.stride(0)


def output(out: torch.Tensor | None, like: torch.Tensor, *shape: int) -> torch.Tensor:
    """`out`, or a new FP32 tensor whose rows are aligned."""
    if out is not None:
        return out
    width = torch.Size(shape[1:]).numel()
    return like.new_empty((shape[0], width + -width % 4), dtype=torch.float32)[:, :width].view(shape)
