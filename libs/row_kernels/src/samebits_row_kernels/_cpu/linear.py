"""Linear layers. Inputs are rounded to the weight's type and summed in the order that `simd.gemm` fixes.

With int8 weights, each quantisation group's exact sum is scaled and added to an FP32 total, in ascending order.
Weights in a `QuantFormat` follow the rules in `quantized`.
"""

import functools

import torch

from .int8 import GROUP_SIZE, HADAMARD_SIZE, ZERO_POINT, hadamard, quantize
from .quantized.activations import prepare_row
from .quantized.panel import MOST_ROWS, multiply, multiply_panel
from .runtime.checks import check, output
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit, team_of, workspace
from .simd.elementary import round_to_bf16, silu
from .simd.gemm import (
    BF16_OPERAND_BLOCK,
    BLOCK_BYTES,
    DEPTH_WORDS,
    INT8_OPERAND_BLOCK,
    PANEL,
    STRIPS,
    TILE_ROWS,
    gemm_tile,
    store_bf16_operand,
    store_int8_operand,
)
from .simd.memory import (
    Bytes,
    FloatRows,
    Floats,
    IntRows,
    Ints,
    Longs,
    address,
    as_ints,
    as_longs,
    load,
    load_masked,
    prefetch,
    row,
    store,
    store_masked,
)
from .simd.vector import LANES, bits_of, inline, word_sum, zeros
from .weight import Weight, column_of, weight_arguments

