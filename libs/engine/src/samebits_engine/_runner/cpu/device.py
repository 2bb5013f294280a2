"""The CPU kernels and their memory, as the model sees them.

Data is moved with numpy, not torch, whose own thread pool would compete with the kernels' for the cores.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

import samebits_gdn_kernels as gdn
import samebits_row_kernels as row

from ..._backend import SamplingInput
from ..._layers.device import Kernels, Result, Table
from .penalties import process_logits


def _kernels(on: row.Team | row.Graph, weights: torch.dtype) -> Kernels:
    return Kernels(
        empty_weight=partial(row.Weight.empty, dtype=weights),
        swiglu_weight=partial(row.Weight.pack_swiglu, dtype=weights, on=on),
        fill=partial(row.Weight.fill, on=on),
        unquantized_weight=partial(row.Weight.pack, on=on),
        empty_experts=partial(row.ExpertWeights.empty, dtype=weights),
        fill_expert=partial(row.ExpertWeights.fill, on=on),
        paged_batch=row.PagedBatch,
        state_batch=lambda starts, slots, snapshots, *_: gdn.StateBatch(starts, slots, snapshots),
        call=on.call if isinstance(on, row.Graph) else operator.call,
        embed=partial(row.embed, on=on),
        linear=partial(row.linear, on=on),
        rms_norm=partial(row.rms_norm, on=on),
        rotary_angles=partial(row.rotary_angles, on=on),
        rotate=partial(row.rotate, on=on),
        store_kv=partial(row.store_kv, on=on),
        attend=partial(row.attend, on=on),
        log_softmax=partial(row.log_softmax, on=on),
        top_tokens=partial(row.top_tokens, on=on),
        sample=partial(row.sample, on=on),
        route=partial(row.route, on=on),
        expert_linear=partial(row.expert_linear, on=on),
        add_experts=partial(row.add_experts, on=on),
        causal_conv=partial(gdn.causal_conv, on=on),
        gates=partial(gdn.gates, on=on),
        gated_delta_rule=partial(gdn.gated_delta_rule, on=on),
    )


class CpuDevice:
    operand = torch.float32
    logits_rows = 24

    def __init__(self, team: row.Team, weights: torch.dtype) -> None:
        self._team, self._weights = team, weights
        self.kernels = _kernels(team, weights)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return row.allocate(shape, dtype)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def table(self, *shape: int) -> Table:
        values = row.allocate(shape, torch.int32)
        return Table(values.numpy(), values)

    def send(self, table: Table, *region: slice) -> None:
        """Both sides of a table are the same memory."""

    def bucket(self, count: int) -> int:
        return count

    def record(self, run: Callable[[Kernels], Result]) -> Callable[[], Result]:
        graph = row.Graph(self._team)
        result = run(_kernels(graph, self._weights))

        def replay() -> Result:
            graph.replay()
            return result

        return replay

    def copy(
        self, source: torch.Tensor, numbers: Sequence[int], out: torch.Tensor, places: Sequence[int] | None = None
    ) -> None:
        rows, targets = source.numpy(), out.numpy()
        for place, number in zip(places or range(len(numbers)), numbers, strict=True):
            targets[place] = rows[number]

    def assign(self, target: torch.Tensor, source: torch.Tensor | None) -> None:
        target.numpy()[...] = 0 if source is None else source.numpy()

    def pick(self, values: torch.Tensor, columns: Sequence[Sequence[int]]) -> list[list[float]]:
        picked: list[list[float]] = np.take_along_axis(values.numpy(), np.array(columns), axis=1).tolist()
        return picked

    def process_logits(self, logits: torch.Tensor, samples: Sequence[SamplingInput]) -> None:
        for values, sample in zip(logits.numpy(), samples, strict=True):
            process_logits(values, sample)
