"""Drafts tokens with the MTP module, and keeps that module's KV cache in step with the model's.

Every state holds the hidden state of its last token, from which the module's next row starts. That is the residual as a
pass leaves it: normalised, or with several streams all of them. A draft is sampled with the noise and the penalties
that its position will have. So if the module predicts well, drafts are accepted at any temperature.
"""

from collections.abc import Iterable, Sequence

import attrs

from .._api.events import Token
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

    def fill_cache(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Write the module's KV for the batch that the model has just computed."""
        device, states, previous = self._device, self._states, self._graph_runner.previous
        hidden, firsts, kept, rows = self._graph_runner.residual, [], [], 0
        for chunk in chunks:
            firsts.append(rows)
            ends = [*states.intermediate_states(chunk), (len(chunk.tokens) - 1, states.row_of(chunk.slot))]
            kept += [(rows + row, place) for row, place in ends]
            rows += len(chunk.tokens)
        device.assign(previous[1:rows], hidden[: rows - 1])
        device.copy(self._mtp.last_hidden, [states.row_of(chunk.slot) for chunk in chunks], previous, firsts)
        device.copy(hidden, [row for row, _ in kept], self._mtp.last_hidden, [place for _, place in kept])
        self._graph_runner.run(self._mtp.fill_cache)

    def propose(
        self, chunks: Sequence[ScheduledChunk], outputs: Sequence[StepOutput], *, wait: bool
    ) -> list[StepOutput]:
        """The outputs, with the drafts that their chunks asked for. Rejected drafts must have been rolled back.

        Each pass reads its token from the device. Unless the host is to `wait` for that too, all passes are queued at
        once, and a draft's penalties miscount the drafts just before it. That can cost a draft, but changes no answer.
        """
        chains = {
            index: _first_link(chunk, output.accepted, output.sampled)
            for index, (chunk, output) in enumerate(zip(chunks, outputs, strict=True))
            if chunk.next_drafts and output.sampled is not None
        }
        source, rows = self._mtp.last_hidden, {index: self._states.row_of(chunks[index].slot) for index in chains}
        passes: list[tuple[list[int], Iterable[StepOutput]]] = []
        while batch := list(chains.values()):
            self._device.copy(source, [rows[index] for index in chains], self._graph_runner.previous[: len(batch)])
            self._graph_runner.load(batch)
            pending = self._sampler.launch(batch, self._graph_runner.run(self._mtp.forward))
            source = self._mtp.residual(self._graph_runner.buffers, len(batch))
            rows = {index: row for row, index in enumerate(chains)}
            known = dict(zip(chains, pending, strict=True)) if wait else {}
            passes.append((list(chains), known.values() or pending))
            chains = {index: _next_link(link, known.get(index)) for index, link in chains.items() if link.next_drafts}

        drafts: list[list[int]] = [[] for _ in chunks]
        for depth, (indices, drafted) in enumerate(passes):
            for index, output in zip(indices, drafted, strict=True):
                if output.sampled is not None and len(drafts[index]) == depth:
                    drafts[index].append(output.sampled.id)
        return [attrs.evolve(output, next_drafts=own) for output, own in zip(outputs, drafts, strict=True)]


def _first_link(chunk: ScheduledChunk, accepted: Sequence[Token], sampled: Token) -> ScheduledChunk:
    """The module's input for the token that a chunk has sampled."""
    assert chunk.sample is not None
    return ScheduledChunk(
        slot=chunk.slot,
        start=chunk.end - len(chunk.verify) + len(accepted),
        tokens=[sampled.id],
        pages=chunk.pages,
        sample=attrs.evolve(chunk.sample, drafts=[token.id for token in (*accepted, sampled)], allowed=None),
        next_drafts=chunk.next_drafts - 1,
        adapter=chunk.adapter,  # For the LM head. The module itself has no adapters.
        rope_delta=chunk.rope_delta,
    )


def _next_link(link: ScheduledChunk, known: StepOutput | None) -> ScheduledChunk:
    """The module's input for the token that it has drafted. If that is not known, the penalties see a repeat."""
    assert link.sample is not None
    token = known.sampled.id if known and known.sampled else link.sample.drafts[-1]
    sample = attrs.evolve(link.sample, drafts=[*link.sample.drafts, token])
    return attrs.evolve(link, start=link.end, follows_sample=True, sample=sample, next_drafts=link.next_drafts - 1)