_ROW_BLOCK_TILES = MOST_ROWS // TILE_ROWS
_GROUP_BLOCKS = GROUP_SIZE // (4 * DEPTH_WORDS)
# Each quantisation group of an int8 operand ends with every row's scale and zero-point correction.
_FACTORS = _GROUP_BLOCKS * INT8_OPERAND_BLOCK
_GROUP_WORDS = _FACTORS + 2 * LANES
_ROWS_AHEAD = 8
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
    tiles, tile_words = -(-rows // TILE_ROWS), operand_words(weight)
    operand, row_blocks = workspace(on, tiles * tile_words), -(-tiles // _ROW_BLOCK_TILES)
    schedule = guided_schedule(row_blocks * panels, team_of(on).threads)
    epilogue = SWIGLU if weight._gated else ADD if add else STORE
    work = schedule, panels, row_blocks, operand, tile_words, rows, out, weight.outputs, epilogue
    if storage := weight._quantized:
        prepare = _prepare_rows.launch(tiles, x, rows, operand, tile_words, *storage.operand_arguments)
        product = _quantized_linear.launch(len(schedule) - 1, *work, multiply(storage.form), *storage.arguments)
    else:
        convert = _quantize_rows if weight.dtype == torch.int8 else _round_rows
        prepare = convert.launch(tiles, x, rows, weight.inputs, operand, tile_words)
        product = _linear.launch(len(schedule) - 1, *work, *weight_arguments(weight))
    submit(on, prepare, product)
    return out


def operand_words(weight: Weight) -> int:
    """The size of one packed tile of inputs, in 32-bit words."""
    if weight._quantized:
        return weight._quantized.operand_words
    if weight.dtype == torch.int8:
        return -(-weight.inputs // GROUP_SIZE) * _GROUP_WORDS
    return weight.inputs // LANES * BF16_OPERAND_BLOCK


@functools.lru_cache(maxsize=256)
def guided_schedule(items: int, threads: int) -> torch.Tensor:
    """The bounds of each task's work items. Long ranges stream well; ever shorter ones let threads end together.

    Each round has a task for every thread, and takes three quarters of what is left.
    """
    bounds = [0]
    while bounds[-1] < items:
        size = max(1, (items - bounds[-1]) * 3 // (4 * threads))
        bounds += range(bounds[-1] + size, min(items, bounds[-1] + threads * size) + 1, size)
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


@Kernel
def _prepare_rows(
    tile: int,
    scratch: Floats,
    x: FloatRows,
    rows: int,
    operand: Floats,
    words: int,
    inputs: int,
    group: int,
    bias: int,
    order: Ints,
    reordered: int,
) -> int:
    for r in range(min(TILE_ROWS, rows - tile * TILE_ROWS)):
        source = row(x, tile * TILE_ROWS + r)
        prepare_row(operand + tile * words, r, source, inputs, group, bias, order, reordered, scratch)
    return 0


@inline
def round_row(tile: Floats, r: int, source: Floats, inputs: int) -> None:
    for block in range(inputs // LANES):
        store_bf16_operand(tile, r, block, round_to_bf16(load(source + block * LANES)))


@inline
def quantize_row(tile: Floats, r: int, source: Floats, inputs: int, scratch: Floats) -> None:
    """A first pass finds the scales of all groups, so that quantising a group does not stall on its scale."""
    for first in range(0, inputs, GROUP_SIZE):
        factors = tile + first // GROUP_SIZE * _GROUP_WORDS + _FACTORS + 2 * r
        factors[0] = hadamard(scratch + first, source + first, min(GROUP_SIZE, inputs - first))
    for first in range(0, inputs, GROUP_SIZE):
        group = tile + first // GROUP_SIZE * _GROUP_WORDS
        inverse, sums = 1 / group[_FACTORS + 2 * r], bits_of(zeros())
        for i in range(0, -(-min(GROUP_SIZE, inputs - first) // HADAMARD_SIZE) * HADAMARD_SIZE, LANES):
            values = quantize(scratch + first + i, inverse)
            store_int8_operand(group, r, i, values)
            sums += values
        as_ints(group)[_FACTORS + 2 * r + 1] = word_sum(sums * -ZERO_POINT)


@Kernel
def _linear(
    task: int,
    scratch: Floats,
    schedule: Ints,
    panels: int,
    row_blocks: int,
    operand: Floats,
    tile_words: int,
    rows: int,
    out: FloatRows,
    outputs: int,
    epilogue: int,
    words: IntRows,
    depth: int,
    inputs: int,
    quantized: int,
    scales: Floats,
) -> int:
    """A work item is one panel of the weight, which stays in the core's cache, times one block of rows."""
    tiles, blocks = -(-rows // TILE_ROWS), depth // DEPTH_WORDS
    strip_addresses = as_longs(scratch + TILE_ROWS * PANEL)
    block_offsets = strip_addresses + STRIPS
    for block in range(blocks):
        block_offsets[block] = block * BLOCK_BYTES
    for item in range(schedule[task], schedule[task + 1]):
        row_block, panel = divmod(item, panels)
        for strip in range(STRIPS):
            strip_addresses[strip] = address(column_of(words, depth, panel * PANEL + strip * LANES))
        column = panel * PANEL // 2 if epilogue == SWIGLU else panel * PANEL
        for tile in range(row_block * tiles // row_blocks, (row_block + 1) * tiles // row_blocks):
            first, left = tile * TILE_ROWS, operand + tile * tile_words
            count = min(TILE_ROWS, rows - first)
            for r in range(count):
                for i in range(0, PANEL // 2 if epilogue == SWIGLU else PANEL, LANES):
                    prefetch(row(out, first + r) + column + i)
            if quantized:
                gemm_tile_int8(count, scratch, left, strip_addresses, block_offsets, blocks, scales + panel * PANEL)
            else:
                gemm_tile(count, scratch, PANEL, left, strip_addresses, block_offsets, blocks)
            for r in range(count):
                apply_epilogue(scratch + r * PANEL, row(out, first + r) + column, outputs - column, epilogue)
    return 0


@Kernel
def _quantized_linear(
    task: int,
    scratch: Floats,
    schedule: Ints,
    panels: int,
    row_blocks: int,
    operand: Floats,
    tile_words: int,
    rows: int,
    out: FloatRows,
    outputs: int,
    epilogue: int,
    kernel: int,
    memory: Bytes,
    streams: Longs,
) -> int:
    tiles, width = -(-rows // TILE_ROWS), PANEL // 2 if epilogue == SWIGLU else PANEL
    for item in range(schedule[task], schedule[task + 1]):
        row_block, panel = divmod(item, panels)
        tile, column = row_block * tiles // row_blocks, panel * width
        first = tile * TILE_ROWS
        count = min(rows, (row_block + 1) * tiles // row_blocks * TILE_ROWS) - first
        multiply_panel(count, scratch, operand + tile * tile_words, panel, kernel, memory, streams)
        for r in range(count):
            for i in range(0, width if r + _ROWS_AHEAD < count else 0, LANES):
                prefetch(row(out, first + r + _ROWS_AHEAD) + column + i)
            apply_epilogue(scratch + r * PANEL, row(out, first + r) + column, outputs - column, epilogue)
    return 0


@inline
def gemm_tile_int8(
    rows: int, out: Floats, left: Floats, strip_addresses: Longs, block_offsets: Longs, blocks: int, scales: Floats
) -> None:
    for i in range(0, rows * PANEL, LANES):
        store(out + i, zeros())
    for block in range(0, blocks, _GROUP_BLOCKS):
        group = left + block // _GROUP_BLOCKS * _GROUP_WORDS
        count = min(_GROUP_BLOCKS, blocks - block)
        gemm_tile(rows, out, PANEL, group, strip_addresses, block_offsets + block, count, group + _FACTORS)
    for i in range(0, rows * PANEL, LANES):
        store(out + i, load(out + i) * load(scales + i % PANEL))


@inline
def apply_epilogue(products: Floats, out: Floats, count: int, epilogue: int) -> None:
    if epilogue == SWIGLU:
        for i in range(0, PANEL // 2, LANES):
            store_masked(out + i, silu(load(products + 2 * i)) * load(products + 2 * i + LANES), count - i)
        return
    for i in range(0, PANEL, LANES):
        value = load(products + i)
        if epilogue == ADD:
            value += load_masked(out + i, count - i, 0.0)
        store_masked(out + i, value, count - i)
