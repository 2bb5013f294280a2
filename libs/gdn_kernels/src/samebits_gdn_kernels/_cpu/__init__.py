"""The CPU kernels. They need numba, so the package imports them only when one is first used."""

from .batch import StateBatch
from .conv import causal_conv
from .delta import gated_delta_rule
from .gates import gates

__all__ = ["StateBatch", "causal_conv", "gated_delta_rule", "gates"]
