"""Qwen4's sparse attention (QSA): an *indexer* chooses the tokens that each row attends to.

The indexer has one small key for each *pool* of a few consecutive tokens, and those pooled keys are cached in pages
beside the KV. The *open* pool, which is not full yet, is recurrent state. A row attends to the pools that score best,
up to a budget of tokens, and to the open pool.

The indexer's heads are summed, and no sum is split between ranks. So every tensor-parallel rank holds all pooled keys
and makes the same choice.
"""

from typing import ClassVar, Self

import attrs
import torch

from samebits_row_kernels import PAGE_TOKENS

from .._checkpoint.hf_config import HfConfig
from .attention import Attention, AttentionConfig
from .cache_spec import CacheSpec, LayerCache, Scope
from .forward_batch import ForwardBatch
from .linear import ALIGNMENT, Linear
from .loader import Loader
from .lora import Projection
from .rotary import RopeConfig

_LARGEST_HEAD, _MOST_HEADS, _LARGEST_BUDGET = 256, 64, 1 << 16  # The kernels' limits.


@attrs.frozen(kw_only=True)
class SparseAttentionConfig:
    module: ClassVar[str] = "self_attn"

    attention: AttentionConfig
    num_heads: int
    head_dim: int
    """These two are the indexer's."""
    budget: int
    """The most tokens that a row reads of full pools."""
    pool: int
    """The tokens in a pool."""
    mtp: bool = False
    """For the MTP module. It skips position 0, so its pools begin at position 1. Its `forward` only drafts: the open
    pool goes back to where `fill_cache` left it."""

    @classmethod
    def read(cls, hf: HfConfig, attention: AttentionConfig, *, default_heads: int | None = 16) -> Self:
        """Without `default_heads`, the family has no default for any of the indexer's settings."""
        head_dim, budget, pool = (256, 2048, 4) if default_heads else (None, None, None)
        hf.require(indexer_kv_heads=1)
        pool = hf.size("indexer_compress_ratio", pool)
        if PAGE_TOKENS % pool:
            raise hf.error(f"indexer_compress_ratio must divide the {PAGE_TOKENS} tokens of a page, but is {pool}")
        if attention.head_dim > _LARGEST_HEAD:
            raise hf.error(f"head_dim is {attention.head_dim}, but sparse attention takes at most {_LARGEST_HEAD}")
        head_dim = hf.size("indexer_head_dim", head_dim, multiple=ALIGNMENT, most=_LARGEST_HEAD)
        if (rotated := RopeConfig.read(hf, attention.head_dim, partial=1.0).rotary_dim) > head_dim:
            raise hf.error(f"indexer_head_dim is {head_dim}, which is less than the {rotated} dimensions of RoPE")
        return cls(
            attention=attention,
            num_heads=hf.size("indexer_n_heads", default_heads, most=_MOST_HEADS),
            head_dim=head_dim,
            budget=hf.size("indexer_budget", budget, multiple=pool, most=_LARGEST_BUDGET),
            pool=pool,
        )

    @property
    def most_chosen(self) -> int:
        """The most tokens that a row attends to."""
        return self.budget + self.pool - 1

    @property
    def indexer_outputs(self) -> int:
        """Of `indexer.index_qk_proj`: the heads' queries, and then the one key."""
        return (self.num_heads + 1) * self.head_dim

    def cache_specs(self) -> list[CacheSpec]:
        """The MTP module has two open pools: that of the accepted tokens, and a copy for drafts to run on."""
        size, copies = self.head_dim, 2 if self.mtp else 1
        return [
            *self.attention.cache_specs(),
            CacheSpec(name="pooled_keys", scope=Scope.TOKEN, heads=(1,), inner=(size,), tokens=self.pool),
            CacheSpec(name="open_pool", scope=Scope.SEQUENCE, heads=(1,), inner=(copies, 2, size)),
        ]

    def sharded_sizes(self, tp_size: int) -> dict[str, int]:
        return self.attention.sharded_sizes(tp_size)

    def load(self, load: Loader) -> "SparseAttention":
        return SparseAttention(self, load)


