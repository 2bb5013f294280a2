"""The sweep's cases for `linear`."""

from functools import partial

import torch
from tile_case import REHEARSAL, Case, Work, copies_beyond_l2

from samebits_row_kernels._triton.linear import TILES, Tile
from samebits_row_kernels.triton import Weight, linear


def prepare(rows, outputs, inputs, device):
    weights = [Weight.empty(outputs, inputs, device=device) for _ in range(copies_beyond_l2(2 * outputs * inputs))]
    for weight in weights:
        weight._matrix.normal_()
    x = torch.randn(rows, inputs, dtype=torch.bfloat16, device=device)
    return Work(lambda copy: [linear(x, weights[copy])], len(weights))


def cases(architecture):
    for shape in [(8, 64, 128)] if REHEARSAL else [(8, 4096, 12288), (8, 24576, 4096)]:
        yield Case(TILES, [Tile(64, 64, 4, 6), Tile(64, 128, 4, 4)], partial(prepare, *shape))
