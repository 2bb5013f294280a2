"""A differentiable policy whose log-probabilities equal the samebits engine's, bit for bit."""

from ._lora import LoraConfig
from ._policy import Policy

__all__ = ["LoraConfig", "Policy"]
