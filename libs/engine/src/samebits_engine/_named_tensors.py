"""Turns what a caller hands in as weights into what a back end takes: a path, or a mapping of names to tensors."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch

from ._checkpoint.files import CheckpointError

Weights = str | os.PathLike[str] | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]


def path_or_mapping(weights: Weights) -> Path | Mapping[str, torch.Tensor]:
    """An iterator may fill one buffer again and again, so what it yields is copied to the host, but for parameters."""
    if isinstance(weights, str | os.PathLike):
        if not os.fspath(weights):
            raise CheckpointError("the path is empty")
        return Path(weights)
    if isinstance(weights, Mapping):
        return weights
    if not isinstance(weights, Iterable):
        raise CheckpointError(f"expected a path or named tensors, not {reprlib.repr(weights)}")
    tensors: dict[str, torch.Tensor] = {}
    for pair in weights:
        match pair:
            case (str(name), torch.Tensor() as tensor):
                if name in tensors:
                    raise CheckpointError(f"the tensor {name} is given twice")
                fleeting = isinstance(weights, Iterator) and not isinstance(tensor, torch.nn.Parameter)
                tensors[name] = tensor.detach().to("cpu", copy=True) if fleeting else tensor
            case _:
                raise CheckpointError(f"expected a pair of a name and a tensor, not {reprlib.repr(pair)}")
    return tensors
