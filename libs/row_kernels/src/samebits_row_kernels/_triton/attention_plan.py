"""How `attend` divides a batch into items of work. It is planned on the GPU, since only the GPU knows the lengths.

A sequence's keys are cut into *splits* at fixed absolute positions. Most sequences are taken *whole*: an item is a tile
of queries and a KV head, and goes through all splits. A long sequence with few rows would leave the GPU idle that way,
so it is *spread* (split-KV): an item takes one split, and leaves its partial result in the scratch, where each row and
split has a *slot*. A sequence that finds no free slots is taken whole. The plan affects speed, never bits.
"""

import triton.language as tl

from .language import AnyPointer, Block, Kernel, inline

# Short splits spread a short sequence over many SMs, and long ones save merges. So the first 16 splits have one unit
# of tokens each, the next 24 have two, and the rest four.
_UNIT = tl.constexpr(1024)
_DECODE_ROWS = tl.constexpr(16)  # Sequences of up to this many rows get slots first.
_SPREAD_QUERIES = tl.constexpr(8192)  # With more rows times heads, whole items keep enough SMs busy.
_BLOCK = tl.constexpr(256)

# The plan has one row of int32 for each of these, with a column for each sequence, and then the next free item.
WHOLE_ITEMS, SPREAD_ITEMS, SPREAD_ROWS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
"""Running totals, which include the column's own sequence."""
FIRST_SLOTS, PLAN_ROWS = tl.constexpr(3), tl.constexpr(4)


def most_splits(tokens: int) -> int:
    """The number of splits that hold this many tokens: `split_of` the last one, plus 1, on the host."""
    units: int = (tokens - 1) // _UNIT.value
    return min(units, (units + 16) // 2, (units + 96) // 4) + 1


def split_starts(tokens: int) -> list[int]:
    """The positions at which `attend`'s splits begin, from 0 to the first that is `tokens` or more."""
    return [max(split, 2 * split - 16, 4 * split - 96) * _UNIT.value for split in range(most_splits(tokens) + 1)]


@inline
def split_of(token: Block) -> Block:
    units = token // _UNIT
    return tl.minimum(units, tl.minimum((units + 16) // 2, (units + 96) // 4))


@inline
def split_start(split: Block) -> Block:
    return tl.maximum(split, tl.maximum(2 * split - 16, 4 * split - 96)) * _UNIT


@inline
def find_sequence(totals: Block, sequences: Block, index: Block) -> tuple[Block, Block]:
    """The sequence that has this index in a row of running totals, and the index within that sequence."""
    passed = tl.full((_BLOCK,), 0, tl.int32)
    for first in range(0, sequences, _BLOCK):
        each = first + tl.arange(0, _BLOCK)
        passed += (tl.load(totals + each, each < sequences, 2**31 - 1) <= index).to(tl.int32)
    sequence = tl.sum(passed)
    return sequence, index - tl.load(totals + sequence - 1, sequence > 0, 0)


@inline
def _demand(starts: Block, positions: Block, each: Block, sequences: Block, slots: Block, HEADS: tl.constexpr) -> Block:
    """Each sequence's rows and splits, and the slots that it wants as a decode or as a short prefill."""
    rows = tl.load(starts + each + 1, each < sequences, 0) - tl.load(starts + each, each < sequences, 0)
    splits = split_of(tl.load(positions + each, each < sequences, 0) + rows - 1) + 1
    wanted = tl.where((splits > 1) & (rows * HEADS <= _SPREAD_QUERIES) & (rows * splits <= slots), rows * splits, 0)
    return rows, splits, tl.where(rows <= _DECODE_ROWS, wanted, 0), tl.where(rows <= _DECODE_ROWS, 0, wanted)


@inline
def _store_totals(row: Block, each: Block, sequences: Block, counts: Block, before: Block) -> Block:
    tl.store(row + each, before + tl.cumsum(counts, 0), each < sequences)
    return before + tl.sum(counts)


@Kernel
def plan_attention(
    plan: AnyPointer,
    starts: AnyPointer,
    positions: AnyPointer,
    sequences: tl.int32,
    slots: tl.int32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """One program."""
    decode_slots, prefill_slots = 0, 0
    for first in range(0, sequences, _BLOCK):
        prefill_slots += tl.sum(_demand(starts, positions, first + tl.arange(0, _BLOCK), sequences, slots, HEADS)[2])

    whole_items, spread_items, spread_rows = 0, 0, 0
    for first in range(0, sequences, _BLOCK):
        each = first + tl.arange(0, _BLOCK)
        rows, splits, decode, prefill = _demand(starts, positions, each, sequences, slots, HEADS)
        slot_ends = tl.where(decode > 0, decode_slots + tl.cumsum(decode, 0), prefill_slots + tl.cumsum(prefill, 0))
        decode_slots += tl.sum(decode)
        prefill_slots += tl.sum(prefill)
        tl.store(plan + FIRST_SLOTS * sequences + each, slot_ends - decode - prefill, each < sequences)

        spread = ((decode + prefill > 0) & (slot_ends <= slots)).to(tl.int32)
        items = (rows * GROUP + QUERIES - 1) // QUERIES * (HEADS // GROUP)
        whole_items = _store_totals(plan + WHOLE_ITEMS * sequences, each, sequences, (1 - spread) * items, whole_items)
        spread_items = _store_totals(
            plan + SPREAD_ITEMS * sequences, each, sequences, spread * items * splits, spread_items
        )
        spread_rows = _store_totals(plan + SPREAD_ROWS * sequences, each, sequences, spread * rows, spread_rows)
    tl.store(plan + PLAN_ROWS * sequences, 0)
