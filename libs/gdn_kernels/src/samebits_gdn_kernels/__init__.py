"""Gated DeltaNet kernels for packed batches, with FP32 snapshots at any positions in the same pass."""

import importlib
from typing import TYPE_CHECKING

ARITHMETIC_VERSION = 1
"""Raised whenever the bits of any result change."""

if TYPE_CHECKING:
    from ._cpu import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """The `triton` and `reference` modules work without numba."""
        if name.startswith("_") or name in ("reference", "triton"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("._cpu", __name__), name)
