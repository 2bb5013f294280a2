"""Writing files that a server may be reading. Each appears whole or not at all, and a failure keeps the old one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
from torch import Tensor


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    with _replacing(path) as partial:
        safetensors.torch.save_file(tensors, partial, metadata={"format": "pt"})


def write_bytes(content: bytes, path: Path) -> None:
    with _replacing(path) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
