"""Attention without a mask over one sequence, as in a vision tower.

Everything is transposed, so that a lane is a query: scores are K Q' and the output is V' P'. The softmax then needs no
sum across lanes, and a head's size need not be a multiple of 16.

Keys are taken in *spans* of 96, in ascending order, as in online softmax. Queries, keys, values and weights are rounded
to bfloat16. Scores are in base 2 and their running maximum is rounded to an integer, so rescaling is exact. A weight is
accurate to 1e-4 before it is rounded, and is at least 2**-55, which keeps every product clear of subnormals.
"""

import math

import torch

from .._vision import check_head_size, check_stored
from .runtime.checks import check
from .runtime.kernel import Kernel
from .runtime.thread_pool import Runner, submit, team_of
from .simd import target
from .simd.elementary import round_to_bf16
from .simd.gemm import BF16_OPERAND_BLOCK, BLOCK_BYTES, PANEL, STRIPS, TILE_ROWS, gemm_tile
from .simd.memory import (
    Bf16Rows,
    Bf16s,
    FloatRows,
    Floats,
    Longs,
    address,
    as_bf16,
    as_ints,
    as_longs,
    load,
    load_bf16,
    load_masked,
    prefetch,
    row,
    store,
    store_bf16,
    wide_loader,
)
from .simd.vector import LANES, Vector, bits_of, fma, from_bits, inline, maximum, splat, zeros

_SPAN = 96
_VALUE_ROWS = 12  # A multiple of TILE_ROWS on every processor.
_BLOCK = TILE_ROWS * LANES
_MOST_PANELS = 3
_TASKS_PER_THREAD = 4
_LOG2_E = 1.4426950408889634
_ROUNDER = 1.5 * 2**23
_LOWEST = -3e38
_LARGEST = 132  # The largest head, padded.

# Offsets into a thread's scratch memory, in floats. Each panel of queries has a state.
_TABLES = 0
_SCORES = _TABLES + 4 * LANES
_WEIGHTS = _SCORES + _SPAN * PANEL
_FACTORS = _WEIGHTS + _SPAN * PANEL // 2
_WIDENED = _FACTORS + PANEL
_STATES = _WIDENED + 2 * _SPAN * _LARGEST
_MAXIMA, _SUMS, _OUTPUTS = 0, PANEL, 2 * PANEL  # Offsets into a state.
_QUERIES = _OUTPUTS + _LARGEST * PANEL
_STATE = _QUERIES + _LARGEST * PANEL // 2
_QUERY_STRIPS, _WEIGHT_STRIPS, _BLOCKS = 0, STRIPS, 2 * STRIPS  # Offsets into _TABLES.

_load_panel = wide_loader(PANEL)


