"""Batch-invariant transformer kernels: a row's bits depend on that row alone, on any CPU and at any thread count."""

# ruff: noqa: F403, F405

import importlib
from typing import TYPE_CHECKING

from ._cgroups import cgroup_free_memory
from ._cores import available_cores
from ._partials import PARTIAL_HEADER
from ._quantized import QuantFormat, QuantizedMatrix
from ._shared import PAGE_TOKENS, Sampler, rotary_frequencies

ARITHMETIC_VERSION = 1
"""Raised whenever the bits of any result change."""

__all__ = [
    "ARITHMETIC_VERSION",
    "PAGE_TOKENS",
    "PARTIAL_HEADER",
    "ExpertWeights",
    "Graph",
    "LoraWeights",
    "PagedBatch",
    "QuantFormat",
    "QuantizedMatrix",
    "Sampler",
    "Team",
    "Weight",
    "add_bias",
    "add_experts",
    "add_lora",
    "allocate",
    "attend",
    "attend_chosen",
    "attend_splits",
    "available_cores",
    "cgroup_free_memory",
    "choose_tokens",
    "embed",
    "expert_linear",
    "gate_value",
    "linear",
    "log_softmax",
    "merge_partials",
    "mix_streams",
    "norm_streams",
    "pool_keys",
    "replace_rows",
    "rms_norm",
    "rotary_angles",
    "rotary_frequencies",
    "rotate",
    "route",
    "sample",
    "scaled_silu",
    "silu_and_mul",
    "split_starts",
    "spread",
    "store_kv",
    "store_token_kv",
    "top_tokens",
]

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
