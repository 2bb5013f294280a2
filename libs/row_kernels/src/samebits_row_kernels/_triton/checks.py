"""Argument checks. Kernels work on raw addresses, so every tensor is checked here before a launch.

The values in index tensors are not checked, since reading them would synchronise with the GPU.
"""

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FP32, BF16, INT32 = (torch.float32,), (torch.bfloat16,), (torch.int32,)
_ALIGNMENT = 16


def check(name: str, tensor: torch.Tensor, *shape: int | None, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    """Raise ValueError unless the tensor has this shape and one of these dtypes. None stands for any size.

    The first of several dimensions may have any stride; the rest must be contiguous.
    """
    check_shape(name, tensor, *shape)
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if not (tensor.is_contiguous() or _has_contiguous_rows(tensor.shape, tensor.stride())):
        raise ValueError(f"{name} must have contiguous rows, but has the strides {list(tensor.stride())}")


def check_shape(name: str, tensor: torch.Tensor, *shape: int | None) -> None:
    sizes = tensor.shape
    if sizes != shape and not _matches(sizes, shape):
        raise ValueError(f"{name} must have the shape {list(shape)}, not {list(sizes)}".replace("None", "any"))


def _matches(sizes: tuple[int, ...], shape: tuple[int | None, ...]) -> bool:
    if len(sizes) != len(shape):
        return False
    for size, wanted in zip(sizes, shape, strict=True):  # noqa: SIM110 (a generator is slower)
        if wanted is not None and wanted != size:
            return False
    return True


def _has_contiguous_rows(sizes: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Without making a view, which would cost more than all other checks together."""
    expected = 1
    for dimension in range(len(sizes) - 1, 0, -1):
        if sizes[dimension] > 1 and strides[dimension] != expected:
            return False
        expected *= sizes[dimension]
    return len(sizes) > 1


def aligned(
    name: str, tensor: torch.Tensor, *shape: int | None, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> tuple[torch.Tensor, int]:
    """Check a tensor whose rows must be 16-byte aligned. Returns an `AlignedPointer` and the stride for `row`."""
    check(name, tensor, *shape, dtypes=dtypes)
    units, rest = divmod(tensor.stride(0) * tensor.itemsize, _ALIGNMENT)
    if tensor.data_ptr() % _ALIGNMENT or (rest and len(tensor) > 1):
        raise ValueError(f"each row of {name} must start at a multiple of {_ALIGNMENT} bytes")
    return tensor, units


def aligned_bf16(name: str, tensor: torch.Tensor, *shape: int | None) -> tuple[torch.Tensor, int]:
    """`aligned`, after a copy to bfloat16 if the tensor has another floating-point type."""
    if tensor.dtype != torch.bfloat16:
        check(name, tensor, *shape)
        tensor = tensor.to(torch.bfloat16)
    return aligned(name, tensor, *shape)


def strided(
    name: str, tensor: torch.Tensor, *shape: int | None, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> tuple[torch.Tensor, int]:
    """Check a tensor that needs no alignment. Returns an `AnyPointer` and its row stride in elements."""
    check(name, tensor, *shape, dtypes=dtypes)
    return tensor, tensor.stride(0)


def output(out: torch.Tensor | None, like: torch.Tensor, *shape: int) -> torch.Tensor:
    """`out`, unchecked, or if it is None a new FP32 tensor with aligned rows on the device of `like`."""
    if out is not None:
        return out
    width = torch.Size(shape[1:]).numel()
    return like.new_empty((shape[0], width + -width % 4), dtype=torch.float32)[:, :width].view(shape)
