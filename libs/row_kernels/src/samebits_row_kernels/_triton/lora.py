"""LoRA for a batch whose rows have different adapters: Punica's shrink (by A) and expand (by B).

Each row gets the bits of `linear(linear(x, A), B, out=out, add=True)` with its own adapter. A tile is 64 rows, or for
experts 64 pairs in the order of their experts. It is multiplied by each matrix that any of its rows needs, with the
other rows masked. Where a tile is likely to need many, as in decode, several programs share them.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import triton.language as tl

from .. import _lora
from .checks import FP32, INT32, aligned, aligned_bf16, check, strided
from .experts import group_by_expert
from .gemm import multiply, new_accumulator
from .language import AlignedPointer, AnyPointer, Block, Kernel, cdiv, dot, inline, row, sigmoid, store

_ROWS = tl.constexpr(64)  # As `linear`'s lowest tile on warpgroups, so that the same instructions do the sums.
_COLUMNS, _DEPTH, _UNIT = tl.constexpr(64), tl.constexpr(128), tl.constexpr(_lora.UNIT)
_MOST_SHARES = 16
_NO_GROUP = tl.constexpr(2**31 - 1)
_ADDRESS, _EXPERT_VALUES, _STACKED_RANK, _PROJECTIONS = map(
    tl.constexpr, (_lora.ADDRESS, _lora.EXPERT_VALUES, _lora.STACKED_RANK, _lora.PROJECTIONS)
)
_B_START, _A_ROW, _RANK, _PROJECTION_WORDS = map(
    tl.constexpr, (_lora.B_START, _lora.A_ROW, _lora.RANK, _lora.PROJECTION_WORDS)
)


class LoraWeights(_lora.LoraTable):
    """Slots for the adapters of one layer, whose outputs are those of projections of these `widths`, side by side."""

    def __init__(
        self,
        slots: int,
        widths: Sequence[int],
        inputs: int,
        rank: int,
        *,
        experts: int | None = None,
        device: torch.device | str = "cuda",
    ) -> None:
        """`rank` is the largest that an adapter may have. The slots are empty, and take no memory yet."""
        super().__init__(slots, widths, inputs, rank, experts, device)
        self._unit = unit = math.gcd(*widths, 8)
        panels = [
            [part, first, width // unit, offset // unit]
            for part, (width, offset) in enumerate(zip(widths, itertools.accumulate(widths, initial=0), strict=False))
            for first in range(cdiv(width, _COLUMNS.value))
        ]
        self._panels = torch.tensor(panels, dtype=torch.int32, device=device)
        """Each panel's projection and its number in it. Then that projection's width and first output, in units."""

    def _joined(self, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([matrix.flatten(1) for matrix in matrices], 1).to(self._table.device, copy=True)


def add_lora(
    x: torch.Tensor,
    weights: LoraWeights,
    adapters: torch.Tensor,
    out: torch.Tensor,
    *,
    chosen: torch.Tensor | None = None,
    swiglu: torch.Tensor | None = None,
) -> None:
    """Add to each row of `out` the product of x with the adapter in its slot, the int32 `adapters` of [rows].

    A row whose slot is -1 or out of range, and a projection that its adapter leaves out, are not touched. For experts,
    `x`, `chosen` and `out` are as in `expert_linear`.

    `swiglu` is the FP32 product of x with an `unfused` weight. The adapters' products are then added to its gate and
    up, and `out` is overwritten with silu(gate) * up. A row without an adapter gets the bits of the fused weight.
    """
    check("adapters", adapters, None, dtypes=INT32)
    rows, outputs, experts = len(adapters), weights._outputs(chosen, swiglu), weights.experts or 1
    choices = (None, 0) if chosen is None else strided("chosen", chosen, rows, None, dtypes=INT32)
    leading, top = ((rows,), 1) if chosen is None else (tuple(chosen.shape), chosen.shape[1])
    source = aligned_bf16("x", x, *(leading if x.ndim == 3 else (rows,)), weights.inputs)
    check("out", out, *leading, outputs)
    unfused = (None, 0) if swiglu is None else aligned("swiglu", swiglu, *leading, 2 * outputs, dtypes=FP32)

    pairs, table, stacked = rows * top, weights._table, weights._most_stacked
    by_expert = None if chosen is None else group_by_expert(chosen, experts)
    low = source[0].new_empty(pairs, stacked)
    tiles, shares = cdiv(pairs, _ROWS.value), min(_ROWS.value * weights.slots * experts // max(pairs, 1), _MOST_SHARES)
    shares = max(1, min(shares, weights.slots * experts))
    batch = adapters, *choices, by_expert, pairs, table, weights.slots, low, top, experts, table.shape[1], stacked
    _lora_shrink[tiles, stacked // _lora.UNIT, shares](
        *batch, *source, weights.inputs if x.ndim == 3 else 0, weights.inputs, num_warps=4, num_stages=3
    )
    unit = math.gcd(out.stride(0), weights._unit)  # `out` may have any alignment, as in `linear`.
    target = out, out.stride(0) // unit, unit, weights._unit, outputs
    panels = len(weights._panels) // (1 if swiglu is None else 2)
    _lora_expand[tiles, panels, shares](*batch, weights._panels, *unfused, *target, num_warps=4, num_stages=1)


@inline
def _own_pairs(
    adapters: Block,
    chosen: Block,
    chosen_stride: Block,
    by_expert: Block,
    pairs: Block,
    slots: Block,
    TOP: tl.constexpr,
    EXPERTS: tl.constexpr,
    WITH_BASE: tl.constexpr,
) -> tuple[Block, Block]:
    """The tile's pairs, and the groups of those that are this program's.

    A pair's group is its row of the table times EXPERTS, plus its expert. Those without an adapter are group 0.
    """
    index = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    if by_expert is None:
        present, pair, expert = index < pairs, index, 0
    else:
        present = (index >= tl.load(by_expert)) & (index < tl.load(by_expert + EXPERTS))
        pair = tl.load(by_expert + EXPERTS + 1 + index, present, 0)
        expert = tl.load(chosen + pair // TOP * chosen_stride + pair % TOP, present, 0)
    slot = tl.load(adapters + pair // TOP, present, -1)
    adapted = (slot >= 0) & (slot < slots)
    group = tl.where(adapted, (1 + slot) * EXPERTS + expert, 0)
    own = (present if WITH_BASE else adapted) & (group % tl.num_programs(2) == tl.program_id(2))
    return pair, tl.where(own, group, _NO_GROUP)


@inline
def _matrices_of(adapter: Block, expert: Block, first: Block) -> Block:
    """A pointer to the value `first` of an expert's matrices, which is a multiple of 16."""
    address = tl.load(adapter + _ADDRESS) + 2 * (expert * tl.load(adapter + _EXPERT_VALUES) + first)
    return tl.multiple_of(address.to(tl.pointer_type(tl.bfloat16)), 16)


