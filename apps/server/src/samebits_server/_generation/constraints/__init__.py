"""Everything in a request that limits which tokens may be sampled: formats, tool calls, budgets and bad words."""

from .builder import ConstraintBuilder
from .output_format import read_output_format
from .thinking_budget import without_spent_reasoning
from .token_index import TokenIndex

__all__ = ["ConstraintBuilder", "TokenIndex", "read_output_format", "without_spent_reasoning"]
