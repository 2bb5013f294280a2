"""The Triton kernels, as layers call them."""

import functools
import operator
from collections.abc import Callable

import attrs
import torch
from torch import Tensor

import samebits_gdn_kernels.triton as gdn
import samebits_row_kernels.triton as row
from samebits_row_kernels import QuantFormat

from ..._layers.kernels import WeightType
from .flashinfer import FlashInfer
from .vision_kernels import TritonVisionKernels


@attrs.frozen(eq=False)
class _StateBatch(gdn.StateBatch):
    """With what the chunked delta rule needs too."""

    positions: Tensor
    running: Tensor


class TritonKernels:
    def __init__(self, where: torch.device, *, chunked: bool = False, flashinfer: FlashInfer | None = None) -> None:
        self._where, self._chunked = where, chunked
        self.vision = TritonVisionKernels()
        self.formats: dict[QuantFormat, bool] = {}
        """Those of the weights made so far, and whether any experts have it."""
        self.call: Callable[[Callable[[], None]], None] = operator.call
        self.fill_weight = row.Weight.fill
        self.fill_swiglu = row.Weight.fill_swiglu
        self.fill_expert = row.ExpertWeights.fill
        self.lora_weights = functools.partial(row.LoraWeights, device=where)
        self.paged_batch = row.PagedBatch
        self.state_batch = _StateBatch
        self.embed = row.embed
        self.replace_rows = row.replace_rows
        self.linear = row.linear
        self.add_bias = row.add_bias
        self.add_lora = row.add_lora
        self.silu_and_mul = row.silu_and_mul
        self.rms_norm = row.rms_norm
        self.norm_streams = row.norm_streams
        self.scaled_silu = row.scaled_silu
        self.mix_streams = row.mix_streams
        self.spread = row.spread
        self.gate_value = row.gate_value
        self.rotary_angles = row.rotary_angles
        self.rotate = row.rotate
        self.store_kv = row.store_kv
        self.attend = flashinfer.attend if flashinfer else row.attend
        self.split_starts = row.split_starts
        self.attend_splits = row.attend_splits
        self.merge_partials = row.merge_partials
        self.pool_keys = row.pool_keys
        self.choose_tokens = row.choose_tokens
        self.store_token_kv = row.store_token_kv
        self.attend_chosen = row.attend_chosen
        self.route = row.route
        self.expert_linear = row.expert_linear
        self.add_experts = row.add_experts
        self.causal_conv = gdn.causal_conv
        self.dilated_conv = gdn.dilated_conv

    def empty_weight(self, outputs: int, inputs: int, dtype: WeightType) -> row.Weight:
        self._note(dtype)
        return row.Weight.empty(outputs, inputs, dtype, device=self._where)

    def empty_swiglu(self, outputs: int, inputs: int, dtype: WeightType) -> row.Weight:
        self._note(dtype)
        return row.Weight.empty_swiglu(outputs, inputs, dtype, device=self._where)

    def empty_experts(
        self, experts: int, outputs: int, inputs: int, dtype: WeightType, *, gated: bool
    ) -> row.ExpertWeights:
        self._note(dtype, experts=True)
        return row.ExpertWeights.empty(experts, outputs, inputs, dtype, gated=gated, device=self._where)

    def _note(self, dtype: WeightType, *, experts: bool = False) -> None:
        if isinstance(dtype, QuantFormat):
            self.formats[dtype] = experts or self.formats.get(dtype, False)
        elif dtype != torch.bfloat16:
            raise ValueError(f"the GPU's kernels take weights in bfloat16 or a QuantFormat, not in {dtype}")

    def open_chunks(
        self, running: int, key_heads: int, value_heads: int, key_size: int, value_size: int
    ) -> gdn.OpenChunks | None:
        sizes = key_heads, value_heads, key_size, value_size
        return gdn.OpenChunks.empty(running, *sizes, device=self._where, deferred=True) if self._chunked else None

    def gated_delta_rule(
        self,
        inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
        gate_weights: tuple[Tensor, Tensor],
        states: Tensor,
        batch: _StateBatch,
        open_chunks: gdn.OpenChunks | None,
        *,
        allow_neg_eigval: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        if open_chunks is None:
            q, k, v, a, b = inputs
            g, beta = gdn.gates(a, b, *gate_weights, allow_neg_eigval=allow_neg_eigval)
            return gdn.gated_delta_rule(q, k, v, g, beta, states, batch, out=out)
        memory = states, batch, open_chunks, batch.positions, batch.running
        return gdn.chunked_delta_rule(
            *inputs, *memory, gate_weights=gate_weights, allow_neg_eigval=allow_neg_eigval, out=out
        )
