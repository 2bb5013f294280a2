"""The sweep's cases for `linear` and `expert_linear`, at the shapes of Qwen3.5-9B and 35B-A3B."""

from functools import partial

import torch
from tile_case import REHEARSAL, Case, Work, copies_beyond_l2

from quantized import FORMATS
from samebits_row_kernels._triton import experts as expert_kernel
from samebits_row_kernels._triton import linear as linear_kernel
from samebits_row_kernels._triton.gemm import Tile
from samebits_row_kernels._triton.hardware import has_warpgroups, shared_memory
from samebits_row_kernels.triton import ExpertWeights, Weight, expert_linear, linear

# (outputs, inputs, how the product is stored), with those that hold most of the weights first.
DENSE = [(12288, 4096, "gated"), (4096, 12288, "add"), (12352, 4096, ""), (4096, 4096, "add"), (10240, 4096, "")]
SPARSE = [(12352, 2048, ""), (2048, 4096, "add"), (9216, 2048, ""), (512, 2048, "gated"), (257, 2048, "")]
LM_HEADS = [(248320, 4096, ""), (248320, 2048, "")]
EXPERTS = [(512, 2048, True), (2048, 512, False)]
MAIN_ROWS, OTHER_ROWS = (8, 8192, 128), (32, 64, 256, 2048, 512, 1024, 4096)
LOGITS_ROWS = 128


def candidates(architecture, rows, columns):
    """`rows` is how many rows share a weight, and `columns` how many of the weights' rows a launch reads."""
    if rows <= 64:
        low = max(rows, 16)
        tiles = [Tile(low, 64, 128, 4, 5, swapped=True), Tile(low, 64, 128, 4, 3, swapped=True)]
        if columns <= 8192:
            tiles += [Tile(64, 32, 256, 4, 4), Tile(64, 16, 256, 4, 5), Tile(64, 32, 128, 4, 8, tma=True)]
            tiles += [Tile(low, 32, 256, 4, 4), Tile(low, 16, 256, 2, 6), Tile(low, 64, 256, 4, 4, swapped=True)]
        else:
            tiles += [Tile(64, 64, 64, 4, 4), Tile(64, 128, 128, 4, 4), Tile(64, 32, 128, 4, 8, tma=True)]
            tiles += [Tile(low, 32, 256, 4, 3), Tile(low, 64, 128, 4, 4), Tile(low, 128, 64, 4, 4, swapped=True)]
    elif rows <= 512 and rows * columns <= 1 << 21:
        shapes = [(64, 64, 128, 4, 6), (64, 128, 128, 4, 4), (128, 64, 64, 4, 4), (128, 128, 64, 8, 5)]
        tiles = [Tile(*shape, tma=tma) for shape in shapes for tma in (False, True)]
    else:
        shapes = [(128, 256, 64, 8, 4), (128, 256, 64, 8, 3), (256, 128, 64, 8, 4), (128, 128, 64, 4, 3)]
        tiles = [Tile(*shape, tma=tma) for shape in shapes for tma in (False, True)] + [Tile(128, 256, 32, 8, 3)]
    return [
        tile
        for tile in tiles
        if 2 * (tile.rows + tile.columns) * tile.depth * tile.stages <= shared_memory(architecture)
        and (has_warpgroups(architecture) or not tile.tma)
    ]


def random(*shape, device):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def prepare_linear(rows, outputs, inputs, mode, device):
    gated = mode == "gated"
    columns, x = outputs * (1 + gated), random(rows, inputs, device=device)
    copies = 1 if device.type == "meta" else copies_beyond_l2(2 * columns * inputs)
    weights = [Weight(outputs, inputs, gated, random(columns, inputs, device=device)) for _ in range(copies)]
    padded = torch.empty(rows, outputs + -outputs % 16, dtype=torch.bfloat16 if gated else torch.float32, device=device)
    out = padded[:, :outputs]
    return Work(lambda copy: [linear(x, weights[copy], out=out, add=mode == "add")], copies, partial(out.fill_, 1))


