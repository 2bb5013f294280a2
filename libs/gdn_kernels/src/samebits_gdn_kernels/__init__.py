"""Gated DeltaNet kernels for packed batches, with FP32 snapshots at any positions in the same pass."""

from ._batch import StateBatch
from ._conv import causal_conv
from ._delta import gated_delta_rule
from ._gates import gates

ARITHMETIC_VERSION = 1
"""Raised whenever the bits of any result change."""

__all__ = ["ARITHMETIC_VERSION", "StateBatch", "causal_conv", "gated_delta_rule", "gates"]
