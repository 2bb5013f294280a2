"""Drives the MTP head: keeps its KV up with the model's, and guesses the tokens after one that was drawn.

Every state ends with the hidden state of its last token, from which the head's next row starts. A guess is drawn with
the noise and the penalties that its position will have, so it is right at any temperature if the head is.
"""

from collections.abc import Sequence

import attrs
import torch

from .._backend import Outcome, Span
from .._model import Device, Predictor
from .head import Head
from .states import States
from .steps import Steps


class Guesser:
    def __init__(self, predictor: Predictor, steps: Steps, states: States, head: Head, device: Device) -> None:
        self._predictor, self._steps, self._states, self._head, self._device = predictor, steps, states, head, device
        self._last_hidden = states.pool[:, -steps.previous.shape[1] :]

    def follow(self, spans: Sequence[Span], hidden: torch.Tensor) -> None:
        """Take in the batch that the model has just computed."""
        device, states, previous = self._device, self._states, self._steps.previous
        firsts, kept, rows = [], [], 0
        for span in spans:
            firsts.append(rows)
            ends = [*states.in_passing(span), (len(span.tokens) - 1, states.home(span.slot))]
            kept += [(rows + row, place) for row, place in ends]
            rows += len(span.tokens)
        device.assign(previous[1:rows], hidden[: rows - 1])
        device.copy(self._last_hidden, [states.home(span.slot) for span in spans], previous, firsts)
        device.copy(hidden, [row for row, _ in kept], self._last_hidden, [place for _, place in kept])
        self._steps.run(self._predictor.remember)

    def guess(self, spans: Sequence[Span], outcomes: Sequence[Outcome]) -> list[Outcome]:
        """The outcomes, with the guesses that their spans asked for. The states must be settled."""
        guesses: list[list[int]] = [[] for _ in spans]
        chains = {index: _next(span, outcomes[index]) for index, span in enumerate(spans) if span.guesses}
        source, rows = self._last_hidden, {index: self._states.home(spans[index].slot) for index in chains}
        while batch := {index: span for index, span in chains.items() if span is not None}:
            self._device.copy(source, [rows[index] for index in batch], self._steps.previous[: len(batch)])
            self._steps.load(list(batch.values()))
            source, rows = self._steps.run(self._predictor.predict), {index: row for row, index in enumerate(batch)}
            chains = {}
            for (index, span), guessed in zip(
                batch.items(), self._head.outcomes([*batch.values()], source), strict=True
            ):
                guesses[index] += [] if guessed.drawn is None else [guessed.drawn.id]
                chains[index] = _next(span, guessed)
        return [attrs.evolve(outcome, guesses=own) for outcome, own in zip(outcomes, guesses, strict=True)]


def _next(span: Span, outcome: Outcome) -> Span | None:
    """The head's row for the token that a span has drawn, if a guess is still wanted."""
    if not span.guesses or span.draw is None or outcome.drawn is None:
        return None
    first = span.checks[0] if span.checks else span.draw
    output = [*first.output, *(token.id for token in (*outcome.accepted, outcome.drawn))]
    return Span(
        slot=span.slot,
        start=span.start + len(span.tokens) - len(span.checks) + len(outcome.accepted),
        tokens=output[-1:],
        pages=span.pages,
        draw=attrs.evolve(first, output=output, allowed=None),
        guesses=span.guesses - 1,
    )
