"""The public names that need numba. The package imports them when one is first used."""

from ._attention import attend
from ._bias import add_bias
from ._experts import ExpertWeights, expert_linear
from ._linear import linear
from ._norm import rms_norm
from ._pages import PagedBatch, store_kv
from ._rotary import rotary_angles, rotate
from ._routing import add_experts, route
from ._sampling import log_softmax, sample, top_tokens
from ._simd.memory import allocate
from ._simd.team import Graph, Team
from ._weight import Weight, embed

__all__ = [
    "ExpertWeights",
    "Graph",
    "PagedBatch",
    "Team",
    "Weight",
    "add_bias",
    "add_experts",
    "allocate",
    "attend",
    "embed",
    "expert_linear",
    "linear",
    "log_softmax",
    "rms_norm",
    "rotary_angles",
    "rotate",
    "route",
    "sample",
    "store_kv",
    "top_tokens",
]
