"""Log-softmax and sampling over a whole vocabulary, beside torch's operations."""

from functools import partial

import torch
from beside import beside
from device import milliseconds, model_named, normal, size, wall_milliseconds
from rows import check, compare

import samebits_row_kernels.triton as row

_TEMPERATURE, _TOP_K, _TOP_P = 0.7, 20, 0.8


def sampling():
    """Logits do not take turns, since the LM head leaves them in the L2 cache as far as they fit."""
    vocabulary = model_named("9B")["vocab_size"]
    for rows in size((1, 128), (2,)):
        logits, result = (
            3 * normal(rows, vocabulary, dtype=torch.float32),
            normal(rows, vocabulary, dtype=torch.float32),
        )
        ours = milliseconds(partial(row.log_softmax, logits, out=result))
        theirs = milliseconds(partial(logits.log_softmax, 1))
        name, expected = f"Log-softmax: {rows} x {vocabulary}", logits.log_softmax(1)
        yield beside(name, ours, "torch", theirs, result=result.exp(), expected=expected.exp())

        samplers = [row.Sampler(temperature=_TEMPERATURE, top_k=_TOP_K, top_p=_TOP_P, seed=n) for n in range(rows)]
        name, sample = f"Top-k and top-p, with the host's share: {rows} rows", partial(row.sample, logits, samplers)
        if (sample()[:, None] == logits.topk(_TOP_K).indices).any(1).all():
            yield compare(name, wall_milliseconds(sample), "torch", wall_milliseconds(partial(_with_torch, logits)))
        else:
            yield check(name, False, f"a token is not among the best {_TOP_K}")


def _with_torch(logits):
    """Sorts only the best k, and draws by exponential noise, which does not wait for the GPU."""
    scores, tokens = logits.topk(_TOP_K)
    probabilities = (scores / _TEMPERATURE).softmax(1)
    probabilities *= probabilities.cumsum(1) - probabilities < _TOP_P
    return tokens.gather(1, (probabilities / torch.empty_like(probabilities).exponential_()).argmax(1, keepdim=True))
