"""From hidden states to tokens. Only rows that are scored or sampled reach the head, a tile at a time."""

import functools
import math
from collections.abc import Callable, Sequence

import attrs
import torch

from samebits_row_kernels import Sampler

from .._backend import Draw, Outcome, Span
from .._events import Token
from .._model import Decoder, Device, Kernels

_NOT_FINITE = "the model's logits are not finite"
_NOTHING_ALLOWED = "no token is allowed here"


@attrs.frozen
class _Row:
    span: int
    number: int
    top: int
    wanted: int | Draw
    """A token to score, or how to choose one."""


class Head:
    def __init__(self, decoder: Decoder, device: Device) -> None:
        self._decoder, self._device = decoder, device
        self._hidden = device.zeros((device.head_rows, decoder.config.hidden))
        self._logits = device.zeros((device.head_rows, decoder.config.vocabulary))
        self._logprobs = device.zeros((device.head_rows, decoder.config.vocabulary))
        self._graphs: dict[int, Callable[[], None]] = {}

    def outcomes(self, spans: Sequence[Span], hidden: torch.Tensor) -> list[Outcome]:
        scored, drawn, first = [], [], 0
        for index, span in enumerate(spans):
            scored += [_Row(index, first + i, span.top_logprobs, target) for i, target in enumerate(span.targets)]
            first += len(span.tokens)
            draws = [] if span.draw is None else [*span.checks, span.draw]
            drawn += [_Row(index, first + i, span.top_logprobs, draw) for i, draw in enumerate(draws, -len(draws))]

        rows = drawn + scored
        scores: list[list[Token | str]] = [[] for _ in spans]
        choices: list[list[Token | str]] = [[] for _ in spans]
        for start in range(0, len(rows), self._device.head_rows):
            tile = rows[start : start + self._device.head_rows]
            for row, result in zip(tile, self._tokens(tile, hidden), strict=True):
                (choices if isinstance(row.wanted, Draw) else scores)[row.span].append(result)
        return list(map(_outcome, spans, scores, choices))

    def _tokens(self, rows: Sequence[_Row], hidden: torch.Tensor) -> list[Token | str]:
        """For each row a token, or why there is none. Rows that draw come first."""
        device, logprobs = self._device, self._logprobs[: len(rows)]
        device.copy(hidden, [row.number for row in rows], self._hidden[: len(rows)])
        self._compute(len(rows))
        tokens = self._choose([row.wanted for row in rows if isinstance(row.wanted, Draw)])
        tokens += [row.wanted for row in rows if not isinstance(row.wanted, Draw)]
        top = min(max(row.top for row in rows), self._decoder.config.vocabulary)
        best = device.kernels.top_tokens(logprobs, top).tolist() if top else [[]] * len(rows)
        picked = device.pick(logprobs, [[max(token, 0), *others] for token, others in zip(tokens, best, strict=True)])
        results: list[Token | str] = []
        for row, token, others, (logprob, *listed) in zip(rows, tokens, best, picked, strict=True):
            if not math.isfinite(logprob):
                results.append(_NOT_FINITE)
            elif token < 0:
                results.append(_NOTHING_ALLOWED)
            else:
                results.append(Token(token, logprob, tuple(zip(others[: row.top], listed, strict=False))))
        return results

    def _choose(self, draws: Sequence[Draw]) -> list[int]:
        logits = self._logits[: len(draws)]
        self._device.steer(logits, draws)
        return self._device.kernels.sample(logits, [_sampler(draw) for draw in draws]).tolist()

    def _compute(self, rows: int) -> None:
        """Fill the first rows of the logits and the log-probabilities."""
        rows = min(self._device.bucket(rows), self._device.head_rows)
        if rows not in self._graphs:
            self._graphs[rows] = self._device.record(functools.partial(self._launch, rows))
        self._graphs[rows]()

    def _launch(self, rows: int, kernels: Kernels) -> None:
        self._decoder.logits(self._hidden[:rows], self._logits[:rows], kernels)
        kernels.log_softmax(self._logits[:rows], out=self._logprobs[:rows])


def _outcome(span: Span, scores: Sequence[Token | str], choices: Sequence[Token | str]) -> Outcome:
    """A draft is accepted only if it is the token that was chosen in its place."""
    accepted = []
    for draft, chosen in zip(span.tokens[len(span.tokens) - len(span.checks) :], choices, strict=False):
        if isinstance(chosen, str) or chosen.id != draft:
            break
        accepted.append(chosen)
    drawn = choices[len(accepted)] if choices else None
    error = next((result for result in (*scores, drawn) if isinstance(result, str)), None)
    scored = [score for score in scores if isinstance(score, Token)]
    return Outcome(scored, drawn if isinstance(drawn, Token) else None, error, accepted)


def _sampler(draw: Draw) -> Sampler:
    sampling = draw.sampling
    return Sampler(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        seed=draw.seed,
        stream=draw.choice,
        position=len(draw.prompt) + len(draw.output),
    )
