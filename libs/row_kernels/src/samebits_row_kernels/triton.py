"""The batch-invariant kernels for NVIDIA GPUs. Needs the `triton` extra.

They run on the current stream and never synchronise, so all but `sample` can be captured in a CUDA graph. Their bits
differ from the CPU's, and may differ between GPU architectures and versions of Triton.
"""

from ._shared import PAGE_TOKENS, Sampler, rotary_frequencies
from ._triton.attention import attend
from ._triton.attention_parts import attend_splits, merge_partials
from ._triton.attention_plan import split_starts
from ._triton.bias import add_bias
from ._triton.experts import ExpertWeights, expert_linear
from ._triton.indexer import choose_tokens
from ._triton.linear import linear
from ._triton.logits import log_softmax, top_tokens
from ._triton.lora import LoraWeights, add_lora
from ._triton.norm import rms_norm
from ._triton.pages import PagedBatch, store_kv
from ._triton.pooled_keys import pool_keys
from ._triton.replace_rows import replace_rows
from ._triton.rotary import rotary_angles, rotate
from ._triton.routing import add_experts, route
from ._triton.sampling import pack_sampler, sample, sample_and_score
from ._triton.sparse_attention import attend_chosen, store_token_kv
from ._triton.streams import gate_value, mix_streams, norm_streams, scaled_silu, spread
from ._triton.swiglu import silu_and_mul
from ._triton.weight import Weight, embed

ARITHMETIC_VERSION = 4
"""Raised whenever the bits of any result change."""

__all__ = [
    "ARITHMETIC_VERSION",
    "PAGE_TOKENS",
    "ExpertWeights",
    "LoraWeights",
    "PagedBatch",
    "Sampler",
    "Weight",
    "add_bias",
    "add_experts",
    "add_lora",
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
    "pack_sampler",
    "pool_keys",
    "replace_rows",
    "rms_norm",
    "rotary_angles",
    "rotary_frequencies",
    "rotate",
    "route",
    "sample",
    "sample_and_score",
    "scaled_silu",
    "silu_and_mul",
    "split_starts",
    "spread",
    "store_kv",
    "store_token_kv",
    "top_tokens",
]
