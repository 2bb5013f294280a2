"""Qwen4's sparse attention. The engine's kernels choose each row's tokens, so they are those that the sampler read.

A choice has no gradient, and the indexer is used for nothing else. So its parameters are frozen.
"""

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn

from samebits_engine.modeling import ModelConfig, SparseAttentionConfig
from samebits_row_kernels import PAGE_TOKENS

from . import _ops
from ._batch import Batch
from ._layers import Attention, RmsNorm
from ._linear import Linear

_QUERIES_AT_A_TIME = 1024  # In the backward pass, each needs a mask over all the tokens before it.


class Indexer(nn.Module):
    def __init__(self, config: SparseAttentionConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config, self.index_qk_proj = config, Linear(model.hidden_size, config.indexer_outputs)
        self.q_layernorm, self.k_layernorm = RmsNorm(config.head_dim, model.norm), RmsNorm(config.head_dim, model.norm)
        self.requires_grad_(False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Each row's tokens, as positions in its sequence. -1 pads the list."""
        config, backend, size = self.config, batch.backend, self.config.head_dim
        kernels, norm, recurrent = backend.kernels, self.k_layernorm, batch.recurrent
        q, k = self.index_qk_proj(x, backend, backend.operand).tensor_split([config.num_heads * size], dim=1)
        pooled = x.new_empty((batch.pages, PAGE_TOKENS // config.pool * size), dtype=torch.bfloat16)
        open_pools = x.new_zeros((batch.sequences, 1, 2, size), dtype=torch.float32)
        caches = pooled, batch.paged, open_pools, recurrent.slots, recurrent.snapshots
        kernels.pool_keys(k, batch.angles, norm.scale, norm.config.eps, *caches, pool=config.pool)
        q = _ops.rotate(self.q_layernorm(q, backend, q.dtype).unflatten(1, (-1, size)), batch)
        return kernels.choose_tokens(q, pooled, batch.paged, pool=config.pool, budget=config.budget)


class SparseAttention(Attention):
    def __init__(self, config: SparseAttentionConfig, model: ModelConfig) -> None:
        super().__init__(config.attention, model)
        self.indexer = Indexer(config, model)

    def _attend(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, batch: Batch) -> Tensor:
        kernels, dtype = batch.backend.kernels, batch.backend.gradient

        def kernel(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, gate: Tensor | None = None) -> Tensor:
            kernels.store_token_kv(k, v, cache := batch.empty_cache(k), batch.paged)
            return kernels.attend_chosen(q, cache, batch.paged, chosen, gate=gate, out=q.new_empty(q.shape))

        def padded(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> Tensor:
            q, k, v = (each.transpose(1, 2).to(dtype) for each in (q, k, v))
            return _attend_chosen(q, k, v, chosen).transpose(1, 2)

        def formula(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, gate: Tensor | None = None) -> Tensor:
            mixed = batch.by_sequence(padded, q, k, v, chosen)
            return mixed if gate is None else mixed * gate.sigmoid()

        with torch.no_grad():
            chosen = self.indexer(x, batch)
        return _ops.kernel_with_formula(kernel, formula, q, k, v, chosen, gate)


def _attend_chosen(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> Tensor:
    """For [sequences, heads, tokens, size]. The first rows have room in their lists for every token that they see."""
    tokens, listed = chosen.shape[1:]
    first = q[:, :, :listed], k[:, :, :listed], v[:, :, :listed]
    parts = [F.scaled_dot_product_attention(*first, is_causal=True, enable_gqa=True)]
    for start in range(listed, tokens, _QUERIES_AT_A_TIME):
        end = start + _QUERIES_AT_A_TIME
        block = q[:, :, start:end], k[:, :, :end], v[:, :, :end], chosen[:, start:end]
        parts.append(torch.utils.checkpoint.checkpoint(_masked, *block, use_reentrant=False))
    return torch.cat(parts, dim=2)


def _masked(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> Tensor:
    mask = chosen.new_zeros((*chosen.shape[:2], 1 + k.shape[2]), dtype=torch.bool)
    mask.scatter_(2, chosen.long() + 1, True)  # The padding of the lists lands in a column of its own.
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, :, 1:].contiguous(), enable_gqa=True)
