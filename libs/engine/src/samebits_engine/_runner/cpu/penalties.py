"""Logits processing before sampling: the logit bias, then the penalties, then the token mask.

Each is made of exactly rounded operations on single logits, so it gives the same bits on every processor. A sequence's
tokens are counted once, as they arrive, so a step costs at most two passes over the vocabulary, at any length.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from samebits_row_kernels import Team
from samebits_row_kernels.cpu_primitives import Floats, Ints, Kernel, submit

from ..._backend import SamplingInput

_LARGEST = float(np.finfo(np.float32).max)
_IN_PROMPT, _IN_OUTPUT = 1, 2
BYTES_PER_TOKEN = 8
"""What a sequence with penalties keeps for each token of the vocabulary."""


class LogitsProcessor:
    """For one sequence, from any of its sampling inputs on."""

    def __init__(self, sample: SamplingInput, vocabulary: int, team: Team) -> None:
        sampling, self._team = sample.sampling, team
        self._biased = np.array(list(sampling.logit_bias), np.intp)
        self._bias = np.array(list(sampling.logit_bias.values()), np.float32)
        self._repetition = sampling.repetition_penalty
        self._frequency, self._presence = sampling.frequency_penalty, sampling.presence_penalty
        size = vocabulary if self._repetition != 1 or self._frequency or self._presence else 0
        self._counts = np.zeros(size, np.int32)
        """Twice each token's number in the output, plus 1 if it is in the prompt."""
        self._deductions = np.zeros(size, np.float32)
        """What the frequency and presence penalties take from each logit."""
        self._counted = 0
        if self._repetition != 1:
            self._counts[np.array(sample.prompt, np.intp)] = _IN_PROMPT

    def process(self, logits: NDArray[np.float32], sample: SamplingInput) -> None:
        """In place. `logits` is contiguous, with a value for each token of the vocabulary."""
        if len(self._biased):
            logits[self._biased] += self._bias
        if len(self._counts):
            self._count([*sample.output[self._counted :], *sample.drafts], _IN_OUTPUT)
            self._counted = len(sample.output)
            self._penalize(logits)
            self._count(sample.drafts, -_IN_OUTPUT)
        if sample.allowed is not None:
            allowed = np.unpackbits(sample.allowed.view(np.uint8), count=len(logits), bitorder="little")
            np.putmask(logits, allowed == 0, -np.inf)

    def _count(self, tokens: Sequence[int], amount: int) -> None:
        if tokens:
            np.add.at(self._counts, ids := np.array(tokens, np.intp), np.int32(amount))
            times = self._counts[ids] // _IN_OUTPUT
            self._deductions[ids] = np.where(times, times * float(self._frequency) + self._presence, 0)

    def _penalize(self, logits: NDArray[np.float32]) -> None:
        if self._repetition != 1:
            bits = int(np.float64(self._repetition).view(np.int64))  # A kernel would round a `float` to FP32.
            tensors = torch.from_numpy(logits), torch.from_numpy(self._counts)
            submit(self._team, _penalize_repeats.launch(1, *tensors, len(self._counts), bits))
        if self._frequency or self._presence:
            logits -= self._deductions


@Kernel
def _penalize_repeats(task: int, scratch: Floats, logits: Floats, counts: Ints, vocabulary: int, bits: int) -> int:
    """It computes every token's value in FP64 and then selects, so that the compiler can vectorise the loop."""
    penalty = np.int64(bits).view(np.float64)
    for token in range(vocabulary):
        logit = logits[token]
        scaled = logit / penalty if logit > 0 else logit * penalty
        clipped = _LARGEST if scaled > _LARGEST else -_LARGEST if scaled < -_LARGEST else scaled  # NaN stays NaN.
        logits[token] = np.float32(clipped) if counts[token] else logit
    return 0
