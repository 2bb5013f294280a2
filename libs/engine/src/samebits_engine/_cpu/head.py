"""From hidden states to tokens. Only rows that are scored or sampled reach the head, a tile at a time."""

import math
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from samebits_row_kernels import Graph, Sampler, Team, allocate, log_softmax, sample, top_tokens

from .._backend import Draw, Outcome, Span
from .._events import Token
from .._model import Decoder
from .penalties import steer

_TILE_ROWS = 24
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
    def __init__(self, decoder: Decoder, team: Team) -> None:
        self._decoder, self._team = decoder, team
        self._hidden = allocate((_TILE_ROWS, decoder.config.hidden))
        self._logits = allocate((_TILE_ROWS, decoder.config.vocabulary))
        self._logprobs = allocate((_TILE_ROWS, decoder.config.vocabulary))
        self._graphs: dict[int, Graph] = {}

    def warm_up(self) -> None:
        self._graph(1).replay()
        top_tokens(self._logprobs[:1], 1, on=self._team)
        sample(self._logits[:1], [Sampler()], on=self._team)

    def outcomes(self, spans: Sequence[Span], hidden: NDArray[np.float32]) -> list[Outcome]:
        scored, drawn, first = [], [], 0
        for index, span in enumerate(spans):
            scored += [_Row(index, first + i, span.top_logprobs, target) for i, target in enumerate(span.targets)]
            first += len(span.tokens)
            if span.draw is not None:
                drawn.append(_Row(index, first - 1, span.top_logprobs, span.draw))

        rows = drawn + scored
        scores: list[list[Token]] = [[] for _ in spans]
        choices: dict[int, Token] = {}
        errors: dict[int, str] = {}
        for start in range(0, len(rows), _TILE_ROWS):
            tile = rows[start : start + _TILE_ROWS]
            for row, result in zip(tile, self._tokens(tile, hidden), strict=True):
                if isinstance(result, str):
                    errors[row.span] = result
                elif isinstance(row.wanted, Draw):
                    choices[row.span] = result
                else:
                    scores[row.span].append(result)
        return [Outcome(scores[index], choices.get(index), errors.get(index)) for index in range(len(spans))]

    def _tokens(self, rows: Sequence[_Row], hidden: NDArray[np.float32]) -> list[Token | str]:
        """For each row a token, or why there is none. Rows that draw come first."""
        self._hidden.numpy()[: len(rows)] = hidden[[row.number for row in rows]]
        self._graph(len(rows)).replay()
        chosen = self._choose([row.wanted for row in rows if isinstance(row.wanted, Draw)])
        top = min(max(row.top for row in rows), self._decoder.config.vocabulary)
        best = top_tokens(self._logprobs[: len(rows)], top, on=self._team).tolist() if top else [[]] * len(rows)
        results: list[Token | str] = []
        for i, (row, logprobs) in enumerate(zip(rows, self._logprobs.numpy(), strict=False)):
            token = chosen[i] if isinstance(row.wanted, Draw) else row.wanted
            if not math.isfinite(logprobs[max(token, 0)]):
                results.append(_NOT_FINITE)
            elif token < 0:
                results.append(_NOTHING_ALLOWED)
            else:
                listed = tuple((other, float(logprobs[other])) for other in best[i][: row.top])
                results.append(Token(token, float(logprobs[token]), listed))
        return results

    def _choose(self, draws: Sequence[Draw]) -> list[int]:
        samplers = []
        for draw, logits in zip(draws, self._logits.numpy(), strict=False):
            steer(logits, draw)
            sampling = draw.sampling
            samplers.append(
                Sampler(
                    temperature=sampling.temperature,
                    top_k=sampling.top_k,
                    top_p=sampling.top_p,
                    min_p=sampling.min_p,
                    seed=draw.seed,
                    stream=draw.choice,
                    position=len(draw.prompt) + len(draw.output),
                )
            )
        return sample(self._logits[: len(draws)], samplers, on=self._team).tolist()

    def _graph(self, rows: int) -> Graph:
        if rows not in self._graphs:
            graph = self._graphs[rows] = Graph(self._team)
            self._decoder.logits(self._hidden[:rows], self._logits[:rows], graph)
            log_softmax(self._logits[:rows], out=self._logprobs[:rows], on=graph)
        return self._graphs[rows]
