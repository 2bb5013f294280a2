"""From hidden states to tokens and log-probabilities. A subclass computes them on its device.

Only the rows that are scored or sampled go through the LM head, a tile of them at a time. Nothing here waits for the
device until the results are taken.
"""

import abc
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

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


class Row(NamedTuple):
    """A row of hidden states that goes through the LM head."""

    chunk: int
    number: int
    """In the batch's hidden states."""
    top: int
    wanted: int | SamplingInput
    """A token to score, or how to sample one."""


class Sampler(abc.ABC):
    tile_rows: int
    """How many rows of logits it computes at a time."""

    def __init__(self, model: Transformer, device: Device, pools: PoolSizes) -> None:
        self._model, self._device = model, device
        self.sampled_tokens = device.zeros((pools.running,), torch.int32)
        """For each running slot, the token that its last chunk without drafts sampled, or 0 if it could sample none."""
        self._adapters = device.table(self.tile_rows)
        """The adapter slot of each row of a tile, or -1."""

    @classmethod
    @abc.abstractmethod
    def slot_bytes(cls, config: ModelConfig) -> int:
        """The device memory that it keeps for each running slot."""

    @abc.abstractmethod
    def begin(self, slot: int) -> None:
        """A running slot gets a new sequence."""

    @abc.abstractmethod
    def warm_up(self) -> None:
        """Compile every kernel that `launch` may need. A GPU also records its graphs, with the most scratch memory."""

    def warm_up_adapted(self) -> None:  # noqa: B027 (a CPU records a graph in no time)
        """As `warm_up`, for tiles in which the LM head has adapters."""

    def _send_adapters(self, rows: Sequence[Row], chunks: Sequence[ScheduledChunk]) -> bool:
        """Whether the tile needs them."""
        slots = [chunks[row.chunk].adapter for row in rows]
        if all(slot is None for slot in slots) or not self._model.adapts_lm_head:
            return False
        self._adapters.host[:] = -1
        self._adapters.host[: len(slots)] = [-1 if slot is None else slot for slot in slots]
        self._device.send(self._adapters)
        return True

    def _lm_head(self, hidden: torch.Tensor, logits: torch.Tensor, adapted: bool, kernels: Kernels) -> None:
        self._model.logits(hidden, logits, kernels, self._adapters.device[: len(hidden)] if adapted else None)

    def launch(self, chunks: Sequence[ScheduledChunk], hidden: torch.Tensor) -> Iterator[StepOutput]:
        """Queue all the work at once. Iterating waits for it."""
        scored, sampled, first = [], [], 0
        for index, chunk in enumerate(chunks):
            top = min(chunk.top_logprobs, self._model.config.vocab_size)
            scored += [Row(index, first + i, top, target) for i, target in enumerate(chunk.targets)]
            first += len(chunk.tokens)
            samples = [] if chunk.sample is None else [*chunk.verify, chunk.sample]
            sampled += [Row(index, first + i, top, sample) for i, sample in enumerate(samples, -len(samples))]
        rows, size = sampled + scored, self.tile_rows
        tiles = [self._launch_tile(rows[start : start + size], chunks, hidden) for start in range(0, len(rows), size)]
        return _collect(chunks, rows, map(_checked, itertools.chain(*tiles)))

    @abc.abstractmethod
    def _launch_tile(
        self, rows: Sequence[Row], chunks: Sequence[ScheduledChunk], hidden: torch.Tensor
    ) -> Iterable[Token]:
        """A token for each row, and write `sampled_tokens`. The rows that are sampled come first.

        Where none can be sampled, the token is -1 with the log-probability of token 0.
        """


def row_sampler(sample: SamplingInput, position: int) -> RowSampler:
    sampling = sample.sampling
    return RowSampler(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        seed=sample.seed,
        stream=sample.choice,
        position=position,
    )


def reports_processed(sample: SamplingInput) -> bool:
    """Whether its log-probabilities are those of the distribution that it is sampled from."""
    return sample.sampling.logprobs_mode == "processed_logprobs"


def _checked(token: Token) -> _Result:
    if not math.isfinite(token.logprob):
        return _NOT_FINITE
    return _NOTHING_ALLOWED if token.id < 0 else token


def _collect(chunks: Sequence[ScheduledChunk], rows: Sequence[Row], results: Iterable[_Result]) -> Iterator[StepOutput]:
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
