"""From hidden states to tokens. Only rows that are scored or sampled reach the head, a tile at a time."""

import functools
import math
from collections.abc import Callable, Sequence

import attrs
import torch

from samebits_row_kernels import Sampler as RowSampler

from .._api.events import ErrorInfo, ErrorKind, Token
from .._backend import SamplingInput, ScheduledChunk, StepOutput
from .._layers.device import Device, Kernels
from .._layers.transformer import Transformer

_NOT_FINITE = ErrorInfo(ErrorKind.NOT_FINITE, "the model's logits are not finite")
_NOTHING_ALLOWED = ErrorInfo(ErrorKind.NO_TOKEN_ALLOWED, "no token is allowed here")


@attrs.frozen
class _Row:
    chunk: int
    number: int
    top: int
    wanted: int | SamplingInput
    """A token to score, or how to choose one."""


class Sampler:
    def __init__(self, model: Transformer, device: Device) -> None:
        self._model, self._device = model, device
        self._hidden = device.zeros((device.logits_rows, model.config.hidden))
        self._logits = device.zeros((device.logits_rows, model.config.vocabulary))
        self._logprobs = device.zeros((device.logits_rows, model.config.vocabulary))
        self._graphs: dict[int, Callable[[], None]] = {}

    def outputs(self, chunks: Sequence[ScheduledChunk], hidden: torch.Tensor) -> list[StepOutput]:
        scored, sampled, first = [], [], 0
        for index, chunk in enumerate(chunks):
            scored += [_Row(index, first + i, chunk.top_logprobs, target) for i, target in enumerate(chunk.targets)]
            first += len(chunk.tokens)
            samples = [] if chunk.sample is None else [*chunk.verify, chunk.sample]
            sampled += [
                _Row(index, first + i, chunk.top_logprobs, sample) for i, sample in enumerate(samples, -len(samples))
            ]

        rows = sampled + scored
        scores: list[list[Token | ErrorInfo]] = [[] for _ in chunks]
        choices: list[list[Token | ErrorInfo]] = [[] for _ in chunks]
        for start in range(0, len(rows), self._device.logits_rows):
            tile = rows[start : start + self._device.logits_rows]
            for row, result in zip(tile, self._tokens(tile, hidden), strict=True):
                (choices if isinstance(row.wanted, SamplingInput) else scores)[row.chunk].append(result)
        return list(map(_output, chunks, scores, choices))

    def _tokens(self, rows: Sequence[_Row], hidden: torch.Tensor) -> list[Token | ErrorInfo]:
        """For each row a token, or why there is none. Rows that draw come first."""
        device, logprobs = self._device, self._logprobs[: len(rows)]
        device.copy(hidden, [row.number for row in rows], self._hidden[: len(rows)])
        self._compute(len(rows))
        tokens = self._sample([row.wanted for row in rows if isinstance(row.wanted, SamplingInput)])
        tokens += [row.wanted for row in rows if not isinstance(row.wanted, SamplingInput)]
        top = min(max(row.top for row in rows), self._model.config.vocabulary)
        best = device.kernels.top_tokens(logprobs, top).tolist() if top else [[]] * len(rows)
        picked = device.pick(logprobs, [[max(token, 0), *others] for token, others in zip(tokens, best, strict=True)])
        results: list[Token | ErrorInfo] = []
        for row, token, others, (logprob, *listed) in zip(rows, tokens, best, picked, strict=True):
            if not math.isfinite(logprob):
                results.append(_NOT_FINITE)
            elif token < 0:
                results.append(_NOTHING_ALLOWED)
            else:
                results.append(Token(token, logprob, tuple(zip(others[: row.top], listed, strict=False))))
        return results

    def _sample(self, samples: Sequence[SamplingInput]) -> list[int]:
        logits = self._logits[: len(samples)]
        self._device.process_logits(logits, samples)
        return self._device.kernels.sample(logits, [_row_sampler(sample) for sample in samples]).tolist()

    def _compute(self, rows: int) -> None:
        """Fill the first rows of the logits and the log-probabilities."""
        rows = min(self._device.bucket(rows), self._device.logits_rows)
        if rows not in self._graphs:
            self._graphs[rows] = self._device.record(functools.partial(self._launch, rows))
        self._graphs[rows]()

    def _launch(self, rows: int, kernels: Kernels) -> None:
        self._model.logits(self._hidden[:rows], self._logits[:rows], kernels)
        kernels.log_softmax(self._logits[:rows], out=self._logprobs[:rows])


def _output(
    chunk: ScheduledChunk, scores: Sequence[Token | ErrorInfo], choices: Sequence[Token | ErrorInfo]
) -> StepOutput:
    """A draft is accepted only if it is the token that was chosen in its place."""
    accepted = []
    for draft, chosen in zip(chunk.tokens[len(chunk.tokens) - len(chunk.verify) :], choices, strict=False):
        if isinstance(chosen, ErrorInfo) or chosen.id != draft:
            break
        accepted.append(chosen)
    sampled = choices[len(accepted)] if choices else None
    error = next((result for result in (*scores, sampled) if isinstance(result, ErrorInfo)), None)
    scored = [score for score in scores if isinstance(score, Token)]
    return StepOutput(scored, sampled if isinstance(sampled, Token) else None, error, accepted)


def _row_sampler(sample: SamplingInput) -> RowSampler:
    sampling = sample.sampling
    return RowSampler(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        seed=sample.seed,
        stream=sample.choice,
        position=len(sample.prompt) + len(sample.output),
    )
