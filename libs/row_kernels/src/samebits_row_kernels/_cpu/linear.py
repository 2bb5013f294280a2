"""Linear layers. Inputs are rounded to the weight's type and summed in the order that `simd.gemm` fixes.

With int8 weights, each group's exact sum is scaled and added to an FP32 total, group by group in rising order.
"""

import functools

import torch

from .int8 import GROUP, MIX, WEIGHT_ZERO, mix, quantize
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, borrow, submit, team_of
from .simd.elementary import round_to_bf16, silu
from .simd.gemm import (
    BF16_OPERAND_BLOCK,
    BLOCK_BYTES,
    DEPTH_WORDS,
    INT8_OPERAND_BLOCK,
    PANEL,
    STRIPS,
    TILE_ROWS,
    multiply,
    store_bf16_operand,
    store_int8_operand,
)
from .simd.memory import (
    FloatRows,
    Floats,
    IntRows,
    Ints,
    Longs,
    address,
    as_ints,
    as_longs,
    load,
    load_some,
    prefetch,
    row,
    store,
    store_some,
)
from .simd.vector import LANES, bits_of, inline, word_sum, zeros
from .weight import Weight, column_of, weight_arguments

_BAND_TILES = 528 // TILE_ROWS
_GROUP_BLOCKS = GROUP // (4 * DEPTH_WORDS)
_FACTORS = _GROUP_BLOCKS * INT8_OPERAND_BLOCK  # After each group of an int8 operand: each row's scale and offset.
_GROUP_WORDS = _FACTORS + 2 * LANES
STORE, ADD, SWIGLU = range(3)


