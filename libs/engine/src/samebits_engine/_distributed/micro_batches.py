"""Splits a batch into micro-batches, so that pipeline stages overlap."""

from collections.abc import Iterable, Sequence

import attrs

from .._backend import ScheduledChunk, StepOutput

MicroBatch = dict[int, ScheduledChunk]
"""Parts of chunks, by the chunk's index in the batch."""


def split_batch(chunks: Sequence[ScheduledChunk], rows: int) -> list[MicroBatch]:
    """Micro-batches of about `rows` tokens. Only prefills are split, and their parts stay in order."""
    batches, room = [MicroBatch()], rows
    for number, whole in enumerate(chunks):
        chunk = whole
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
    images = chunk.images.split(rows) if chunk.images else (None, None)
    head = attrs.evolve(chunk, tokens=chunk.tokens[:rows], targets=chunk.targets[:rows], images=images[0])
    tail = attrs.evolve(chunk, tokens=chunk.tokens[rows:], targets=chunk.targets[rows:], images=images[1])
    return attrs.evolve(head, snapshots=early, sample=None, next_drafts=0), attrs.evolve(
        tail, snapshots=late, start=cut
    )
