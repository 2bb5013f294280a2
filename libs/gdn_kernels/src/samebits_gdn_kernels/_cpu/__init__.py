"""The CPU kernels. They need numba, so the package imports them only when one is first used."""

from .batch import StateBatch
from .conv import causal_conv
from .delta import gated_delta_rule
from .dilated_conv import dilated_conv
from .gates import gates

__all__ = ["StateBatch", "causal_conv", "dilated_conv", "gated_delta_rule", "gates"]
