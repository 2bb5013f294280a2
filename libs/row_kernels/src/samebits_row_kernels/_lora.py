"""The LoRA adapters of one layer, as the CPU's and the GPU's kernels both find them.

Kernels read each adapter's address and ranks from a table, which never moves. So a recorded graph serves whatever is
loaded later, and an adapter takes memory and work in proportion to its own rank.

An adapter's memory holds, expert by expert, all its A matrices stacked and then each B. Ranks, and the rows of each B,
are padded with zeros to a multiple of 16.
"""

import abc
from collections.abc import Sequence
from typing import TypeAlias

import attrs
import torch

from ._shared import MAX_EXPERTS

UNIT = 16

# A row of the table: the adapter's address, its values for each expert and its stacked rank. Then for each projection:
# where its B starts, its first row in the stacked A, and its rank, which is 0 if the adapter leaves it out.
ADDRESS, EXPERT_VALUES, STACKED_RANK, PROJECTIONS = range(4)
B_START, A_ROW, RANK, PROJECTION_WORDS = range(4)

Pair: TypeAlias = tuple[torch.Tensor, torch.Tensor]
"""A of [rank, inputs] and B of [outputs, rank], with the experts as a first dimension if the layer has any."""


def padded(size: int) -> int:
    return size + -size % UNIT


@attrs.frozen(eq=False)
class PackedAdapter:
    table: torch.Tensor = attrs.field(repr=False)
    """That of the layer for which it was packed."""
    memory: torch.Tensor = attrs.field(repr=False)
    entry: list[int]


class LoraTable(abc.ABC):
    def __init__(
        self, slots: int, widths: Sequence[int], inputs: int, rank: int, experts: int | None, device: torch.device | str
    ) -> None:
        if min(slots, rank, inputs, *widths) < 1 or not widths or inputs % UNIT:
            raise ValueError(f"adapters need a slot, a rank, outputs, and inputs in a multiple of {UNIT}")
        if experts is not None and not 0 < experts <= MAX_EXPERTS:
            raise ValueError(f"there must be 1 to {MAX_EXPERTS} experts, not {experts}")
        self.slots, self.widths, self.inputs, self.rank, self.experts = slots, tuple(widths), inputs, rank, experts
        self._most_stacked = len(widths) * padded(rank)
        words = PROJECTIONS + PROJECTION_WORDS * len(widths)
        self._table = torch.zeros(1 + slots, words, dtype=torch.int64, device=device)
        """Row 0 is for the rows that have no adapter."""
        self._held: dict[int, PackedAdapter | None] = {}

    @abc.abstractmethod
    def _joined(self, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        """Contiguous bfloat16 matrices of [experts, rows, columns] as [experts, values], where the kernels read."""

    def pack(self, pairs: Sequence[Pair | None]) -> PackedAdapter | None:
        """One adapter for `put`, from a pair or None for each projection. Floats are rounded to bfloat16.

        Projections that are given the same tensor as their A share its product.
        """
        if len(pairs) != len(self.widths):
            raise ValueError(f"the layer has {len(self.widths)} projections, not {len(pairs)}")
        a_rows: dict[int, int] = {}
        stacked, all_b, projections = list[torch.Tensor](), list[torch.Tensor](), list[tuple[int, int, int]]()
        for pair, width in zip(pairs, self.widths, strict=True):
            if pair is None:
                projections.append((0, 0, 0))
                continue
            (a, b), rank = pair, padded(self._rank_of(pair, width))
            if id(a) not in a_rows:
                a_rows[id(a)] = sum(each.shape[1] for each in stacked)
                stacked.append(self._padded_to(a, rank, self.inputs))
            projections.append((sum(each[0].numel() for each in all_b), a_rows[id(a)], rank))
            all_b.append(self._padded_to(b, padded(width), rank))
        if not stacked:
            return None
        memory, stacked_rank = self._joined(stacked + all_b), sum(each.shape[1] for each in stacked)
        entry = [memory.data_ptr(), memory.shape[1], stacked_rank]
        for b_start, a_row, rank in projections:
            entry += stacked_rank * self.inputs + b_start, a_row, rank
        return PackedAdapter(self._table, memory, entry)

    def put(self, slot: int, adapter: PackedAdapter | None) -> None:
        """Replace a slot's adapter, in order with the kernels. This takes no memory, and frees the old adapter's."""
        if not 0 <= slot < self.slots:
            raise ValueError(f"slot {slot} is not one of {self.slots}")
        if adapter and adapter.table is not self._table:
            raise ValueError("the adapter was packed for another layer")
        entry = adapter.entry if adapter else [0] * self._table.shape[1]
        self._table[1 + slot].copy_(torch.tensor(entry, device="cpu"))
        self._held[slot] = adapter

    def _rank_of(self, pair: Pair, width: int) -> int:
        (a, b), experts = pair, () if self.experts is None else (self.experts,)
        rank = b.shape[-1] if b.ndim else 0
        if (a.shape, b.shape) != ((*experts, rank, self.inputs), (*experts, width, rank)) or not 0 < rank <= self.rank:
            raise ValueError(
                f"A of {list(a.shape)} and B of {list(b.shape)} do not fit a projection of "
                f"{[*experts, width, self.inputs]} with a rank of up to {self.rank}"
            )
        return rank

    def _padded_to(self, matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        result = torch.zeros(self.experts or 1, rows, columns, dtype=torch.bfloat16, device="cpu")
        result[:, : matrix.shape[-2], : matrix.shape[-1]] = matrix.detach()
        return result

    def _outputs(self, chosen: torch.Tensor | None, swiglu: torch.Tensor | None) -> int:
        """The width of `add_lora`'s result."""
        if (chosen is None) != (self.experts is None):
            raise ValueError("`chosen` is needed for a layer with experts, and for no other")
        if swiglu is not None and self.widths != (self.widths[0],) * 2:
            raise ValueError(f"SwiGLU needs two projections of one width, not {list(self.widths)}")
        return sum(self.widths) if swiglu is None else self.widths[0]
