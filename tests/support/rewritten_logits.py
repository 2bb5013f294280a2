"""Checks of `sample(rewrite=...)`, which the CPU and the Triton kernel must both pass."""

import pytest
import torch

from samebits_row_kernels import Sampler, reference
from tensors import same_bits

REWRITES = [
    {},
    {"temperature": 0.7},
    {"temperature": 1.9, "top_k": 5},
    {"top_p": 0.7},
    {"temperature": 0.6, "min_p": 0.05},
    {"temperature": 2, "top_k": 9, "top_p": 0.8},
    {"temperature": 0, "top_k": 2},
]


def check_rewritten_rows(sample, log_softmax, logits):
    """`logits` has a row for each of `REWRITES`."""
    logits[:, 3] = -torch.inf
    samplers = [Sampler(seed=seed, **settings) for seed, settings in enumerate(REWRITES)]
    rewritten = logits.clone()
    tokens = sample(rewritten, samplers, rewrite=[True] * len(samplers)).tolist()
    assert tokens == sample(logits, samplers).tolist()
    for before, after, logprobs, settings in zip(logits, rewritten, log_softmax(rewritten), REWRITES, strict=True):
        expected = reference.probabilities(before.cpu(), **settings if settings.get("temperature", 1) else {}).log()
        kept = expected.isfinite()
        assert after.isfinite().tolist() == kept.tolist()
        assert (logprobs.cpu() - expected)[kept].abs().max() < 1e-5
        assert same_bits(after.cpu()[kept], before.cpu()[kept] * torch.tensor(1 / (settings.get("temperature") or 1)))

    mixed, flags = logits.clone(), [row % 2 == 1 for row in range(len(samplers))]
    assert sample(mixed, samplers, rewrite=flags).tolist() == tokens
    assert same_bits(mixed[::2], logits[::2])
    assert same_bits(mixed[1::2], rewritten[1::2])
    with pytest.raises(ValueError, match="rewrite must have a flag for each"):
        sample(logits, samplers, rewrite=[True])


def check_extreme_rewrites(sample, log_softmax, device):
    logits = torch.tensor([[0, -500, -8], [0, -500, -8], [2e38, 3e38, 0], [-3e38, -2e38, -3e38]], device=device)
    samplers = [Sampler(temperature=0.25, top_k=top_k) for top_k in (0, 2, 0, 0)]
    assert sample(logits, samplers, rewrite=[True] * 4).tolist() == [0, 0, 1, 1]
    only_second = [-torch.inf, 0, -torch.inf]
    assert log_softmax(logits).tolist() == [[0, -2000, -32], [0, -torch.inf, -32], only_second, only_second]
