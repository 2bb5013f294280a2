"""The Triton kernels, as the model calls them."""

import operator
from functools import partial

import attrs
import torch

import samebits_gdn_kernels.triton as gdn
import samebits_row_kernels.triton as row

from ..._layers.device import Kernels


def triton_kernels(where: torch.device) -> Kernels:
    return Kernels(
        empty_weight=partial(row.Weight.empty, device=where),
        swiglu_weight=partial(row.Weight.pack_swiglu, device=where),
        fill=row.Weight.fill,
        unquantized_weight=partial(row.Weight.pack, device=where),
        empty_experts=partial(row.ExpertWeights.empty, device=where),
        fill_expert=row.ExpertWeights.fill,
        paged_batch=row.PagedBatch,
        state_batch=lambda starts, slots, snapshots, *_: gdn.StateBatch(starts, slots, snapshots),
        call=operator.call,
        embed=row.embed,
        linear=row.linear,
        rms_norm=row.rms_norm,
        rotary_angles=row.rotary_angles,
        rotate=row.rotate,
        store_kv=row.store_kv,
        attend=row.attend,
        log_softmax=row.log_softmax,
        top_tokens=row.top_tokens,
        sample=row.sample,
        route=row.route,
        expert_linear=row.expert_linear,
        add_experts=row.add_experts,
        causal_conv=gdn.causal_conv,
        gates=gdn.gates,
        gated_delta_rule=gdn.gated_delta_rule,
    )


@attrs.frozen(eq=False)
class _ChunkBatch(gdn.StateBatch):
    positions: torch.Tensor
    running: torch.Tensor


class ChunkedForm:
    """Stands in for the recurrent delta rule, and keeps the open chunks of each layer's running sequences."""

    def __init__(self) -> None:
        self.reset(running=1)

    def reset(self, running: int) -> None:
        self._running = running
        self._by_pool: dict[int, gdn.OpenChunks] = {}

    def install(self, kernels: Kernels) -> Kernels:
        return attrs.evolve(kernels, state_batch=_ChunkBatch, gated_delta_rule=self._run)

    def _run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        g: torch.Tensor,
        beta: torch.Tensor,
        states: torch.Tensor,
        batch: _ChunkBatch,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A layer is known by the address of its states, and is first seen in the warm-up."""
        if (layer := states.data_ptr()) not in self._by_pool:
            self._by_pool[layer] = gdn.OpenChunks.empty(self._running, k.shape[1], *states.shape[1:], device=v.device)
        chunks = self._by_pool[layer]
        return gdn.chunked_delta_rule(q, k, v, g, beta, states, batch, chunks, batch.positions, batch.running, out=out)
