"""The CPU kernels, as layers call them."""

import functools
import operator
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch import Tensor

import samebits_gdn_kernels as gdn
import samebits_row_kernels as row

from .vision_kernels import CpuVisionKernels

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class CpuKernels:
    """They run at once on a team of threads, or are recorded in a graph."""

    def __init__(self, on: row.Team | row.Graph) -> None:
        def bound(kernel: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
            return functools.partial(kernel, on=on)  # type: ignore[arg-type]

        self._on = on
        self.vision = CpuVisionKernels(on)
        self.call: Callable[[Callable[[], None]], None] = on.call if isinstance(on, row.Graph) else operator.call
        self.empty_weight = row.Weight.empty
        self.fill_weight = bound(row.Weight.fill)
        self.empty_swiglu = row.Weight.empty_swiglu
        self.fill_swiglu = bound(row.Weight.fill_swiglu)
        self.empty_experts = row.ExpertWeights.empty
        self.fill_expert = bound(row.ExpertWeights.fill)
        self.lora_weights = row.LoraWeights
        self.paged_batch = row.PagedBatch
        self.embed = bound(row.embed)
        self.replace_rows = bound(row.replace_rows)
        self.linear = bound(row.linear)
        self.add_bias = bound(row.add_bias)
        self.add_lora = bound(row.add_lora)
        self.silu_and_mul = bound(row.silu_and_mul)
        self.rms_norm = bound(row.rms_norm)
        self.norm_streams = bound(row.norm_streams)
        self.scaled_silu = bound(row.scaled_silu)
        self.mix_streams = bound(row.mix_streams)
        self.spread = bound(row.spread)
        self.gate_value = bound(row.gate_value)
        self.rotary_angles = bound(row.rotary_angles)
        self.rotate = bound(row.rotate)
        self.store_kv = bound(row.store_kv)
        self.attend = bound(row.attend)
        self.split_starts = row.split_starts
        self.attend_splits = bound(row.attend_splits)
        self.merge_partials = bound(row.merge_partials)
        self.pool_keys = bound(row.pool_keys)
        self.choose_tokens = bound(row.choose_tokens)
        self.store_token_kv = bound(row.store_token_kv)
        self.attend_chosen = bound(row.attend_chosen)
        self.route = bound(row.route)
        self.expert_linear = bound(row.expert_linear)
        self.add_experts = bound(row.add_experts)
        self.causal_conv = bound(gdn.causal_conv)
        self.dilated_conv = bound(gdn.dilated_conv)
        self.log_softmax = bound(row.log_softmax)
        self.top_tokens = bound(row.top_tokens)
        self.sample = bound(row.sample)

    def state_batch(
        self, starts: Tensor, states: Tensor, snapshots: Tensor, positions: Tensor, running: Tensor
    ) -> gdn.StateBatch:
        return gdn.StateBatch(starts, states, snapshots)

    def open_chunks(self, running: int, key_heads: int, value_heads: int, key_size: int, value_size: int) -> None:
        """The delta rule is recurrent here."""

    def gated_delta_rule(
        self,
        inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
        gate_weights: tuple[Tensor, Tensor],
        states: Tensor,
        batch: gdn.StateBatch,
        open_chunks: None,
        *,
        allow_neg_eigval: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        q, k, v, a, b = inputs
        g, beta = gdn.gates(a, b, *gate_weights, allow_neg_eigval=allow_neg_eigval, out=(a, b), on=self._on)
        return gdn.gated_delta_rule(q, k, v, g, beta, states, batch, out=out, on=self._on)
