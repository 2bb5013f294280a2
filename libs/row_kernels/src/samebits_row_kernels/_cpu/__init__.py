"""The CPU kernels. They need numba, so the package imports them only when one is first used."""

from .attention import attend
from .attention_parts import attend_splits, merge_partials, split_starts
from .elementwise import add_bias, silu_and_mul
from .experts import ExpertWeights, expert_linear
from .indexer import choose_tokens
from .linear import linear
from .lora import LoraWeights, add_lora
from .norm import rms_norm
from .pages import PagedBatch, store_kv
from .pooled_keys import pool_keys
from .replace_rows import replace_rows
from .rotary import rotary_angles, rotate
from .routing import add_experts, route
from .runtime.thread_pool import Graph, Team
from .sampling import log_softmax, sample, top_tokens
from .simd.memory import allocate
from .sparse_attention import attend_chosen, store_token_kv
from .streams import gate_value, mix_streams, norm_streams, scaled_silu, spread
from .weight import Weight, embed

__all__ = [
    "ExpertWeights",
    "Graph",
    "LoraWeights",
    "PagedBatch",
    "Team",
    "Weight",
    "add_bias",
    "add_experts",
    "add_lora",
    "allocate",
    "attend",
    "attend_chosen",
    "attend_splits",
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
