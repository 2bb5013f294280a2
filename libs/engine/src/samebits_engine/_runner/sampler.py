"""From hidden states to tokens and log-probabilities.

Only the rows that are scored or sampled go through the LM head, a tile of them at a time. Nothing here waits for the
device until the results are taken.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch

from samebits_row_kernels import Sampler as RowSampler

from .._api.events import ErrorInfo, ErrorKind, Token
from .._backend import PoolSizes, SamplingInput, ScheduledChunk, StepOutput
from .._layers.device import Device
from .._layers.kernels import Kernels
from .._models.config import ModelConfig
from .._models.transformer import Transformer

_NOT_FINITE = ErrorInfo(ErrorKind.NOT_FINITE, "the model's logits are not finite")
_NOTHING_ALLOWED = ErrorInfo(ErrorKind.NO_TOKEN_ALLOWED, "no token is allowed here")


_Result = Token | ErrorInfo


@attrs.frozen
class _Row:
    chunk: int
    number: int
    """In the batch's hidden states."""
    top: int
    wanted: int | SamplingInput
    """A token to score, or how to sample one."""


class Sampler:
    def __init__(self, model: Transformer, device: Device, pools: PoolSizes) -> None:
        self._model, self._device = model, device
        self.sampled_tokens = device.zeros((pools.running,), torch.int32)
        """For each running slot, the token that its last chunk without drafts sampled, or 0 if it could sample none."""
        self._hidden = device.zeros((device.logits_rows, model.config.hidden_size))
        self._logits = device.zeros((device.logits_rows, model.config.vocab_size))
        self._logprobs = device.zeros((device.logits_rows, model.config.vocab_size))
        self._tokens = device.table(device.logits_rows)
        self._graphs: dict[int, Callable[[], None]] = {}

    @classmethod
    def slot_bytes(cls, config: ModelConfig) -> int:
        """The device memory that it keeps for each running slot."""
        return 0

    def begin(self, slot: int) -> None:
        """A running slot gets a new sequence."""

    def warm_up(self) -> None:
        """Compile every kernel and record every graph that `launch` may need, with the most scratch memory."""

    def launch(self, chunks: Sequence[ScheduledChunk], hidden: torch.Tensor) -> Iterator[StepOutput]:
        """Queue all the work at once. Iterating waits for it."""
        scored, sampled, first = [], [], 0
        for index, chunk in enumerate(chunks):
            scored += [_Row(index, first + i, chunk.top_logprobs, target) for i, target in enumerate(chunk.targets)]
            first += len(chunk.tokens)
            samples = [] if chunk.sample is None else [*chunk.verify, chunk.sample]
            sampled += [
                _Row(index, first + i, chunk.top_logprobs, sample) for i, sample in enumerate(samples, -len(samples))
            ]
        rows, size = sampled + scored, self._device.logits_rows
        tiles = [self._launch_tile(rows[start : start + size], chunks, hidden) for start in range(0, len(rows), size)]
        return _collect(chunks, rows, itertools.chain(*tiles))

    def _launch_tile(
        self, rows: Sequence[_Row], chunks: Sequence[ScheduledChunk], hidden: torch.Tensor
    ) -> Iterator[_Result]:
        """The rows that are sampled come first."""
        device, logprobs = self._device, self._logprobs[: len(rows)]
        device.copy(hidden, [row.number for row in rows], self._hidden[: len(rows)])
        self._compute_logits(len(rows))
        tokens = self._choose_tokens(rows)
        fetches = [device.fetch(tokens)]
        device.zero_negatives(tokens)  # -1 stands for no token, and must not be used as an index.
        fetches.append(device.fetch(device.gather(logprobs, tokens[:, None])))
        if top := min(max(row.top for row in rows), self._model.config.vocab_size):
            best = device.kernels.top_tokens(logprobs, top)
            fetches += [device.fetch(best), device.fetch(device.gather(logprobs, best))]
        sampled = [
            (index, chunks[row.chunk]) for index, row in enumerate(rows) if isinstance(row.wanted, SamplingInput)
        ]
        if slots := {index: chunk.slot for index, chunk in sampled if not chunk.verify}:
            device.copy(tokens, [*slots], self.sampled_tokens, [*slots.values()])
        return _results(rows, fetches)

    def _choose_tokens(self, rows: Sequence[_Row]) -> torch.Tensor:
        """For each row, the token that is sampled or the one that is to be scored."""
        device, tokens = self._device, self._tokens.device[: len(rows)]
        samples = [row.wanted for row in rows if isinstance(row.wanted, SamplingInput)]
        if targets := [row.wanted for row in rows if not isinstance(row.wanted, SamplingInput)]:
            self._tokens.host[len(samples) : len(rows)] = targets
            device.send(self._tokens)
        if samples:
            device.process_logits(logits := self._logits[: len(samples)], samples)
            device.assign(tokens[: len(samples)], device.kernels.sample(logits, list(map(_row_sampler, samples))))
        return tokens

    def _compute_logits(self, rows: int) -> None:
        """Fill the first rows of the logits and the log-probabilities."""
        rows = min(self._device.bucket(rows), self._device.logits_rows)
        if rows not in self._graphs:
            self._graphs[rows] = self._device.record(functools.partial(self._launch_lm_head, rows))
        self._graphs[rows]()

    def _launch_lm_head(self, rows: int, kernels: Kernels) -> None:
        self._model.logits(self._hidden[:rows], self._logits[:rows], kernels)
        kernels.log_softmax(self._logits[:rows], out=self._logprobs[:rows])


def _results(rows: Sequence[_Row], fetches: Sequence[Callable[[], list[Any]]]) -> Iterator[_Result]:
    """For each row a token, or why there is none."""
    for row, token, (logprob,), *top in zip(rows, *(wait() for wait in fetches), strict=True):
        if not math.isfinite(logprob):
            yield _NOT_FINITE
        elif token < 0:
            yield _NOTHING_ALLOWED
        else:
            yield Token(token, logprob, tuple(zip(*top, strict=True))[: row.top])


def _collect(
    chunks: Sequence[ScheduledChunk], rows: Sequence[_Row], results: Iterable[_Result]
) -> Iterator[StepOutput]:
    scores: list[list[_Result]] = [[] for _ in chunks]
    choices: list[list[_Result]] = [[] for _ in chunks]
    for row, result in zip(rows, results, strict=True):
        (choices if isinstance(row.wanted, SamplingInput) else scores)[row.chunk].append(result)
    yield from map(_output, chunks, scores, choices)


def _output(chunk: ScheduledChunk, scores: Sequence[_Result], choices: Sequence[_Result]) -> StepOutput:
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
        position=sample.position,
    )
