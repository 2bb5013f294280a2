"""Checks of the kernels for gated residual streams, which are the same on the CPU and in Triton."""

import pytest
import torch

from samebits_row_kernels import reference
from tensors import error, normal, same_bits

ROWS = 6


def _results(kernels, inputs, streams):
    """Every kernel's outputs. They go to views of wider buffers, whose other columns must stay NaN."""
    x, y, value, gates, scale = inputs
    size, width = value.shape[1], x.shape[1]
    buffers = [x.new_full((len(x), each + 4), torch.nan) for each in (width, width, size, size, *[width] * 4)]
    normed, activated, mixed, cleared, gated, weighted, added, copied = outputs = [each[:, :-4] for each in buffers]
    kernels.norm_streams(x, scale, 1e-2, out=normed)
    kernels.scaled_silu(x, 1 / streams, out=activated)
    kernels.mix_streams(x, y, out=mixed, clear=cleared)
    kernels.gate_value(x, gated.copy_(y), value, out=gated)
    kernels.spread(value, weighted.copy_(x), gates=gates)
    kernels.spread(value, added.copy_(x))
    kernels.spread(value, copied, add=False)
    assert all(each[:, -4:].isnan().all() for each in buffers)
    return outputs


def check_streams(kernels, streams, size, device="cpu"):
    """Against float64, and a row alone against the same row in a batch."""
    width = streams * size
    shapes = (ROWS, width), (ROWS, width), (ROWS, size), (ROWS, streams + 1), (streams, size)
    x, y, value, gates, scale = (3 * normal(*shape, seed=seed).to(device) for seed, shape in enumerate(shapes))
    y[1], y[2], gates = 0, 1e-9 * y[2], gates[:, 1:]  # Scores of zero, and below the least that counts.
    normed, activated, mixed, cleared, gated, weighted, added, copied = together = _results(
        kernels, (x, y, value, gates, scale), streams
    )
    assert error(normed, reference.norm_streams(x, scale, 1e-2)) < 1e-6
    assert error(activated, reference.scaled_silu(x, 1 / streams)) < 1e-6
    assert error(mixed, reference.mix_streams(x, y, streams)) < 1e-6
    assert not cleared.any()
    assert error(gated, reference.gate_value(x, y, value)) < 1e-6
    assert error(weighted, x + reference.spread(value, gates)) < 1e-6
    assert same_bits(copied, value.repeat(1, streams))
    assert same_bits(added, x + copied)
    alone = _results(kernels, (x[-1:], y[-1:], value[-1:], gates[-1:], scale), streams)
    assert all(same_bits(one, whole[-1:]) for one, whole in zip(alone, together, strict=True))
    with pytest.raises(ValueError, match="do not divide into streams"):
        kernels.spread(value, x[:, :-4])
