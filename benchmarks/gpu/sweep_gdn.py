"""The sweep's cases for the convolution and the chunked delta rule."""

import itertools
from functools import partial

import torch
from tile_case import REHEARSAL, Case, Work

from samebits_gdn_kernels._triton import chunked, conv
from samebits_gdn_kernels.triton import OpenChunks, StateBatch, causal_conv, chunked_delta_rule

SHAPES = [(1, 1, 16, 32)] if REHEARSAL else [(16, heads, 128, 128) for heads in (32, 16, 48)]
"""Key heads, value heads, K and V: those of Qwen3.5-9B and 35B-A3B, of 0.8B, and of 27B."""
BATCHES = [[33, 1]] if REHEARSAL else [[4096], [1] * 128, [1]]
POSITION = 7  # Halfway through a chunk.


def state_batch(lengths, device):
    tables = [0, *itertools.accumulate(lengths)], range(len(lengths)), [-1] * sum(lengths)
    return StateBatch(*(torch.tensor(table, dtype=torch.int32, device=device) for table in tables))


def delta_step(shape, lengths, device):
    """A function that runs one step, and one that restores what it changes."""
    key_heads, heads, key_size, value_size = shape
    rows, batch, normal = sum(lengths), state_batch(lengths, device), partial(torch.randn, device=device)
    q, k = normal(2, rows, key_heads, key_size, dtype=torch.bfloat16)
    v, out = normal(2, rows, heads, value_size, dtype=torch.bfloat16)
    a, b, weights = *normal(2, rows, heads, dtype=torch.bfloat16), (normal(heads) - 4, normal(heads))
    initial = normal(len(lengths), *shape[1:])
    states, chunks = initial.clone(), OpenChunks.empty(len(lengths), *shape, device=device, deferred=True)
    tables = batch, chunks, torch.full_like(batch.slots, POSITION), batch.slots

    def run():
        return chunked_delta_rule(q, k, v, a, b, states, *tables, gate_weights=weights, out=out), states

    def reset():
        states.copy_(initial)
        out.zero_()
        for part in chunks._keys, chunks._values, chunks._gates:
            part.fill_(0.125)

    reset()
    return run, reset


def conv_step(shape, lengths, device):
    key_heads, heads, key_size, value_size = shape
    channels, batch = 2 * key_heads * key_size + heads * value_size, state_batch(lengths, device)
    x, out = torch.randn(2, sum(lengths), channels, dtype=torch.bfloat16, device=device)
    weight, initial = torch.randn(4, channels, device=device), torch.randn(len(lengths), 3, channels, device=device)
    states = initial.clone()
    return lambda: (causal_conv(x, weight, states, batch, out=out), states), lambda: (
        states.copy_(initial),
        out.zero_(),
    )


def prepare(step, shape, device):
    """One tile serves every batch, so it is timed on a mix, which is too large for L2."""
    runs, resets = zip(*(step(shape, lengths, device) for lengths in BATCHES), strict=True)
    return Work(lambda copy: [each for run in runs for each in run()], reset=lambda: [reset() for reset in resets])


def cases(architecture):
    scans = [chunked.Tile(columns, columns // 16, stages) for columns in (16, 32, 64, 128) for stages in (2, 3, 4)]
    convolutions = [conv.Tile(rows, 128 * warps, warps) for rows in (8, 16, 32) for warps in (1, 4, 8)]
    kept = slice(1 if REHEARSAL else None)
    for shape in SHAPES:
        yield Case(chunked.TILES, scans[kept], partial(prepare, delta_step, shape))
        yield Case(conv.TILES, convolutions[kept], partial(prepare, conv_step, shape))
