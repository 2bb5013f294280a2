"""Splits a batch into micro-batches, so that pipeline stages overlap, and strips what the workers do not need."""

from collections.abc import Iterable, Sequence

import attrs

from .._backend import SamplingInput, ScheduledChunk, StepOutput

MicroBatch = dict[int, ScheduledChunk]
"""Parts of chunks, by the chunk's index in the batch."""


def split_batch(chunks: Sequence[ScheduledChunk], rows: int) -> list[MicroBatch]:
    """Micro-batches of about `rows` tokens. Only prefills are split, and their parts stay in order."""
    batches, room = [MicroBatch()], rows
    for number, chunk in enumerate(map(_slim, chunks)):
        while len(chunk.tokens) > room:
            if room > 0 and not chunk.decode:
                batches[-1][number], chunk = _split_chunk(chunk, room)
            elif room > 0:
                break
            batches.append({})
            room = rows
        batches[-1][number] = chunk
        room -= len(chunk.tokens)
    return batches


def merge_outputs(parts: Iterable[tuple[int, StepOutput]]) -> list[StepOutput]:
    """One output for each chunk, from (chunk index, output of one of its parts) pairs in order."""
    whole: dict[int, StepOutput] = {}
    for number, part in parts:
        earlier = whole.get(number)
        whole[number] = (
            attrs.evolve(part, scores=[*earlier.scores, *part.scores], error=earlier.error or part.error)
            if earlier
            else part
        )
    return list(whole.values())


def _split_chunk(chunk: ScheduledChunk, rows: int) -> tuple[ScheduledChunk, ScheduledChunk]:
    cut = chunk.start + rows
    early, late = ([each for each in chunk.snapshots if (each[0] > cut) == side] for side in (False, True))
    return (
        attrs.evolve(
            chunk, tokens=chunk.tokens[:rows], targets=chunk.targets[:rows], snapshots=early, sample=None, next_drafts=0
        ),
        attrs.evolve(chunk, tokens=chunk.tokens[rows:], targets=chunk.targets[rows:], snapshots=late, start=cut),
    )


def _slim(chunk: ScheduledChunk) -> ScheduledChunk:
    if chunk.sample is None:
        return chunk
    return attrs.evolve(
        chunk, sample=_slim_sample(chunk.sample), verify=[_slim_sample(sample) for sample in chunk.verify]
    )


def _slim_sample(sample: SamplingInput) -> SamplingInput:
    """Drop the token lists that no penalty reads: only their lengths matter then."""
    sampling = sample.sampling
    if sampling.repetition_penalty != 1:
        return sample
    counted = sampling.presence_penalty or sampling.frequency_penalty
    return attrs.evolve(
        sample, prompt=range(len(sample.prompt)), output=sample.output if counted else range(len(sample.output))
    )