class SparseAttention(Attention):
    def __init__(self, config: SparseAttentionConfig, load: Loader) -> None:
        super().__init__(config.attention, load, skip_first=config.mtp)
        self._sparse, indexer = config, load.within("indexer")
        self._index_proj = _index_projection(config, indexer)
        self._query_norm, self._key_norm = (indexer.rms_norm(f"{each}_layernorm", config.head_dim) for each in "qk")

    def bind(self, cache: LayerCache) -> None:
        super().bind(cache)
        self._pooled_keys, self._open_pools = cache.tensors["pooled_keys"][0], cache.tensors["open_pool"][:, 0]

    def fill_cache(self, residual: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        self._index(x, angles, self._open_pools, batch)
        super().fill_cache(residual, x, angles, batch)

    def forward(self, residual: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        config, kernels = self._sparse, batch.kernels
        queries = self._index(x, angles, self._open_pools[:, -1:], batch)
        q = self._query_norm.forward(queries, queries, kernels).unflatten(1, (config.num_heads, config.head_dim))
        kernels.rotate(q, angles)
        kernels.choose_tokens(
            q,
            self._pooled_keys,
            batch.paged,
            pool=config.pool,
            budget=config.budget,
            skip_first=config.mtp,
            out=self._chosen(batch),
        )
        super().forward(residual, x, angles, batch)

    def _index(self, x: torch.Tensor, angles: torch.Tensor, states: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Add the indexer's keys to their pools, and return its queries."""
        config, norm = self._sparse, self._key_norm
        projected = self._index_proj.forward(x, batch.operand("indexed", config.indexer_outputs), batch)
        queries, k = projected.tensor_split([config.num_heads * config.head_dim], dim=1)
        caches = self._pooled_keys, batch.paged, states, batch.recurrent.slots, batch.recurrent.snapshots
        batch.kernels.pool_keys(k, angles, norm.scale, norm.eps, *caches, pool=config.pool, skip_first=config.mtp)
        return queries

    def _chosen(self, batch: ForwardBatch) -> torch.Tensor:
        return batch.buffers.get("chosen_tokens", len(batch.tokens), self._sparse.most_chosen, torch.int32)

    def _store(self, k: torch.Tensor, v: torch.Tensor, batch: ForwardBatch) -> None:
        batch.kernels.store_token_kv(k, v, self._kv, batch.paged)

    def _attend(self, q: torch.Tensor, gate: torch.Tensor | None, out: torch.Tensor, batch: ForwardBatch) -> None:
        batch.kernels.attend_chosen(q, self._kv, batch.paged, self._chosen(batch), gate=gate, out=out)


def _index_projection(config: SparseAttentionConfig, load: Loader) -> Linear:
    """The ranks divide its outputs if they can do so evenly, and else each holds all.

    A GGUF file has the queries' and the key's rows apart, perhaps in two formats. An adapter has them together.
    """
    outputs, hidden, shard = config.indexer_outputs, load.hidden_size, load.shard
    own = slice(0, outputs) if outputs % (ALIGNMENT * shard.tp_size) else shard.of(outputs)
    if load.has("q_proj.weight"):
        queries = outputs - config.head_dim
        q, k = load.tensor("q_proj.weight", queries, hidden), load.tensor("k_proj.weight", config.head_dim, hidden)
        parts = [q[own], k[max(0, own.start - queries) : max(0, own.stop - queries)]]
    else:
        parts = [load.tensor("index_qk_proj.weight", outputs, hidden)[own]]
    adapted = [Projection({f"{load.prefix}index_qk_proj": [range(outputs)[own]]})]
    return load.fused_linear(*(part for part in parts if part.rows), adapted=adapted)
