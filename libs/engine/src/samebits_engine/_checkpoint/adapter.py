"""A LoRA adapter in host memory, whatever it was read from.

Its product with x is `linear(linear(x, A), B')`, where A is rounded to bfloat16, and B' is B times the scaling in FP32,
rounded to bfloat16. The digest covers exactly those values and the projections that they belong to.
"""

import hashlib
from collections.abc import Mapping
from typing import Self

import attrs
import torch

from .arrays import bits_of
from .files import CheckpointError

ARITHMETIC_VERSION = 1
"""Raised whenever the bits of an adapter's product change. Models without an adapter keep their fingerprints."""


@attrs.frozen(eq=False)
class LoraModule:
    """The matrices of one projection, in FP32. Those of stacked experts have the experts as a first dimension."""

    a: torch.Tensor
    """[rank, inputs]"""
    b: torch.Tensor
    """[outputs, rank], not yet scaled."""
    scaling: float

    def rounded(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A and B', as the kernels multiply by them."""
        return self.a.bfloat16(), (self.b * self.b.new_tensor(self.scaling)).bfloat16()


@attrs.frozen(eq=False)
class Adapter:
    modules: Mapping[str, LoraModule] = attrs.field(repr=False)
    """By the name of the base's matrix without `.weight`, such as `layers.0.self_attn.q_proj`."""
    rank: int
    """The largest of its modules' ranks."""
    digest: str
    changes_tower: bool = False
    """Its files also adapt the vision tower. That part is not kept, so it can serve only text."""

    @classmethod
    def of(cls, modules: Mapping[str, LoraModule], rank: int) -> Self:
        digest = hashlib.sha256(f"lora {ARITHMETIC_VERSION}".encode())
        for name in sorted(modules):
            for label, matrix in zip(("lora_A", "lora_B, once scaled,"), modules[name].rounded(), strict=True):
                if not matrix.isfinite().all():
                    raise CheckpointError(f"the adapter's {name}.{label} has values that are not finite in bfloat16")
                digest.update(f"\n{name} {list(matrix.shape)}\n".encode())
                digest.update(bits_of(matrix.contiguous()).data)
        return cls(dict(modules), rank, digest.hexdigest())
