"""Drives the MTP head: keeps its KV up with the model's, and guesses the tokens after one that was drawn.

Every state ends with the hidden state of its last token, from which the head's next row starts. A guess is drawn with
the noise and the penalties that its position will have, so it is right at any temperature if the head is.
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
    def __init__(self, mtp: MtpModule, steps: GraphRunner, states: StatePool, head: Sampler, device: Device) -> None:
        self._mtp, self._graph_runner, self._states, self._sampler, self._device = mtp, steps, states, head, device
        self._last_hidden = states.pool[:, -steps.previous.shape[1] :]

    def follow(self, chunks: Sequence[ScheduledChunk], hidden: torch.Tensor) -> None:
        """Take in the batch that the model has just computed."""
        device, states, previous = self._device, self._states, self._graph_runner.previous
        firsts, kept, rows = [], [], 0
        for chunk in chunks:
            firsts.append(rows)
            ends = [*states.intermediate_states(chunk), (len(chunk.tokens) - 1, states.row_of(chunk.slot))]
            kept += [(rows + row, place) for row, place in ends]
            rows += len(chunk.tokens)
        device.assign(previous[1:rows], hidden[: rows - 1])
        device.copy(self._last_hidden, [states.row_of(chunk.slot) for chunk in chunks], previous, firsts)
        device.copy(hidden, [row for row, _ in kept], self._last_hidden, [place for _, place in kept])
        self._graph_runner.run(self._mtp.remember)

    def guess(self, chunks: Sequence[ScheduledChunk], outputs: Sequence[StepOutput]) -> list[StepOutput]:
        """The outcomes, with the guesses that their spans asked for. The states must be settled."""
        next_drafts: list[list[int]] = [[] for _ in chunks]
        chains = {index: _next(chunk, outputs[index]) for index, chunk in enumerate(chunks) if chunk.next_drafts}
        source, rows = self._last_hidden, {index: self._states.row_of(chunks[index].slot) for index in chains}
        while batch := {index: chunk for index, chunk in chains.items() if chunk is not None}:
            self._device.copy(source, [rows[index] for index in batch], self._graph_runner.previous[: len(batch)])
            self._graph_runner.load(list(batch.values()))
            source, rows = self._graph_runner.run(self._mtp.predict), {index: row for row, index in enumerate(batch)}
            chains = {}
            for (index, chunk), guessed in zip(
                batch.items(), self._sampler.outputs([*batch.values()], source), strict=True
            ):
                next_drafts[index] += [] if guessed.sampled is None else [guessed.sampled.id]
                chains[index] = _next(chunk, guessed)
        return [attrs.evolve(output, next_drafts=own) for output, own in zip(outputs, next_drafts, strict=True)]


def _next(chunk: ScheduledChunk, output: StepOutput) -> ScheduledChunk | None:
    """The head's row for the token that a span has drawn, if a guess is still wanted."""
    if not chunk.next_drafts or chunk.sample is None or output.sampled is None:
        return None
    first = chunk.verify[0] if chunk.verify else chunk.sample
    tokens = [*first.output, *(token.id for token in (*output.accepted, output.sampled))]
    return ScheduledChunk(
        slot=chunk.slot,
        start=chunk.start + len(chunk.tokens) - len(chunk.verify) + len(output.accepted),
        tokens=tokens[-1:],
        pages=chunk.pages,
        sample=attrs.evolve(first, output=tokens, allowed=None),
        next_drafts=chunk.next_drafts - 1,
    )