@Kernel
def _lora_shrink(
    adapters: AnyPointer,
    chosen: AnyPointer,
    chosen_stride: tl.int64,
    by_expert: AnyPointer,
    pairs: tl.int32,
    table: AnyPointer,
    slots: tl.int32,
    low: AlignedPointer,
    TOP: tl.constexpr,
    EXPERTS: tl.constexpr,
    TABLE_WORDS: tl.constexpr,
    STACKED: tl.constexpr,
    x: AlignedPointer,
    x_stride: tl.int64,
    RANK_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Writes the product with 16 rows of the stacked A to `low`. Programs past an adapter's rank do nothing."""
    pair, groups = _own_pairs(adapters, chosen, chosen_stride, by_expert, pairs, slots, TOP, EXPERTS, False)
    x_rows = row(x, x_stride, pair // TOP) + pair % TOP * RANK_STRIDE
    first, strip = tl.program_id(1) * _UNIT, tl.arange(0, _UNIT)
    group = tl.min(groups)
    while group != _NO_GROUP:
        adapter, present = table + group // EXPERTS * TABLE_WORDS, groups == group
        if first < tl.load(adapter + _STACKED_RANK):
            a = _matrices_of(adapter, group % EXPERTS, first.to(tl.int64) * INPUTS)
            product = multiply(x_rows, present, a + strip * INPUTS, INPUTS, _DEPTH, False).to(tl.float32)
            store(low + pair.to(tl.int64)[:, None] * STACKED + first + strip[None, :], product, present[:, None])
        group = tl.min(tl.where(groups > group, groups, _NO_GROUP))


@inline
def _plus_product(
    base: Block,
    low_rows: Block,
    present: Block,
    adapter: Block,
    expert: Block,
    part: Block,
    column: Block,
    width: Block,
) -> Block:
    """`base` plus a panel of one projection's product with B, or `base` itself if the adapter leaves that out."""
    projection, k = adapter + _PROJECTIONS + part * _PROJECTION_WORDS, tl.arange(0, _UNIT)[None, :]
    steps = (tl.load(projection + _RANK) // _UNIT).to(tl.int32)
    left = low_rows[:, None] + tl.load(projection + _A_ROW) // _UNIT * _UNIT + k
    b = _matrices_of(adapter, expert, tl.load(projection + _B_START))
    right = b + (tl.minimum(column, width - 1) * steps * _UNIT)[:, None] + k
    product = new_accumulator(_ROWS, _COLUMNS)
    for step in range(steps):
        product = dot(
            tl.load(left + step * _UNIT, present[:, None], 0.0), tl.trans(tl.load(right + step * _UNIT)), product
        )
    return tl.where(steps > 0, tl.fma(base, 1.0, product.to(tl.float32)), base)


@Kernel
def _lora_expand(
    adapters: AnyPointer,
    chosen: AnyPointer,
    chosen_stride: tl.int64,
    by_expert: AnyPointer,
    pairs: tl.int32,
    table: AnyPointer,
    slots: tl.int32,
    low: AlignedPointer,
    TOP: tl.constexpr,
    EXPERTS: tl.constexpr,
    TABLE_WORDS: tl.constexpr,
    STACKED: tl.constexpr,
    panels: AnyPointer,
    unfused: AlignedPointer,
    unfused_stride: tl.int64,
    out: AlignedPointer,
    out_stride: tl.int64,
    OUT_UNIT: tl.constexpr,
    WIDTH_UNIT: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """One panel of one projection, or for SwiGLU of both gate and up, whose columns alternate in `unfused`."""
    SWIGLU: tl.constexpr = unfused is not None
    pair, groups = _own_pairs(adapters, chosen, chosen_stride, by_expert, pairs, slots, TOP, EXPERTS, SWIGLU)
    panel = panels + 4 * tl.program_id(1)
    part, first = tl.load(panel), tl.load(panel + 1) * _COLUMNS
    width, offset = tl.load(panel + 2) * WIDTH_UNIT, tl.load(panel + 3) * WIDTH_UNIT
    column, low_rows = first + tl.arange(0, _COLUMNS), low + pair.to(tl.int64) * STACKED
    out_rows = out + (pair // TOP).to(tl.int64) * out_stride * OUT_UNIT + pair % TOP * OUTPUTS + offset
    pointers = out_rows[:, None] + column[None, :]
    group = tl.min(groups)
    while group != _NO_GROUP:
        adapter, expert, present = table + group // EXPERTS * TABLE_WORDS, group % EXPERTS, groups == group
        inside = present[:, None] & (column < width)[None, :]
        if SWIGLU:
            both = 2 * first + tl.arange(0, 2 * _COLUMNS)[None, :]
            unfused_rows = row(unfused, unfused_stride, pair // TOP) + pair % TOP * (2 * OUTPUTS)
            base = tl.load(unfused_rows[:, None] + both, present[:, None] & (both < 2 * OUTPUTS), 0.0)
            gate, up = tl.split(tl.reshape(base, (_ROWS, _COLUMNS, 2)))
            gate = _plus_product(gate, low_rows, present, adapter, expert, 0, column, width)
            up = _plus_product(up, low_rows, present, adapter, expert, 1, column, width)
            store(pointers, gate * sigmoid(gate) * up, inside)
        elif tl.load(adapter + _PROJECTIONS + part * _PROJECTION_WORDS + _RANK) > 0:
            before = tl.load(pointers, inside, 0.0).to(tl.float32)
            store(pointers, _plus_product(before, low_rows, present, adapter, expert, part, column, width), inside)
        group = tl.min(tl.where(groups > group, groups, _NO_GROUP))
