"""Linear layers, and embeddings that are read from the same packed weights.

Inputs are rounded to bfloat16 and summed in FP32, in the order that `_simd.tiles` fixes.
"""

import attrs
import torch

from ._simd.checks import check, output
from ._simd.elementary import round_to_bf16, silu
from ._simd.kernel import Kernel
from ._simd.memory import (
    FloatRows,
    Floats,
    HalfRows,
    Ints,
    address,
    allocate,
    as_halves,
    as_ints,
    as_longs,
    load,
    load_halves,
    load_some,
    row,
    store_halves,
    store_some,
)
from ._simd.team import Runner, borrow, submit
from ._simd.tiles import (
    BLOCK_BYTES,
    OPERAND_BLOCK,
    OPERAND_DTYPE,
    PANEL,
    STRIPS,
    TILE_ROWS,
    Operand,
    multiply,
    store_operand,
)
from ._simd.vector import LANES, inline

_TILES_PER_TASK = 264 // TILE_ROWS
_MOST_INPUTS = 1 << 20
_STORE, _ADD, _SWIGLU = range(3)


@attrs.frozen(eq=False)
class Weight:
    """A matrix of [outputs, inputs] in the layout that `linear` reads. Made by `pack`, or by `empty` and `fill`."""

    outputs: int
    inputs: int
    _strips: torch.Tensor = attrs.field(repr=False)
    _gated: bool = False

    @classmethod
    def empty(cls, outputs: int, inputs: int) -> "Weight":
        """A matrix of zeros, for `fill` to write in pieces, so that a large one is never held twice."""
        if outputs < 1 or not 0 < inputs <= _MOST_INPUTS or inputs % LANES:
            raise ValueError(
                f"a weight of {outputs} x {inputs} cannot be packed: "
                f"its inputs must be a multiple of {LANES} up to {_MOST_INPUTS}, and it needs an output"
            )
        return cls(outputs, inputs, allocate((-(-outputs // PANEL) * STRIPS, inputs * LANES), torch.bfloat16))

    @classmethod
    def pack(cls, matrix: torch.Tensor, *, on: Runner = None) -> "Weight":
        check("matrix", matrix, None, None, dtype=matrix.dtype)
        weight = cls.empty(*matrix.shape)
        weight.fill(0, matrix, on=on)
        return weight

    @classmethod
    def pack_swiglu(cls, gate: torch.Tensor, up: torch.Tensor, *, on: Runner = None) -> "Weight":
        """A weight with which `linear` gives silu(x @ gate.T) * (x @ up.T)."""
        check("gate", gate, None, None, dtype=gate.dtype)
        check("up", up, *gate.shape, dtype=up.dtype)
        outputs, inputs = gate.shape
        both = cls.empty(2 * LANES * -(-outputs // LANES), inputs)
        both._write(gate, 0, both._strips[0::2], on)
        both._write(up, 0, both._strips[1::2], on)
        return cls(outputs, inputs, both._strips, True)

    def fill(self, first: int, rows: torch.Tensor, *, on: Runner = None) -> None:
        """Write the outputs from `first` on. Other dtypes than bfloat16 are rounded to it."""
        if self._gated or not 0 <= first <= self.outputs - len(rows):
            raise ValueError(f"{len(rows)} rows from {first} on do not fit {self}")
        self._write(rows, first, self._strips, on)

    def _write(self, rows: torch.Tensor, first: int, strips: torch.Tensor, on: Runner) -> None:
        rows = rows.to(torch.bfloat16).contiguous()
        check("rows", rows, None, self.inputs, dtype=torch.bfloat16)
        submit(on, _pack.launch(-(-len(rows) // PANEL), rows, len(rows), self.inputs, strips, first))


def linear(
    x: torch.Tensor, weight: Weight, *, out: torch.Tensor | None = None, add: bool = False, on: Runner = None
) -> torch.Tensor:
    """x @ weight.T for FP32 x of [rows, inputs]. With `add`, the product is added to `out`."""
    check("x", x, None, weight.inputs)
    if add and (out is None or weight._gated):
        raise ValueError("add needs an `out` to add to, and a weight that is not gated")
    rows, blocks = len(x), weight.inputs // LANES
    out = output(out, rows, weight.outputs)
    tiles, panels = -(-rows // TILE_ROWS), len(weight._strips) // STRIPS
    operand = borrow(on, tiles * blocks * OPERAND_BLOCK, OPERAND_DTYPE)
    bands = -(-tiles // _TILES_PER_TASK)
    ending = _SWIGLU if weight._gated else _ADD if add else _STORE
    submit(
        on,
        _round_rows.launch(tiles, x, rows, blocks, operand),
        _linear.launch(
            bands * panels, operand, rows, blocks, weight._strips, panels, bands, out, weight.outputs, ending
        ),
    )
    return out


def embed(tokens: torch.Tensor, weight: Weight, *, out: torch.Tensor | None = None, on: Runner = None) -> torch.Tensor:
    """The weight's rows for int32 `tokens`, so that a tied head and embedding are held once."""
    check("tokens", tokens, None, dtype=torch.int32)
    if weight._gated:
        raise ValueError("a gated weight is no embedding")
    out = output(out, len(tokens), weight.inputs)
    submit(on, _embed.launch(len(tokens), tokens, weight._strips, weight.outputs, weight.inputs, out))
    return out


@Kernel
def _pack(task: int, scratch: Floats, source: HalfRows, rows: int, inputs: int, strips: HalfRows, first: int) -> int:
    pairs = as_ints(scratch)
    for r in range(task * PANEL, min(rows, (task + 1) * PANEL)):
        column = as_ints(row(strips, (first + r) // LANES)) + (first + r) % LANES
        for i in range(0, inputs, LANES):
            store_halves(as_halves(scratch), round_to_bf16(load_halves(row(source, r) + i)))
            for pair in range(LANES // 2):
                column[(i // 2 + pair) * LANES] = pairs[pair]
    return 0


@Kernel
def _embed(task: int, scratch: Floats, tokens: Ints, strips: HalfRows, count: int, width: int, out: FloatRows) -> int:
    token = tokens[task]
    if not 0 <= token < count:
        return 1
    column, values = as_ints(row(strips, token // LANES)) + token % LANES, as_ints(row(out, task))
    for pair in range(width // 2):
        values[2 * pair] = column[pair * LANES] << 16
        values[2 * pair + 1] = column[pair * LANES] & -0x10000
    return 0


@Kernel
def _round_rows(tile: int, scratch: Floats, x: FloatRows, rows: int, blocks: int, operand: Operand) -> int:
    first, target = tile * TILE_ROWS, operand + tile * blocks * OPERAND_BLOCK
    for r in range(min(TILE_ROWS, rows - first)):
        source = row(x, first + r)
        for block in range(blocks):
            store_operand(target, r, block, round_to_bf16(load(source + block * LANES)))
    return 0


@Kernel
def _linear(
    task: int,
    scratch: Floats,
    operand: Operand,
    rows: int,
    blocks: int,
    strips: HalfRows,
    panels: int,
    bands: int,
    out: FloatRows,
    outputs: int,
    ending: int,
) -> int:
    """One panel of the weight, which stays in the core's cache, times one band of rows."""
    band, panel = divmod(task, panels)
    across = as_longs(scratch + TILE_ROWS * PANEL)
    along = across + STRIPS
    for strip in range(STRIPS):
        across[strip] = address(row(strips, panel * STRIPS + strip))
    for block in range(blocks):
        along[block] = block * BLOCK_BYTES
    tiles = -(-rows // TILE_ROWS)
    for tile in range(band * tiles // bands, (band + 1) * tiles // bands):
        first = tile * TILE_ROWS
        count = min(TILE_ROWS, rows - first)
        multiply(count, scratch, PANEL, operand + tile * blocks * OPERAND_BLOCK, across, along, blocks)
        for r in range(count):
            _finish_row(scratch + r * PANEL, row(out, first + r), panel, outputs, ending)
    return 0


@inline
def _finish_row(products: Floats, out: Floats, panel: int, outputs: int, ending: int) -> None:
    if ending == _SWIGLU:
        for i in range(0, PANEL, 2 * LANES):
            column = (panel * PANEL + i) // 2
            store_some(out + column, silu(load(products + i)) * load(products + i + LANES), outputs - column)
        return
    for i in range(0, PANEL, LANES):
        column, value = panel * PANEL + i, load(products + i)
        if ending == _ADD:
            value += load_some(out + column, outputs - column, 0.0)
        store_some(out + column, value, outputs - column)
