"""Drafts tokens with the MTP module, and keeps that module's KV cache in step with the model's.

Every state holds the hidden state of its last token, from which the module's next row starts. A draft is sampled with
the noise and the penalties that its position will have. So if the module predicts well, drafts are accepted at any
temperature.
"""

from collections.abc import Sequence

import attrs
import torch

from .._backend import ScheduledChunk, StepOutput
from .._layers.device import Device
from .._layers.mtp import MtpModule
from .graph_runner import GraphRunner
from .sampler import Sampler
from .state_pool import StatePool


class MtpDrafter:
    def __init__(
        self, mtp: MtpModule, graph_runner: GraphRunner, states: StatePool, sampler: Sampler, device: Device
    ) -> None:
        self._mtp, self._graph_runner, self._states = mtp, graph_runner, states
        self._sampler, self._device = sampler, device

    def fill_cache(self, chunks: Sequence[ScheduledChunk], hidden: torch.Tensor) -> None:
        """Write the module's KV for the batch that the model has just computed."""
        device, states, previous = self._device, self._states, self._graph_runner.previous
        firsts, kept, rows = [], [], 0
        for chunk in chunks:
            firsts.append(rows)
            ends = [*states.intermediate_states(chunk), (len(chunk.tokens) - 1, states.row_of(chunk.slot))]
            kept += [(rows + row, place) for row, place in ends]
            rows += len(chunk.tokens)
        device.assign(previous[1:rows], hidden[: rows - 1])
        device.copy(self._mtp.last_hidden, [states.row_of(chunk.slot) for chunk in chunks], previous, firsts)
        device.copy(hidden, [row for row, _ in kept], self._mtp.last_hidden, [place for _, place in kept])
        self._graph_runner.run(self._mtp.fill_cache)

    def propose(self, chunks: Sequence[ScheduledChunk], outputs: Sequence[StepOutput]) -> list[StepOutput]:
        """The outputs, with the drafts that their chunks asked for. Rejected drafts must have been rolled back."""
        next_drafts: list[list[int]] = [[] for _ in chunks]
        chains = {index: _next(chunk, outputs[index]) for index, chunk in enumerate(chunks) if chunk.next_drafts}
        source, rows = self._mtp.last_hidden, {index: self._states.row_of(chunks[index].slot) for index in chains}
        while batch := {index: chunk for index, chunk in chains.items() if chunk is not None}:
            self._device.copy(source, [rows[index] for index in batch], self._graph_runner.previous[: len(batch)])
            self._graph_runner.load(list(batch.values()))
            source, rows = self._graph_runner.run(self._mtp.forward), {index: row for row, index in enumerate(batch)}
            chains = {}
            for (index, chunk), drafted in zip(
                batch.items(), self._sampler.launch([*batch.values()], source), strict=True
            ):
                next_drafts[index] += [] if drafted.sampled is None else [drafted.sampled.id]
                chains[index] = _next(chunk, drafted)
        return [attrs.evolve(output, next_drafts=own) for output, own in zip(outputs, next_drafts, strict=True)]


def _next(chunk: ScheduledChunk, output: StepOutput) -> ScheduledChunk | None:
    """The module's input for the token that a chunk has sampled, if another draft is wanted."""
    if not chunk.next_drafts or chunk.sample is None or output.sampled is None:
        return None
    first = chunk.verify[0] if chunk.verify else chunk.sample
    tokens = [*first.drafts, *(token.id for token in (*output.accepted, output.sampled))]
    return ScheduledChunk(
        slot=chunk.slot,
        start=chunk.start + len(chunk.tokens) - len(chunk.verify) + len(output.accepted),
        tokens=tokens[-1:],
        pages=chunk.pages,
        sample=attrs.evolve(first, drafts=tokens, allowed=None),
        next_drafts=chunk.next_drafts - 1,
    )
