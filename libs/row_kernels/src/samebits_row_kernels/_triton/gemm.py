"""One tile of a matrix product, for `linear` and `expert_linear`.

One FP32 accumulator sums an output's products in ascending order, 16 to a tensor-core instruction. There is no split-K,
so a tile's shape and depth leave that order alone. The default tiles of an architecture also all use one family of
instructions; a table holds other tiles only where they gave the same bits. A quantised weight is widened to bfloat16 in
registers, and summed in the same order.
"""

import attrs
import triton.language as tl

from .hardware import has_warpgroups, shared_memory
from .language import INTERPRETED, Block, column_halves, dot, inline, sigmoid, store, to_bf16
from .packing import CHUNK_INPUTS
from .tiles import power_of_two
from .widen import widen

_STORE_BLOCK = tl.constexpr(8192)  # The most values to store at once, beyond which registers would spill.
_CHUNK = tl.constexpr(CHUNK_INPUTS)
_MOST_STAGES = 8
_RESERVED_BYTES = 3 * 1024
_SM_REGISTERS, _THREAD_REGISTERS = 65536, 255


@attrs.frozen
class Tile:
    rows: int = attrs.field(validator=power_of_two(16))
    columns: int = attrs.field(validator=power_of_two(16))
    depth: int = attrs.field(validator=power_of_two(16))
    """The inputs that one stage of the pipeline holds."""
    warps: int = attrs.field(validator=power_of_two(1))
    stages: int
    swapped: bool = False
    """Compute weight @ x.T. The weight is then the operand that needs 64 rows, and x needs only 16."""
    tma: bool = False
    """For `linear` on sm_90 and later: one persistent program per SM, which loads by TMA."""


