"""Logits processing before sampling: the logit bias, then the penalties, then the token mask.

Each is one exactly rounded operation on single logits, so numpy gives the same bits on every processor.
"""

import numpy as np
from numpy.typing import NDArray

from ..._backend import SamplingInput

_LARGEST = float(np.finfo(np.float32).max)


def process_logits(logits: NDArray[np.float32], sample: SamplingInput) -> None:
    sampling = sample.sampling
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
    if sampling.repetition_penalty != 1:
        seen = np.zeros(len(logits), bool)
        seen[np.array(sample.prompt, np.intp)] = seen[np.array([*sample.output, *sample.drafts], np.intp)] = True
        values, penalty = logits[seen].astype(np.float64), sampling.repetition_penalty
        with np.errstate(over="ignore"):
            logits[seen] = np.where(values > 0, values / penalty, values * penalty).clip(-_LARGEST, _LARGEST)
    if sampling.presence_penalty or sampling.frequency_penalty:
        tokens, counts = np.unique(np.array([*sample.output, *sample.drafts], np.intp), return_counts=True)
        logits[tokens] -= (counts * sampling.frequency_penalty + sampling.presence_penalty).astype(np.float32)
    if sample.allowed is not None:
        allowed = np.unpackbits(sample.allowed.view(np.uint8), count=len(logits), bitorder="little")
        np.putmask(logits, allowed == 0, -np.inf)