def linear(
    x: torch.Tensor, weight: Weight, *, out: torch.Tensor | None = None, add: bool = False, on: Runner = None
) -> torch.Tensor:
    """x @ weight.T for FP32 x of [rows, inputs]. With `add`, the product is added to `out`."""
    check("x", x, None, weight.inputs)
    if add and (out is None or weight._gated):
        raise ValueError("add needs an `out` to add to, and a weight that is not gated")
    rows, panels = len(x), weight._words.shape[1]
    out = output(out, rows, weight.outputs)
    prepare, tile_words = _quantize_rows if weight.dtype == torch.int8 else _round_rows, operand_words(weight)
    tiles = -(-rows // TILE_ROWS)
    operand, bands = borrow(on, tiles * tile_words), -(-tiles // _BAND_TILES)
    runs = shrinking_runs(bands * panels, team_of(on).threads)
    ending = SWIGLU if weight._gated else ADD if add else STORE
    arguments = runs, panels, bands, operand, tile_words, rows, out, weight.outputs, ending, *weight_arguments(weight)
    submit(
        on,
        prepare.launch(tiles, x, rows, weight.inputs, operand, tile_words),
        _linear.launch(len(runs) - 1, *arguments),
    )
    return out


def operand_words(weight: Weight) -> int:
    """The size of one tile of inputs."""
    if weight.dtype == torch.int8:
        return -(-weight.inputs // GROUP) * _GROUP_WORDS
    return weight.inputs // LANES * BF16_OPERAND_BLOCK


@functools.lru_cache(maxsize=256)
def shrinking_runs(items: int, threads: int) -> torch.Tensor:
    """Bounds of ever shorter runs: long ones stream well, and the short last ones let the threads end together."""
    bounds = [0]
    while bounds[-1] < items:
        bounds.append(bounds[-1] + max(1, (items - bounds[-1]) // (2 * threads)))
    return torch.tensor(bounds, dtype=torch.int32, device="cpu")


@Kernel
def _round_rows(tile: int, scratch: Floats, x: FloatRows, rows: int, inputs: int, operand: Floats, words: int) -> int:
    for r in range(min(TILE_ROWS, rows - tile * TILE_ROWS)):
        round_row(operand + tile * words, r, row(x, tile * TILE_ROWS + r), inputs)
    return 0


@Kernel
def _quantize_rows(
    tile: int, scratch: Floats, x: FloatRows, rows: int, inputs: int, operand: Floats, words: int
) -> int:
    for r in range(min(TILE_ROWS, rows - tile * TILE_ROWS)):
        quantize_row(operand + tile * words, r, row(x, tile * TILE_ROWS + r), inputs, scratch)
    return 0


@inline
def round_row(tile: Floats, r: int, source: Floats, inputs: int) -> None:
    for block in range(inputs // LANES):
        store_bf16_operand(tile, r, block, round_to_bf16(load(source + block * LANES)))


@inline
def quantize_row(tile: Floats, r: int, source: Floats, inputs: int, scratch: Floats) -> None:
    """In two passes, so that no group waits for its own scale."""
    for first in range(0, inputs, GROUP):
        factors = tile + first // GROUP * _GROUP_WORDS + _FACTORS + 2 * r
        factors[0] = mix(scratch + first, source + first, min(GROUP, inputs - first))
    for first in range(0, inputs, GROUP):
        group = tile + first // GROUP * _GROUP_WORDS
        inverse, sums = 1 / group[_FACTORS + 2 * r], bits_of(zeros())
        for i in range(0, -(-min(GROUP, inputs - first) // MIX) * MIX, LANES):
            values = quantize(scratch + first + i, inverse)
            store_int8_operand(group, r, i, values)
            sums += values
        as_ints(group)[_FACTORS + 2 * r + 1] = word_sum(sums * -WEIGHT_ZERO)


@Kernel
def _linear(
    task: int,
    scratch: Floats,
    runs: Ints,
    panels: int,
    bands: int,
    operand: Floats,
    tile_words: int,
    rows: int,
    out: FloatRows,
    outputs: int,
    ending: int,
    words: IntRows,
    depth: int,
    inputs: int,
    quantized: int,
    scales: Floats,
) -> int:
    """Each item of a run is one panel of the weight, which stays in the core's cache, times one band of rows."""
    tiles, blocks = -(-rows // TILE_ROWS), depth // DEPTH_WORDS
    across = as_longs(scratch + TILE_ROWS * PANEL)
    along = across + STRIPS
    for block in range(blocks):
        along[block] = block * BLOCK_BYTES
    for item in range(runs[task], runs[task + 1]):
        band, panel = divmod(item, panels)
        for strip in range(STRIPS):
            across[strip] = address(column_of(words, depth, panel * PANEL + strip * LANES))
        column = panel * PANEL // 2 if ending == SWIGLU else panel * PANEL
        for tile in range(band * tiles // bands, (band + 1) * tiles // bands):
            first, left = tile * TILE_ROWS, operand + tile * tile_words
            count = min(TILE_ROWS, rows - first)
            for r in range(count):
                for i in range(0, PANEL // 2 if ending == SWIGLU else PANEL, LANES):
                    prefetch(row(out, first + r) + column + i)
            if quantized:
                multiply_groups(count, scratch, left, across, along, blocks, scales + panel * PANEL)
            else:
                multiply(count, scratch, PANEL, left, across, along, blocks)
            for r in range(count):
                finish_row(scratch + r * PANEL, row(out, first + r) + column, outputs - column, ending)
    return 0


@inline
def multiply_groups(
    rows: int, out: Floats, left: Floats, across: Longs, along: Longs, blocks: int, scales: Floats
) -> None:
    for i in range(0, rows * PANEL, LANES):
        store(out + i, zeros())
    for block in range(0, blocks, _GROUP_BLOCKS):
        group = left + block // _GROUP_BLOCKS * _GROUP_WORDS
        count = min(_GROUP_BLOCKS, blocks - block)
        multiply(rows, out, PANEL, group, across, along + block, count, group + _FACTORS)
    for i in range(0, rows * PANEL, LANES):
        store(out + i, load(out + i) * load(scales + i % PANEL))


@inline
def finish_row(products: Floats, out: Floats, count: int, ending: int) -> None:
    if ending == SWIGLU:
        for i in range(0, PANEL // 2, LANES):
            store_some(out + i, silu(load(products + 2 * i)) * load(products + 2 * i + LANES), count - i)
        return
    for i in range(0, PANEL, LANES):
        value = load(products + i)
        if ending == ADD:
            value += load_some(out + i, count - i, 0.0)
        store_some(out + i, value, count - i)
