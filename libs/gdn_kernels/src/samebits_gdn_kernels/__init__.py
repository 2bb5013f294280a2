"""Batch-invariant Gated DeltaNet kernels, which write FP32 state snapshots at any positions in the same pass."""

# ruff: noqa: F403, F405

import importlib
from typing import TYPE_CHECKING

ARITHMETIC_VERSION = 1
"""Raised whenever the bits of any result change."""

__all__ = ["ARITHMETIC_VERSION", "StateBatch", "causal_conv", "dilated_conv", "gated_delta_rule", "gates"]

if TYPE_CHECKING:
    from ._cpu import *
else:

    def __getattr__(name: str) -> object:
        """Import the CPU kernels at their first use, so that the `triton` and `reference` modules need no numba."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("._cpu", __name__), name)


def __dir__() -> list[str]:
    return __all__
