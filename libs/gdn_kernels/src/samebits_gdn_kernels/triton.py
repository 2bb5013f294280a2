"""The Gated DeltaNet kernels for NVIDIA GPUs, and a delta rule on tensor cores. Needs the `triton` extra.

They run on the current stream and never synchronise, so they can be captured in a CUDA graph. Their bits differ from
the CPU's, and may differ between GPU architectures and versions of Triton.
"""

from ._triton.batch import StateBatch
from ._triton.chunked import CHUNK_TOKENS, OpenChunks, chunked_delta_rule
from ._triton.conv import causal_conv
from ._triton.delta import gated_delta_rule
from ._triton.dilated_conv import dilated_conv
from ._triton.fla import chunk_gated_delta_rule
from ._triton.gates import gates

ARITHMETIC_VERSION = 2
"""Raised whenever the bits of any result change."""

__all__ = [
    "ARITHMETIC_VERSION",
    "CHUNK_TOKENS",
    "OpenChunks",
    "StateBatch",
    "causal_conv",
    "chunk_gated_delta_rule",
    "chunked_delta_rule",
    "dilated_conv",
    "gated_delta_rule",
    "gates",
]
