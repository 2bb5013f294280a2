"""How a layer declares what it keeps between steps. The runner sizes the pools by that, and hands out views of them.

The order and shapes of the specs are also the layout of stored blocks, which is released: a released model's specs must
never change.
"""

import enum
from collections.abc import Mapping

import attrs
import torch


class Scope(enum.Enum):
    TOKEN = "token"
    """bfloat16 values for each token, in the paged KV cache. The view is [*outer, heads, pages, page values]."""
    SEQUENCE = "sequence"
    """FP32 values for each sequence, which are part of its snapshots. The view is [states, *outer, heads, *inner]."""


@attrs.frozen(kw_only=True)
class CacheSpec:
    """A tensor of [*outer, heads, *inner] for each token or sequence, as a single rank would hold it."""

    name: str
    scope: Scope
    outer: tuple[int, ...] = ()
    heads: tuple[int, ...]
    """The dimension that tensor parallelism shards, in sections that are each sharded. `(1,)` is held by every rank."""
    inner: tuple[int, ...] = ()
    tokens: int = 1
    """With `Scope.TOKEN`, how many consecutive tokens share one such tensor. It divides the tokens of a page."""


@attrs.frozen(eq=False)
class LayerCache:
    """One layer's views of the pools."""

    tensors: Mapping[str, torch.Tensor]
    """By the name of their spec."""
    running: int
    """The number of running slots, for buffers that a sequence needs only while it runs."""
