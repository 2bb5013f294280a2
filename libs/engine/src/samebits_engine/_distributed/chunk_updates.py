"""Chunks as they travel to the ranks: without what the ranks have been told already.

A chunk refers to its sequence's whole page table, prompt and output. Each rank keeps a copy of those for every running
slot, so the message for a decode step has the same size at any length. Every rank must get every update, in order.
"""

from array import array
from collections.abc import Sequence

import attrs

from .._api.requests import Sampling
from .._backend import SamplingInput, ScheduledChunk
from .._runner.page_tables import KnownPages

_LEFT_OUT = Sampling()


@attrs.frozen
class ChunkUpdate:
    chunk: ScheduledChunk
    """It has only the pages after the known ones. Its sampling inputs have no settings, prompt or output."""
    known_pages: int
    settings: tuple[Sampling, Sequence[int]] | None
    """The sequence's sampling settings and its prompt, when it first samples."""
    new_output: Sequence[int]


class UpdateWriter:
    """On the leader."""

    def __init__(self) -> None:
        self._pages = KnownPages()
        self._sent_output: dict[int, int] = {}
        """For each slot whose settings have been sent, how many of its output tokens have been."""

    def begin(self, slot: int) -> None:
        self._pages.forget(slot)
        self._sent_output.pop(slot, None)

    def write(self, chunks: Sequence[ScheduledChunk]) -> list[ChunkUpdate]:
        self._pages.count_step(chunks)
        return [self._update(chunk) for chunk in chunks]

    def _update(self, chunk: ScheduledChunk) -> ChunkUpdate:
        known, sample = self._pages.advance(chunk.slot, len(chunk.pages)), chunk.sample
        if sample is None:
            return ChunkUpdate(attrs.evolve(chunk, pages=chunk.pages[known:]), known, None, ())
        settings = None
        if chunk.slot not in self._sent_output:
            reads_prompt = sample.sampling.repetition_penalty != 1  # Otherwise only its length matters.
            settings = sample.sampling, sample.prompt if reads_prompt else range(len(sample.prompt))
        new_output = sample.output[self._sent_output.get(chunk.slot, 0) :]
        self._sent_output[chunk.slot] = len(sample.output)
        return ChunkUpdate(_with(chunk, chunk.pages[known:], _LEFT_OUT, (), ()), known, settings, new_output)


@attrs.define
class _Sequence:
    pages: "array[int]" = attrs.field(factory=lambda: array("i"))
    sampling: Sampling = _LEFT_OUT
    prompt: Sequence[int] = ()
    output: list[int] = attrs.field(factory=list)


class UpdateReader:
    """On each rank."""

    def __init__(self) -> None:
        self._sequences: dict[int, _Sequence] = {}

    def begin(self, slot: int) -> None:
        self._sequences[slot] = _Sequence()

    def read(self, update: ChunkUpdate) -> ScheduledChunk:
        """The whole chunk, which is valid until the next one of its slot is read."""
        seq = self._sequences[update.chunk.slot]
        seq.pages[update.known_pages :] = array("i", update.chunk.pages)
        if update.settings:
            seq.sampling, seq.prompt = update.settings
        seq.output += update.new_output
        return _with(update.chunk, seq.pages, seq.sampling, seq.prompt, seq.output)


def _with(
    chunk: ScheduledChunk, pages: Sequence[int], sampling: Sampling, prompt: Sequence[int], output: Sequence[int]
) -> ScheduledChunk:
    def changed(sample: SamplingInput) -> SamplingInput:
        return attrs.evolve(sample, sampling=sampling, prompt=prompt, output=output)

    sample = chunk.sample and changed(chunk.sample)
    return attrs.evolve(chunk, pages=pages, sample=sample, verify=list(map(changed, chunk.verify)))
