"""Grouped-query attention over the paged KV cache."""

from typing import ClassVar, Self

import attrs
import torch

from .._checkpoint.hf_config import HfConfig
from .cache_spec import CacheSpec, LayerCache, Scope
from .forward_batch import ForwardBatch
from .linear import ALIGNMENT
from .loader import Loader

_LARGEST_HEAD, _LARGEST_GROUP = 512, 48  # The kernels' limits.


@attrs.frozen(kw_only=True)
class AttentionConfig:
    module: ClassVar[str] = "self_attn"

    num_heads: int
    num_kv_heads: int
    head_dim: int
    qk_norm: bool = False
    """Each head's query and key are normalised before RoPE."""
    output_gate: bool = False
    """`q_proj` also gives a gate for each head, whose sigmoid scales the head's output."""
    qkv_bias: bool = False
    o_bias: bool = False

    @classmethod
    def read(cls, hf: HfConfig, *, default_head_dim: int | None = None, **features: bool) -> Self:
        """`head_dim` is the hidden size over the heads by default. `attention_bias` applies to all four projections."""
        heads = hf.size("num_attention_heads")
        kv_heads = hf.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise hf.error(f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})")
        if heads > _LARGEST_GROUP * kv_heads:
            raise hf.error(f"{heads // kv_heads} query heads share a KV head, but at most {_LARGEST_GROUP} can")
        default_head_dim = default_head_dim or hf.size("hidden_size") // heads
        head_dim = hf.size("head_dim", default_head_dim, multiple=ALIGNMENT, most=_LARGEST_HEAD)
        biases = dict.fromkeys(("qkv_bias", "o_bias"), hf.flag("attention_bias"))
        return cls(num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim, **biases | features)

    def cache_specs(self) -> list[CacheSpec]:
        return [CacheSpec(name="kv", scope=Scope.TOKEN, outer=(2,), heads=(self.num_kv_heads,), inner=(self.head_dim,))]

    def sharded_sizes(self, tp_size: int) -> dict[str, int]:
        copied = tp_size % self.num_kv_heads == 0  # Then each KV head is copied to several ranks.
        return {"num_attention_heads": self.num_heads} | ({} if copied else {"num_key_value_heads": self.num_kv_heads})

    def load(self, load: Loader) -> "Attention":
        return Attention(self, load)


class Attention:
    def __init__(self, config: AttentionConfig, load: Loader, *, skip_first: bool = False) -> None:
        """With `skip_first`, no token attends to position 0."""
        shard, size, hidden = load.shard, config.head_dim, load.hidden_size
        self._config, self._shard, self._skip_first = config, shard, skip_first
        self._heads, self._kv_heads = map(shard.attention.size, (config.num_heads, config.num_kv_heads))
        self._qk_norms = [load.rms_norm(name, size) for name in ("q_norm", "k_norm") if config.qk_norm]
        self._o_proj = load.linear("o_proj", hidden, config.num_heads * size, bias=config.o_bias)

        # The fused outputs are q | k | v | gate. A checkpoint has each head's gate right after its query.
        width = 2 * size if config.output_gate else size
        whole = load.tensor("q_proj.weight", config.num_heads * width, hidden)
        q, gate = [whole[shard.attention.of(config.num_heads, width)]], []
        if config.output_gate:
            heads = [whole[first : first + width] for first in range(0, len(whole.rows), width)]
            q = [each[:size] for each in heads[shard.attention.of(config.num_heads)]]
            gate = [each[size:] for each in heads[shard.of(config.num_heads)]]
        kv_rows = shard.attention.of(config.num_kv_heads, size)
        k, v = (load.tensor(f"{name}_proj.weight", config.num_kv_heads * size, hidden)[kv_rows] for name in "kv")
        self._qkv_proj = load.fused_linear(*q, k, v, *gate, bias=config.qkv_bias)

    def bind(self, cache: LayerCache) -> None:
        self._kv = cache.tensors["kv"]

    def fill_cache(self, residual: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        self._project(x, angles, batch)

    def forward(self, residual: torch.Tensor, x: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> None:
        q, gate = self._project(x, angles, batch)
        mixed = batch.operand("mixed", self._o_proj.inputs)
        out = self._shard.own(mixed).unflatten(1, (-1, self._config.head_dim))
        self._attend(q, gate if self._config.output_gate else None, out, batch)
        self._o_proj.forward(self._shard.gather(mixed, batch.kernels), residual, batch, add=True)

    def _store(self, k: torch.Tensor, v: torch.Tensor, batch: ForwardBatch) -> None:
        batch.kernels.store_kv(k, v, self._kv, batch.paged)

    def _attend(self, q: torch.Tensor, gate: torch.Tensor | None, out: torch.Tensor, batch: ForwardBatch) -> None:
        batch.attend(q, self._kv, gate=gate, skip_first=self._skip_first, out=out)

    def _project(self, x: torch.Tensor, angles: torch.Tensor, batch: ForwardBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Write the keys and values to the cache, and return the queries and gates."""
        kernels = batch.kernels
        projected = self._qkv_proj.forward(x, batch.operand("projected", self._qkv_proj.outputs), batch)
        heads = projected.unflatten(1, (-1, self._config.head_dim))  # [rows, heads of q, k, v and gate, head_dim]
        rotated = self._heads + self._kv_heads
        q, k, v, gate = heads.tensor_split([self._heads, rotated, rotated + self._kv_heads], dim=1)
        for part, norm in zip((q, k), self._qk_norms, strict=False):
            norm.forward(part.flatten(1), part.flatten(1), kernels)
        kernels.rotate(heads[:, :rotated], angles)
        self._store(k, v, batch)
        return q, gate
