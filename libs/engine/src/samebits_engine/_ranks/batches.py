"""A batch on its way to the ranks: cut so that stages overlap within it, and without what they do not need."""

from collections.abc import Iterable, Sequence

import attrs

from .._backend import Draw, Outcome, Span

MicroBatch = dict[int, Span]
"""Parts of spans, by the number of the span."""


def cut_batch(spans: Sequence[Span], rows: int) -> list[MicroBatch]:
    """Micro-batches of about `rows` rows. Only prefills are cut, and their parts follow one another."""
    batches, room = [MicroBatch()], rows
    for number, span in enumerate(map(_slim, spans)):
        while len(span.tokens) > room:
            if room > 0 and not span.decode:
                batches[-1][number], span = _cut_span(span, room)
            elif room > 0:
                break
            batches.append({})
            room = rows
        batches[-1][number] = span
        room -= len(span.tokens)
    return batches


def join_outcomes(parts: Iterable[tuple[int, Outcome]]) -> list[Outcome]:
    """From (number of a span, outcome of a part of it), in order."""
    whole: dict[int, Outcome] = {}
    for number, part in parts:
        head = whole.get(number)
        whole[number] = (
            attrs.evolve(part, scores=[*head.scores, *part.scores], error=head.error or part.error) if head else part
        )
    return list(whole.values())


def _cut_span(span: Span, rows: int) -> tuple[Span, Span]:
    cut = span.start + rows
    early, late = ([each for each in span.snapshots if (each[0] > cut) == side] for side in (False, True))
    return (
        attrs.evolve(
            span, tokens=span.tokens[:rows], targets=span.targets[:rows], snapshots=early, draw=None, guesses=0
        ),
        attrs.evolve(span, tokens=span.tokens[rows:], targets=span.targets[rows:], snapshots=late, start=cut),
    )


def _slim(span: Span) -> Span:
    if span.draw is None:
        return span
    return attrs.evolve(span, draw=_slim_draw(span.draw), checks=[_slim_draw(draw) for draw in span.checks])


def _slim_draw(draw: Draw) -> Draw:
    """Without penalties only the lengths of the prompt and the output matter."""
    sampling = draw.sampling
    if sampling.repetition_penalty != 1:
        return draw
    counted = sampling.presence_penalty or sampling.frequency_penalty
    return attrs.evolve(
        draw, prompt=range(len(draw.prompt)), output=draw.output if counted else range(len(draw.output))
    )