def prepare_experts(rows, top, experts, outputs, inputs, gated, device):
    """The copies are different routings. Up to 8 rows are timed as one row and its padding, as in a lone decode."""
    weights = ExpertWeights(experts, outputs, inputs, random(experts, outputs, 1 + gated, inputs, device=device))
    x = random(rows, inputs, device=device) if gated else random(rows, top, inputs, device=device)
    live = 1 if rows <= 8 else rows
    copies = copies_beyond_l2(min(live * top, experts) * weights._matrices[0].nbytes)
    routings = torch.rand(copies, live, experts, device=device).topk(top).indices.int().expand(-1, rows, -1)
    out = x.new_empty(rows, top, outputs)
    return Work(lambda copy: [expert_linear(x, weights, routings[copy], out=out)], copies, out.zero_)


def prepare_quantized(rows, outputs, inputs, device):
    """Q4_K, with random words. The mask keeps their float16 factors finite."""
    copies = 1 if device.type == "meta" else copies_beyond_l2(outputs * inputs // 2)
    weights = [Weight.empty(outputs, inputs, FORMATS["Q4_K"], device=device) for _ in range(copies)]
    for weight in weights:
        weight._matrix.words.random_().bitwise_and_(0x3BFF3BFF)
    x, out = random(rows, inputs, device=device), torch.empty(rows, outputs, device=device)
    return Work(lambda copy: [linear(x, weights[copy], out=out)], copies, out.zero_)


def quantized_case(rows, outputs, inputs):
    """On an H100 the tiles that are not swapped use mma.sync, and can give every SM a part of a narrow matrix."""
    if rows <= 32:
        shapes = [(32, 256, 4, 4), (64, 256, 8, 4), (64, 128, 4, 5), (64, 512, 4, 3), (128, 256, 8, 3)]
    else:
        shapes = [(64, 128, 4, 3), (128, 128, 8, 3)]
    height = min(max(rows, 16), 128)
    tiles = [Tile(height, *shape, swapped=swapped) for shape in shapes for swapped in (False, True)]
    return Case(linear_kernel.PACKED_TILES, tiles, partial(prepare_quantized, rows, outputs, inputs))


def linear_case(architecture, rows, outputs, inputs, mode):
    tiles = candidates(architecture, rows, outputs * (2 if mode == "gated" else 1))
    return Case(linear_kernel.TILES, tiles, partial(prepare_linear, rows, outputs, inputs, mode))


def expert_case(architecture, rows, top, experts, outputs, inputs, gated):
    few = rows <= 8  # Then a tile of 64 rows holds all pairs, and saves grouping them.
    share = 64 if few else rows * top // experts
    columns = (top if few else experts) * outputs * (1 + gated)
    tiles = [tile for tile in candidates(architecture, share, columns) if not tile.tma]
    if few:
        tiles += [Tile(64, 32, 128, 4, 4), Tile(64, 64, 128, 4, 3), Tile(64, 128, 64, 4, 4)]
    return Case(expert_kernel.TILES, tiles, partial(prepare_experts, rows, top, experts, outputs, inputs, gated))


def cases(architecture):
    if REHEARSAL:
        yield linear_case(architecture, 8, 32, 128, "add")
        yield expert_case(architecture, 8, 2, 4, 8, 32, True)
        yield quantized_case(8, 32, 128)
        return
    for row_counts in (MAIN_ROWS, OTHER_ROWS):
        for matrices in (DENSE + LM_HEADS[:1], SPARSE + LM_HEADS[1:]):
            for rows in row_counts:
                for matrix in matrices:
                    if rows <= LOGITS_ROWS or matrix not in LM_HEADS:
                        yield linear_case(architecture, rows, *matrix)
        for rows in row_counts:
            if rows <= linear_kernel.MOST_PACKED_ROWS:
                for outputs, inputs, mode in DENSE:
                    yield quantized_case(rows, outputs * (2 if mode == "gated" else 1), inputs)
        for rows in row_counts:
            for matrix in EXPERTS:
                yield expert_case(architecture, rows, 8, 256, *matrix)
