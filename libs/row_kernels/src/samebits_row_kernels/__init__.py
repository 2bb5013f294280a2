"""Transformer kernels in which a row's bits depend on that row alone, on every CPU and at any thread count."""

import importlib
from typing import TYPE_CHECKING

from ._cores import available_cores as available_cores
from ._shared import PAGE_TOKENS as PAGE_TOKENS
from ._shared import Sampler as Sampler
from ._shared import rotary_frequencies as rotary_frequencies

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
