"""The CPU's logits processing, on a GPU. Tokens are counted on the host, so no two threads write one logit."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from ..._backend import SamplingInput

_LARGEST = torch.finfo(torch.float32).max


def process_logits(logits: torch.Tensor, sample: SamplingInput) -> None:
    def send(values: ArrayLike, dtype: DTypeLike = np.int64) -> torch.Tensor:
        return torch.from_numpy(np.array(values, dtype)).to(logits.device, non_blocking=True)

    sampling, output = sample.sampling, [*sample.output, *sample.drafts]
    if sampling.logit_bias:
        logits[send(list(sampling.logit_bias))] += send(list(sampling.logit_bias.values()), np.float32)
    if sampling.repetition_penalty != 1:
        seen, penalty = send(np.union1d(sample.prompt, output)), sampling.repetition_penalty
        values = logits[seen].double()
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty).clamp(-_LARGEST, _LARGEST).float()
    if sampling.presence_penalty or sampling.frequency_penalty:
        tokens, counts = np.unique(output, return_counts=True)
        logits[send(tokens)] -= send(counts * sampling.frequency_penalty + sampling.presence_penalty, np.float32)
    if sample.allowed is not None:
        bits = send(sample.allowed, np.int32)[:, None] >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1
        logits.masked_fill_(bits.flatten()[: len(logits)] == 0, -torch.inf)