def kv_shape(tokens: int, heads: int, size: int) -> tuple[int, ...]:
    """Of the bfloat16 tensor that holds a sequence's keys and values. It must start as zeros. Its rows are heads."""
    check_head_size(size)
    return heads, -(-tokens // _SPAN), _SPAN * (size + -size % LANES + size + -size % _VALUE_ROWS)


def store_full_kv(
    k: torch.Tensor, v: torch.Tensor, kv: torch.Tensor, first: int, tokens: int, *, on: Runner = None
) -> None:
    """Write k and v [rows, heads, size] as the tokens from `first` on, of a sequence of `tokens`."""
    check("k", k, None, None, None)
    check("v", v, *k.shape)
    rows, heads, size = k.shape
    check("kv", kv, *kv_shape(tokens, heads, size), dtype=torch.bfloat16)
    check_stored(first, rows, tokens)
    submit(on, _store_full_kv.launch(heads * -(-rows // _SPAN), k, v, rows, heads, size, kv, kv.shape[2], first))


def attend_fully(q: torch.Tensor, kv: torch.Tensor, tokens: int, *, on: Runner = None) -> None:
    """Overwrite q [rows, heads, size] with its attention over all `tokens`, at the scale 1 / sqrt(size)."""
    check("q", q, None, None, None)
    rows, heads, size = q.shape
    check("kv", kv, *kv_shape(tokens, heads, size), dtype=torch.bfloat16)
    check_stored(0, 1, tokens)
    panels = -(-rows // PANEL)
    share = max(1, min(_MOST_PANELS, heads * panels // (_TASKS_PER_THREAD * team_of(on).threads)))
    groups, scale = -(-panels // share), _LOG2_E / math.sqrt(size)
    submit(
        on, _attend_fully.launch(heads * groups, q, rows, size, groups, share * PANEL, kv, kv.shape[2], tokens, scale)
    )


@Kernel
def _store_full_kv(
    task: int,
    scratch: Floats,
    k: FloatRows,
    v: FloatRows,
    rows: int,
    heads: int,
    size: int,
    kv: Bf16Rows,
    span_size: int,
    first: int,
) -> int:
    """A span holds its keys and then its transposed values, each in the order of a GEMM's operand."""
    group, head = divmod(task, heads)
    blocks, rounded = -(-size // LANES), as_bf16(scratch)
    for r in range(group * _SPAN, min(rows, (group + 1) * _SPAN)):
        span, token = divmod(first + r, _SPAN)
        start = row(kv, head) + span * span_size
        keys = start + token // TILE_ROWS * blocks * _BLOCK + token % TILE_ROWS * LANES
        values = start + _SPAN * blocks * LANES + token // LANES * _BLOCK + token % LANES
        for block in range(blocks):
            column, count = head * size + block * LANES, size - block * LANES
            store_bf16(keys + block * _BLOCK, round_to_bf16(load_masked(row(k, r) + column, count, 0.0)))
            store_bf16(rounded + block * LANES, round_to_bf16(load_masked(row(v, r) + column, count, 0.0)))
        for tile in range(0, size, TILE_ROWS):
            for i in range(min(TILE_ROWS, size - tile)):
                values[tile * _SPAN + i * LANES] = rounded[tile + i]
    return 0


@Kernel
def _attend_fully(
    task: int,
    scratch: Floats,
    q: FloatRows,
    rows: int,
    size: int,
    groups: int,
    group_rows: int,
    kv: Bf16Rows,
    span_size: int,
    tokens: int,
    scale: float,
) -> int:
    """A task takes a few panels of one head's queries, which share the reading of each span."""
    head, group = divmod(task, groups)
    first, tables = group * group_rows, as_longs(scratch + _TABLES)
    count = min(group_rows, rows - first)
    for strip in range(STRIPS):
        tables[_WEIGHT_STRIPS + strip] = address(scratch + _WEIGHTS + strip * _SPAN * LANES // 2)
    for block in range(_LARGEST // LANES):
        tables[_BLOCKS + block] = block * BLOCK_BYTES
    for r in range(0, count, PANEL):
        queries = row(q, first + r) + head * size, q[1]
        _begin(scratch + _STATES + r // PANEL * _STATE, queries, count - r, size, scratch + _SCORES)
    for start in range(0, tokens, _SPAN):
        span = _operands(row(kv, head) + start // _SPAN * span_size, span_size, scratch + _WIDENED)
        for r in range(0, count, PANEL):
            _add_span(scratch + _STATES + r // PANEL * _STATE, span, min(_SPAN, tokens - start), size, scale, scratch)
    for r in range(count):
        lane, out = scratch + _STATES + r // PANEL * _STATE + r % PANEL, row(q, first + r) + head * size
        inverse_sum = 1.0 / lane[_SUMS]
        for i in range(size):
            out[i] = lane[_OUTPUTS + i * PANEL] * inverse_sum
    return 0


@inline
def _begin(state: Floats, q: FloatRows, count: int, size: int, spare: Floats) -> None:
    """Pack a panel's queries as a GEMM's right-hand matrix, with zeros after the first `count`."""
    depth = -(-size // LANES) * LANES // 2
    for r in range(PANEL):
        for i in range(0, size, LANES):
            value = round_to_bf16(load_masked(row(q, r) + i, size - i, 0.0)) if r < count else zeros()
            store_bf16(as_bf16(spare) + i, value)
        column = as_ints(state + _QUERIES) + r // LANES * depth * LANES + r % LANES
        for i in range(depth):
            column[i * LANES] = as_ints(spare)[i]
    for i in range(0, PANEL, LANES):
        store(state + _MAXIMA + i, splat(_LOWEST))
    for i in range(_SUMS, _OUTPUTS + size * PANEL, LANES):
        store(state + i, zeros())


@inline
def _operands(span: Bf16s, span_size: int, widened: Floats) -> Floats:
    """A copy in the type that this processor's GEMM takes."""
    for i in range(0, span_size, LANES):
        prefetch(span + i + 64 * LANES)
        if target.BF16_DOT:
            store_bf16(as_bf16(widened) + i, load_bf16(span + i))
        else:
            store(widened + i, load_bf16(span + i))
    return widened


@inline
def _add_span(state: Floats, span: Floats, keys: int, size: int, scale: float, scratch: Floats) -> None:
    tables: Longs = as_longs(scratch + _TABLES)
    scores, blocks, key_blocks = scratch + _SCORES, -(-size // LANES), -(-keys // LANES)
    for strip in range(STRIPS):
        tables[_QUERY_STRIPS + strip] = address(state + _QUERIES) + strip * blocks * BLOCK_BYTES
    for key in range(0, keys, TILE_ROWS):
        tile = span + key // TILE_ROWS * blocks * BF16_OPERAND_BLOCK
        gemm_tile(TILE_ROWS, scores + key * PANEL, PANEL, tile, tables + _QUERY_STRIPS, tables + _BLOCKS, blocks)
    for i in range(keys * PANEL, key_blocks * LANES * PANEL, LANES):
        store(scores + i, splat(-math.inf))
    _softmax_weights(state, key_blocks * LANES, scale, scratch)
    values, factors = span + _SPAN // TILE_ROWS * blocks * BF16_OPERAND_BLOCK, scratch + _FACTORS
    for first in range(0, size, TILE_ROWS):
        tile, count = values + first // TILE_ROWS * (_SPAN // LANES) * BF16_OPERAND_BLOCK, min(TILE_ROWS, size - first)
        gemm_tile(count, scores, PANEL, tile, tables + _WEIGHT_STRIPS, tables + _BLOCKS, key_blocks)
        for i in range(count):
            total = state + _OUTPUTS + (first + i) * PANEL
            store(total, fma(_load_panel(total), _load_panel(factors), _load_panel(scores + i * PANEL)))


@inline
def _softmax_weights(state: Floats, keys: int, scale: float, scratch: Floats) -> None:
    """Pack a span's weights as a right-hand matrix, and leave the factors that rescale the outputs so far."""
    scores, factors = scratch + _SCORES, scratch + _FACTORS
    largest = _load_panel(scores)
    for key in range(1, keys):
        largest = maximum(largest, _load_panel(scores + key * PANEL))
    store(factors, largest * scale + _ROUNDER - _ROUNDER)
    for lane in range(0, PANEL, LANES):
        before = load(state + _MAXIMA + lane)
        running = maximum(before, load(factors + lane))
        factor, offset, sums = _exp2(before - running), 0.0 - running, zeros()
        weights = scratch + _WEIGHTS + lane * (_SPAN // 2)
        for pair in range(keys // 2):
            even = _exp2(fma(load(scores + 2 * pair * PANEL + lane), scale, offset))
            odd = _exp2(fma(load(scores + (2 * pair + 1) * PANEL + lane), scale, offset))
            store(weights + pair * LANES, ((bits_of(even) + 0x8000) >> 16) ^ ((bits_of(odd) + 0x8000) & 0xFFFF0000))
            sums += even + odd
        store(state + _SUMS + lane, fma(load(state + _SUMS + lane), factor, sums))
        store(state + _MAXIMA + lane, running)
        store(factors + lane, factor)


@inline
def _exp2(x: Vector) -> Vector:
    """Exact for integers, by a cubic in between, and constant below -55."""
    x = maximum(-55.0, x)
    rounded = x + _ROUNDER
    rest = x - (rounded - _ROUNDER)
    series = fma(fma(fma(rest, 0.05500892, 0.24221097), rest, 0.69328293), rest, 1.0)
    return from_bits(bits_of(series) + (bits_of(rounded) << 23))
