"""The key that keeps cached state apart, in every tier: the weights that computed it, and the caller's salt.

The two are never joined into one string where a bit depends on it, so no salt can stand for other weights.
"""

from typing import NamedTuple


class Namespace(NamedTuple):
    weights: str
    """The state format of the base model, or of the base model with an adapter."""
    salt: str