def pipelined(architecture: int, rows: int, columns: int, per_sm: int) -> Tile:
    """A tile with as many stages as fit if `per_sm` programs share an SM.

    Bandwidth comes from the weights in flight, so a narrow tile is deeper.
    """
    budget = shared_memory(architecture) // per_sm - _RESERVED_BYTES
    depth = 128 if columns <= 32 and 4 * 2 * (rows + columns) * 128 <= budget else 64
    stages = min(budget // (2 * (rows + columns) * depth), _MOST_STAGES)
    return Tile(rows, columns, depth, 8 if rows * columns >= 128 * 128 else 4, stages)


def widening(architecture: int, rows: int, columns: int, bits: int, per_sm: int) -> Tile:
    """Like `pipelined`, for weights of `bits` each. Of wgmma's factors, only the left can be in registers."""
    budget = shared_memory(architecture) // per_sm - _RESERVED_BYTES
    per_input, warpgroups = 2 * rows + columns * bits // 8, has_warpgroups(architecture)
    depth = 256 if rows <= 32 and columns <= 64 and 3 * per_input * 256 <= budget else CHUNK_INPUTS
    stages = min(budget // (per_input * depth) + (not warpgroups), _MOST_STAGES)  # mma.sync keeps one in registers.
    return Tile(rows, columns, depth, 8 if columns >= 128 else 4, max(stages, 2), swapped=warpgroups)


def register_limit(tile: Tile) -> int | None:
    """`maxnreg` for a tile that widens weights for mma.sync: all that a thread can have.

    Without it, ptxas may spill to make room for more programs than the shared memory holds.
    """
    return None if tile.swapped else min(_SM_REGISTERS // (32 * tile.warps), _THREAD_REGISTERS)


@inline
def new_accumulator(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    """The interpreter rounds after each `dot`, not after every 16 products. In FP64 the depth stays invisible."""
    return tl.full((ROWS, COLUMNS), 0, tl.float64 if INTERPRETED else tl.float32)


@inline
def multiply(
    x_rows: Block, present: Block, weight_rows: Block, INPUTS: tl.constexpr, DEPTH: tl.constexpr, SWAPPED: tl.constexpr
) -> Block:
    """[rows, columns], from vectors of pointers to the rows of x and of the weight."""
    k = tl.arange(0, DEPTH)[None, :]
    x_block, weight_block = x_rows[:, None] + k, weight_rows[:, None] + k
    if SWAPPED:
        accumulator = new_accumulator(weight_rows.shape[0], x_rows.shape[0])
    else:
        accumulator = new_accumulator(x_rows.shape[0], weight_rows.shape[0])
    for first in range(0, INPUTS, DEPTH):
        if INPUTS // DEPTH * DEPTH == INPUTS:
            x, weight = tl.load(x_block + first, present[:, None], 0.0), tl.load(weight_block + first)
        else:
            x = tl.load(x_block + first, present[:, None] & (k < INPUTS - first), 0.0)
            weight = tl.load(weight_block + first, k < INPUTS - first, 0.0)
        accumulator = dot(weight, tl.trans(x), accumulator) if SWAPPED else dot(x, tl.trans(weight), accumulator)
    return tl.trans(accumulator) if SWAPPED else accumulator


@inline
def multiply_packed(
    x_rows: Block,
    present: Block,
    words: Block,
    first: Block,
    LAYOUT: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SWAPPED: tl.constexpr,
) -> Block:
    """`multiply`, for a packed matrix's rows from `first` on. All steps take the same whole number of chunks."""
    CHUNKS: tl.constexpr = min(max(DEPTH // _CHUNK, 1), LAYOUT.chunks & -LAYOUT.chunks)
    k, weight_rows = tl.arange(0, CHUNKS * _CHUNK)[None, :], (first + tl.arange(0, COLUMNS)) % LAYOUT.rows
    x_block = x_rows[:, None] + k
    accumulator = new_accumulator(COLUMNS, x_rows.shape[0]) if SWAPPED else new_accumulator(x_rows.shape[0], COLUMNS)
    for step in range(LAYOUT.chunks // CHUNKS):
        chunk = step * CHUNKS
        if LAYOUT.chunks * _CHUNK == INPUTS:
            x = tl.load(x_block + chunk * _CHUNK, present[:, None], 0.0)
        else:
            x = tl.load(x_block + chunk * _CHUNK, present[:, None] & (k < INPUTS - chunk * _CHUNK), 0.0)
        weight = widen(words, weight_rows, chunk, LAYOUT, CHUNKS, True)
        if SWAPPED:
            accumulator = dot(to_bf16(weight), tl.trans(x), accumulator)
        else:  # Triton would do a transposition that came last in shared memory.
            accumulator = dot(x, to_bf16(tl.trans(weight)), accumulator)
    return tl.trans(accumulator) if SWAPPED else accumulator


@inline
def write_tile(
    product: Block,
    out_rows: Block,
    present: Block,
    first: Block,
    WEIGHT_ROWS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Store the product with the weight's rows from `first` on, through a vector of pointers to the output's rows."""
    ROWS: tl.constexpr = product.shape[0]
    HALF: tl.constexpr = product.shape[1] // 2
    if 2 * HALF * ROWS > _STORE_BLOCK:
        left, right = column_halves(product)
        write_tile(left, out_rows, present, first, WEIGHT_ROWS, GATED, ADD)
        write_tile(right, out_rows, present, first + HALF, WEIGHT_ROWS, GATED, ADD)
    else:
        result = product.to(tl.float32)
        if GATED:
            gate, up = tl.split(tl.reshape(result, (ROWS, HALF, 2)))
            result = gate * sigmoid(gate) * up
        PARTS: tl.constexpr = 2 if GATED else 1
        column = tl.multiple_of(first // PARTS, result.shape[1]) + tl.arange(0, result.shape[1])[None, :]
        pointers, inside = out_rows[:, None] + column, present[:, None] & (column < WEIGHT_ROWS // PARTS)
        if ADD:  # After a loop of one step, Triton would turn `+` into the accumulator's first value.
            result = tl.fma(tl.load(pointers, inside, 0.0).to(tl.float32), 1.0, result)
        store(pointers, result, inside)
