"""Writing files that a server may be reading. Each appears whole or not at all, and a failure keeps the old one."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def gathered(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """A parameter's own memory. Or, if FSDP has sharded it, a copy on the CPU that all ranks put together."""
    values = parameter.detach()
    return values.full_tensor().to("cpu", dtype) if isinstance(values, DTensor) else values


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    with _replacing(path) as partial:
        partial.touch()
        usual = partial.stat().st_mode
        safetensors.torch.save_file(tensors, partial, metadata={"format": "pt"})
        partial.chmod(usual)  # safetensors lets only the owner read, and a server may run as another user.


def write_bytes(content: bytes, path: Path) -> None:
    with _replacing(path) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")  # Ranks on several hosts may write the same file.
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
