"""Logits processing in plain numpy, from a sequence's whole prompt and output. The CPU must give these bits."""

import numpy as np

_LARGEST = float(np.finfo(np.float32).max)


def process_logits(logits, sample):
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
