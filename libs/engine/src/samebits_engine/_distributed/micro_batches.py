"""A batch on its way to the ranks: cut so that stages overlap within it, and without what they do not need."""

from collections.abc import Iterable, Sequence

import attrs

from .._backend import SamplingInput, ScheduledChunk, StepOutput

MicroBatch = dict[int, ScheduledChunk]
"""Parts of spans, by the number of the span."""


def split_batch(chunks: Sequence[ScheduledChunk], rows: int) -> list[MicroBatch]:
    """Micro-batches of about `rows` rows. Only prefills are cut, and their parts follow one another."""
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
    """From (number of a span, outcome of a part of it), in order."""
    whole: dict[int, StepOutput] = {}
    for number, part in parts:
        head = whole.get(number)
        whole[number] = (
            attrs.evolve(part, scores=[*head.scores, *part.scores], error=head.error or part.error) if head else part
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
    """Without penalties only the lengths of the prompt and the output matter."""
    sampling = sample.sampling
    if sampling.repetition_penalty != 1:
        return sample
    counted = sampling.presence_penalty or sampling.frequency_penalty
    return attrs.evolve(
        sample, prompt=range(len(sample.prompt)), output=sample.output if counted else range(len(sample.output))
    )
