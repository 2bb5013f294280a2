"""Transformer kernels in which a row's bits depend on that row alone, on every CPU and at any thread count."""

from ._attention import attend
from ._linear import linear
from ._norm import rms_norm
from ._pages import PAGE_TOKENS, PagedBatch, store_kv
from ._rotary import rotary_angles, rotary_frequencies, rotate
from ._sampling import Sampler, log_softmax, sample, top_tokens
from ._simd.memory import allocate
from ._simd.team import Graph, Team
from ._weight import Weight, embed

ARITHMETIC_VERSION = 1
"""Raised whenever the bits of any result change."""

__all__ = [
    "ARITHMETIC_VERSION",
    "PAGE_TOKENS",
    "Graph",
    "PagedBatch",
    "Sampler",
    "Team",
    "Weight",
    "allocate",
    "attend",
    "embed",
    "linear",
    "log_softmax",
    "rms_norm",
    "rotary_angles",
    "rotary_frequencies",
    "rotate",
    "sample",
    "store_kv",
    "top_tokens",
]
