"""Sampling on a CPU. The LM head and the log-softmax are a graph; numpy moves the data around them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ..._api.events import Token
from ..._api.requests import Sampling
from ..._backend import PoolSizes, SamplingInput, ScheduledChunk
from ..._layers.device import Device
from ..._models.config import ModelConfig
from ..._models.transformer import Transformer
from ..sampler import Row, Sampler, reports_processed, row_sampler
from .device import CpuDevice
from .kernels import CpuKernels
from .penalties import BYTES_PER_TOKEN, LogitsProcessor


class CpuSampler(Sampler):
    _device: CpuDevice
    tile_rows = 24

    def __init__(self, model: Transformer, device: Device, pools: PoolSizes) -> None:
        super().__init__(model, device, pools)
        self._hidden = device.zeros((self.tile_rows, model.config.hidden_size))
        self._logits = device.zeros((self.tile_rows, model.config.vocab_size))
        self._logprobs = device.zeros((self.tile_rows, model.config.vocab_size))
        self._graphs: dict[tuple[int, bool], Callable[[], None]] = {}
        self._processors: dict[int, LogitsProcessor] = {}

    @classmethod
    def slot_bytes(cls, config: ModelConfig) -> int:
        return config.vocab_size * BYTES_PER_TOKEN

    def begin(self, slot: int) -> None:
        self._processors.pop(slot, None)

    def warm_up(self) -> None:
        sample = SamplingInput(sampling=Sampling(repetition_penalty=2), seed=0, choice=0, prompt=[0], output=[])
        LogitsProcessor(sample, 1, self._device.team).process(np.zeros(1, np.float32), sample)

    def _launch_tile(self, rows: Sequence[Row], chunks: Sequence[ScheduledChunk], hidden: torch.Tensor) -> list[Token]:
        count = len(rows)
        self._device.copy(hidden, [row.number for row in rows], self._hidden[:count])
        if (key := (count, self._send_adapters(rows, chunks))) not in self._graphs:
            self._graphs[key] = self._device.record(functools.partial(self._launch_lm_head, *key))
        self._graphs[key]()

        samples = [(chunks[row.chunk].slot, row.wanted) for row in rows if isinstance(row.wanted, SamplingInput)]
        tokens = self._sample(samples)
        for row, token in zip(rows, tokens, strict=False):
            if not chunks[row.chunk].verify:
                self.sampled_tokens.numpy()[chunks[row.chunk].slot] = max(token, 0)
        tokens += [row.wanted for row in rows if not isinstance(row.wanted, SamplingInput)]

        logprobs, best = self._logprobs[:count], np.empty((count, 0), np.int32)
        if top := max(row.top for row in rows):
            best = self._device.kernels.top_tokens(logprobs, top).numpy()
        return [
            _scored(token, values, ranked[: row.top])
            for row, token, values, ranked in zip(rows, tokens, logprobs.numpy(), best, strict=True)
        ]

    def _launch_lm_head(self, rows: int, adapted: bool, kernels: CpuKernels) -> None:
        self._lm_head(self._hidden[:rows], self._logits[:rows], adapted, kernels)
        kernels.log_softmax(self._logits[:rows], out=self._logprobs[:rows])

    def _sample(self, samples: Sequence[tuple[int, SamplingInput]]) -> list[int]:
        """A token for each (running slot, sampling input). Rows that report processed log-probabilities get them."""
        if not samples:
            return []
        logits = self._logits[: len(samples)]
        for values, (slot, sample) in zip(logits.numpy(), samples, strict=True):
            if slot not in self._processors:
                self._processors[slot] = LogitsProcessor(sample, len(values), self._device.team)
            self._processors[slot].process(values, sample)
        samplers = [row_sampler(each, each.position) for _, each in samples]
        rewrite = [reports_processed(each) for _, each in samples]
        tokens: list[int] = self._device.kernels.sample(logits, samplers, rewrite=rewrite).tolist()
        if any(rewrite):
            self._score_again(rewrite, tokens)
        return tokens

    def _score_again(self, rewritten: Sequence[bool], tokens: Sequence[int]) -> None:
        """A row without a token, or with a raw logit that is not finite, keeps the values that show the fault."""
        raw = self._logprobs.numpy()
        wanted = [rewritten[row] and token >= 0 and math.isfinite(raw[row, token]) for row, token in enumerate(tokens)]
        for again, neighbours in itertools.groupby(range(len(wanted)), wanted.__getitem__):
            if again:
                first, *others = neighbours
                rows = slice(first, first + 1 + len(others))
                self._device.kernels.log_softmax(self._logits[rows], out=self._logprobs[rows])


def _scored(token: int, logprobs: NDArray[np.float32], best: NDArray[np.int32]) -> Token:
    return Token(token, float(logprobs[max(token, 0)]), tuple(zip(best.tolist(), logprobs[best].tolist(), strict=True)))
