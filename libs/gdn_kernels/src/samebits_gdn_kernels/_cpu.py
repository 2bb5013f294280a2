"""The public names that need numba. The package imports them when one is first used."""

from ._batch import StateBatch
from ._conv import causal_conv
from ._delta import gated_delta_rule
from ._gates import gates

__all__ = ["StateBatch", "causal_conv", "gated_delta_rule", "gates"]
